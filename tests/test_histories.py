"""Histories and tools' schemas as clients really send them, through templates with the published ones' faults."""

import enum
import json
import re
from functools import cache
from random import Random
from typing import Literal

import pytest
from PIL import Image
from pydantic import BaseModel, Field

from mlx_dgemma.text import template as templating
from mlx_dgemma.text.history import normalize
from mlx_dgemma.text.messages import read_conversation, unescape
from mlx_dgemma.text.prompt import build_prompt
from mlx_dgemma.text.tokenizer import Tokenizer
from mlx_dgemma.text.tool_calls import QUOTE, parse_call

from .checkpoints import TEMPLATE, needs_shared
from .templates import TEMPLATES, source_of

USER = {"role": "user", "content": "Hi"}
START = "<bos><|turn>user\nHi<turn|>\n<|turn>model\n"
CALL, RESULT = "<|tool_call>call:note{}<tool_call|>", "<|tool_response>response:note{value:§ok§}<tool_response|>"
NEXT_QUESTION = "<turn|>\n<|turn>user\nHi<turn|>\n<|turn>model\n"


@cache
def template_named(name):
    return templating.Template(source_of(name), name)


def shown(rendered):
    """§ stands for the quote marker."""
    return unescape(rendered.replace('<|"|>', "§"))


def prompt(name, messages, tools=None, thinking=False):
    return shown(template_named(name).render(normalize(read_conversation(messages, tools)), thinking, True))


def verbatim(name, messages, tools=None, thinking=False):
    try:
        return shown(template_named(name).render_verbatim(read_conversation(messages, tools), thinking, True))
    except ValueError:
        return "refused"


def assistant(content=None, *calls, **more):
    return {"role": "assistant", "content": content, "tool_calls": list(calls), **more}


def call(id="1", name="note", **arguments):
    return {"id": id, "function": {"name": name, "arguments": arguments}}


def result(content="ok", id="1", **more):
    return {"role": "tool", "tool_call_id": id, "content": content, **more}


HISTORIES = {
    "text and a call": ([assistant("Saving.", call()), result()], f"Saving.{CALL}{RESULT}"),
    "a question after a result": ([assistant(None, call()), result(), USER], CALL + RESULT + NEXT_QUESTION),
    "two replies in a row": ([assistant("a"), assistant("b"), USER], "ab" + NEXT_QUESTION),
    "two rounds": ([assistant(None, call()), result()] * 2, (CALL + RESULT) * 2),
    "a call that was never answered": ([assistant(None, call()), USER], CALL + NEXT_QUESTION),
    "a last call without its result": ([assistant(None, call())], CALL + "<turn|>\n<|turn>model\n"),
    "a message for each call": (
        [assistant(None, call()), assistant(None, call("2")), result(), result(id="2")],
        CALL * 2 + RESULT * 2,
    ),
    "null": (
        [assistant(None, call(a=None, b=[None, "[None]"], **{"c[None]": 1})), result()],
        "<|tool_call>call:note{a:null,b:[null,§[None]§],c[None]:1}<tool_call|>" + RESULT,
    ),
    "a key that needs quotes": (
        [assistant(None, call(**{"xml:lang": 1})), result()],
        "<|tool_call>call:note{§xml:lang§:1}<tool_call|>" + RESULT,
    ),
    "no ids": (
        [assistant(None, call(None), call(None, "other")), result(id=None), result(id=None)],
        CALL + CALL.replace("note", "other") + RESULT + RESULT.replace("note", "other"),
    ),
    "results in the order in which they came": (
        [assistant(None, call(), call("2")), result("late", "2"), result()],
        CALL * 2 + RESULT + RESULT.replace("ok", "late"),
    ),
    "a result that is data": (
        [assistant(None, call()), result({"n": 2})],
        CALL + "<|tool_response>response:note{n:2}<tool_response|>",
    ),
    "Gemma's own form": (
        [assistant("Done.", call(), tool_responses=[{"name": "note", "response": "ok"}])],
        f"{CALL}{RESULT}Done.<turn|>\n<|turn>model\n",
    ),
    "a later developer's message": (
        [assistant("a"), {"role": "developer", "content": "b"}],
        "a<turn|>\n<|turn>system\nb<turn|>\n<|turn>model\n",
    ),
}


