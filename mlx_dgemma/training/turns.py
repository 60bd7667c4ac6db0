"""At each of the assistant's turns, what the model is shown and what it writes."""

from dataclasses import replace
from functools import lru_cache

from ..text import markers
from ..text.datasets.turns import ReplyTurn, thought_of
from ..text.history import THOUGHT_KEYS, Message
from ..text.markers import EMPTY_THOUGHT, OPEN_THOUGHT
from ..text.messages import Conversation
from ..text.template import Template

_QUESTION = {"role": "user", "content": "0"}


def render_turn(conversation: Conversation, turn: ReplyTurn, template: Template) -> tuple[str, str]:
    """The prompt just as generation builds it, and the reply."""
    prompt = template.render(replace(conversation, messages=conversation.messages[: turn.start]), turn.thinking, True)
    reply = _render_reply(conversation.messages[turn.start : turn.stop], turn.thinking, template)
    if prompt.endswith(OPEN_THOUGHT):  # as Google's template does after a tool's result
        reply = reply.removeprefix(OPEN_THOUGHT) if reply.startswith(OPEN_THOUGHT) else markers.THOUGHT_END + reply
    return prompt, reply


def _render_reply(messages: list[Message], thinking: bool, template: Template) -> str:
    """As the answer to a first question: in a longer history, templates drop thoughts and open the turn again."""
    if not any(message["content"].strip() or "tool_calls" in message for message in messages):
        raise ValueError("the reply is empty.")
    if any(markers.IMAGE in message["content"] for message in messages):
        raise ValueError("a reply has an image, and the model writes only text. Move it to a user's message.")
    thought = "\n".join(filter(None, map(thought_of, messages)))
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
