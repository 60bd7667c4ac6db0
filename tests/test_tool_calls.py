"""Calls as the model really writes them: one sensible reading is that call, and several are text."""

import json
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlx_dgemma.text import tool_calls
from mlx_dgemma.text.tool_calls import QUOTE, parse_call


def arguments_of(body):
    """§ stands for the quote marker."""
    call = parse_call("call:note" + body.replace("§", QUOTE))
    assert call is None or call[0] == "note"
    return call and call[1]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("{text:milk, eggs§,n:2}", {"text": "milk, eggs", "n": 2}),
        ("{n:2,text:milk, eggs§}", {"text": "milk, eggs", "n": 2}),
        ("{text: milk, eggs§, n: 2}", {"text": "milk, eggs", "n": 2}),
        ("{a:x§,b:§y§,c:z§}", {"a": "x", "b": "y", "c": "z"}),
        ("{a:§,b:§y§}", {"a": "", "b": "y"}),
        ("{zip:12345§}", {"zip": "12345"}),
        ("{url:https://a.example/b?c=d§}", {"url": "https://a.example/b?c=d"}),
        ('{file:{"a": [1, 2]}§,n:2}', {"file": '{"a": [1, 2]}', "n": 2}),
        ("{old:    return f(a, b=2)\n§}", {"old": "    return f(a, b=2)\n"}),
        ("{to:{tags:[a§,§b§,c§],at:[1,2]},text:x§}", {"to": {"tags": ["a", "b", "c"], "at": [1, 2]}, "text": "x"}),
        ("{text:§milk, eggs}", {"text": "milk, eggs"}),
        ("{a:§x,b:§y§}", {"a": "x", "b": "y"}),
        ("{city:New York,days:2}", {"city": "New York", "days": 2}),
        ("{on:2026-01-31,at:10:30,in:[a,b]}", {"on": "2026-01-31", "at": "10:30", "in": ["a", "b"]}),
        ('{n:2,text="milk"}', {"n": 2, "text": "milk"}),
        ("{text='milk' n:2}", {"text": "milk", "n": 2}),
        ("{text:§milk§n:2}", {"text": "milk", "n": 2}),
        ("{'text': 'it\\'s \"so\"\\n', 'ok': True}", {"text": 'it\'s "so"\n', "ok": True}),
        ("(text=§milk§, n=2)", {"text": "milk", "n": 2}),
        ('{{"n": 2}}', {"n": 2}),
        ("{n:2,text:§{§", {"n": 2, "text": "{"}),
        ("{first name:§a§,filter[id]:1,it's:2}", {"first name": "a", "filter[id]": 1, "it's": 2}),
        ("{a:§x,b:y§}", {"a": "x,b:y"}),
        ("{a:1,a:2}", {"a": 2}),
        ("()", {}),
        ("", {}),
    ],
)
def test_one_reading_is_the_call(body, expected):
    assert arguments_of(body) == expected


@pytest.mark.parametrize(
    "body",
    [
        "{text:milk,note:eggs§}",
        "{text:2, maybe: 3§}",
        "{url:http://a.example,title:b§}",
        "{text:§milk,n:2}",
        "{tags:[a,b§]}",
        "{tags:[1,b§]}",
        '{text:"milk§}',
        '{text:§milk"}',
        "{text: milk§}",
        "{code:§f() { a }",
        "{o:{a:1,b:2}",
        "{a:1 b:2}",
        "{a:1, b}",
        "{a:}",
        "{a:007}",
        "{a:NULL}",
        "{a:x§,a:y§}",
        "{a:§x,b:§, c:y§}",
        '{a:"\\ud83c"}',
        '{a:"C:\\dir"}',
        "{a:1} and more",
        "[1]",
        " the other one",
    ],
)
def test_several_readings_or_none_are_no_call(body):
    assert arguments_of(body) is None


# Full of the notation's own signs. Only `,key:` is left out, which can turn a damaged call into another whole one.
strings = st.lists(st.sampled_from([*"ab1 {}[]()\"'\n:=", ", ", "true"]), max_size=6).map("".join)
words = st.from_regex(r"[a-z]{1,3}( [a-z]{1,3}\.?){1,2}", fullmatch=True)


def calls(strings):
    keys = st.sampled_from(["a", "b", "n", "max-age"])
    values = st.recursive(
        strings | st.integers(-9, 99) | st.sampled_from([None, True, 0.5]),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=2),
        max_leaves=4,
    )
    return st.dictionaries(keys, values, min_size=1, max_size=3)


def written(value, quoted, colon=":", comma=","):
    if isinstance(value, dict):
        return "{" + comma.join(key + colon + written(item, quoted, colon, comma) for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + comma.join(written(item, quoted, colon, comma) for item in value) + "]"
    return quoted(value) if isinstance(value, str) else json.dumps(value)


@given(calls(st.text(st.characters(codec="utf-8", exclude_characters="§"))), st.data())
def test_a_call_in_any_spelling_is_that_call(arguments, data):
    def quoted(text):
        single = "'" + json.dumps(text)[1:-1].replace("'", "\\'") + "'"
        return data.draw(st.sampled_from([f"§{text}§", json.dumps(text), single]))

    colon, comma = (data.draw(st.sampled_from(each)) for each in ([":", ": ", "=", " = "], [",", ", ", " ,\n"]))
    assert arguments_of(written(arguments, quoted, colon, comma)) == arguments


@given(calls(words), st.integers())
def test_words_that_lost_their_opening_marker_are_read(arguments, seed):
    random = Random(seed)
    body = written(arguments, lambda text: random.choice([f"§{text}§", f"{text}§"]))
    # A list has no keys to show where an item starts.
    assert arguments_of(body) in ([arguments, None] if "[" in body else [arguments])


@settings(max_examples=120)
@given(calls(strings))
def test_a_lost_marker_never_gives_a_wrong_call(arguments):
    body = written(arguments, lambda text: f"§{text}§")
    for place in (place for place, character in enumerate(body) if character == "§"):
        assert arguments_of(body[:place] + body[place + 1 :]) in (arguments, None)


@given(calls(strings))
def test_a_call_that_was_cut_off_is_no_call(arguments):
    text = "call:f" + written(arguments, lambda text: QUOTE + text + QUOTE)
    assert not any(parse_call(text[:end], closed=False) for end in range(len(text)))


@given(st.text("{}[]():=,\"'\\ a1-.e§", max_size=25))
def test_anything_gives_json_data_or_nothing(body):
    found = arguments_of("{" + body)
    assert json.loads(json.dumps(found, allow_nan=False, ensure_ascii=False).encode()) == found


def test_a_long_call_is_read_and_a_hopeless_one_is_given_up(monkeypatch):
    assert arguments_of("{rows:[" + "{a:x§}," * 2000 + "]}") == {"rows": [{"a": "x"}] * 2000}
    steps, spend = [], tool_calls._Parser._spend
    monkeypatch.setattr(tool_calls._Parser, "_spend", lambda self, count: steps.append(count) or spend(self, count))
    body = "{" + "a:x,b:y§," * 200 + "!"  # each pair doubles the readings
    assert arguments_of(body) is None and len(steps) < 50 * len(body)