@pytest.mark.parametrize("case", HISTORIES)
@pytest.mark.parametrize("name", TEMPLATES)
def test_histories_that_a_template_gets_wrong(name, case):
    messages, expected = HISTORIES[case]
    assert prompt(name, [USER, *messages]) == START + expected
    assert any(verbatim(each, [USER, *messages]) != START + expected for each in ("newer", "older"))


def random_history(random, length):
    """Messages, and what a prompt for them must hold, in order. Each text is a word of its own."""
    messages, expected, words = [], [], (f"w{number}." for number in range(10**6))
    while len(messages) < length:
        role = random.choice(["user", "user", "assistant", "assistant", "assistant", "system", "developer"])
        speaker = {"assistant": "model", "developer": "system"}.get(role, role)
        text = random.choice([next(words), next(words), ""])
        content = random.choice([text, f" {text}\n", [{"type": "text", "text": text}]])
        message = {"role": role, "content": content, random.choice(["reasoning", "other"]): "Hm"}
        messages.append(message)
        expected += [(speaker, text)] if text else []
        if role != "assistant" or random.random() < 0.3:
            continue
        with_ids, count = random.random() < 0.7, random.randint(1, 3)
        values = [None, True, 1.5, "None", "a,b:{", [None, {"k": "<turn|>"}], {}]
        keys = ["a", "max-age", "first name", "a:b", "", "x=1"]
        calls = [
            call(f"{len(messages)}-{index}" if with_ids else None, random.choice(["f", "g.h"]))
            for index in range(count)
        ]
        for each in calls:
            each["function"]["arguments"] = {key: random.choice(values) for key in random.sample(keys, 2)}
            expected.append(("call", each["function"]["name"], each["function"]["arguments"]))
        message["tool_calls"] = calls
        results = []
        for each in calls[: random.choice([0, 1, 3, 3, 3])]:
            word = next(words)
            content = random.choice([word, {"value": word}, [{"type": "text", "text": word}, {"type": "image"}]])
            results.append(result(content, each["id"]))
            expected.append(("result", each["function"]["name"], word))
        if with_ids and len({each["function"]["name"] for each in calls}) == 1:
            random.shuffle(results)
        if results and not with_ids and "tool_calls" in messages[-2:][0] and len(messages) > 1:
            messages.insert(-1, assistant())  # or they would answer the earlier message's calls
        messages += results
    return messages, expected


TEXT = "[^<§]*"
NOTATION = r"[\w.]+\{(?:[^<§]|§[^§]*§)*\}"
MODEL = (
    rf"(?:[^<§]|<\|channel>thought\n{TEXT}\n<channel\|>|<\|tool_call>call:{NOTATION}<tool_call\|>"
    rf"(?:<\|tool_response>response:{NOTATION}<tool_response\|>(?:<\|image\|>)*)*)*+"
)
WELL_FORMED = re.compile(
    rf"<bos>(?:<\|turn>(?:(?:system\n(?:<\|think\|>\n)?|user\n){TEXT}|model\n{MODEL})<turn\|>\n)*+"
    rf"<\|turn>model\n(?:{MODEL}(?:(?<=<tool_response\|>)|(?<=<\|image\|>))(?:<\|channel>thought\n)?)?"
)
EVENT = re.compile(rf"<\|turn>(\w+)|<\|tool_call>(call:{NOTATION})|response:([\w.]+)\{{.*?(w\d+\.)|(w\d+\.)|(Hm)")


def contents(text):
    """What a prompt holds, or None if it is not well formed."""
    if not WELL_FORMED.fullmatch(text) or re.search(r"[:\[]None", text):
        return None
    found, speaker = [], None
    for turn, called, answered, answer, word, thought in EVENT.findall(text):
        speaker = turn or speaker
        if called:
            found.append(("call", *(parse_call(called.replace("§", QUOTE), closed=False) or ())))
        elif answered or word:
            found.append(("result", answered, answer) if answered else (speaker, word))
        elif thought and speaker != "model":
            return None
    return found


