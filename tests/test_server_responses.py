"""OpenAI's Responses API, through the official client, which validates every event."""

import json
from itertools import groupby

import openai
import pytest

from .test_server import WEATHER, data_url

TOOL = {"type": "function", **WEATHER["function"], "strict": False}
MIXED = (
    'SAY <|channel>thought\nlook\n<channel|>A<|tool_call>call:weather{city:<|"|>Köln<|"|>}<tool_call|>B'
    "<|tool_call>call:weather{days:2}<tool_call|><|tool_response> END"
)


def streamed(server, given, **options):
    """The last event's response, once the deltas are seen to add up to it."""
    events = list(server.strict_client.responses.create(model="any", input=given, stream=True, **options))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = events[-1].response
    assert events[-1].type == f"response.{response.status}"
    assert [event.item for event in events if event.type == "response.output_item.done"] == response.output
    for index, item in enumerate(response.output):
        deltas = [event for event in events if event.type.endswith(".delta") and event.output_index == index]
        assert {event.item_id for event in deltas} == {item.id}
        assert "".join(event.delta for event in deltas) == text_of(item)
    return response


def text_of(item):
    return item.content[0].text if hasattr(item, "content") else getattr(item, "arguments", None) or item.input


@pytest.fixture(params=["whole", "streamed"])
def respond(request, server):
    if request.param == "streamed":
        return lambda given, **options: streamed(server, given, **options)
    return lambda given, **options: server.strict_client.responses.create(model="any", input=given, **options)


def test_a_tool_loop_keeps_the_order_of_thoughts_text_and_calls(respond):
    first = respond(MIXED, tools=[TOOL], reasoning={"effort": "low"})
    assert [(item.type, text_of(item)) for item in first.output] == [
        ("reasoning", "look"),
        ("message", "A"),
        ("function_call", '{"city": "Köln"}'),
        ("message", "B"),
        ("function_call", '{"days": 2}'),
    ]
    assert first.status == "completed" and 4 <= first.usage.output_tokens_details.reasoning_tokens < 20
    calls = [item for item in first.output if item.type == "function_call"]
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "SAY <channel|>Snow. END"} for call in calls
    ]
    history = [{"role": "user", "content": MIXED}, *first.output, *results]
    second = respond(history, tools=[TOOL], reasoning={"effort": "low"})
    assert second.output_text == "Snow." and second.usage.input_tokens_details.cached_tokens > 100


def test_the_order_of_events(server):
    with server.strict_client.responses.stream(model="any", input="SAY abcdefghijklmnopqrstuvwxyz END") as stream:
        kinds = [kind.removeprefix("response.") for kind, _ in groupby(event.type for event in stream)]
        assert stream.get_final_response().output_text == "abcdefghijklmnopqrstuvwxyz"
    opening, closing = ["output_item.added", "content_part.added"], ["content_part.done", "output_item.done"]
    assert kinds == ["created", "in_progress", *opening, "output_text.delta", "output_text.done", *closing, "completed"]


def test_the_prompt_is_that_of_the_same_chat(server):
    image = {"type": "input_image", "image_url": data_url(), "detail": "auto"}
    texts = [{"type": "input_text", "text": text} for text in ("a", "b")]
    items = [
        {"role": "user", "content": [image, *texts]},
        {"type": "reasoning", "id": "rs_1", "summary": [], "content": [{"type": "reasoning_text", "text": "hm"}]},
        {"type": "function_call", "call_id": "1", "name": "weather", "arguments": '{"days": 2}'},
        {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_text", "text": "rain"}]},
    ]
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"days": 2}'}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {
            "role": "user",
            "content": [{"type": "image_url", "image_url": data_url()}, {"type": "text", "text": "a\n\nb"}],
        },
        {"role": "assistant", "reasoning_content": "hm", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "rain"},
    ]
    chat = server.chat(messages, tools=[WEATHER], reasoning_effort="low", max_tokens=1)
    asked = {
        "model": "any",
        "input": items,
        "instructions": "Be brief.",
        "tools": [TOOL],
        "reasoning": {"effort": "low"},
    }
    usage = server.strict_client.responses.create(**asked, max_output_tokens=1).usage
    assert usage.input_tokens_details.cached_tokens == usage.input_tokens == chat.usage.prompt_tokens
    assert server.strict_client.responses.input_tokens.count(**asked).input_tokens == usage.input_tokens


def test_a_reply_that_is_cut_is_incomplete(respond):
    response = respond("SAY abcdef END", max_output_tokens=3)
    assert (response.output_text, response.status, response.output[0].status) == ("abc", "incomplete", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"


def test_custom_tools_and_namespaces(respond):
    tools = [
        {"type": "custom", "name": "patch"},
        {"type": "namespace", "name": "sky", "description": "", "tools": [TOOL]},
    ]
    said = 'SAY <|tool_call>call:patch{input:<|"|>+a<|"|>}<tool_call|><|tool_call>call:sky.weather{}<tool_call|> END'
    patch, weather = respond(said, tools=tools).output
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", "+a")
    assert (weather.namespace, weather.name, json.loads(weather.arguments)) == ("sky", "weather", {})
    results = [
        {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "done"},
        {"type": "function_call_output", "call_id": weather.call_id, "output": "SAY ok END"},
    ]
    assert respond([{"role": "user", "content": "Go."}, patch, weather, *results], tools=tools).output_text == "ok"


def test_a_failure_ends_the_stream_with_an_error(server):
    with pytest.raises(openai.APIError, match="NaN"):
        streamed(server, "FAIL")
    events = server.http.post("/v1/responses", json={"input": "FAIL", "stream": True}).text
    assert "event: response.failed\n" in events.split("\n\n")[-2]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"previous_response_id": "resp_1"}, "stores nothing. Send the whole conversation"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "stores nothing"),
        ({"input": [{"type": "function_call", "call_id": "5"}]}, r"input\[0\].name: Field required"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, r"input\[0\].content\[0\]: .*input_file"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "a.png"}]}]}, "reads no file"),
        ({"tools": [{"type": "web_search"}]}, "runs no tool itself"),
        ({"tools": [WEATHER]}, "needs a name"),
        ({"max_output_tokens": 0}, "max_output_tokens must be"),
        ({"text": {"format": {"schema": {"$ref": "other.json"}}}}, "text.format: "),
        ({"top_logprobs": 2}, "/v1/chat/completions"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_400_says_what_to_do(server, changes, words):
    with pytest.raises(openai.BadRequestError, match=words):
        server.client.responses.create(model="any", input="hi", stream=True, extra_body=changes)
