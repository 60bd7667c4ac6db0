"""Constraints in tokens, without a model: a walk that takes any token a mask allows stands for any weights."""

import json
import random
import re
import socket
from decimal import Decimal
from pathlib import Path

import jsonschema
import numpy as np
import pydantic
import pytest
import sentencepiece
from hypothesis import given, settings
from hypothesis import strategies as st

from mlx_dgemma.config.model import read_config
from mlx_dgemma.structured.constraint import read_constraint
from mlx_dgemma.structured.decimals import decimal_range
from mlx_dgemma.structured.guide import Guide
from mlx_dgemma.structured.matchers import matches
from mlx_dgemma.structured.patterns import search_terminal, translate
from mlx_dgemma.structured.soundness import read_schema
from mlx_dgemma.structured.values import value_rule
from mlx_dgemma.text import markers
from mlx_dgemma.text.reply import ReplyParser
from mlx_dgemma.text.tokenizer import Tokenizer

from .checkpoints import END_TOKENS, ID
from .random_schemas import in_notation, random_schema

FOLDER = Path(__file__).parent / "samples" / "format-1"
CONFIG = read_config(FOLDER)
TOKENIZER = Tokenizer(FOLDER, CONFIG.text.vocab_size)
Q, END = markers.QUOTE, markers.TURN_END

pytestmark = pytest.mark.filterwarnings("ignore:Possible (nested )?set:FutureWarning")

PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "tags": {"type": "array"}},
    "required": ["name", "age"],
}


