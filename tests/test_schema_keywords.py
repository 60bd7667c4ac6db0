"""Formats, sets and keys: whatever the masks let a reply say is checked by validators that share no code with them."""

import base64
import enum
import ipaddress
import json
import random
import re
from datetime import date, datetime, time, timedelta
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Literal
from uuid import UUID

import jsonschema
import jsonschema_rs
import pydantic
import pytest
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st
from pydantic import Field

from mlx_dgemma import complete
from mlx_dgemma.structured.formats import FORMAT_PATTERNS
from mlx_dgemma.structured.matchers import compile_grammar
from mlx_dgemma.structured.schemas import as_json, builtin_rule
from mlx_dgemma.structured.soundness import read_schema

from .test_guide import END, GOOD, TOKENIZER, Q, allowed, call, guide_for, inside, is_unmasked, kept, tool, walk
from .test_structured import DECODINGS, quick


def parser(kind):
    return pydantic.TypeAdapter(kind).validate_python


# For each format, a parser that its values must pass, and one value that people write.
STANDARD = {
    "date": (date.fromisoformat, "2000-02-29"),
    "time": (parser(time), "23:59:59.5+05:30"),
    "date-time": (parser(datetime), "2024-02-29T10:00:00Z"),
    "duration": (parser(timedelta), "P1DT12H30M"),
    "email": (str, "ada.l+maths@mail.example.co.uk"),
    "idn-email": (str, "ada@example.org"),
    "hostname": (str, "3d.my-host.example"),
    "idn-hostname": (str, "example.org"),
    "ipv4": (ipaddress.IPv4Address, "192.168.0.255"),
    "ipv6": (ipaddress.IPv6Address, "2001:db8::ff00:42:8329"),
    "uri": (parser(pydantic.AnyUrl), "https://me@example.org:8080/a%20b/?q=1&r=/#top"),
    "uri-reference": (str, "../a/b?c"),
    "iri": (str, "https://example.org/wiki/Zoë"),
    "iri-reference": (str, "/wiki/世界"),
    "uri-template": (str, "/users/{id}{?page,size}"),
    "json-pointer": (str, "/a~1b/0"),
    "relative-json-pointer": (str, "1/a"),
    "regex": (re.compile, r"^(?:[a-z0-9_.-]+|\d{2,4})\.txt$"),
    "uuid": (UUID, "123e4567-e89b-02d3-0456-426614174000"),
}
OTHERS = {
    **{
        f"uuid{n}": (parser(getattr(pydantic, f"UUID{n}")), f"123e4567-e89b-{n}2d3-a456-426614174000")
        for n in "1345678"
    },
    "base64": (parser(pydantic.Base64Bytes), "aGk/Pw=="),
    "byte": (lambda text: base64.b64decode(text, validate=True), "aGk="),
    "base64url": (parser(pydantic.Base64UrlBytes), "aGk_Pw=="),
    "fraction": (Fraction, "-3/4"),
    "ipvanyaddress": (ipaddress.ip_address, "::ffff:10.0.0.1"),
    "ipv4interface": (ipaddress.IPv4Interface, "10.0.0.1/8"),
    "ipv6interface": (ipaddress.IPv6Interface, "fe80::1/64"),
    "ipvanyinterface": (ipaddress.ip_interface, "10.0.0.1"),
    "ipv4network": (ipaddress.IPv4Network, "172.16.0.0/12"),
    "ipv6network": (ipaddress.IPv6Network, "fe80::/10"),
    "ipvanynetwork": (ipaddress.ip_network, "2001:db8::/32"),
}


