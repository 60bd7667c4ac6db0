"""The reply parser and the notation of tool calls."""

import itertools
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_dgemma.text import markers
from mlx_dgemma.text.drafts import read_draft
from mlx_dgemma.text.reply import ReplyParser, Text, Thought, merge_parts
from mlx_dgemma.text.terminal import printable

from .checkpoints import MARKERS

Q = markers.QUOTE
plain_text = st.text(st.characters(codec="utf-8", exclude_characters="<▁"), max_size=20)
keys = st.from_regex(r"[A-Za-z_$][\w.-]{0,6}", fullmatch=True)
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | plain_text
values = st.recursive(scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3))
arguments = st.dictionaries(keys, values, max_size=3)


def notation(value, comma=","):
    if isinstance(value, dict):
        return "{" + comma.join(f"{key}:{notation(item, comma)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + comma.join(notation(item, comma) for item in value) + "]"
    return Q + value + Q if isinstance(value, str) else json.dumps(value)


def parse(tokenizer, tokens, cuts=(), stop=(), prompt="<bos>"):
    parser = ReplyParser(tokenizer, np.array(tokenizer.encode(prompt)), stop)
    edges = [0, *sorted(min(cut, len(tokens)) for cut in cuts)]
    parts = [parser.feed(tokens[start:end]) for start, end in itertools.pairwise(edges)]
    parts.append(parser.feed(tokens[edges[-1] :], last=True))
    calls = [(call.name, call.arguments) for part in parts for call in part.tool_calls]
    return "".join(part.reasoning for part in parts), "".join(part.text for part in parts), calls


def test_thought_text_and_two_calls_split_at_every_offset(pair):
    reply = (
        f"<|channel>thought\nhm, é\n\nyes\n<channel|>Olá 世界 🙂<|tool_call>call:a{{x:{Q}ü{Q}}}<tool_call|>"
        "<|tool_call>call:b{}<tool_call|>"
    )
    tokens = pair.tokenizer.encode(reply)
    for cut in range(len(tokens) + 1):
        assert parse(pair.tokenizer, tokens, [cut]) == ("hm, é\n\nyes", "Olá 世界 🙂", [("a", {"x": "ü"}), ("b", {})])


@given(
    plain_text, plain_text, st.lists(arguments, max_size=2), st.lists(st.integers(0, 200)), st.sampled_from([",", ", "])
)
def test_any_reply_comes_apart_into_what_it_was_made_of(pair, thought, text, calls, cuts, comma):
    reply = f"<|channel>thought\n{thought}\n<channel|>{text}"
    reply += "".join(f"<|tool_call>call:tool{notation(each, comma)}<tool_call|>" for each in calls)
    assert parse(pair.tokenizer, pair.tokenizer.encode(reply), cuts) == (
        thought,
        text,
        [("tool", each) for each in calls],
    )


@given(st.lists(st.integers(0, len(MARKERS) - 1) | st.integers(0, 511)), st.lists(st.integers(0, 60)))
def test_any_tokens_parse_alike_however_they_are_split_and_leak_no_marker(pair, tokens, cuts):
    whole = parse(pair.tokenizer, tokens)
    assert parse(pair.tokenizer, tokens, cuts) == whole
    shown = (whole[0] + whole[1]).encode().decode()
    assert not any(marker in shown for marker in MARKERS)


@given(
    st.text("ab é", max_size=30),
    st.lists(st.text("ab é", min_size=1, max_size=4), max_size=3),
    st.lists(st.integers(0, 40)),
)
def test_the_text_ends_before_the_first_stop_string(pair, text, stop, cuts):
    expected = text[: min((text.index(each) for each in stop if each in text), default=len(text))]
    assert parse(pair.tokenizer, pair.tokenizer.encode(text), cuts, stop)[1] == expected