def tool(name="save", parameters=PERSON, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def call(text):
    return f"{markers.CALL}call:{text}{markers.CALL_END}"


def guide_for(prompt="<bos>", tokenizer=TOKENIZER, enable_thinking=False, stop=(), **options):
    parser = ReplyParser(tokenizer, np.array(tokenizer.encode(prompt)), stop)
    return Guide(read_constraint(**options), CONFIG, tokenizer, parser, enable_thinking)


def write(guide, tokens):
    """As a request does."""
    parts = guide._parser.feed(tokens, last=tokens[-1] in guide._ends)
    guide.consume(tokens, parts.ordered)


def allowed(mask):
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()


def kept(text, **options):
    """The part of `text` that is valid."""
    tokens = TOKENIZER.encode(text)
    return TOKENIZER.decode(tokens[: guide_for(**options).valid_prefix(tokens)])


def is_unmasked(text, **options):
    """Whether causal decoding could write it, token by token."""
    tokens = TOKENIZER.encode(text)
    return all(token in allowed(mask) for token, mask in zip(tokens, guide_for(**options).masks(tokens), strict=False))


def walk(guide, rng, tokenizer=TOKENIZER):
    """A whole reply of random tokens. Markers and closing characters are favoured, so that it ends."""
    favoured = {*tokenizer.marker_names, *(tokenizer.encode(each)[-1] for each in '",]}:')}
    ends, tokens = tokenizer.end_tokens(CONFIG), []
    while not tokens or tokens[-1] not in ends:
        assert len(tokens) < 5000
        if not (new := guide.forced() if rng.random() < 0.5 else []):
            options = allowed(guide.masks([])[0])
            new = [rng.choice((rng.random() < 0.4 and [each for each in options if each in favoured]) or options)]
        assert guide.valid_prefix(new) == len(new)
        write(guide, new)
        tokens += new
    return ReplyParser(tokenizer, np.empty(0)).feed(tokens[:-1], last=True)


@pytest.mark.parametrize("seeds", [range(20), pytest.param(range(20, 600), marks=pytest.mark.slow)])
def test_any_walk_through_the_masks_validates(seeds):
    for seed in seeds:
        rng = random.Random(seed)
        schema, _ = random_schema(rng)
        reply = walk(guide_for(json_schema=schema, enable_thinking=seed % 2 == 0), rng)
        assert jsonschema.Draft202012Validator(schema).is_valid(json.loads(reply.text)), seed

        schema, _ = random_schema(rng, as_object=True)
        reply = walk(guide_for(tools=[tool(parameters=schema, strict=True)], tool_choice="required"), rng)
        assert reply.tool_calls and not reply.text
        assert all(jsonschema.Draft202012Validator(schema).is_valid(each.arguments) for each in reply.tool_calls), seed


@pytest.mark.parametrize("seeds", [range(20), pytest.param(range(20, 600), marks=pytest.mark.slow)])
def test_what_fits_is_left_alone_whatever_its_whitespace_and_order(seeds):
    for seed in seeds:
        rng = random.Random(seed)
        schema, value = random_schema(rng, as_object=True)
        style = rng.choice([{}, {"indent": 4}, {"indent": "\t"}, {"separators": (",", ":")}])
        answer = "\n" + json.dumps(value, ensure_ascii=False, **style) + "\n"
        strict = {"tools": [tool(parameters=schema, strict=True)]}
        for text, options in (
            (answer, {"json_schema": schema}),
            (call("save" + in_notation(value, json.dumps)), strict),
        ):
            assert kept(text + END, **options) == text + END, seed
            if not re.search("allOf|0.25", json.dumps(schema)):
                assert kept(text, **options) == text, seed  # as in a reply's first canvases
                assert is_unmasked(text + END, **options), seed


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object"},
        PERSON,
        {"type": "object", "additionalProperties": {"type": "number"}, "required": ["a"]},
        {"type": "object", "patternProperties": {"^x": {"type": "null"}}, "minProperties": 1},
        {"type": "array", "items": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}, "maxItems": 2},
        {"$schema": "http://json-schema.org/draft-07/schema#", "items": [{"const": [1]}], "additionalItems": False},
        {
            "$schema": "http://json-schema.org/draft-04/schema#",
            "type": "number",
            "maximum": 0,
            "exclusiveMaximum": True,
        },
        {"type": "object", "properties": {"never": False, "nor": {"type": "integer", "minimum": 2, "maximum": 1}}},
        {
            "type": "object",
            "properties": {"a": {"type": "number", "minimum": 2, "maximum": 1}},
            "additionalProperties": False,
        },
        {"oneOf": [{"const": 1, "title": "Low"}, {"const": 2, "title": "High"}]},
        {"$ref": "#it", "$defs": {"a": {"$anchor": "it", "type": "integer", "maximum": 2**63, "format": "int64"}}},
    ],
)
def test_open_recursive_and_older_schemas(schema):
    for seed in range(4):
        jsonschema.validate(json.loads(walk(guide_for(json_schema=schema), random.Random(seed)).text), schema)


def test_a_pydantic_class():
    class Tree(pydantic.BaseModel):
        size: int = pydantic.Field(gt=0, lt=100)
        left: "Tree | None"

    for seed in range(4):
        assert 0 < Tree.model_validate_json(walk(guide_for(json_schema=Tree), random.Random(seed)).text).size < 100


@pytest.mark.parametrize(
    ("text", "valid"),
    [
        ("Sure! {}", ""),
        ('{"name": 3', '{"name": '),
        ('{"name": "A"}', '{"name": "A"'),
        ('{"name": "A", "name"', '{"name": "A", "'),
        ('{"name": "A", "age": 3, "\\u0061ge"', '{"name": "A", "age": 3, "\\'),
        ('{"name": "A", "age": 3} Done', '{"name": "A", "age": 3} '),
        ('{"name": "A' + END, '{"name": "A'),
        ('{"name": "A<pad>', '{"name": "A'),
        ('{"name": "A' + Q, '{"name": "A'),
        ('{"name": "A<|channel>', '{"name": "A'),
        ("<|channel>thought\n<channel|>{", "<|channel>thought\n<channel|>{"),
        ("<|channel>thought\nHm", "<|channel>thought\n"),
        ('{"name": "A", "age": 3}' + END + "<pad>x", '{"name": "A", "age": 3}' + END),
        # The grammar has other keys after the required ones, and no padding, but these replies fit.
        ('{"x": 1, "name": "A",<pad> "age": 3.0}' + END, '{"x": 1, "name": "A",<pad> "age": 3.0}' + END),
        ('{"name": "A", "age": 3, "x": NaN}' + END, '{"name": "A", "age": 3, "x": '),
    ],
)
def test_the_valid_prefix(text, valid):
    assert kept(text, json_schema=PERSON) == valid


