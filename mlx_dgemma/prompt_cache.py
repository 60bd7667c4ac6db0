"""Snapshots of the model's cache, found by prefix and bounded in bytes."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .config.checks import require_int
from .model.cache import Cache
from .text.prompt import Prompt

# The real model's whole context takes 5.6 GB.
DEFAULT_MAX_BYTES = 6_000_000_000
# Of one conversation's snapshots, the first (its system turn) and this many of the latest stay.
_KEPT_PER_CONVERSATION = 4
# A look-up reads every snapshot, and those of short prompts are too small for the bound in bytes to keep them few.
MAX_SNAPSHOTS = 256


@dataclass(frozen=True, eq=False)
class _Prefix:
    owner: object
    tokens: np.ndarray
    images: tuple[tuple[int, bytes], ...]  # each one's place and digest

    @classmethod
    def of(cls, owner: object, prompt: Prompt, length: int) -> "_Prefix":
        images = tuple((image.start, image.patches.digest) for image in prompt.images if image.start < length)
        return cls(owner, prompt.tokens[:length].copy(), images)

    def begins(self, other: "_Prefix") -> bool:
        length = len(self.tokens)
        return (
            self.owner is other.owner
            and np.array_equal(self.tokens, other.tokens[:length])
            and self.images == tuple(image for image in other.images if image[0] < length)
        )


class PromptCache:
    """Remembers prompts, so that a later one prefills only what follows the longest stored prefix.

    Always pass the whole conversation. One instance may serve several models and threads.
    """

    def __init__(self, max_bytes: int = DEFAULT_MAX_BYTES) -> None:
        self._max_bytes = require_int("max_bytes", max_bytes, 0)
        self._snapshots: dict[_Prefix, Cache] = {}  # the least recently used first
        self._lock = threading.RLock()

    @property
    def max_bytes(self) -> int:
        return self._max_bytes

    @property
    def nbytes(self) -> int:
        """The memory held. A block that snapshots share counts once."""
        with self._lock:
            return _distinct_bytes(list(self._snapshots.values()))

    def clear(self) -> None:
        with self._lock:
            self._snapshots.clear()

    # The rest is for the package's requests.

    def _find(self, owner: object, prompt: Prompt, length: int) -> Cache | None:
        with self._lock:
            matches = self._prefixes_of(_Prefix.of(owner, prompt, length))
            for prefix in matches:
                self._snapshots[prefix] = self._snapshots.pop(prefix)
            return self._snapshots[matches[-1]] if matches else None

    def _store(self, owner: object, prompt: Prompt, cache: Cache) -> None:
        if _distinct_bytes([cache]) > self._max_bytes:
            return
        new = _Prefix.of(owner, prompt, cache.length)
        with self._lock:
            earlier = self._prefixes_of(new)
            if earlier and len(earlier[-1].tokens) == cache.length:
                return
            for superseded in earlier[1 : 1 - _KEPT_PER_CONVERSATION]:
                del self._snapshots[superseded]
            self._snapshots[new] = cache
            self._shrink(self._max_bytes)

    def _shrink(self, limit: int, in_use: Sequence[Cache] = ()) -> None:
        """Drop the least recently used snapshots, until they hold at most `limit` bytes beyond `in_use`."""
        allowed = limit + _distinct_bytes(in_use)
        with self._lock:
            while self._snapshots and (
                len(self._snapshots) > MAX_SNAPSHOTS or _distinct_bytes([*self._snapshots.values(), *in_use]) > allowed
            ):
                del self._snapshots[next(iter(self._snapshots))]

    def _prefixes_of(self, whole: _Prefix) -> list[_Prefix]:
        """The shortest first."""
        return sorted((each for each in self._snapshots if each.begins(whole)), key=lambda each: len(each.tokens))


def _distinct_bytes(caches: Sequence[Cache]) -> int:
    return sum({id(block): block.nbytes for cache in caches for layer in cache.layers for block in layer}.values())