@pytest.mark.parametrize("name", TEMPLATES)
def test_any_history_is_well_formed_and_one_that_was_so_is_unchanged(name):
    unchanged = 0
    for seed in range(150):
        messages, expected = random_history(Random(seed), 1 + seed % 6)
        ours, theirs = (each(name, messages, thinking=seed % 4 < 2) for each in (prompt, verbatim))
        assert contents(ours) == expected, (seed, ours)
        if contents(theirs) == expected:
            assert ours == theirs, seed
            unchanged += 1
    assert 20 < unchanged < 130


@pytest.mark.parametrize("name", TEMPLATES)
def test_in_pieces_the_text_is_the_same(name, monkeypatch):
    tools = [{"function": {"name": "f"}}]
    assert template_named(name)._renders_in_pieces
    for seed in range(25):
        messages, texts = random_history(Random(seed), 12)[0], set()
        for size in (1000, 1 + seed % 5):
            monkeypatch.setattr(templating, "PIECE_MESSAGES", size)
            texts.add(prompt(name, messages, tools, thinking=bool(seed % 2)))
        assert len(texts) == 1, seed


def test_the_template_sees_few_messages_at_a_time(monkeypatch):
    template, sizes = template_named("older"), []
    assert template._renders_in_pieces
    render = template.render_verbatim
    monkeypatch.setattr(template, "render_verbatim", lambda *given: sizes.append(given[0].messages) or render(*given))
    prompt("older", [USER, *[assistant("a", call()), result()] * 100])
    assert max(map(len, sizes)) <= templating.PIECE_MESSAGES + 3
    with pytest.raises(ValueError, match="513 tool calls or results in a row, and the limit is 512"):
        prompt("older", [USER, assistant(None, *[call()] * 513), result()])


def test_a_template_of_another_kind_is_rendered_whole_and_left_alone():
    numbering = "{% for each in messages %}{{ loop.index }}. {{ each.content }} None\n{% endfor %}"
    conversation = read_conversation([USER, assistant("a", call()), result(), assistant("b")] * 5)
    for source in (numbering, TEMPLATE):
        template = templating.Template(source, "test")
        assert template.render(normalize(conversation), False, True) == template.render_verbatim(
            conversation, False, True
        )


def test_images_move_with_their_results(pair):
    tokenizer = Tokenizer(pair.folder, 512)
    tokenizer.chat_template = source_of("older")
    wide, tall, part = Image.new("RGB", (40, 10)), Image.new("RGB", (10, 40)), [{"type": "image"}]
    messages = [USER, assistant(None, call(), call("2")), result(part, "2"), result(part)]
    first, second = build_prompt(pair.model.config, tokenizer, messages, images=[wide, tall]).images
    assert first.patches.levels.shape[0] > second.patches.levels.shape[0]


def test_a_results_image_is_placed_under_a_template_that_knows_only_text(pair):
    parts = [{"type": "text", "text": "Seen."}, {"type": "image", "image": Image.new("RGB", (40, 10))}]
    built = build_prompt(pair.model.config, pair.tokenizer, [USER, assistant(None, call()), result(parts)])
    assert pair.tokenizer.decode(built.tokens[: built.images[0].start]).endswith("Seen.<|image>")


def tool(parameters, **more):
    return [{"type": "function", "function": {"name": "f", "description": "Does.", "parameters": parameters, **more}}]


def with_field(field):
    return tool({"type": "object", "properties": {"p": field}, "$defs": DEFINITIONS})