def write_string(matcher, rng):
    """A random walk through a grammar's bytes. It leans to the first and the last allowed, where the edges are."""
    matcher, data, haste = matcher.deep_copy(), b"", rng.choice([0.002, 0.05, 0.3])
    favourite = rng.choice(b"09a.-/:")
    while not matcher.is_accepting():
        mask = int.from_bytes(matcher.compute_bitmask()[:32], "little")
        options = [byte for byte in range(0xFF) if mask >> byte & 1]
        signs = [byte for byte in options if not chr(byte).isalnum() and byte < 128 and byte not in b'"\\']
        byte = rng.choice([options[0], options[-1], favourite, rng.choice(signs or options), rng.choice(options)])
        if ord('"') in options and rng.random() < haste + len(data) / 20_000:
            byte = ord('"')
        elif byte not in options or byte == ord('"'):
            byte = rng.choice(options)
        assert matcher.consume_token(byte)
        data += bytes([byte])
    return json.loads(data)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("count", [12, pytest.param(400, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", FORMAT_PATTERNS)
def test_whatever_a_format_allows_is_valid(name, count):
    schema, (parse, example) = {"type": "string", "format": name}, (STANDARD | OTHERS)[name]
    validator = jsonschema_rs.Draft202012Validator(
        schema, validate_formats=True, ignore_unknown_formats=name not in STANDARD
    )
    matcher, rng = compile_grammar("start: " + builtin_rule(schema)), random.Random(name)
    for text in [example, *(write_string(matcher, rng) for _ in range(count))]:
        assert validator.is_valid(text), text
        parse(text)
    assert is_unmasked(json.dumps(example, ensure_ascii=False) + END, json_schema=schema)
    assert is_unmasked(call(f"save{{a:{Q}{example}{Q}}}"), tools=[tool(parameters=inside(schema), strict=True)])


@seed(0)
@settings(max_examples=300, phases=[Phase.generate])
@given(st.integers(0, 9999) | st.integers(0, 99).map(lambda n: 100 * n), st.sampled_from([2, 2, *range(14)]), st.data())
def test_the_dates_are_those_of_the_calendar(year, month, data):
    text = f"{year:04}-{month:02}-{data.draw(st.sampled_from([0, 1, 28, 29, 29, 30, 31, 32])):02}"
    try:
        exists = bool(date.fromisoformat(text))
    except ValueError:
        exists = False
    assert read_schema(as_json({"format": "date"})).is_valid(text) == exists


@pytest.mark.parametrize(
    ("name", "valid", "rest"),
    [
        ("date", "2021-02-2", "9"),
        ("date-time", "1900-02-2", "9T00:00:00Z"),
        ("time", "10:00:", "60Z"),
        ("hostname", "a" * 63, "a.org"),
        ("hostname", "a." * 126 + "a", ".a"),
        ("email", "a" * 64, "a@example.org"),
        ("uuid4", "123e4567-e89b-", "12d3-a456-426614174000"),
    ],
)
def test_a_finished_reply_is_cut_where_it_leaves_its_format(name, valid, rest):
    schema = {"type": "string", "format": name}
    assert kept(f'"{valid}{rest}"{END}', json_schema=schema) == f'"{valid}'
    start = call(f"save{{a:{Q}{valid}{rest}{Q}}}")
    assert kept(start + END, tools=[tool(parameters=inside(schema), strict=True)]).endswith(Q + valid)


class Colour(enum.Enum):
    RED, ROSE, ECRU = "red", "rose", "écru"


class Level(enum.IntEnum):
    LOW, HIGH = 1, 10


class Point(pydantic.BaseModel, frozen=True):
    model_config = {"extra": "forbid"}
    x: Annotated[int, Field(ge=0, le=10)]


Short = Annotated[str, Field(max_length=3)]
FIELDS = [
    dict[Colour, bool],
    dict[Colour, dict[Literal["a b", "c"], set[bool]]],
    dict[Level, bool],
    dict[date, bool],
    dict[Annotated[str, Field(min_length=2, max_length=3)], bool],
    dict[Annotated[str, Field(pattern="^a+$", max_length=2)], bool],
    Annotated[set[Annotated[str, Field(pattern="^[ab]{0,2}$")]], Field(min_length=7)],
    Annotated[set[Colour], Field(min_length=3)],
    Annotated[set[Annotated[int, Field(ge=-1, le=11)]], Field(min_length=13)],
    Annotated[set[Point], Field(min_length=11)],
    set[frozenset[bool]],
    set[Level] | None,
    set[Short],
    tuple[list[bool], set[bool]],
    tuple[pydantic.UUID4, Path, bytes, pydantic.SecretStr],
]


@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 20), marks=pytest.mark.slow)])
@pytest.mark.parametrize("field", FIELDS, ids=range(len(FIELDS)))
def test_any_walk_gives_what_a_pydantic_class_accepts(field, seeds):
    model = pydantic.create_model("Model", __config__={"extra": "forbid"}, value=(field, ...))
    schema = model.model_json_schema()
    for each in seeds:
        rng = random.Random(each)
        text = walk(guide_for(json_schema=model), rng).text
        calls = walk(guide_for(tools=[tool(parameters=schema, strict=True)], tool_choice="save"), rng).tool_calls
        for value in (json.loads(text), calls[0].arguments):
            model.model_validate_json(json.dumps(value))
            if field != dict[Level, bool]:  # its schema says that the keys are numbers, which no key is
                jsonschema.validate(value, schema)


