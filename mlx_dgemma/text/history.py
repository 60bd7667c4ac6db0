"""Histories as clients send them, brought to the form that the chat templates expect."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, islice
from typing import Any

from . import markers
from .messages import Conversation, quote_keys
from .tool_schemas import declare_tools

Message = dict[str, Any]

# The templates search a round's calls for each of its results.
MAX_CALLS_IN_A_ROW = 512
# Set on a result whose content is JSON data, and not text or a list of parts.
IS_DATA = "is_data"
THOUGHT_KEYS = ("reasoning", "reasoning_content", "thinking")
_IMAGES = "\ud824"  # a message's own, while it may still move; no user's key is spelt so


def normalize(conversation: Conversation) -> Conversation:
    """What was well formed stays as it is."""
    images = iter(conversation.images)
    messages: list[Message] = []
    for index, message in enumerate(conversation.messages):
        messages += _expanded(f"messages[{index}]", message, messages[-1] if messages else {})
        messages[-1][_IMAGES] = list(islice(images, _count_images(message["content"])))
    messages = list(_with_named_results(messages))
    tools, notices = declare_tools(conversation.tools)
    in_order = [image for message in messages for image in message.pop(_IMAGES, ())]
    return replace(conversation, messages=messages, tools=tools, images=in_order, notices=notices)


def _count_images(content: Any) -> int:
    if isinstance(content, list):
        return sum(part["type"] == "image" for part in content)
    return content.count(markers.IMAGE) if isinstance(content, str) else 0


def _expanded(name: str, given: Message, previous: Message) -> list[Message]:
    """A copy. Gemma's own `tool_responses`, which stand between a message's calls and its text, become messages."""
    message = dict(given)
    if message["role"] == "developer":  # the templates know that name only in the first message
        message["role"] = "system"
    for key in THOUGHT_KEYS:
        if message["role"] != "assistant":
            message.pop(key, None)
        elif not isinstance(message.get(key) or "", str):
            raise TypeError(f"{name}[{key!r}] must be a string, not {type(message[key]).__name__}.")
    if "tool_calls" in message:
        message["tool_calls"] = [
            call | {"function": call["function"] | {"arguments": quote_keys(call["function"]["arguments"])}}
            for call in message["tool_calls"]
        ]
    if message["role"] == "tool":
        message[IS_DATA] = isinstance(message["content"], dict)
    elif not message["content"] and isinstance(message.get("refusal"), str):
        message["content"] = message["refusal"]
    if not (responses := message.pop("tool_responses", None)):
        return [message]
    if not isinstance(responses, list) or not all(isinstance(each, dict) and "response" in each for each in responses):
        raise ValueError(f"{name}['tool_responses'] must be a list of {{'name': ..., 'response': ...}}.")
    if "tool_calls" not in message and "tool_calls" not in previous:
        raise ValueError(f"{name} has 'tool_responses', so it or the message before it must have 'tool_calls'.")
    calls = [message | {"content": ""}] if "tool_calls" in message else []
    results = [
        {"role": "tool", "name": each.get("name"), "content": data, IS_DATA: not isinstance(data, str)}
        for each in responses
        for data in [each["response"]]
    ]
    text = {"role": message["role"], "content": message["content"], IS_DATA: isinstance(message["content"], dict)}
    text["weight"] = message.get("weight", 1)  # for training
    return [*calls, *results, *([text] if text["content"] else [])]


def _with_named_results(messages: list[Message]) -> Iterator[Message]:
    calls: list[Message] = []  # since the last result, or the last message without any
    names: dict[str, str] = {}  # of the earlier rounds' calls, by id
    for is_result, run in groupby(messages, key=lambda message: message["role"] == "tool"):
        if is_result:
            yield from _answers(calls, list(run), names)
            names |= {str(call["id"]): call["function"]["name"] for call in calls if call["id"] is not None}
            calls = []
            continue
        for message in run:
            if "tool_calls" not in message:
                calls = []
            calls += message.get("tool_calls", ())
            yield message


def _answers(calls: list[Message], results: list[Message], earlier: dict[str, str]) -> list[Message]:
    """Each result with its call's name and id.

    The model sees no ids, so the results of one function are put in the order of its calls.
    """
    if not calls:
        raise ValueError("A tool's result follows a message that has 'tool_responses' and text. Put it with those.")
    if (count := max(len(calls), len(results))) > MAX_CALLS_IN_A_ROW:
        raise ValueError(f"There are {count:,} tool calls or results in a row, and the limit is {MAX_CALLS_IN_A_ROW}.")
    ids, names = [call["id"] for call in calls], [call["function"]["name"] for call in calls]
    if None in ids or len(set(map(str, ids))) < len(ids):
        for index, call in enumerate(calls):
            call["id"] = f"call_{index}"
    answered: set[int] = set()
    by_name = defaultdict(list)
    for result in results:
        given = result.get("tool_call_id")
        matching = [index for index, each in enumerate(ids) if each == given and each is not None]
        name = str(result.get("name") or ("" if matching else earlier.get(str(given), "")))
        named = [index for index in matching or range(len(calls)) if name in ("", names[index])]
        matching = named or matching
        index = next((each for each in matching if each not in answered), matching[-1] if matching else -1)
        answered.add(index)
        result["name"], result["tool_call_id"] = (names[index], calls[index]["id"]) if matching else (name, "unknown")
        by_name[result["name"]].append((index, result))
    ordered = {name: iter(sorted(each, key=lambda pair: pair[0])) for name, each in by_name.items()}
    return [next(ordered[result["name"]])[1] for result in results]
