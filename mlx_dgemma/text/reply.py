"""Splits a reply's tokens into thought, text and tool calls as they arrive.

It works token by token, so the parts do not depend on where canvases end. It holds back only what may still change:
half a character, the start of a stop string, an unfinished call, and what may be a thought whose opening marker the
model left out.
"""

import copy
import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import groupby
from typing import cast

import numpy as np

from . import markers
from .tokenizer import Tokenizer
from .tool_calls import QUOTE, ToolCall, parse_call

_THOUGHT_HEADER = "thought\n"
# Bytes that never make a character would otherwise be decoded again with each new one.
_MAX_UNDECODED = 32


class _State(Enum):
    START = auto()  # of the reply, or after a thought or a call
    UNMARKED = auto()  # it began like a thought, and is one if the closing marker follows
    TEXT = auto()
    HEADER = auto()  # the channel's name, at the start of a thought
    THOUGHT = auto()
    CALL = auto()


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Thought:
    text: str


Part = Text | Thought | ToolCall


@dataclass
class Parts:
    """The tokens of one `feed`, and the parts that they completed."""

    tokens: list[int] = field(default_factory=list)
    ordered: list[Part] = field(default_factory=list)  # as the model wrote them; no text is empty

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.ordered if isinstance(part, Text))

    @property
    def reasoning(self) -> str:
        return "".join(part.text for part in self.ordered if isinstance(part, Thought))

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [part for part in self.ordered if isinstance(part, ToolCall)]


def merge_parts(parts: Iterable[Part]) -> list[Part]:
    """Text that follows text becomes one part, and so does a thought that follows a thought."""
    merged: list[Part] = []
    for kind, run in groupby(parts, key=type):
        same = list(run)
        merged += same if kind is ToolCall else [kind("".join(cast(Text, part).text for part in same))]
    return merged


