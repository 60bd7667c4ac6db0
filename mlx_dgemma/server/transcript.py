"""The one form of a conversation behind all protocols.

An agent sends its whole history with every turn, so one refused item would end its session. Hence only the new turn, a
user's message at the end, is ever refused. Anywhere else a note stands for what cannot be read, and `ignored` names it.
"""

import json
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, groupby
from typing import Any

from ..text.history import MAX_CALLS_IN_A_ROW
from ..text.messages import SYSTEM_ROLES
from .content import ContentPart, Picture, StandIn, left_out
from .errors import ApiError
from .fields import Json, is_nested_deeper, with_whole_characters
from .settings import MAX_IMAGES

# The oldest images give way this many at a time, so that the prompt's start, and its cache, last for as many more.
IMAGES_DROPPED_AT_ONCE = MAX_IMAGES // 2
_MAX_ARGUMENT_DEPTH = 48
_NO_RESULT = StandIn("call_without_result", "[This call got no result.]")
_SHORTENED = left_out("earlier_messages", "they do not fit in the context.")
_BYTES_PER_IMAGE = 1000  # a text of this size has about as many tokens


@dataclass(eq=False)
class _RecordedCall:
    place: int  # of its message
    id: str | None
    name: str
    arguments: Json
    result: list[ContentPart] | None = None


@dataclass
class _RecordedMessage:
    role: str
    parts: list[ContentPart] = field(default_factory=list)
    came_as_parts: bool = False  # Google's template writes a system message's parts differently from its string
    thoughts: list[str] = field(default_factory=list)
    calls: list[_RecordedCall] = field(default_factory=list)
    is_closed: bool = False  # a result has come, so what the assistant says next is another message


