"""Parses the model's notation for a tool call, `call:name{key:<|"|>text<|"|>,count:2}`, with its common mistakes.

The model often drops a string's quote markers, which leaves the string's end unclear. So the parser yields every parse
that dropped markers allow, and the call is accepted only if there is exactly one.
"""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

MAX_DEPTH = 64
# Stands for the quote marker in a call's text. Decoded text never holds a lone surrogate, so none can be forged.
QUOTE = "\ud822"
# A key that needs no quotes.
BARE_KEY = re.compile(rf"""[^\s:=,{{}}"'{QUOTE}][^\n:=,{{}}"{QUOTE}]*(?<!\s)""")

_HEAD = re.compile(rf"\s*call:\s*([^\s{{}}()\[\]{QUOTE}]+)\s*(?:\(\)\s*)?")
_STRING = rf"""{QUOTE}[^{QUOTE}]*+{QUOTE}|"(?:[^"\\{QUOTE}]|\\.)*+"|'(?:[^'\\{QUOTE}]|\\.)*+'"""
_KEY = re.compile(rf"\s*+({_STRING}|(?>{BARE_KEY.pattern}))\s*+[:=]")
_CONSTANTS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_SCALAR = re.compile(rf"\s*+({_STRING}|-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?|{'|'.join(_CONSTANTS)})")
_OPENING = re.compile(r"\s*+([{\[])")
_CLOSING = {"}": re.compile(r"\s*+\}"), "]": re.compile(r"\s*+\]")}
# What may follow a value. After a quote or a bracket, a lost comma leaves no doubt.
_SEPARATOR = {
    "}": re.compile(rf"""\s*+(?:,|(?=\}}))|(?<=[{QUOTE}"'\]}}])(?=\s*+[\w$.-]++[:=])"""),
    "]": re.compile(r"\s*+(?:,|(?=\]))"),
}
# Where a string without its closing marker may end. In prose a space follows a comma, and in the notation none does.
_NEXT_KEY = rf",(?:\s*+(?:[\w$.-]++|{_STRING})\s*+[:=]|(?>{BARE_KEY.pattern}):)"
_STRING_END = {"}": re.compile(rf"{_NEXT_KEY}|(?:,|(?<!\s))\s*+\}}"), "]": re.compile(r"[,\]]")}
# A damaged string that holds one of these may have swallowed the next entry.
_NEXT_ENTRY = {"}": re.compile(r",[\w$.-]++:"), "]": re.compile(",")}
# Text after an intact value that shows that the value really ends there.
_CERTAIN_END = {
    "}": re.compile(rf"""\s*+(?:,?\s*+\}}|,\s*+"[\w$.-]++":|,(?>{BARE_KEY.pattern})[:=](?!\s))"""),
    "]": re.compile(rf"(?<=[{QUOTE}\"'\]}}])\s*+[,\]]|,{QUOTE}"),
}
# Unquoted text that can only be a string: words, a path, an address, a date or a time.
_WORDS = re.compile(r"""(?!')(?:[^\n,:=\[\]{}"]|, |://|(?<=\d):(?=\d))+""")
_MAYBE_NO_STRING = re.compile(r"[-+\d._e]*|\W*|[-+]?(?i:true|false|null|none|nil|undefined|nan|inf|infinity)")
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
# The search for parses gives up after this many steps for each character. A well-formed call takes under one.
_STEPS_PER_CHARACTER = 4
_AMBIGUOUS: Any = object()  # stands for a parse that is possible but unsafe to act on

_Parses = Iterator[tuple[int, Any]]  # each parse's end position and value


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """A call that the model asks for. Send its result back as a `tool` message with `tool_call_id=id`."""

    id: str
    name: str
    arguments: dict[str, Any]