PLACE = {"type": "object", "title": "Place", "properties": {"city": {"type": "string"}}, "required": ["city"]}
DEFINITIONS = {"Place": PLACE, "List<a/b>": {"enum": ["c", "f"]}}
AS_PLACE = "properties:{city:{type:§STRING§}},required:[§city§],type:§OBJECT§"
FIELDS = [
    ({"$ref": "#/$defs/Place"}, AS_PLACE),
    ({"allOf": [{"$ref": "#/$defs/Place"}], "description": "Where."}, f"description:§Where.§,{AS_PLACE}"),
    ({"oneOf": [{"$ref": "#/$defs/Place"}, {"type": "null"}], "default": None}, f"nullable:true,{AS_PLACE}"),
    (
        {"anyOf": [{"$ref": "#/$defs/List%3Ca~1b%3E"}, {"type": "null"}]},
        "enum:[§c§,§f§],nullable:true,type:§STRING§",
    ),
    ({"anyOf": [{"const": "a"}, {"enum": ["b"], "type": "string"}]}, "enum:[§a§,§b§],type:§STRING§"),
    ({"type": ["integer", "null"]}, "nullable:true,type:§INTEGER§"),
    ({"anyOf": [{"type": "string"}, {"type": "number"}]}, "type:§STRING OR NUMBER§"),
    (
        {"anyOf": [{"type": "string"}, {"type": "array", "items": {"title": "T", "type": "string"}}]},
        'description:§(anyOf: [{"type": "string"}, {"type": "array", "items": {"type": "string"}}])§,'
        "type:§STRING OR ARRAY§",
    ),
    ({"type": "object", "additionalProperties": True}, "properties:{},type:§OBJECT§"),
    ({"type": "object", "title": "Extra"}, "properties:{},type:§OBJECT§"),
    (
        {"type": "object", "additionalProperties": {"type": "integer"}},
        'description:§(additionalProperties: {"type": "integer"})§,properties:{},type:§OBJECT§',
    ),
    (
        {"type": "integer", "description": "Days.", "enum": [1, 7], "default": 1},
        "description:§Days. (enum: [1, 7], default: 1)§,type:§INTEGER§",
    ),
    (
        {"type": "array", "items": {"$ref": "#/$defs/Place"}},
        "items:{properties:{city:{type:§STRING§}},required:[§city§],title:§Place§,type:§OBJECT§},type:§ARRAY§",
    ),
    (
        {"allOf": [PLACE, {"properties": {"n": {"type": "integer"}}, "required": ["n"]}]},
        "properties:{city:{type:§STRING§},n:{type:§INTEGER§}},required:[§city§,§n§],type:§OBJECT§",
    ),
    (
        {"properties": {"$ref": "string", "a:b": True, "no": False}},
        "properties:{$ref:{type:§STRING§},§a:b§:{type:§ANY§}},type:§OBJECT§",
    ),
]


@pytest.mark.parametrize("name", TEMPLATES)
def test_what_a_schema_says_reaches_the_prompt(name):
    for field, expected in FIELDS:
        whole = f"{{description:§Does.§,parameters:{{properties:{{p:{{{expected}}}}},type:§OBJECT§}}}}<tool|>"
        assert whole in prompt(name, [USER], with_field(field))
        assert whole not in verbatim(name, [USER], with_field(field))
        assert not normalize(read_conversation([USER], with_field(field))).notices


PLAIN_FIELDS = [
    {"type": "string", "title": "P", "description": "A <b>.", "enum": ["a", "b"], "nullable": True},
    PLACE | {"additionalProperties": False},
    {"type": "OBJECT", "city": {"type": "string"}},
    {"type": "array", "items": {"type": ["integer", "null"], "minimum": 1, "anyOf": [{"multipleOf": 2}]}},
    {"type": "array", "items": PLACE},
]


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_schema_that_was_printed_whole_is_unchanged(name):
    for tools in [*map(with_field, PLAIN_FIELDS), tool({}), tool({"type": "object"}), tool(None)]:
        assert prompt(name, [USER], tools) == verbatim(name, [USER], tools)


class Size(enum.Enum):
    SMALL = "small"
    LARGE = "large"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(le=9)


class Box(BaseModel):
    """Holds things."""

    size: Size | None = Field(None, description="How big.")
    inside: "list[Box]"
    pet: Cat | dict[str, float]