@pytest.mark.parametrize(("text", "expected"), [("xabcd", "x"), ("xabc!", "xa"), ("xabc", "xa")])
def test_a_stop_string_inside_one_that_began_earlier(pair, text, expected):
    assert parse(pair.tokenizer, pair.tokenizer.encode(text), stop=["abcd", "bc"])[1] == expected


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("call:mcp.files:read-all{}", ("mcp.files:read-all", {})),
        (f"call:run{{code:{Q}if (a) {{ b }}{Q}}}", ("run", {"code": "if (a) { b }"})),
        ("call:f{rows:[[{a:1},{b:[true,null]}],[]]}", ("f", {"rows": [[{"a": 1}, {"b": [True, None]}], []]})),
        (f"call:f{{max-age: -1.5e3, {Q}a:b{Q}:None,}}", ("f", {"max-age": -1500.0, "a:b": None})),
        (f"call:note{{text:milk, eggs{Q},n:2}}", ("note", {"text": "milk, eggs", "n": 2})),
        ('call:f{"path": "a\\nb"}', ("f", {"path": "a\nb"})),
    ],
)
def test_calls_that_trip_other_parsers(pair, body, expected):
    tokens = pair.tokenizer.encode(f"<|tool_call>{body}<tool_call|>")
    assert parse(pair.tokenizer, tokens) == ("", "", [expected])


@pytest.mark.parametrize(
    ("reply", "text"),
    [
        (f"See: <|tool_call>call:f{{city:{Q}Par", 'See: call:f{city:"Par'),
        (f"<|tool_call>call:f{{code:{Q}if (a) b}}", 'call:f{code:"if (a) b}'),
        ("<|tool_call>call:f{a:1 b:2}<tool_call|>!", "call:f{a:1 b:2}!"),
        ("<|tool_call>call:f{a:1e999}<tool_call|>", "call:f{a:1e999}"),
        ("<|tool_call>call:f{a:" + "[" * 2000, "call:f{a:" + "[" * 2000),
    ],
    ids=["cut off", "cut after a brace", "no comma", "infinite", "too deep"],
)
def test_what_is_no_call_is_returned_as_text(pair, reply, text):
    assert parse(pair.tokenizer, pair.tokenizer.encode(reply)) == ("", text, [])


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("<|channel>thought\n", ("a", "b")),
        ("<|channel>thought\n<channel|>", ("", "ab")),
        ("<|turn>model\n", ("", "ab")),
    ],
)
def test_the_first_state_comes_from_the_prompt(pair, prompt, expected):
    assert parse(pair.tokenizer, pair.tokenizer.encode("a<channel|>b"), prompt=prompt)[:2] == expected


@given(st.lists(st.sampled_from([*MARKERS, "thought\n", "call:f{}", "a", "é", "\n", "t"])), st.booleans())
def test_one_token_at_a_time_gives_the_same_parts_in_the_same_order(pair, pieces, with_stop):
    tokens = pair.tokenizer.encode("".join(pieces))
    whole, single = (ReplyParser(pair.tokenizer, np.array([2]), ["aé"] if with_stop else []) for _ in range(2))
    parts = [part for token in tokens for part in single.feed([token]).ordered] + single.feed([], last=True).ordered
    assert merge_parts(parts) == whole.feed(tokens, last=True).ordered
    assert single.in_thought == whole.in_thought


@pytest.mark.parametrize("end", ["", "1 b:2}<tool_call|>"], ids=["cut off", "malformed"])
def test_a_call_that_comes_back_as_text_is_not_searched_for_stop_strings(pair, end):
    parser = ReplyParser(pair.tokenizer, np.array([2]), ["f", ".c"])
    parts = parser.feed(pair.tokenizer.encode("So.<|tool_call>call:f{a:" + end), last=True)
    assert (parts.text, parser.stopped) == ("So.call:f{a:" + end.removesuffix("<tool_call|>"), False)


def test_without_tools_a_call_is_text_and_streams_as_text(pair):
    parser = ReplyParser(pair.tokenizer, np.array([2]), ["!"], has_tools=False)
    parts = parser.feed(pair.tokenizer.encode(f"<|channel>thought\nhm<|tool_call>call:f{{a:{Q}b"))
    assert parts.ordered == [Thought("hm"), Text('call:f{a:"b')]
    assert parser.feed(pair.tokenizer.encode(f"{Q}}}<tool_call|>.!?"), last=True).ordered == [Text('"}.')]
    assert (parser.call_count, parser.stop_string) == (0, "!")