def parse_call(text: str, closed: bool = True) -> tuple[str, dict[str, Any]] | None:
    """The name and the arguments, or None unless `text` has exactly one parse as a call.

    Dropped markers and braces are repaired only if the model `closed` the call. Otherwise it may have been cut off.
    """
    if not (head := _HEAD.match(text)):
        return None
    body = text[head.end() :].rstrip()
    if (body[:1], body[-1:]) == ("(", ")"):
        body = f"{{{body[1:-1]}}}"
    if (body[:2], body[-2:]) == ("{{", "}}"):
        body = body[1:-1]
    parses = _parse(body, lost_markers=False)
    if closed and not parses:
        parses = _parse(body or "{}", lost_markers=True) or _parse_with_last_brace(body)
    return (head[1], parses[0]) if len(parses) == 1 and isinstance(parses[0], dict) else None


def _parse_with_last_brace(body: str) -> list[Any]:
    """Parses with a closing brace added, unless the call has an inner object that the brace could belong to."""
    parses = _parse(body + "}", lost_markers=False)
    return [each for each in parses if isinstance(each, dict) and not any(map(_holds_object, each.values()))]


def _holds_object(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, list) and any(map(_holds_object, value)))


def _parse(body: str, lost_markers: bool) -> list[Any]:
    """Up to two distinct parses of all of `body`, which is enough to tell whether it is ambiguous."""
    parses = {}
    try:
        for end, value in _Parser(body, lost_markers).intact_values(0, depth=0):
            if end == len(body):
                parses[repr(value)] = value
            if len(parses) > 1:
                break
    except _TooComplexError:
        return [_AMBIGUOUS]
    return list(parses.values())


class _TooComplexError(Exception):
    pass


