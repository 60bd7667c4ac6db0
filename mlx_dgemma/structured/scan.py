"""Follows a value as it is written, in JSON or in a call's notation, and notices an item that breaks `uniqueItems`.

It reads only text that the grammar has accepted, so it checks no syntax.
"""

import json
import re
from collections.abc import Hashable, Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from ..text import tool_calls
from ..text.subschemas import Node
from .schemas import ROOT, Schema

QUOTE = b"\xff"  # stands for the quote marker; UTF-8 has no such byte

_LEXEME = re.compile(rb'[^"\\\xff\[\]{},\s]+|.', re.DOTALL)
_KEY = re.compile(rb'"(?:[^"\\]|\\.)*"|\xff[^\xff]*\xff|[^:]*')


class _Container(NamedTuple):
    """An open array or object."""

    nodes: list[Node]  # every subschema that may apply to it
    is_array: bool
    unique: bool
    start: int  # of its current entry, in the scan's text
    finished: int = 0  # entries
    values: frozenset[Hashable] = frozenset()  # of the finished items, if it is unique
    spellings: tuple[bytes, ...] = ()  # of the same items, without quote markers, which a key may have or not


class Scan(NamedTuple):
    """Immutable, so that tokens can be tried on it."""

    schema: Schema
    text: bytes = b""  # without the whitespace between values
    containers: tuple[_Container, ...] = ()
    quote: bytes = b""  # what ends the open string
    escaped: bool = False
    after_space: bool = False  # which ends a number

    @property
    def in_set(self) -> bool:
        return any(container.unique for container in self.containers)

    def repeats_ahead(self) -> list[bytes]:
        """The continuations that would make an open item spell an earlier one."""
        text = self.text[:-1] if self.escaped else self.text
        repeats = []
        for container in self.containers:
            entry = text[container.start :].replace(QUOTE, b"") if container.spellings else b""
            repeats += [each[len(entry) :] for each in container.spellings if each.startswith(entry)]
        return repeats

    def after(self, data: bytes) -> "Scan | None":
        """None if `data` completes a repeated item."""
        scan: Scan | None = self
        for lexeme in _LEXEME.findall(data):
            if scan is not None:
                scan = scan._in_string(lexeme) if scan.quote else scan._between_strings(lexeme)
        return scan

    def _in_string(self, lexeme: bytes) -> "Scan | None":
        if self.escaped and lexeme.startswith((b"u", b"/")) and self.repeats_ahead():
            return None  # it could spell the same item a second way, which `repeats_ahead` would not see coming
        text = self.text + lexeme
        if lexeme == self.quote and not self.escaped:
            return Scan(self.schema, text, self.containers)._unless_repeated()
        escaped = lexeme == b"\\" and self.quote == b'"' and not self.escaped
        return Scan(self.schema, text, self.containers, self.quote, escaped)

    def _between_strings(self, lexeme: bytes) -> "Scan | None":
        schema, text, containers = self.schema, self.text + lexeme, self.containers
        if lexeme in (b'"', QUOTE):
            return Scan(schema, text, containers, quote=lexeme)
        if lexeme in (b"[", b"{"):
            nodes, is_array = list(_applicable(schema, self._entry_schemas(), set())), lexeme == b"["
            unique = is_array and any("uniqueItems" in node for node in nodes)
            return Scan(schema, text, (*containers, _Container(nodes, is_array, unique, len(text))))
        if lexeme.isspace():
            return self._replace(after_space=True)._unless_repeated()
        if lexeme not in (b",", b"]", b"}"):
            return Scan(schema, text, containers)
        if self._unless_repeated() is None:
            return None
        if lexeme == b",":
            return Scan(schema, text, (*containers[:-1], self._at_next_entry()))
        return Scan(schema, text, containers[:-1])._unless_repeated()

    @property
    def _entry(self) -> bytes:
        return self.text[self.containers[-1].start :]

    def _unless_repeated(self) -> "Scan | None":
        earlier = self.containers[-1].values if self.containers else None
        return None if earlier and self._entry and _read_item(self._entry)[0] in earlier else self

    def _at_next_entry(self) -> _Container:
        container = self.containers[-1]
        moved = container._replace(start=len(self.text) + 1, finished=container.finished + 1)
        if not container.unique:
            return moved
        value, spellings = _read_item(self._entry)
        return moved._replace(values=container.values | {value}, spellings=container.spellings + spellings)

    def _entry_schemas(self) -> Iterator[Node | bool]:
        if not self.containers:
            yield self.schema.definitions[ROOT]
            return
        container = self.containers[-1]
        for node in container.nodes:
            if container.is_array:
                first = node.get("prefixItems", ())
                yield first[container.finished] if container.finished < len(first) else node.get("items", True)
            else:
                key = _read_key(self._entry)
                named = [each for name, each in node.get("properties", {}).items() if name.replace(" ", "") == key]
                yield from named or [node.get("additionalProperties", True)]
                yield from node.get("patternProperties", {}).values()


def _applicable(schema: Schema, nodes: Iterable[Node | bool], seen: set[int]) -> Iterator[Node]:
    """`nodes`, and all that they refer to or combine. So an array is unique if any option of a union asks for that."""
    for node in nodes:
        if isinstance(node, dict) and id(node) not in seen:
            seen.add(id(node))
            yield node
            targets = [schema.target(node)] if "$ref" in node else []
            yield from _applicable(schema, [*targets, *node.get("allOf", ()), *node.get("anyOf", ())], seen)


def _read_key(entry: bytes) -> str:
    """Without its spaces, which the scan's text has dropped from a bare key."""
    key = _KEY.findall(entry)[0]
    return str(json.loads(key) if key.startswith(b'"') else key.strip(QUOTE).decode()).replace(" ", "")


@lru_cache(maxsize=1024)
def _read_item(text: bytes) -> tuple[Hashable, tuple[bytes, ...]]:
    """Its value, in a form in which equal items are equal, and the ways in which it is likely to be spelled."""
    notation = tool_calls.QUOTE.join(part.decode() for part in text.split(QUOTE))
    if (call := tool_calls.parse_call(f"call:item{{value:{notation}}}", closed=False)) is None:
        return text, (text,)
    value = call[1]["value"]
    plain = json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()
    spellings = {text, b"0", b"-0"} if text in (b"0", b"-0") else {text.replace(QUOTE, b""), plain}
    return _hashable(value), tuple(spellings)


def _hashable(value: object) -> Hashable:
    if isinstance(value, dict):
        return frozenset((key, _hashable(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    return (bool, value) if isinstance(value, bool) else value  # Python's True equals 1, and JSON's does not
