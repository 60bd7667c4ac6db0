"""A conversation's turns: at each of the assistant's, what the model is shown and what it writes."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from ..text import markers
from ..text.history import THOUGHT_KEYS, Message
from ..text.markers import EMPTY_THOUGHT, OPEN_THOUGHT
from ..text.messages import Conversation
from ..text.template import Template

_QUESTION = {"role": "user", "content": "0"}


class ReplyTurn(NamedTuple):
    """The messages from `start` to `stop`, which the model writes in one go."""

    start: int
    stop: int
    thinking: bool


def find_turns(messages: list[Message]) -> Iterator[ReplyTurn]:
    """Those that train. Thinking is on from one user's message to the next, if any reply between them has a thought."""
    for _, run in groupby(range(len(messages)), key=lambda index: messages[index]["role"] == "user"):
        replies = [index for index in run if messages[index]["role"] == "assistant"]
        thinking = any(_thought(messages[index]) for index in replies)
        starts = [index for index in replies if not (index and _goes_on(messages[index - 1], messages[index]))]
        for start in starts:
            stop = start + 1
            while stop < len(messages) and _goes_on(messages[stop - 1], messages[stop]):
                stop += 1
            if start and messages[start].get("weight", 1):  # a greeting answers nothing
                yield ReplyTurn(start, stop, thinking)


def render_turn(conversation: Conversation, turn: ReplyTurn, template: Template) -> tuple[str, str]:
    """The prompt just as generation builds it, and the reply."""
    prompt = template.render(replace(conversation, messages=conversation.messages[: turn.start]), turn.thinking, True)
    reply = _render_reply(conversation.messages[turn.start : turn.stop], turn.thinking, template)
    if prompt.endswith(OPEN_THOUGHT):  # as Google's template does after a tool's result
        reply = reply.removeprefix(OPEN_THOUGHT) if reply.startswith(OPEN_THOUGHT) else markers.THOUGHT_END + reply
    return prompt, reply


def _goes_on(one: Message, following: Message) -> bool:
    """Some clients store one reply as several messages. After a call, it can only go on with more calls."""
    return (
        one["role"] == following["role"] == "assistant"
        and one.get("weight", 1) == following.get("weight", 1)
        and ("tool_calls" not in one or "tool_calls" in following)
    )


def _thought(message: Message) -> str:
    return next((message[key] for key in THOUGHT_KEYS if (message.get(key) or "").strip()), "")


def _render_reply(messages: list[Message], thinking: bool, template: Template) -> str:
    """As the answer to a first question: in a longer history, templates drop thoughts and open the turn again."""
    if not any(message["content"].strip() or "tool_calls" in message for message in messages):
        raise ValueError("the reply is empty.")
    if any(markers.IMAGE in message["content"] for message in messages):
        raise ValueError("a reply has an image, and the model writes only text. Move it to a user's message.")
    thought = "\n".join(filter(None, map(_thought, messages)))
    first, *rest = ({key: each[key] for key in each if key not in THOUGHT_KEYS} for each in messages)
    first |= dict.fromkeys(THOUGHT_KEYS, thought) if thought else {}
    whole = template.render(Conversation([_QUESTION, first, *rest], [], []), thinking, False)
    prompt = _render_question(template, thinking)
    # A template may end the prompt with a thought, empty or open, that it does not write for a finished reply.
    shared = prompt if whole.startswith(prompt) else prompt.removesuffix(EMPTY_THOUGHT)
    shared = shared.removesuffix(OPEN_THOUGHT)
    if not whole.startswith(shared):
        raise ValueError("the chat template does not write the reply as a continuation of the prompt.")
    reply = whole.removeprefix(shared)
    if reply.count(markers.CALL) < sum(len(message.get("tool_calls", ())) for message in messages):
        raise ValueError("this model's chat template leaves out tool calls.")
    if reply.endswith(markers.CALL_END):  # some templates write the token that ends it only with a result
        reply += markers.RESULT
    if thought and markers.THOUGHT_END not in reply:  # the older template writes a thought only before a call
        return f"{OPEN_THOUGHT}{thought}\n{markers.THOUGHT_END}{reply}"
    return reply


@lru_cache(maxsize=2)
def _render_question(template: Template, thinking: bool) -> str:
    return template.render(Conversation([_QUESTION], [], []), thinking, True)
