"""Whatever history an agent sends gives a prompt. These go from a body's bytes to its prompt, without HTTP."""

import base64
import json
import sys
from dataclasses import replace
from typing import NamedTuple

import pytest

from mlx_dgemma import SamplerConfig
from mlx_dgemma.server.errors import ApiError
from mlx_dgemma.server.protocols import ROUTES
from mlx_dgemma.server.settings import Served, Settings
from mlx_dgemma.server.upload import Upload
from mlx_dgemma.text.history import normalize
from mlx_dgemma.text.messages import read_conversation

from .pdfs import pdf_of
from .sdk_values import Values, fields_of, items_of
from .test_histories import shown, template_named
from .test_server import data_url

CHAT, RESPONSES, MESSAGES, OLLAMA = "/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat"
USER = {"role": "user", "content": "Hi"}
SETTINGS = Settings(
    model_name="any",
    host="127.0.0.1",
    api_key=None,
    allowed_hosts=(),
    allowed_origins=(),
    batch_size=1,
    max_queue=1,
    max_queue_bytes=10**9,
    max_tokens=None,
    think=False,
    decoding="diffusion",
    causal_options={},
    sampler=SamplerConfig(),
)


class Read(NamedTuple):
    prompt: str
    ignored: list
    images: int
    messages: list
    options: dict


@pytest.fixture(scope="module")
def read(pair):
    def read(path, items, rendering="newer", config=pair.model.config, settings=SETTINGS, **fields):
        (protocol,) = (route for route in ROUTES if route.path == path)
        upload = Upload({"content-type": "application/json"})
        upload.add(json.dumps({"input" if path == RESPONSES else "messages": items} | fields).encode())
        request = protocol.read(upload.parse(protocol.body), Served(pair.model, pair.tokenizer, settings))
        for picture in request.pictures:
            picture.decode(config, None)
        (messages,), options = request.prompts, request.options
        continues = bool(options.get("continue_final_message"))
        conversation = normalize(read_conversation(messages, options.get("tools"), continues))
        prompt = template_named(rendering).render(conversation, False, True)
        assert prompt.count("<|image|>") == len(conversation.images)
        return Read(shown(prompt), request.all_ignored, len(conversation.images), messages, options)

    return read


def item_types(path):
    from anthropic.types.message_create_params import MessageCreateParamsBase
    from openai.types.chat.completion_create_params import CompletionCreateParamsBase
    from openai.types.responses.response_create_params import ResponseCreateParamsBase

    if path == RESPONSES:
        return items_of(fields_of(ResponseCreateParamsBase)["input"][0])
    return items_of(fields_of(CompletionCreateParamsBase if path == CHAT else MessageCreateParamsBase)["messages"][0])


# An output's call is found by its id, and has these itself.
NAMES_OF_A_CALL = [("function_call_output", "name"), ("function_call_output", "namespace")]
DEMANDS = ("item_reference", "compaction_trigger")


def is_reported(trail, ignored):
    """By its field's name, or as a part of an item that a note stands for."""
    names = {name.rpartition(".")[2] for name in ignored}
    return bool(names & {*trail} or ("image" in names and "image" in str(trail)))


@pytest.mark.parametrize(("path", "histories"), [(CHAT, 60), (RESPONSES, 150), (MESSAGES, 150)])
def test_all_that_the_sdks_types_allow_reaches_the_prompt_or_is_reported(read, path, histories):
    kinds, shown_words, reported_words = item_types(path), 0, 0
    for seed in range(histories):
        values = Values(seed)
        chosen = [kinds[seed % len(kinds)], *values.random.choices(kinds, k=seed % 4)]
        values.random.shuffle(chosen)
        items = [values.of(kind) for kind in chosen]
        got = read(path, [*items, USER], rendering=("newer", "older")[seed % 2])
        thoughts = "".join(message.get("reasoning_content", "") for message in got.messages)
        for word, trail in values.words.items():
            # The templates leave out the thoughts of earlier turns, as the model was trained.
            if word in got.prompt or word in thoughts:
                shown_words += 1
            elif trail[-1] not in ("signature", "fingerprint") and trail not in NAMES_OF_A_CALL:
                assert is_reported(trail, got.ignored), (seed, trail, got.ignored, items)
                reported_words += 1
        assert got.prompt.count("<|tool_call>") == got.prompt.count("<|tool_response>"), seed
        assert got.prompt.endswith("<|turn>user\nHi<turn|>\n<|turn>model\n"), seed
        last = [{}, *(item for item in items if item.get("type") != "additional_tools")][-1]
        if last.get("role", last.get("type")) not in ("user", None, *DEMANDS):
            read(path, [USER, *items])  # only a user's message at the end can be refused
    assert shown_words > reported_words > 0


