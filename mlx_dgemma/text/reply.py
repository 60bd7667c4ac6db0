"""Splits a reply's tokens into thought, text and tool calls as they arrive.

It works token by token, so the parts do not depend on where canvases end. It holds back only what may still change:
half a character, the start of a stop string, an unfinished call.
"""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np

from . import markers
from .tokenizer import Tokenizer
from .tool_calls import QUOTE, ToolCall, parse_call

_THOUGHT_HEADER = "thought\n"


class _State(Enum):
    TEXT = auto()
    HEADER = auto()  # the channel's name, at the start of a thought
    THOUGHT = auto()
    CALL = auto()


_CLOSED_BY = {_State.HEADER: markers.THOUGHT_END, _State.THOUGHT: markers.THOUGHT_END, _State.CALL: markers.CALL_END}


@dataclass
class Parts:
    """What is new."""

    tokens: list[int] = field(default_factory=list)
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class ReplyParser:
    def __init__(self, tokenizer: Tokenizer, prompt: np.ndarray, stop: Sequence[str] = ()) -> None:
        self.stopped = False  # by a stop string
        self.call_count = 0
        self._tokenizer = tokenizer
        self._stop = tuple(stop)
        self._prompt_digest = hashlib.sha256(prompt.tobytes()).digest()
        self._parts = Parts()
        self._state = _State.TEXT
        self._held = ""  # in the current header, thought or call
        self._held_text = ""
        self._undecoded: list[int] = []
        self._context: list[int] = []  # the tokens before those
        self._resume_thought(prompt.tolist())

    def feed(self, tokens: Iterable[int], *, last: bool = False) -> Parts:
        """Read up to a stop string. With `last`, nothing is held back."""
        for token in tokens:
            if self.stopped:
                break
            self._parts.tokens.append(token)
            if (marker := self._tokenizer.marker_names.get(token)) is None:
                self._undecoded.append(token)
                self._decode(force=False)
            else:
                self._read_marker(marker)
        if last:
            self._enter(_State.TEXT)
            self._emit_text("", last=True)
        parts, self._parts = self._parts, Parts()
        return parts

    def _resume_thought(self, prompt: list[int]) -> None:
        """After a tool's result, the prompt can end inside a thought."""
        names = self._tokenizer.marker_names
        start = next((index for index in reversed(range(len(prompt))) if prompt[index] in names), None)
        if start is not None and names[prompt[start]] == markers.THOUGHT:
            self.feed(prompt[start:])

    def _read_marker(self, marker: str) -> None:
        if marker == markers.THOUGHT:
            self._enter(_State.HEADER)
        elif marker == markers.CALL:
            self._enter(_State.CALL)
        elif marker == _CLOSED_BY.get(self._state):
            self._enter(_State.TEXT)
        elif marker == markers.QUOTE:
            self._decode(force=True)
            self._read_text(QUOTE if self._state is _State.CALL else '"')

    def _decode(self, force: bool) -> None:
        if not self._undecoded:
            return
        text = self._tokenizer.decode_after(self._context, self._undecoded)
        if force or not text.endswith("\ufffd"):
            self._context, self._undecoded = self._undecoded, []
            self._read_text(text)

    def _read_text(self, text: str) -> None:
        if self._state is _State.TEXT:
            self._emit_text(text)
            return
        self._held += text
        if self._state is _State.HEADER and not _THOUGHT_HEADER.startswith(self._held):
            self._state, self._held = _State.THOUGHT, self._held.removeprefix(_THOUGHT_HEADER)
        if self._state is _State.THOUGHT:
            # A last newline belongs to the closing marker: the template writes it back.
            ready = self._held.removesuffix("\n")
            self._parts.reasoning += ready
            self._held = self._held[len(ready) :]

    def _enter(self, state: _State) -> None:
        self._decode(force=True)
        held, self._held, self._context = self._held, "", []
        if self._state is _State.CALL:
            self._finish_call(held)
        self._state = state

    def _finish_call(self, text: str) -> None:
        if (call := parse_call(text)) is None:
            self._emit_text(text.replace(QUOTE, '"'))
            return
        # From the prompt, so that ids differ between turns and a seed still fixes the whole reply.
        digest = hashlib.sha256(self._prompt_digest + str(self.call_count).encode()).hexdigest()
        self._parts.tool_calls.append(ToolCall(id=f"call_{digest[:24]}", name=call[0], arguments=call[1]))
        self.call_count += 1

    def _emit_text(self, text: str, last: bool = False) -> None:
        """Up to the first place where a stop string starts, or still may."""
        if self.stopped:
            return
        text, place = self._held_text + text, 0
        while place < len(text):
            self.stopped = text.startswith(self._stop, place)
            if self.stopped or (not last and any(stop.startswith(text[place:]) for stop in self._stop)):
                break
            place += 1
        self._parts.text += text[:place]
        self._held_text = text[place:]