class _Parser:
    def __init__(self, text: str, lost_markers: bool) -> None:
        self._text, self._lost_markers = text, lost_markers
        self._steps_left: float = 1000 + _STEPS_PER_CHARACTER * len(text)

    def intact_values(self, pos: int, depth: int) -> _Parses:
        """Objects, arrays, and scalars with both their quotes."""
        if opening := _OPENING.match(self._text, pos):
            yield from self._containers(opening.end(), "}" if opening[1] == "{" else "]", depth + 1)
        elif (scalar := _SCALAR.match(self._text, pos)) and (value := _decode(scalar[1])) is not _AMBIGUOUS:
            yield scalar.end(), value

    def _containers(self, start: int, bracket: str, depth: int) -> _Parses:
        if depth > MAX_DEPTH + 1:
            raise _TooComplexError
        # Each partial parse: its position, and its entries so far as a linked list, whose tail the others share.
        unfinished: list[tuple[int, Any]] = [(start, None)]
        while unfinished:
            pos, entries = unfinished.pop()
            self._spend(1)
            if closing := _CLOSING[bracket].match(self._text, pos):
                yield closing.end(), self._collect(entries, bracket)
                if self._text[pos - 1] not in ",[":  # where an item may start, the bracket may also begin a string
                    continue
            key = None
            if bracket == "}":
                if not (found := _KEY.match(self._text, pos)):
                    continue
                key, pos = found[1] if BARE_KEY.fullmatch(found[1]) else _decode(found[1]), found.end()
            for end, value in self._values(pos, bracket, depth):
                if separator := _SEPARATOR[bracket].match(self._text, end):
                    unfinished.append((separator.end(), (entries, key, value)))

    def _collect(self, chain: Any, bracket: str) -> Any:
        keys, values = [], []
        while chain:
            chain, key, value = chain
            keys.append(key)
            values.append(value)
        self._spend(len(keys))
        if _AMBIGUOUS in keys + values or (self._lost_markers and bracket == "}" and len(set(keys)) < len(keys)):
            return _AMBIGUOUS
        return values[::-1] if bracket == "]" else dict(zip(keys[::-1], values[::-1], strict=True))

    def _values(self, pos: int, bracket: str, depth: int) -> _Parses:
        intact = list(self.intact_values(pos, depth))
        yield from intact
        if self._lost_markers and not any(self._is_certain(pos, *parse, bracket) for parse in intact):
            taken = {end for end, _ in intact}
            for end, string in self._damaged_strings(pos, bracket):
                if end not in taken:
                    yield end, _AMBIGUOUS if _NEXT_ENTRY[bracket].search(self._text, pos, end) else string

    def _is_certain(self, start: int, end: int, value: Any, bracket: str) -> bool:
        """Whether an intact value cannot also be the start of a string that lost a marker."""
        if isinstance(value, str):
            if value.rstrip().endswith((":", ",", "[")):  # it may run from one string's end to another's start
                return False
        elif self._text.find(QUOTE, start, end) >= 0:
            return False
        return bool(_CERTAIN_END[bracket].match(self._text, end))

    def _damaged_strings(self, pos: int, bracket: str) -> _Parses:
        """Strings that lost one marker or both. None can reach past the next marker."""
        text = self._text
        marker = self._next_marker(pos)
        if marker < len(text):
            yield marker + 1, self._unopened_string(text[pos:marker])
        opened = marker < len(text) and not text[pos:marker].strip()
        start, limit = (marker + 1, self._next_marker(marker + 1)) if opened else (pos, marker)
        for end in _STRING_END[bracket].finditer(text, start):
            self._spend((end.start() - start) / 64)
            if end.start() > limit:
                break
            string = text[start : end.start()]
            if opened:
                # A last quote may stand for the marker, and a last comma or space may be the notation's.
                unclear = string.endswith(('"', "'")) or (end[0].endswith("}") and end[0] != "}")
                yield end.start(), string if _is_balanced(string) and not unclear else _AMBIGUOUS
            elif string.strip() and _is_balanced(string):
                yield start + len(string.rstrip()), _unquoted(string.strip())
                if end[0].startswith(","):
                    break

    def _unopened_string(self, string: str) -> Any:
        if string.startswith(" ") and not string[1:2].isspace():
            # The space is the notation's only if the call has one after another colon too.
            self._spend(len(self._text) / 16)
            if len(re.findall(r"""[{,]\s?["']?[\w$.-]+["']?: """, self._text)) < 2:
                return _AMBIGUOUS
            string = string[1:]
        # A quote may stand for the marker, and a bracket may be the notation's.
        unclear = string.startswith(('"', "'")) or (string.startswith(("{", "[")) and not _is_balanced(string))
        return _AMBIGUOUS if unclear else string

    def _next_marker(self, pos: int) -> int:
        found = self._text.find(QUOTE, pos) % (len(self._text) + 1)
        self._spend((found - pos) / 256)
        return found

    def _spend(self, steps: float) -> None:
        self._steps_left -= steps
        if self._steps_left < 0:
            raise _TooComplexError


def _decode(scalar: str) -> Any:
    if scalar.startswith(QUOTE):
        return scalar[1:-1]
    if scalar in _CONSTANTS:
        return _CONSTANTS[scalar]
    if scalar.startswith("'"):
        swapped = re.sub(r'\\.|"', lambda found: {"\\'": "'", '"': '\\"'}.get(found[0], found[0]), scalar[1:-1])
        scalar = f'"{swapped}"'
    try:
        value = json.loads(scalar, strict=False)
        str(value).encode()  # an escape can spell half a character
    except ValueError:
        return _AMBIGUOUS
    return _AMBIGUOUS if isinstance(value, float) and not math.isfinite(value) else value


def _unquoted(string: str) -> Any:
    start = string.partition(",")[0]
    is_string = _DATE.fullmatch(start) or not _MAYBE_NO_STRING.fullmatch(start)
    return string if is_string and _WORDS.fullmatch(string) else _AMBIGUOUS


def _is_balanced(string: str) -> bool:
    return all(string.count(opening) == string.count(closing) for opening, closing in ("()", "[]", "{}"))