def test_parts_keep_their_order(pair):
    reply = "Saving.<|tool_call>call:f{}<tool_call|>And.<|channel>thought\nhm<channel|>Done."
    parts = ReplyParser(pair.tokenizer, np.array([2]), [".."]).feed(pair.tokenizer.encode(reply), last=True)
    assert parts.ordered == [Text("Saving."), *parts.tool_calls, Text("And."), Thought("hm"), Text("Done.")]


@pytest.mark.parametrize(
    ("prompt", "reply", "expected"),
    [
        ("<bos>", "<|channel>thought\nplan", True),
        ("<bos>", "<|channel>", True),
        ("<|channel>thought\n", "", True),
        ("<|channel>thought\n", "plan<channel|>", False),
        ("<|channel>thought\n", "plan<|tool_call>call:f{}<tool_call|>", False),
        ("<bos>", "thought\nbought", False),
    ],
)
def test_a_reply_that_ends_inside_a_thought_says_so(pair, prompt, reply, expected):
    parser = ReplyParser(pair.tokenizer, np.array(pair.tokenizer.encode(prompt)))
    parser.feed(pair.tokenizer.encode(reply), last=True)
    assert parser.in_thought == expected


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("thought\nplan<channel|>Done.", ("plan", "Done.", [])),
        ("thought\n<channel|>Done.", ("", "Done.", [])),
        ("thought<channel|>Done.", ("", "Done.", [])),
        ("<|channel>thought\n<channel|>thought\nplan\n<channel|>Done.", ("plan", "Done.", [])),
        ("thought\nbought\nsought", ("", "thought\nbought\nsought", [])),
        ("thoughtful<channel|>", ("", "thoughtful", [])),
        ("call:f{}<tool_call|>", ("", "call:f{}", [])),
        ("th", ("", "th", [])),
    ],
)
def test_without_its_opening_marker_a_thought_is_known_by_its_closing_one(pair, reply, expected):
    tokens = pair.tokenizer.encode(reply)
    assert parse(pair.tokenizer, tokens) == parse(pair.tokenizer, tokens, range(len(tokens))) == expected


@pytest.mark.parametrize("start", ["", "<|channel>", "<|tool_call>", "thought\n"])
def test_each_token_is_decoded_a_bounded_number_of_times(pair, monkeypatch, start):
    decoded, decode = [], pair.tokenizer.vocabulary.decode
    monkeypatch.setattr(pair.tokenizer.vocabulary, "decode", lambda ids: decoded.append(len(ids)) or decode(ids))
    text = "\ufffd" * 300 + "🙂 the end"
    tokens = pair.tokenizer.encode(start + text)
    assert "".join(parse(pair.tokenizer, tokens, range(len(tokens)))[:2]).endswith(text)
    assert sum(decoded) < 150 * len(tokens)


@pytest.mark.parametrize(
    ("prompt", "thought"),
    [
        ("<bos>", "<|channel>thought\nplan<channel|>"),
        ("<bos>", "thought\nplan<channel|>"),
        ("<|channel>", "a<channel|>"),
    ],
)
def test_the_thoughts_tokens_are_counted_and_the_stop_string_is_named(pair, prompt, thought):
    parser = ReplyParser(pair.tokenizer, np.array(pair.tokenizer.encode(prompt)), ["x", "ne"])
    parser.feed(pair.tokenizer.encode(thought + "Done. x"))
    assert (parser.reasoning_tokens, parser.stop_string) == (len(pair.tokenizer.encode(thought)), "ne")


def test_a_draft_goes_on_with_the_thought_that_an_earlier_canvas_began(pair):
    tokens = pair.tokenizer.encode("so.<channel|>Yes")
    runs = read_draft(pair.tokenizer, tokens, [True] * len(tokens), (), in_thought=True)
    assert [(run.text, run.thought) for run in runs] == [("so.", True), ("Yes", False)]


def test_calls_get_distinct_ids(pair):
    tokens = pair.tokenizer.encode("<|tool_call>call:f{}<tool_call|>" * 2)
    parsers = [ReplyParser(pair.tokenizer, np.array(prompt)) for prompt in ([2], [2, 40])]
    assert len({call.id for parser in parsers for call in parser.feed(tokens).tool_calls}) == 4


def test_printable_drops_control_characters_only():
    assert printable("a\x1b[2J\x07\r\x9b\u202eb\n\t世🙂") == "a[2Jb\n\t世🙂"