class Transcript:
    """Add the items in their order, `close` it, decode its `pictures`, and then take its `messages`."""

    def __init__(self, field_name: str) -> None:
        self._field_name = field_name  # the protocol's, for errors and for `ignored`
        self._messages: list[_RecordedMessage] = []
        self._instructions: list[str] = []
        self._ignored: list[str] = []
        self._unanswered: deque[_RecordedCall] = deque(maxlen=2 * MAX_CALLS_IN_A_ROW)
        self._names: dict[str | None, str] = {}  # of the called functions, by id
        self._follows_result = False
        self._new_turn: list[ContentPart] = []
        self._cut = 0  # the index of the first message that is kept whatever its role

    def add_message(self, role: str, content: str | list[ContentPart]) -> None:
        parts: list[ContentPart] = [content] if isinstance(content, str) else content
        if role == "assistant":
            self._reply().parts += parts
            return
        if role != "user":
            no_image = left_out("image", "a system message holds only text.")
            parts = [no_image if isinstance(part, Picture) else part for part in parts]
        self._begin(_RecordedMessage(role, parts, came_as_parts=not isinstance(content, str)))
        if role == "user" and not self._follows_result:  # after a result, agents put what the tool gave
            self._new_turn = parts

    def add_thought(self, text: str) -> None:
        self._reply().thoughts.append(text)

    def add_call(self, call_id: str | None, name: str, arguments: object) -> None:
        reply = self._reply()
        call = _RecordedCall(len(self._messages), call_id or None, name or "unknown", self._as_object(arguments))
        reply.calls.append(call)
        reply.is_closed = len(reply.calls) == MAX_CALLS_IN_A_ROW
        self._unanswered.append(call)
        if call.id:
            self._names[call.id] = call.name

    def add_result(
        self, call_id: str | None, content: str | list[ContentPart], name: str | None = None, status: str | None = None
    ) -> None:
        """It moves to its call, unless the assistant has answered since. Without ids, it goes by name and order."""
        parts: list[ContentPart] = [content] if isinstance(content, str) else content
        if status not in (None, "completed"):
            parts = ["Error:" if status == "failed" else f"Status: {status}", *parts]
        self._forget_calls_if_answered()
        if call := self._find_call(call_id or None, name):
            self._unanswered.remove(call)
            call.result = parts
            self._messages[call.place - 1].is_closed = True
        else:
            called = self._names.get(call_id) or name or "a tool"
            heading = StandIn("result_without_call", f"[The result of an earlier call of {called}:]")
            self._begin(_RecordedMessage("user", [heading, *parts]))
        self._follows_result, self._new_turn = True, []

    def add_note(self, parts: list[ContentPart]) -> None:
        """For an item that is no message, thought, call or result."""
        self._begin(_RecordedMessage("user", parts))
        self._new_turn = parts

    def add_instruction(self, text: str) -> None:
        """It goes at the end of the system prompt."""
        self._instructions.append(text)

    def report(self, name: str) -> None:
        self._ignored.append(name)

    def close(self) -> None:
        """Refuses what the new turn holds and the model cannot take, and limits the images."""
        for part in self._new_turn:
            if isinstance(part, StandIn) and part.refusal:
                raise part.refusal
        new = [part for part in self._new_turn if isinstance(part, Picture)]
        if len(new) > MAX_IMAGES:
            message = f"The last message has {len(new)} images, and the limit is {MAX_IMAGES}. Send fewer."
            raise ApiError(400, message, param=self._field_name)
        for picture in new:
            picture.is_new = True
        pictures = self.pictures
        excess = max(0, len(pictures) - MAX_IMAGES)
        for picture in pictures[: excess + -excess % IMAGES_DROPPED_AT_ONCE]:
            if not picture.is_new:
                picture.outcome = left_out("image", "newer ones took its place.")

    def leave_out_old_images(self, reason: str) -> None:
        """All that have been decoded, but for those of the new turn."""
        for part in self._parts():
            if isinstance(part, Picture) and not part.is_new and not isinstance(part.outcome, StandIn):
                part.outcome = left_out("image", reason)

    def cuts(self, step: int) -> list[int]:
        """Places for `cut_at`, from none to the last message. They lie `step` bytes apart, and stay as it grows."""
        starts = accumulate((_size(message) for message in self._messages[:-1]), initial=0)
        runs = groupby(enumerate(starts), key=lambda each: each[1] // step)
        return sorted({len(self._messages) - 1, *(next(run)[0] for _, run in runs)})

    def cut_at(self, index: int) -> None:
        """A note stands for the messages before it, except the system's and the user's last. 0 brings them back."""
        self._cut = index

    @property
    def pictures(self) -> list[Picture]:
        """Those that are still to be decoded."""
        return [part for part in self._parts() if isinstance(part, Picture) and part.outcome is None]

    @property
    def ends_with_reply(self) -> bool:
        """Whether its last message is an assistant's without calls."""
        return bool(self._messages) and self._messages[-1].role == "assistant" and not self._messages[-1].calls

    @property
    def ignored(self) -> list[str]:
        notes = (part.kind for part in map(_outcome, self._parts()) if isinstance(part, StandIn))
        return [f"{self._field_name}.{name}" for name in dict.fromkeys([*notes, *self._ignored])]

    def messages(self) -> list[Json]:
        """As the library takes them. Every call is followed by its result."""
        messages: list[Json] = []
        for message in self._with_instructions():
            messages.append({"role": message.role, "content": _content(message.parts, message.came_as_parts)})
            if thought := _paragraphs(message.thoughts):
                messages[-1] |= dict.fromkeys(("reasoning", "reasoning_content"), thought)  # templates differ
            calls = {f"call_{index}": call for index, call in enumerate(message.calls)}
            if calls:
                messages[-1]["tool_calls"] = [
                    {"id": key, "name": call.name, "arguments": call.arguments} for key, call in calls.items()
                ]
            for key, call in calls.items():
                # The templates run a result's texts together, and put its images after them.
                parts = sorted(_result_of(call), key=lambda part: not isinstance(_outcome(part), str | StandIn))
                messages.append({"role": "tool", "tool_call_id": key, "content": _content(parts)})
        return messages

    def _begin(self, message: _RecordedMessage) -> None:
        self._forget_calls_if_answered()
        self._messages.append(message)
        self._new_turn = []

    def _reply(self) -> _RecordedMessage:
        """The assistant's message that is under way."""
        if not self._messages or self._messages[-1].role != "assistant" or self._messages[-1].is_closed:
            self._begin(_RecordedMessage("assistant"))
        self._follows_result = False
        return self._messages[-1]

    def _forget_calls_if_answered(self) -> None:
        if self.ends_with_reply:
            self._unanswered.clear()

    def _find_call(self, call_id: str | None, name: str | None) -> _RecordedCall | None:
        """The first that fits, in the latest message that has one: some clients use the same ids in every round."""
        fitting = [call for call in self._unanswered if call_id and call.id == call_id] or [
            call for call in self._unanswered if not (call_id and call.id) and (not name or call.name == name)
        ]
        return max(fitting, key=lambda call: call.place, default=None)

    def _as_object(self, arguments: object) -> Json:
        """The templates take only an object. Anything else, such as JSON that was cut off, is shown as a string."""
        value = arguments
        if isinstance(arguments, str):
            try:
                value = json.loads(arguments) if arguments.strip() else None
            except (ValueError, RecursionError):
                value = arguments
        if value is None:
            return {}
        if isinstance(value, dict) and not is_nested_deeper(value, _MAX_ARGUMENT_DEPTH):
            return with_whole_characters(value)
        self.report("arguments")
        return {"arguments": arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)}

    def _parts(self) -> Iterator[ContentPart]:
        for message in self._kept():
            yield from _parts_of(message)

    def _kept(self) -> list[_RecordedMessage]:
        question = next((message for message in reversed(self._messages) if message.role == "user"), None)
        spared = [each for each in self._messages[: self._cut] if each.role in SYSTEM_ROLES or each is question]
        if len(spared) == self._cut:
            return self._messages
        return [*spared, _RecordedMessage("user", [_SHORTENED]), *self._messages[self._cut :]]

    def _with_instructions(self) -> list[_RecordedMessage]:
        messages = self._kept()
        if not self._instructions:
            return messages
        parts: list[ContentPart] = [*self._instructions]
        if messages and messages[0].role in SYSTEM_ROLES:
            return [_RecordedMessage("system", messages[0].parts + parts), *messages[1:]]
        return [_RecordedMessage("system", parts), *messages]