def test_whitespace_has_a_bound():
    assert kept("{" + "\n" * 500, json_schema=PERSON) == "{" + "\n" * 40


def test_numbers_that_would_round_out_of_range_are_not_written():
    schema = {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1}
    assert is_unmasked("0.99" + END, json_schema=schema)
    for text in ("0." + "9" * 30, "0." + "0" * 400 + "1"):
        assert not jsonschema.Draft202012Validator(schema).is_valid(json.loads(text))
        assert len(kept(text + END, json_schema=schema)) < len(text)
    assert kept("1e999" + END, json_schema={"type": "number"}) == "1e99"


decimals = st.decimals(-120, 120, places=2) | st.sampled_from(["0", "1", "-1", "9.9", "99", "0.001"]).map(Decimal)


@settings(max_examples=25)
@given(st.none() | decimals, st.none() | decimals, st.lists(decimals))
def test_a_range_holds_its_decimals_however_they_are_padded(least, most, others):
    grammar = "start: RANGE\nRANGE: " + decimal_range(
        *(None if each is None else float(each) for each in (least, most))
    )
    near = [
        bound + step for bound in (least, most) if bound is not None for step in (0, Decimal("1e-9"), Decimal("-1e-9"))
    ]
    for number in [*near, *others, Decimal(0)]:
        for text in {f"{number:.{places}f}" for places in (0, 1, 2, 10)}:
            inside = (least is None or least <= Decimal(text)) and (most is None or Decimal(text) <= most)
            assert matches(grammar, text) == (inside and not re.fullmatch(r"-0\.?0*", text)), text


@pytest.mark.parametrize("step", [1, 0.5, 0.25, 0.125])
@pytest.mark.parametrize(("above", "below"), [(-5, 0), (-3.26, -2.99), (-4.01, -3), (0.3, 1.01), (2.5, 3.26)])
def test_a_range_holds_all_its_multiples_and_nothing_else(step, above, below):
    schema = {"type": "number", "multipleOf": step, "exclusiveMinimum": above, "exclusiveMaximum": below}
    grammar = "start: " + value_rule(read_schema(json.dumps(schema)), in_call=False)
    for number in (sixteenths / 16 for sixteenths in range(-96, 96)):
        for text in (f"{number:g}", f"{number:.5f}"):
            assert matches(grammar, text) == (above < number < below and number % step == 0), text


def test_a_reply_that_slips_through_the_grammar_is_an_error():
    guide = guide_for(tools=[tool()], tool_choice="required")
    tokens = TOKENIZER.encode(call(f"save{{name:{Q}{Q},age:1,tags:{'[' * 99}{']' * 99}}}") + END)
    assert guide.valid_prefix(tokens) == len(tokens)
    with pytest.raises(ValueError, match="does not fit"):  # too deep for the parser of calls
        write(guide, tokens)


@pytest.mark.parametrize("prompt", ["<bos>", "<bos><|channel>thought\n"])
def test_the_thought_is_free_but_cannot_end_the_reply(prompt):
    options = {"json_schema": PERSON, "prompt": prompt, "enable_thinking": prompt == "<bos>"}
    thought = ("<|channel>thought\n" if prompt == "<bos>" else "") + f"Not JSON}} {Q}<pad><|turn>"
    assert kept(thought + END, **options) == thought
    assert kept(thought + "<channel|>{ no", **options) == thought + "<channel|>{ "
    mask = guide_for(**options).masks(TOKENIZER.encode(thought))[-1]
    assert set(range(CONFIG.text.vocab_size)) - set(allowed(mask)) == {*END_TOKENS, ID[markers.CALL]}


