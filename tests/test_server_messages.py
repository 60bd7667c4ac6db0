"""Anthropic's Messages API, through the official client, which validates every event."""

from itertools import groupby

import anthropic
import pytest

from .test_server import data_url
from .test_server_responses import MIXED

TOOL = {"name": "weather", "input_schema": {"type": "object", "properties": {}}}
THINKING = {"type": "enabled", "budget_tokens": 1024}
HELLO = {"model": "any", "max_tokens": 500, "messages": [{"role": "user", "content": "SAY Hello END"}]}


@pytest.fixture(params=["whole", "streamed"])
def send(request, server):
    def send(content, **options):
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        asked = HELLO | {"messages": messages} | options
        if request.param == "whole":
            return server.anthropic.messages.create(**asked)
        with server.anthropic.messages.stream(**asked) as stream:
            return stream.get_final_message()

    return send


def test_a_tool_loop_keeps_the_order_of_thoughts_text_and_calls(send):
    first = send(MIXED, tools=[TOOL], thinking=THINKING)
    thought, before, one, between, two = first.content
    assert (thought.thinking, before.text, between.text, first.stop_reason) == ("look", "A", "B", "tool_use")
    assert (one.input, two.input) == ({"city": "Köln"}, {"days": 2}) and thought.signature
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": "SAY <channel|>Snow. END"} for call in (one, two)
    ]
    history = [{"role": "user", "content": MIXED}, first.to_param(), {"role": "user", "content": results}]
    second = send(history, tools=[TOOL], thinking=THINKING)
    assert (second.content[0].text, second.stop_reason) == ("Snow.", "end_turn")
    assert second.usage.cache_read_input_tokens > 100


def test_the_order_of_events(server):
    events = server.anthropic.messages.create(**HELLO, stream=True)
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    kinds = [kind for kind, _ in groupby(event.type for event in events)]
    assert kinds == ["message_start", *block, "message_delta", "message_stop"]


@pytest.mark.parametrize(
    ("options", "ending"),
    [
        ({"stop_sequences": ["z", "cd"]}, ("ab", "stop_sequence", "cd")),
        ({"max_tokens": 3}, ("abc", "max_tokens", None)),
        ({}, ("abcdef", "end_turn", None)),
    ],
)
def test_how_a_reply_ends(send, options, ending):
    message = send("SAY abcdef END", **options)
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ending


def test_the_prompt_is_that_of_the_same_chat(server):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data_url().split(",")[1]}}
    result = {"type": "tool_result", "tool_use_id": "1", "is_error": True, "content": "no sky"}
    document = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Notes"}}
    turns = [
        {"role": "user", "content": [image]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "weather", "input": {"days": 2}}]},
        {"role": "user", "content": [result, document, {"type": "text", "text": "Why?"}]},
    ]
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1;", "Be", "brief.")]
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"days": 2}'}}
    messages = [
        {"role": "system", "content": "Be\n\nbrief."},
        {"role": "user", "content": [{"type": "image_url", "image_url": data_url()}]},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Error:\n\nno sky"},
        {"role": "user", "content": "Notes\n\nWhy?"},
    ]
    length = server.chat(messages, max_tokens=1).usage.prompt_tokens
    asked = {"model": "any", "messages": turns, "system": system}
    usage = server.anthropic.messages.create(**asked, max_tokens=1).usage
    assert (usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens) == (0, length, 1)
    assert server.anthropic.messages.count_tokens(**asked).input_tokens == length


def test_a_last_assistant_message_is_continued(server):
    def length(*more):
        return server.anthropic.messages.count_tokens(model="any", messages=[*HELLO["messages"], *more]).input_tokens

    assert length({"role": "assistant", "content": "xyz"}) == length({"role": "assistant", "content": "x"}) + 2
    messages = [*HELLO["messages"], {"role": "assistant", "content": "xyz"}]
    continued = server.chat(messages, extra_body={"continue_final_message": True, "add_generation_prompt": False})
    assert continued.usage.prompt_tokens == length(messages[-1]) < server.chat(messages).usage.prompt_tokens


def test_the_one_model(server, pair):
    assert [card.id for card in server.anthropic.models.list()] == [pair.folder.name]


def test_a_failure_has_anthropics_shape(send):
    with pytest.raises(anthropic.APIStatusError, match="NaN") as failure:
        send("FAIL")
    assert failure.value.body["error"]["type"] == "api_error"


def user(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (user({"type": "text", "text": "x" * 5000}), "prompt is too long"),
        (user({"type": "text"}), r"messages\[0\].content\[0\].text: Field required"),
        (user({"type": "image", "source": {"type": "url", "url": "a.png"}}), "fetches no URL"),
        (user({"type": "document", "source": {"type": "base64", "data": ""}}), "document's text"),
        (user({"type": "thinking", "thinking": "hm"}), "belongs in an assistant's"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "Anthropic's own"),
        ({"stop_sequences": ["a"] * 65}, "at most 64"),
    ],
    ids=lambda value: value if isinstance(value, str) and "'" not in value else "",
)
def test_a_400_says_what_to_do(server, changes, words):
    with pytest.raises(anthropic.BadRequestError, match=words) as refusal:
        server.anthropic.messages.create(**HELLO, stream=True, extra_body=changes)
    assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == ("error", "invalid_request_error")


def test_tokens_are_counted_past_the_context(server):
    def count(length):
        messages = [{"role": "user", "content": "x" * length}]
        return server.anthropic.messages.count_tokens(model="any", messages=messages).input_tokens

    assert count(50_000) == count(1) + 49_999


def test_a_reply_that_fills_the_context_says_so(server):
    messages = [{"role": "user", "content": "x" * 4000 + f" SAY {'y' * 60} END"}]
    message = server.anthropic.messages.create(**HELLO | {"messages": messages})
    assert message.stop_reason == "model_context_window_exceeded" and 0 < message.usage.output_tokens < 60
