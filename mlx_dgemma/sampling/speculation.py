"""Guessing the next tokens by prompt lookup: from a prediction, the prompt and the reply so far.

A guess never changes a token, so all of this is about cost: where to copy from, and how much of it to check.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from operator import mul

import numpy as np

# The widths of a pass that checks a guess. They are few, because MLX compiles anew for every shape.
PASS_ROWS = (1, 2, 3, 4, 6, 8, 16, 32, 64)

# The chance that a match goes on, by the bit length of its length: 1, 2 to 3, 4 to 7, 8 to 15, 16 and more.
_PRIOR_RATES = (0.15, 0.3, 0.6, 0.85, 0.97)
_SUREST_MATCH = 16  # the least length in the last of those
_PRIOR_WEIGHT = 4
_DECAY = 0.995
_LONGEST_MATCH = 32
# A match this long shows that the reply is copying. A draft counts as one from its first token.
_COPYING = 8
# A match within this many tokens of where copying broke off is likely its continuation, and counts as longer.
_NEARBY, _NEARBY_BONUS = 32, 4
# Only so many matches of a few tokens are followed further back, which bounds a search in text that repeats.
_MOST_MATCHES, _FEW_TOKENS = 4096, 4
_SEPARATOR = -1


class Speculator:
    def __init__(self, prompt: np.ndarray) -> None:
        self._corpus = prompt.astype(np.int32)  # drafts, then the prompt and the reply
        self._capacity = self._corpus  # which the corpus is the start of
        self._place: int | None = None  # of the next guessed token
        self._matched = 0
        self._copied_to: int | None = None
        self._trials = np.full(len(_PRIOR_RATES), float(_PRIOR_WEIGHT))
        self._hits = self._trials * _PRIOR_RATES
        self._search()

    def offer(self, draft: Sequence[int] | np.ndarray) -> None:
        """Tokens that are expected next: a prediction, or what is left of a canvas."""
        if len(draft):
            self._corpus = self._capacity = np.concatenate([draft, [_SEPARATOR], self._corpus], dtype=np.int32)
            self._place, self._copied_to, self._matched = 0, 0, _COPYING

    def observe(self, tokens: Sequence[int]) -> None:
        """Compares each written token with the guess, even one that no pass checked, so hit rates cost no rows."""
        for token in tokens:
            self._append(token)
            if self._place is not None:
                hit, bucket = self._corpus[self._place] == token, _bucket(self._matched)
                self._hits[bucket] = self._hits[bucket] * _DECAY + hit
                self._trials[bucket] = self._trials[bucket] * _DECAY + 1
                if hit:
                    self._place, self._matched = self._place + 1, self._matched + 1
                    if self._matched >= _COPYING:
                        self._copied_to = self._place
                    if self._corpus[self._place] != _SEPARATOR:
                        continue
            self._search()

    def guess(self, limit: int, latency: Callable[[int], float]) -> list[int]:
        """Up to `limit` tokens: as many as give the most expected tokens for the latency of the pass's rows."""
        if self._place is None:
            return []
        run = self._corpus[self._place : self._place + min(limit, PASS_ROWS[-1] - 1)].tolist()
        run = run[: run.index(_SEPARATOR)] if _SEPARATOR in run else run
        by_bucket = (self._hits / self._trials).tolist()
        rates = [by_bucket[_bucket(self._matched + ahead)] for ahead in range(min(len(run), _SUREST_MATCH))]
        rates += [by_bucket[-1]] * (len(run) - len(rates))
        expected = list(accumulate(accumulate(rates, mul), initial=1.0))
        widths = (min(rows, len(run) + 1) for rows in PASS_ROWS)
        return run[: max(widths, key=lambda rows: expected[rows - 1] / latency(rows)) - 1]

    def _append(self, token: int) -> None:
        length = len(self._corpus)
        if length == len(self._capacity):
            self._capacity = np.pad(self._corpus, (0, length))
        self._capacity[length] = token
        self._corpus = self._capacity[: length + 1]

    def _search(self) -> None:
        """The longest earlier match of the last tokens. Of equals, the next after where copying broke off."""
        corpus = self._corpus
        places = (corpus[:-1] == corpus[-1]).nonzero()[0] + 1
        places = places[corpus[places] != _SEPARATOR]
        if not places.size:
            self._place = None
            return
        distances = len(corpus) - places if self._copied_to is None else (places - self._copied_to) % len(corpus)
        lengths, alive = np.ones(len(places), int), np.arange(len(places))
        for back in range(2, min(_LONGEST_MATCH, len(corpus)) + 1):
            alive = alive[(places[alive] >= back) & (corpus[places[alive] - back] == corpus[-back])]
            if not alive.size:
                break
            lengths[alive] = back
            if back == _FEW_TOKENS and len(alive) > _MOST_MATCHES:
                alive = alive[np.argpartition(distances[alive], _MOST_MATCHES)[:_MOST_MATCHES]]
        if self._copied_to is not None:
            lengths[distances <= _NEARBY] += _NEARBY_BONUS
        best = np.argmax(lengths * len(corpus) - distances)
        self._place, self._matched = int(places[best]), int(lengths[best])


def _bucket(matched: int) -> int:
    return min(matched.bit_length(), len(_PRIOR_RATES)) - 1