@pytest.mark.parametrize("decoding", DECODINGS)
def test_a_set_is_filled_on_random_weights(pair, decoding):
    schema = {"type": "array", "items": {"enum": ["a", "ab", 1]}, "uniqueItems": True, "minItems": 3}
    reply = complete(pair.model, pair.tokenizer, "Go", json_schema=schema, seed=0, max_tokens=200, **quick(decoding))
    assert reply.finish_reason == "stop" and sorted(json.loads(reply.text), key=str) == [1, "a", "ab"]


SET = {"type": "array", "uniqueItems": True}


@pytest.mark.parametrize(
    ("schema", "valid", "rest"),
    [
        (SET, '["a", "b,]", "a\\"", 1, true, [1, 1], {"a": 1}]' + END, ""),
        (SET, '["a", "b", "a', '"]' + END),
        (SET, '["\\u00e9", "é', '"]' + END),
        (SET, "[1, 1.0", "]" + END),
        (SET, '[{"a": 1, "b": []}, {"b": [ ], "a": 1', "}]" + END),
        (SET | {"items": {"enum": ["ab", "cd"]}}, '["ab", "', "a"),
        (SET | {"items": {"enum": ["ab", "cd"]}}, '["ab", "cd"', ", "),
        (SET | {"items": {"type": "string", "format": "date"}}, '["2020-01-01", "2020-01-0', '1"]' + END),
        ({"properties": {"a b": SET}}, '{"c": [1, 1], "a b": [1, 1', "]}" + END),
        ({"allOf": [{"items": SET}, {"maxItems": 3}]}, "[[1], [1], [2, 2", "]]" + END),
        (SET | {"uniqueItems": False}, "[1, 1]" + END, ""),
        ({"allOf": [{"propertyNames": {"maxLength": 1}}, {"type": "object"}]}, '{"a": 1, "b', 'c": 2}' + END),
    ],
)
def test_a_canvas_is_kept_up_to_the_first_token_that_the_masks_ban(schema, valid, rest):
    assert kept(valid + rest, json_schema=schema) == valid
    assert is_unmasked(valid, json_schema=schema)
    assert is_unmasked(valid + rest, json_schema=schema) == (not rest)


def test_a_set_that_needs_more_items_than_there_are_fails_by_name():
    with pytest.raises(ValueError, match="enough distinct items for its minItems"):
        walk(guide_for(json_schema=SET | {"items": {"type": "boolean"}, "minItems": 3}), random.Random(0))


@pytest.mark.parametrize(
    ("schema", "only"),
    [
        ({"const": ""}, ""),
        ({"const": False}, False),
        ({"const": 0}, 0),
        ({"const": None}, None),
        ({"const": []}, []),
        ({"enum": [{}]}, {}),
        ({"type": "string", "maxLength": 0}, ""),
        ({"type": "string", "pattern": "^$"}, ""),
        ({"type": "integer", "minimum": 0, "maximum": 0}, 0),
        ({"type": "array", "maxItems": 0}, []),
        ({"type": "array", "items": False}, []),
        ({"type": "array", "items": [], "additionalItems": False}, []),
        ({"type": "object", "maxProperties": 0}, {}),
        ({"type": "object", "propertyNames": False}, {}),
        ({"type": "object", "properties": {}, "additionalProperties": False, "dependentRequired": {}}, {}),
        ({"anyOf": [False, {"const": ""}]}, ""),
    ],
)
def test_a_keyword_with_an_empty_value_still_constrains(schema, only):
    schema, rng = inside(schema) | {"additionalProperties": False}, random.Random(0)
    text = walk(guide_for(json_schema=schema), rng).text
    calls = walk(guide_for(tools=[tool(parameters=schema, strict=True)], tool_choice="save"), rng).tool_calls
    assert json.dumps(json.loads(text)) == json.dumps(calls[0].arguments) == json.dumps({"a": only})


def test_an_empty_option_still_constrains():
    assert kept("Hi" + END, json_schema={}) == kept("Hi" + END, regex="") == ""
    nothing = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": []}}
    assert TOKENIZER.encode(call(""))[0] not in allowed(guide_for(tools=[tool()], tool_choice=nothing).masks([])[0])


def test_two_tools_share_a_name_only_if_they_are_the_same(pair):
    with pytest.raises(ValueError, match=r"tools\[0\] and tools\[2\] differ, but both are named 'save'"):
        complete(pair.model, pair.tokenizer, "Go", tools=[tool(), tool("other"), tool(parameters={})])
    assert kept(GOOD + END, tools=[tool(), tool()], tool_choice="save") == GOOD + END