class ReplyParser:
    """Without `has_tools` nobody is there to answer a call, so one that the model writes anyway is text."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: np.ndarray, stop: Sequence[str] = (), *, has_tools: bool = True
    ) -> None:
        self.stop_string: str | None = None  # the one that ended the reply
        self.call_count = 0
        self.reasoning_tokens = 0  # with their markers; a thought without its opening one counts once it is closed
        self._tokenizer = tokenizer
        self._stop = tuple(stop)
        self._has_tools = has_tools
        self._prompt_digest = hashlib.sha256(prompt.tobytes()).digest()
        self._new: list[Part] = []
        self._state = _State.START
        self._held: list[str] = []  # decoded, but not yet known to be text, a thought or a call
        self._held_text = ""  # text that may be the start of a stop string
        self._undecoded: list[int] = []  # the bytes of an unfinished character
        self._context: list[int] = []  # the tokens before those, which the decoder needs
        self._since_marker = 0  # tokens since the last marker that opens or closes something
        self._resume_thought(prompt.tolist())

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    @property
    def in_thought(self) -> bool:
        """Whether a thought is open. After the last tokens: whether the reply ended inside one."""
        return self._state in (_State.HEADER, _State.THOUGHT)

    def copy(self) -> "ReplyParser":
        """An independent parser in the same state, for trying tokens that may not be kept."""
        other = copy.copy(self)
        other._new, other._held, other._undecoded = [], [*self._held], [*self._undecoded]
        return other

    def feed(self, tokens: Iterable[int], *, last: bool = False) -> Parts:
        """Read up to a stop string. With `last`, nothing is held back."""
        read = []
        for token in tokens:
            if self.stopped:
                break
            read.append(token)
            was_in_thought = self.in_thought
            if (marker := self._tokenizer.marker_names.get(token)) is None:
                self._undecoded.append(token)
                self._decode(force=False)
            else:
                self._read_marker(marker)
            self.reasoning_tokens += was_in_thought or self.in_thought
            self._since_marker = self._since_marker + 1 if marker is None or marker == markers.QUOTE else 0
        if last:
            self._enter(self._state if self.in_thought else _State.TEXT)
            self._emit_text("", last=True)
        new, self._new = self._new, []
        return Parts(read, merge_parts(new))

    def _resume_thought(self, prompt: list[int]) -> None:
        """After a tool's result, the prompt can end inside a thought."""
        names = self._tokenizer.marker_names
        start = next((index for index in reversed(range(len(prompt))) if prompt[index] in names), None)
        if start is not None and names[prompt[start]] == markers.THOUGHT:
            self.feed(prompt[start:])
            self.reasoning_tokens = 0

    def _read_marker(self, marker: str) -> None:
        if marker == markers.THOUGHT:
            self._enter(_State.HEADER)
        elif marker == markers.CALL:
            self._enter(_State.CALL if self._has_tools else _State.TEXT)
        elif marker == markers.THOUGHT_END:
            self._close_thought()
        elif marker == markers.CALL_END and self._state is _State.CALL:
            self._enter(_State.START, closed=True)
        elif marker == markers.QUOTE:
            self._decode(force=True)
            self._read_text(QUOTE)

    def _close_thought(self) -> None:
        self._decode(force=True)
        if self._state in (_State.START, _State.UNMARKED) and f"{''.join(self._held)}\n".startswith(_THOUGHT_HEADER):
            self._state = _State.HEADER
            self._read_text("")
            self.reasoning_tokens += self._since_marker + 1
        if self.in_thought:
            self._enter(_State.START)

    def _decode(self, force: bool) -> None:
        if not (tokens := self._undecoded):
            return
        text, count = self._tokenizer.decode_after(self._context, tokens), len(tokens)
        if not force and text.endswith("\ufffd"):
            if count < _MAX_UNDECODED:
                return
            # The last three bytes may begin a character. Cutting inside one adds U+FFFDs, so take the shortest text.
            texts = {end: self._tokenizer.decode_after(self._context, tokens[:end]) for end in range(count - 3, count)}
            count, text = min(texts.items(), key=lambda each: len(each[1]))
        self._context, self._undecoded = tokens[:count], tokens[count:]
        self._read_text(text)

    def _read_text(self, text: str) -> None:
        if self._state in (_State.CALL, _State.UNMARKED):
            self._held.append(text)
            return
        text = self._take_held() + text
        if self._state is _State.START:
            if text.startswith(_THOUGHT_HEADER):
                self._state = _State.UNMARKED
            elif not _THOUGHT_HEADER.startswith(text):
                self._state = _State.TEXT
        elif self._state is _State.HEADER and not _THOUGHT_HEADER.startswith(text):
            self._state, text = _State.THOUGHT, text.removeprefix(_THOUGHT_HEADER)

        if self._state is _State.TEXT:
            self._emit_text(text)
        elif self._state is _State.THOUGHT:
            # A last newline belongs to the closing marker: the template writes it back.
            if ready := text.removesuffix("\n"):
                self._emit(Thought(ready.replace(QUOTE, '"')))
            self._held = [text[len(ready) :]]
        else:
            self._held = [text]

    def _take_held(self) -> str:
        held, self._held = self._held, []
        return "".join(held)

    def _enter(self, state: _State, closed: bool = False) -> None:
        self._decode(force=True)
        held, self._context = self._take_held(), []
        if self._state is _State.CALL:
            self._finish_call(held, closed)
        elif not self.in_thought:
            self._emit_text(held)
        self._state = state

    def _finish_call(self, text: str, closed: bool) -> None:
        if (call := parse_call(text, closed)) is None:
            # Not searched for stop strings: a call that max_tokens cut would pass for a finished reply.
            if text:
                self._emit(Text(text.replace(QUOTE, '"')))
            return
        # From the prompt, so that ids differ between turns and a seed still fixes the whole reply.
        digest = hashlib.sha256(self._prompt_digest + str(self.call_count).encode()).hexdigest()
        self._emit(ToolCall(id=f"call_{digest[:24]}", name=call[0], arguments=call[1]))

    def _emit(self, part: Part) -> None:
        self._emit_text("", last=True)  # text keeps its place, so no stop string spans a thought or a call
        if not self.stopped:
            self._new.append(part)
            self.call_count += isinstance(part, ToolCall)

    def _emit_text(self, text: str, last: bool = False) -> None:
        """Emits text up to the first stop string, and holds back an ending that may grow into one."""
        if self.stopped:
            return
        text = self._held_text + text.replace(QUOTE, '"')
        pos, longest = 0 if self._stop else len(text), max(map(len, self._stop), default=0)
        while pos < len(text):
            rest = text[pos : pos + longest]
            self.stop_string = min(filter(rest.startswith, self._stop), key=len, default=None)
            if self.stopped or (not last and any(stop.startswith(rest) for stop in self._stop)):
                break
            pos += 1
        if pos:
            self._new.append(Text(text[:pos]))
        self._held_text = text[pos:]
