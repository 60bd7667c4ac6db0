"""Enforces `uniqueItems`, which no grammar can express, by banning some of the tokens that the grammar allows.

A token is banned if it completes a repeated item, or if all that the grammar allows after it does, as after the first
letter of an enum's value that has been used.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from llguidance import LLMatcher

from ..text import markers
from ..text.tokenizer import Tokenizer
from .constraint import Constraint
from .matchers import token_bytes
from .scan import QUOTE, Scan

# A token that may end an item, start the next, or go on with an escape.
_STRUCTURAL = re.compile(rb'[",\]}\\\xff]|^\s+$|^u[0-9a-fA-F]{0,4}$|^/')
_LONGEST_TOKEN = 48

_Known = dict[tuple[bytes, bool], bool]


class _Pieces:
    """A vocabulary's bytes, with the indexes that spare a search of them all."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        vocabulary = tokenizer.vocabulary
        self.data = [token_bytes(vocabulary.piece(token)) for token in range(vocabulary.size)]
        for name, token in vocabulary.markers.items():
            self.data[token] = QUOTE if name == markers.QUOTE else b""
        self.by_letters: dict[bytes, list[int]] = defaultdict(list)
        for token, data in enumerate(self.data):
            self.by_letters[_without_spaces(data)].append(token)
        self.structural = [token for token, data in enumerate(self.data) if _STRUCTURAL.search(data)]


_pieces: WeakKeyDictionary[Tokenizer, _Pieces] = WeakKeyDictionary()


class Place(NamedTuple):
    """Where a reply is: in a value, in a call's name, or in neither."""

    scan: Scan | None = None
    call_head: bytes | None = None


class RepeatFilter:
    """Its methods take a matcher that stands at the same place, and leave it there."""

    def __init__(self, constraint: Constraint, tokenizer: Tokenizer) -> None:
        if tokenizer not in _pieces:
            _pieces[tokenizer] = _Pieces(tokenizer)
        self._tools, self._pieces = constraint.tools, _pieces[tokenizer]
        self._call_token = tokenizer.vocabulary.markers.get(markers.CALL)
        self.start = Place(None if constraint.schema is None else Scan(constraint.schema))

    def after(self, place: Place, token: int) -> Place | None:
        """None if `token` completes a repeated item."""
        if token == self._call_token:
            return Place(call_head=b"")
        scan, data = place.scan, self._pieces.data[token]
        if place.call_head is not None:
            head, brace, rest = (place.call_head + data).partition(b"{")
            if not brace:
                return Place(call_head=head)
            scan, data = Scan(self._tools[head.decode().removeprefix("call:").strip()]), brace + rest
        if scan is None:
            return place
        scan = scan.after(data)
        return None if scan is None else Place(scan)

    def valid_prefix(self, place: Place, matcher: LLMatcher, tokens: Sequence[int]) -> int:
        """How many of `tokens`, all of which the grammar allows, may come next."""
        places = [place]
        for token in tokens:
            if (following := self.after(places[-1], token)) is None:
                break
            places.append(following)
        count = len(places) - 1
        if _may_repeat(places[count]):
            matcher = matcher.deep_copy()
            matcher.consume_tokens(list(tokens[:count]))
            while count and not self._has_way_out(places[count], matcher, {}):
                matcher.rollback(1)
                count -= 1
        return count

    def narrow(self, place: Place, matcher: LLMatcher, mask: np.ndarray) -> np.ndarray:
        """`mask`, which is the grammar's, without the banned tokens."""
        if place.scan is None or not place.scan.in_set:
            return mask
        allowed = np.unpackbits(mask.view(np.uint8), bitorder="little")
        known: _Known = {}
        for token in self._suspects(place.scan):
            if allowed[token] and not self._leads_out(place, matcher, token, known):
                allowed[token] = 0
        if not allowed.any():
            raise ValueError(
                "The reply cannot go on without repeating an item in an array with uniqueItems. Check that there are "
                "enough distinct items for its minItems, or try another seed."
            )
        return np.packbits(allowed, bitorder="little").view(np.uint32)

    def _suspects(self, scan: Scan) -> set[int]:
        pieces, repeats = self._pieces, scan.repeats_ahead()
        if not repeats:
            return {token for token in pieces.structural if scan.quote in pieces.data[token]}
        starts = {_without_spaces(each)[:size] for each in repeats for size in range(1, _LONGEST_TOKEN)}
        return {*pieces.structural, *(token for start in starts for token in pieces.by_letters.get(start, ()))}

    def _leads_out(self, place: Place, matcher: LLMatcher, token: int, known: _Known) -> bool:
        if (following := self.after(place, token)) is None:
            return False
        if not _may_repeat(following):
            return True
        matcher.consume_token(token)
        has_way_out = self._has_way_out(following, matcher, known)
        matcher.rollback(1)
        return has_way_out

    def _has_way_out(self, place: Place, matcher: LLMatcher, known: _Known) -> bool:
        """Whether the open item can still differ from the earlier ones. `known` keeps the answers, by text."""
        if place.scan is None or not _may_repeat(place):
            return True
        key = place.scan.text, place.scan.after_space
        if key not in known:
            known[key] = False  # more whitespace leads back here, and is no way out
            known[key] = any(self._leads_out(place, matcher, token, known) for token in _allowed(matcher))
        return known[key]


def _allowed(matcher: LLMatcher) -> Iterator[int]:
    """Lazily, since the first is usually a way out."""
    words = np.frombuffer(matcher.compute_bitmask(), np.uint32)
    for index in map(int, np.flatnonzero(words)):
        yield from (32 * index + bit for bit in range(32) if int(words[index]) >> bit & 1)


def _may_repeat(place: Place) -> bool:
    return place.scan is not None and bool(place.scan.repeats_ahead())


def _without_spaces(data: bytes) -> bytes:
    return b"".join(data.split())