def test_a_recursive_model_is_written_out_once_and_reported(pair):
    tools = tool(Box.model_json_schema())
    text = prompt("older", [USER], tools)
    for words in ("Does. Holds things.", "§How big.§,enum:[§small§,§large§]", '"maximum": 9', "same form as the Box"):
        assert words in text
    notice = "In the prompt for the tool f, $ref #/$defs/Box holds itself, and is written out only once."
    assert build_prompt(pair.model.config, pair.tokenizer, [USER], tools=tools).notices == (notice,)
    with pytest.warns(UserWarning, match="holds itself"):
        pair.tokenizer.apply_chat_template([USER], tools=tools)


def test_what_cannot_be_written_is_reported():
    doubling = {str(n): {"properties": {key: {"$ref": f"#/$defs/{n + 1}"} for key in "ab"}} for n in range(40)}
    doubling["0"]["description"] = doubling["9"]["description"] = "long" * 9000
    for tools, words in [
        (with_field({"$ref": "other.json#/$defs/Place"}), "other.json#/$defs/Place is left out"),
        (with_field({"$ref": "#/$defs/Absent"}), "points to nothing"),
        (tool({"$ref": "#/$defs/0", "$defs": doubling}), "500,000 characters"),
        (tool({}, response={"type": "string", "enum": ["a"]}), "response schema"),
    ]:
        conversation = normalize(read_conversation([USER], tools))
        assert words in "".join(conversation.notices) and len(json.dumps(conversation.tools)) < 600_000


def random_schema(random, depth):
    """Keywords of any kind together, and now and then with a value of the wrong type."""
    if depth > 2 or random.random() < 0.1:
        return random.choice([True, {}, {"type": "string"}, {"type": "null"}, "words", None, 3])

    def inner():
        return random_schema(random, depth + 1)

    makers = {
        "type": lambda: random.choice(["object", "object", "array", "string", ["string", "null"], []]),
        "$ref": lambda: random.choice(["#", "#/$defs/Place", "#/properties/p", "#/nowhere"]),
        "properties": lambda: {random.choice(["p", "type", "items", "a,b"]): inner() for _ in range(2)},
        **dict.fromkeys(("items", "additionalProperties"), inner),
        **dict.fromkeys(("anyOf", "oneOf", "allOf"), lambda: [inner() for _ in range(random.randint(0, 2))]),
        **dict.fromkeys(("enum", "required"), lambda: random.choice([["p"], [], ["p", "q"]])),
        **dict.fromkeys(("description", "const", "default"), lambda: random.choice(["a<tool|>", None, 1])),
    }
    keys = ["type", *random.sample(sorted(makers), 3)][random.randint(0, 1) :]
    return {key: makers[key]() if random.random() < 0.93 else random.choice([True, 7, "x", None]) for key in keys}


@pytest.mark.parametrize("name", TEMPLATES)
def test_any_schema_gives_a_declaration_in_the_notation(name):
    for seed in range(150):
        tools = tool({"$defs": DEFINITIONS, "properties": {"p": random_schema(Random(seed), 0)}})
        rendered = template_named(name).render(normalize(read_conversation([USER], tools)), False, True)
        declaration = rendered.partition("<|tool>declaration:")[2].partition("<tool|>")[0]
        assert parse_call("call:" + declaration.replace('<|"|>', QUOTE), closed=False), (seed, shown(declaration))


@needs_shared
@pytest.mark.parametrize("name", ["newer", "older"])
def test_our_templates_write_what_the_published_ones_do(name):
    cases = [(random_history(Random(seed), 1 + seed % 6)[0], None, seed % 4 < 2) for seed in range(150)]
    cases += [([USER], with_field(field), False) for field in [*PLAIN_FIELDS, *(field for field, _ in FIELDS)]]
    cases += [([USER, *messages], None, True) for messages, _ in HISTORIES.values()]
    for case in cases:
        assert verbatim(name, *case) == verbatim(f"published {name}", *case)