def call(id="1", name="f", arguments="{}"):
    return {"type": "function_call", "call_id": id, "name": name, "arguments": arguments}


def output(content="ok", id="1", **more):
    return {"type": "function_call_output", "call_id": id, "output": content, **more}


def called(arguments="", name="f"):
    return f"<|tool_call>call:{name}{{{arguments}}}<tool_call|>"


def answered(value="ok", name="f"):
    return f"<|tool_response>response:{name}{{value:§{value}§}}<tool_response|>"


NO_RESULT = answered("[This call got no result.]")
LATE = "<turn|>\n<|turn>user\n[The result of an earlier call of f:]\n\nok<turn|>\n<|turn>model\n"
ROUNDS = {
    "a message between a call and its output": (
        [call(), {"role": "developer", "content": "Note"}, output()],
        f"{called()}{answered()}<turn|>\n<|turn>system\nNote <turn|>\n<|turn>model\n",
        [],
    ),
    "outputs in another order": (
        [call(), call("2"), output("b", "2"), output("a")],
        called() * 2 + answered("a") + answered("b"),
        [],
    ),
    "the same id in every round": (
        [call(), output("a"), call(), output("b")],
        called() + answered("a") + called() + answered("b"),
        [],
    ),
    "an interrupted call": (
        [call(), call("2"), output(id="2")],
        called() * 2 + NO_RESULT + answered(),
        ["input.call_without_result"],
    ),
    "a second output": (
        [call(), output("a"), output()],
        called() + answered("a") + LATE,
        ["input.result_without_call"],
    ),
    "an output whose call was compacted": (
        [{"role": "assistant", "content": "a"}, output(name="f")],
        "a" + LATE,
        ["input.result_without_call"],
    ),
    "arguments that were cut off": (
        [call(arguments='{"path": '), output()],
        called('arguments:§{"path": §') + answered(),
        ["input.arguments"],
    ),
    "arguments that are nested too deep": (
        [call(arguments=(deep := '{"a":' * 70 + "1" + "}" * 70)), output()],
        called(f"arguments:§{deep}§") + answered(),
        ["input.arguments"],
    ),
    "half a character": (
        [call(arguments='{"a": "\\ud83d"}'), output("cut \ud83d")],
        called("a:§\ufffd§") + answered("cut \ufffd"),
        [],
    ),
    "an output that is not whole": (
        [call(), output(status="incomplete")],
        called() + answered("Status: incomplete\n\nok"),
        [],
    ),
    "more calls in a row than a template takes": (
        [*(call(str(n)) for n in range(513)), *(output(id=str(n)) for n in range(513))],
        called() * 512 + answered() * 512 + called() + answered(),
        [],
    ),
    "a tool of OpenAI's own": (
        [{"type": "web_search_call", "id": "ws", "action": {"query": "sky"}, "status": "completed"}],
        called("action:{query:§sky§}", "web_search")
        + answered('[web_search_call: {"status": "completed"}]', "web_search"),
        ["input.web_search_call"],
    ),
}


@pytest.mark.parametrize("case", ROUNDS)
def test_calls_and_results(read, case):
    items, expected, ignored = ROUNDS[case]
    got = read(RESPONSES, [USER, *items])
    assert (got.prompt.partition("<|turn>model\n")[2], got.ignored) == (expected, ignored)


def with_result(*blocks, **more):
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]}
    result = {"type": "tool_result", "tool_use_id": "1", "content": list(blocks), **more}
    return [USER, use, {"role": "user", "content": [result]}]


