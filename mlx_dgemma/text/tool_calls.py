"""The model's notation for a tool call: `call:name{key:<|"|>text<|"|>,count:2}`."""

import json
import math
import re
from dataclasses import dataclass
from typing import Any

MAX_DEPTH = 64
# Stands for the quote marker in a call's text. Decoded text never holds a lone surrogate, so none can be forged.
QUOTE = "\ud822"

_HEAD = re.compile(rf"\s*call:\s*([^\s{{}}{QUOTE}]+)\s*(?=\{{)")
_SPACE = re.compile(r"\s*")
_QUOTED = re.compile(rf'{QUOTE}([^{QUOTE}]*){QUOTE}|("(?:[^"\\{QUOTE}]|\\.)*")')
_BARE_KEY = re.compile(rf"[^:,{{}}{QUOTE}]+")
_BARE_VALUE = re.compile(r"-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?|true|false|null|None")


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """A call that the model asks for. Send its result back as a `tool` message with `tool_call_id=id`."""

    id: str
    name: str
    arguments: dict[str, Any]


def parse_call(text: str) -> tuple[str, dict[str, Any]] | None:
    """The name and the arguments, or None if `text` is not one whole call."""
    if not (head := _HEAD.match(text)):
        return None
    reader = _Reader(text, head.end())
    try:
        arguments = reader.value(0)
    except ValueError:
        return None
    return None if text[reader.place :].strip() else (head[1], arguments)


class _Reader:
    def __init__(self, text: str, place: int) -> None:
        self.text, self.place = text, place

    def value(self, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError("nested too deeply")
        if self._take("{"):
            entries: dict[str, Any] = {}
            while not self._closes("}", first=not entries):
                key = self._key()
                entries[key] = self.value(depth + 1)
            return entries
        if self._take("["):
            items: list[Any] = []
            while not self._closes("]", first=not items):
                items.append(self.value(depth + 1))
            return items
        if (text := self._string()) is not None:
            return text
        if not (bare := self._match(_BARE_VALUE)):
            raise ValueError("expected a value")
        value = None if bare[0] == "None" else json.loads(bare[0])  # the older template writes None
        if isinstance(value, float) and not math.isfinite(value):
            raise ValueError("number out of range")
        return value

    def _closes(self, bracket: str, first: bool) -> bool:
        separated = first or self._take(",")
        if self._take(bracket):
            return True
        if not separated:
            raise ValueError("expected a comma")
        return False

    def _key(self) -> str:
        key = self._string()
        if key is None and (bare := self._match(_BARE_KEY)):
            key = bare[0].strip()
        if key is None or not self._take(":"):
            raise ValueError("expected a key")
        return key

    def _string(self) -> str | None:
        if not (quoted := self._match(_QUOTED)):
            return None
        return quoted[1] if quoted[2] is None else json.loads(quoted[2], strict=False)

    def _take(self, character: str) -> bool:
        self._skip_space()
        found = self.text.startswith(character, self.place)
        self.place += found
        return found

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        self._skip_space()
        if match := pattern.match(self.text, self.place):
            self.place = match.end()
        return match

    def _skip_space(self) -> None:
        space = _SPACE.match(self.text, self.place)
        assert space is not None
        self.place = space.end()