def _parts_of(message: _RecordedMessage) -> Iterator[ContentPart]:
    yield from message.parts
    for call in message.calls:
        yield from _result_of(call)


def _size(message: _RecordedMessage) -> int:
    """In bytes, roughly."""
    texts = [part for part in _parts_of(message) if isinstance(part, str)]
    texts += [str(call.arguments) for call in message.calls]
    images = sum(isinstance(part, Picture) for part in _parts_of(message))
    return sum(len(text.encode()) for text in texts) + _BYTES_PER_IMAGE * images


def _result_of(call: _RecordedCall) -> list[ContentPart]:
    """The model sees no ids, so without a note here it would take the next result for this call's."""
    return [_NO_RESULT] if call.result is None else call.result


def _outcome(part: ContentPart) -> Any:
    return part.outcome if isinstance(part, Picture) else part


def _paragraphs(texts: list[str]) -> str:
    return "\n\n".join(filter(None, texts))


def _content(parts: list[ContentPart], as_parts: bool = False) -> str | list[Json]:
    """A blank line keeps neighbouring texts apart. The template would put nothing between them."""
    outcomes = (each.text if isinstance(each, StandIn) else each for each in map(_outcome, parts))
    content: list[Json] = []
    for is_text, run in groupby(outcomes, key=lambda each: isinstance(each, str)):
        if is_text:
            content.append({"type": "text", "text": _paragraphs(list(run))})
        else:
            content += [{"type": "image", "image": patches} for patches in run]
    if as_parts or any(part["type"] == "image" for part in content):
        return content
    return content[0]["text"] if content else ""