def document(content):
    return {"type": "document", "source": {"type": "base64", "data": base64.b64encode(content).decode()}}


def image(data=None):
    return {"type": "image", "source": {"type": "base64", "data": data or data_url().partition(",")[2]}}


def text(words):
    return {"type": "text", "text": words}


def test_a_round_is_the_same_in_every_protocol(read):
    calls = [{"function": {"name": name, "arguments": {}}} for name in "fg"]
    results = [{"role": "tool", "tool_name": name, "content": name} for name in "gf"]
    ollama = read(OLLAMA, [USER, {"role": "assistant", "tool_calls": calls}, *results])
    responses = read(RESPONSES, [USER, call(), call("2", "g"), output("f"), output("g", "2")])
    assert ollama.prompt == responses.prompt and not ollama.ignored
    old = [
        {"role": "assistant", "function_call": calls[0]["function"]},
        {"role": "function", "name": "f", "content": "f"},
    ]
    assert read(CHAT, [USER, *old]).prompt == read(MESSAGES, with_result(text("f"))).prompt


def test_a_pdf_is_its_text_or_a_note(read, monkeypatch):
    got = read(MESSAGES, with_result(document(pdf_of("Page one", "Page two"))))
    assert got.prompt.endswith(answered("Page one\n\nPage two")) and not got.ignored
    scan, other = document(pdf_of("")), document(pdf_of("Other"))
    got = read(MESSAGES, with_result(scan))
    assert "may be a scan" in got.prompt and got.ignored == ["messages.document"]
    with pytest.raises(ApiError, match=r"messages\[0\].content\[0\]: .*may be a scan"):
        read(MESSAGES, [{"role": "user", "content": [scan]}])
    monkeypatch.setitem(sys.modules, "pypdf", None)
    got = read(MESSAGES, [{"role": "user", "content": [other]}])
    assert "'pdf' extra" in got.prompt and got.ignored == ["messages.document"]


def test_a_text_file_is_read_as_people_save_it(read):
    file = {
        "filename": "a.csv",
        "file_data": "data:text/csv;base64," + base64.b64encode(b"\xef\xbb\xbfa\r\nb").decode(),
    }
    assert "a.csv\n\na\nb<turn|>" in read(CHAT, [{"role": "user", "content": [{"type": "file", "file": file}]}]).prompt


def test_a_documents_blocks_and_context_and_a_failure_reach_the_prompt(read):
    blocks = {
        "type": "document",
        "context": "From 2020",
        "source": {"type": "content", "content": [text("a"), text("b")]},
    }
    assert read(MESSAGES, with_result(blocks, status="failed")).prompt.endswith(
        answered("Error:\n\nFrom 2020\n\na\n\nb")
    )


def test_texts_are_kept_apart(read):
    parts = [text("total: 12\n"), text("34 items")]
    assert "total: 12\n\n\n34 items" in read(CHAT, [{"role": "user", "content": parts}]).prompt
    assert answered("12\n\n34") in read(MESSAGES, with_result(text("12"), image(), text("34"))).prompt


def test_an_image_that_cannot_be_read_is_refused_only_in_the_new_turn(read, pair):
    broken = {"role": "user", "content": [image("AAAA")]}
    with pytest.raises(ApiError, match=r"messages\[0\].content\[0\]: .*not an image"):
        read(MESSAGES, [broken])
    text_only = replace(pair.model.config, vision=None)
    for got in (
        read(MESSAGES, [broken, USER]),
        read(MESSAGES, [*with_result(), broken]),
        read(MESSAGES, with_result(image()), config=text_only),
    ):
        assert "[image left out: " in got.prompt and (got.images, got.ignored) == (0, ["messages.image"])


def test_the_oldest_screenshots_give_way_many_at_a_time(read):
    turns = {count: read(MESSAGES, with_result(image()) * count) for count in (32, 33, 48, 49)}
    assert [got.images for got in turns.values()] == [32, 17, 32, 17]
    assert (turns[32].ignored, turns[33].ignored) == ([], ["messages.image"])
    assert turns[48].prompt.startswith(turns[33].prompt)
    assert turns[33].prompt.rindex("left out") < turns[33].prompt.index("<|image|>")
    many = read(
        MESSAGES,
        [*with_result(image()) * 3, {"role": "assistant", "content": "a"}, {**USER, "content": [image()] * 30}],
    )
    assert many.images == 30  # those of the new turn stay


