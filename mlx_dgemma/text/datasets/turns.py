"""The assistant's turns in a conversation."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from ..history import THOUGHT_KEYS, Message


class ReplyTurn(NamedTuple):
    """The messages from `start` to `stop`, which the model writes in one go."""

    start: int
    stop: int
    thinking: bool


def find_turns(messages: list[Message]) -> Iterator[ReplyTurn]:
    """Those that train. Thinking is on from one user's message to the next, if any reply between them has a thought."""
    for _, run in groupby(range(len(messages)), key=lambda index: messages[index]["role"] == "user"):
        replies = [index for index in run if messages[index]["role"] == "assistant"]
        thinking = any(thought_of(messages[index]) for index in replies)
        starts = [index for index in replies if not (index and _goes_on(messages[index - 1], messages[index]))]
        for start in starts:
            stop = start + 1
            while stop < len(messages) and _goes_on(messages[stop - 1], messages[stop]):
                stop += 1
            if start and messages[start].get("weight", 1):  # a greeting answers nothing
                yield ReplyTurn(start, stop, thinking)


def _goes_on(one: Message, following: Message) -> bool:
    """Some clients store one reply as several messages. After a call, it can only go on with more calls."""
    return (
        one["role"] == following["role"] == "assistant"
        and one.get("weight", 1) == following.get("weight", 1)
        and ("tool_calls" not in one or "tool_calls" in following)
    )


def thought_of(message: Message) -> str:
    return next((message[key] for key in THOUGHT_KEYS if (message.get(key) or "").strip()), "")