def test_looking_ahead_changes_nothing_and_forced_tokens_finish_a_key():
    guide, tokens = guide_for(json_schema=PERSON), TOKENIZER.encode('{"name": "the", "age": 3}' + END)
    masks = guide.masks(tokens)
    assert masks.shape == (len(tokens) + 1, CONFIG.text.vocab_size // 32)
    for place, token in enumerate(tokens):
        assert guide.valid_prefix(tokens[place:]) == len(tokens) - place
        assert np.array_equal(guide.masks(tokens[place:]), masks[place:])
        if place == 3:
            assert TOKENIZER.decode(guide.forced()) == 'ame"'
        write(guide, [token])


GOOD, BAD = call(f"save{{age:3,name:{Q}A{Q}}}"), call(f"save{{age:{Q}3{Q}}}")
ANSWER = '{"name": "A", "age": 3}'


@pytest.mark.parametrize(
    ("options", "text", "valid"),
    [
        ({"tool_choice": "none"}, "Hi" + GOOD + END, "Hi"),
        ({"tool_choice": "required"}, "Hi" + END, ""),
        ({"tool_choice": "required"}, GOOD + call("other{}") + END, None),
        ({"tool_choice": "required"}, "Saving." + GOOD + END, None),
        ({"tool_choice": "required", "stop": ["."]}, "Saving." + GOOD + END, ""),
        ({"tool_choice": "required"}, BAD + END, markers.CALL + "call:save{age:"),
        ({"tool_choice": "required"}, call("unknown{}") + END, markers.CALL + "call:"),
        ({"tool_choice": "required", "enable_thinking": True}, "<|channel>thought\nHm" + GOOD, None),
        ({"tool_choice": "save"}, GOOD + GOOD + END, GOOD),
        ({"tool_choice": {"type": "function", "function": {"name": "other"}}}, GOOD, markers.CALL + "call:"),
        (
            {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [tool("other")]}}},
            "Hi" + GOOD,
            "Hi" + markers.CALL + "call:",
        ),
        ({"parallel_tool_calls": False}, "A" + BAD + "B" + GOOD + END, "A" + BAD + "B"),
        ({"tools": [tool(strict=True)]}, "Only text." + END, None),
        ({"tools": [tool(strict=True)]}, "A" + GOOD + "B" + BAD + END, f"A{GOOD}B{markers.CALL}call:save{{age:"),
        ({"tools": [tool(strict=True)]}, call("save{age:3,") + END, markers.CALL + "call:save{age:3,"),
        ({"json_schema": PERSON}, BAD + GOOD + END, None),
        ({"json_schema": PERSON}, ANSWER + END, None),
        ({"json_schema": PERSON}, "Saving." + GOOD + END, ""),
        ({"json_schema": PERSON}, GOOD + "\n" + END, GOOD),
        ({"json_schema": PERSON, "tool_choice": "required"}, ANSWER + END, ""),
    ],
)
def test_which_calls_may_be_made(options, text, valid):
    assert kept(text, **{"tools": [tool(), tool("other", None)]} | options) == (text if valid is None else valid)


def test_a_tool_that_is_not_strict_is_never_refused_for_its_schema():
    tools = [tool(parameters={"properties": {"a": {"contains": {}}}})]
    assert walk(guide_for(tools=tools, tool_choice="save"), random.Random(0)).tool_calls[0].name == "save"