def test_a_namespaces_description_and_tools_from_the_input_reach_the_prompt(read):
    namespace = {
        "type": "namespace",
        "name": "sky",
        "description": "Weather.",
        "tools": [{"type": "function", "name": "f"}],
    }
    added = {"type": "additional_tools", "role": "developer", "tools": [namespace]}
    got = read(RESPONSES, [USER], tools=[namespace])
    assert "`sky.`: Weather." in got.prompt and "declaration:sky.f" in got.prompt
    assert read(RESPONSES, [added, USER]).prompt == got.prompt


def test_a_strict_tool_that_cannot_be_enforced_is_relaxed_only_if_the_history_brought_it(read):
    tools = [{"type": "function", "name": "f", "strict": True, "parameters": {"properties": {"a": {"not": {}}}}}]
    tools.append({"type": "function", "name": "g", "strict": True, "parameters": {"type": "object"}})
    brought = read(RESPONSES, [{"type": "additional_tools", "tools": tools}, USER])
    assert [tool["function"].get("strict") for tool in brought.options["tools"]] == [None, True]
    assert brought.ignored == ["input.strict"]
    assert all(tool["function"]["strict"] for tool in read(RESPONSES, [USER], tools=tools).options["tools"])


def test_the_second_of_two_different_thoughts_is_reported(read):
    reply = {"role": "assistant", "content": "a", "reasoning": "b"}
    reports = [read(CHAT, [USER, reply | {"reasoning_content": each}, USER]).ignored for each in "bc"]
    assert reports == [[], ["messages.reasoning_content"]]


SCHEMA = {"type": "object", "properties": {"z": {"description": "The depth."}, "a": {}}}


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}),
        (CHAT, {"response_format": {"type": "json_object", "schema": SCHEMA}}),
        (CHAT, {"response_format": {"json_schema": {"schema": SCHEMA}}}),
        (CHAT, {"response_format": {"schema": SCHEMA}}),
        (RESPONSES, {"text": {"format": {"schema": SCHEMA}}}),
        (MESSAGES, {"output_config": {"format": {"schema": SCHEMA}}}),
        (MESSAGES, {"output_config": {"format": {}}, "output_format": {"schema": SCHEMA}}),
    ],
)
def test_a_formats_schema_applies_and_is_shown_to_the_model(read, path, fields):
    got = read(path, [USER], **fields)
    assert got.options["json_schema"] == SCHEMA
    assert '{"z": {"description": "The depth."}, "a": {}}' in got.prompt.partition("<|turn>user")[0]


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES, OLLAMA])
def test_a_schema_in_any_protocols_field_applies_or_is_refused(read, path):
    asked, refused = {"type": "json_schema", "schema": SCHEMA}, 0
    places = [{name: value} for name in ("text", "output_config") for value in (asked, {"format": asked})]
    places += [{name: SCHEMA} for name in ("format", "json_schema", "response_schema", "schema")]
    for fields in [*places, {"response_format": asked}, {"output_format": asked}]:
        try:
            assert read(path, [USER], **fields).options["json_schema"] == SCHEMA, fields
        except ApiError as error:
            assert ("as format" if path == OLLAMA else "Send json_schema") in error.message
            refused += 1
    assert 0 < refused < 10
    assert read(path, [USER], text={"format": {"type": "text"}}).options["json_schema"] is None


def test_an_empty_schema_applies(read):
    empty = {"type": "json_schema", "json_schema": {"schema": {}}}
    for path, fields in [(CHAT, {"json_schema": {}}), (CHAT, {"response_format": empty}), (OLLAMA, {"format": {}})]:
        assert read(path, [USER], **fields).options["json_schema"] == {}


def test_the_servers_fast_does_not_apply_to_a_template(read):
    fast = replace(SETTINGS, sampler=SamplerConfig(fast=True))
    assert read("/v1/infill", [USER], settings=fast, template=[{}]).options["sampler"] == SamplerConfig()