ATOMS = r"a é / \. \d \D \w \W \s \S . [a-c] [^\d\s] [^\W_] []&~[] [\w-] \\ (?i:k)"
regexes = st.recursive(
    st.sampled_from([*ATOMS.split(), " ", '"']),
    lambda inner: (
        st.tuples(inner, inner).map("".join)
        | st.tuples(inner, inner).map(lambda pair: "({}|{})".format(*pair))
        | st.tuples(inner, st.sampled_from(["?", "{2}", "{,2}", "+?"])).map(lambda pair: "(?:{}){}".format(*pair))
    ),
    max_leaves=4,
)


@settings(max_examples=25)
@given(regexes, st.integers(0, 99))
def test_any_walk_matches_its_regex_as_python_reads_it(regex, seed):
    assert re.fullmatch(regex, walk(guide_for(regex=regex), random.Random(seed)).text)


@settings(max_examples=25)
@given(regexes, regexes, st.sampled_from(["{}{}", "^{}|{}$", "^{}{}$"]), st.text("ab1 /.&]\n\\", max_size=4))
def test_a_pattern_is_searched_for_as_python_does(first, second, form, text):
    pattern = form.format(first, second)
    found = re.search(pattern.replace("$", r"\Z"), text)
    assert matches(f"start: {search_terminal(translate(pattern))}", text) == bool(found)


@pytest.mark.parametrize("adds_a_space", [False, True])
def test_a_sentencepiece_vocabulary(tmp_path, adds_a_space):
    with (tmp_path / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(['the name and the age of "the" {person}'] * 9),
            model_writer=file,
            model_type="bpe",
            vocab_size=320,
            byte_fallback=True,
            add_dummy_prefix=adds_a_space,
            remove_extra_whitespaces=False,
            normalization_rule_name="identity",
            bos_id=-1,
            eos_id=-1,
            unk_id=ID["<unk>"],
            control_symbols=[name for name in ID if name != "<unk>"],
            minloglevel=2,
        )
    tokenizer = Tokenizer(tmp_path, CONFIG.text.vocab_size)
    for seed in range(3):
        rng = random.Random(seed)
        reply = walk(guide_for(tokenizer=tokenizer, json_schema=PERSON), rng, tokenizer)
        jsonschema.validate(json.loads(reply.text), PERSON)
        reply = walk(guide_for(tokenizer=tokenizer, regex="[ a-h]{2}the é"), rng, tokenizer)
        assert re.fullmatch("[ a-h]{2}the é", reply.text)


def inside(schema):
    return {"type": "object", "properties": {"a": schema}, "required": ["a"]}


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (inside({"contains": {}}), "contains at #/properties/a cannot be enforced"),
        (inside({"not": {}}), "not at #/properties/a cannot be enforced"),
        ({"if": {}, "then": {}}, "if at # cannot be enforced"),
        ({"dependencies": {"a": ["b"]}}, "dependencies at #"),
        ({"propertyNames": {"anyOf": [{"maxLength": 3}, {"const": "four"}]}}, "propertyNames at #"),
        ({"propertyNames": {"const": "a"}, "patternProperties": {"b": {}}}, "beside patternProperties"),
        ({"minProperties": 2}, "minProperties at #"),
        ({"multipleOf": 0.01}, "multipleOf at # cannot be enforced"),
        ({"const": 2**53 + 1}, "const at #"),
        ({"minimum": 1e300}, "minimum at #"),
        ({"patternProperties": {"(": {}}}, "patternProperties at #"),
        (
            inside({"type": "string", "pattern": "(?!a)b"}),
            "pattern at #/properties/a cannot be enforced \\(look-around",
        ),
        (inside({"type": "string", "format": "date", "maxLength": 9}), "format with maxLength at .* cannot be met"),
        (inside({"oneOf": [{"type": "integer"}, {"type": "number"}]}), "oneOf at #/properties/a cannot be enforced"),
        (
            inside({"type": "integer", "minimum": 3, "maximum": 2}),
            "minimum with maximum at #/properties/a cannot be met",
        ),
        (inside({"type": "string", "pattern": "^a$", "minLength": 2}), "pattern with minLength at .* cannot be met"),
        (inside({"allOf": [{"type": "string"}, {"type": "null"}]}), "allOf at #/properties/a cannot be met"),
        ({"type": "object", "required": ["a"], "additionalProperties": False}, "required with additionalProperties"),
        (inside({"$ref": "#"}), "ref at #/properties/a cannot be met"),
        ({"anyOf": [{"$ref": "#"}, {"type": "null"}]}, "ref at #/anyOf/0 cannot be met"),
        ({"$ref": "#/$defs/missing"}, "ref at # points to '#/.defs/missing'"),
        (inside({"type": "str"}), "type at #/properties/a is malformed"),
        (inside({"enum": []}), "enum at #/properties/a is malformed"),
        (inside("string"), "#/properties/a must be a schema"),
        ({"name": "person", "schema": PERSON}, "none of its keys \\(name, schema\\) is a keyword"),
        ({"$id": 3, "type": "object"}, "id at # is malformed"),
        ({"oneOf": [{"const": 1}, {"const": 1.0}]}, "oneOf at # cannot be enforced"),
        (
            {"oneOf": [{"type": "null"}, {"type": "string", "pattern": "(?!a)"}]},
            "pattern at #/oneOf/1 cannot be enforced",
        ),
        ({"required": True}, "required at # is malformed"),
        ({"const": float("nan")}, "not JSON data"),
        ({"description": "x" * 1_000_000}, "the limit is 1,000,000"),
        ({"properties": {str(key): {} for key in range(10_001)}}, "more than 10,000 subschemas"),
        (nested(40), "nested more than 32 deep"),
    ],
)
def test_a_schema_is_refused_by_its_keyword(schema, message):
    with pytest.raises(ValueError, match=f"^json_schema: .*{message}"):
        guide_for(json_schema=schema)


def test_nothing_is_fetched_for_a_remote_reference():
    with socket.create_server(("127.0.0.1", 0)) as server:
        with pytest.raises(ValueError, match="Nothing is fetched"):
            guide_for(json_schema={"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"})
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": "{}"}, "json_schema must be a dict"),
        ({"json_schema": {}, "regex": "a"}, "cannot be used together"),
        ({"regex": "(a"}, "regex cannot be enforced \\(unclosed group"),
        ({"regex": r"(a)\1"}, "regex cannot be enforced \\(backreferences"),
        ({"regex": r"a[^\s\S]"}, "regex cannot be met"),
        ({"regex": "a" * 100_001}, "the limit is 100,000"),
        ({"tool_choice": "required"}, "no tool to call"),
        ({"tools": [tool()], "tool_choice": "sav"}, "names 'sav', which is not among the tools: save"),
        ({"tools": [tool()], "tool_choice": {"type": "any"}}, "tool_choice must be"),
        ({"tools": [tool(), tool(parameters={})], "tool_choice": "save"}, r"tools\[0\] and tools\[1\] differ"),
        ({"tools": [tool(parameters=False, strict=True)]}, "parameters must be a JSON schema"),
        ({"tools": [tool(parameters={"type": "array"}, strict=True)]}, "arguments are an object, not 'array'"),
        ({"tools": [tool(parameters={"type": []}, strict=True)]}, "arguments are an object"),
        ({"json_schema": False}, "json_schema must be a dict"),
        ({"tools": [tool()], "tool_choice": ""}, "names ''"),
        ({"tools": [tool()], "tool_choice": {}}, "tool_choice must be"),
        ({"tools": [tool("a b")], "tool_choice": "required"}, r"tools\[0\] is named 'a b'"),
        ({"tools": [tool(parameters=inside({"not": {}}), strict=True)]}, r"tools\[0\] \(save\) is strict: not at"),
    ],
)
def test_other_refusals(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        guide_for(**options)
