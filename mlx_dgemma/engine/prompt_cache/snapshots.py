"""Snapshots of the model's cache, found by prefix and bounded in bytes."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import mlx.core as mx

from ...config.model import TextConfig
from ...model.cache import Block, Cache, distinct_bytes
from .prefix import Prefix

# Of one conversation's snapshots, these stay: its first, the first of its last turn, and the latest.
_KEPT_PER_CONVERSATION = 5
# A look-up reads every snapshot, and those of short prompts are too small for the bound in bytes to keep them few.
MAX_SNAPSHOTS = 256


class _Found(NamedTuple):
    cache: Cache | None  # the longest that a snapshot gives
    shared: int  # the most tokens in common with a snapshot, even where it cannot be cut back that far


class Snapshots:
    """What a `PromptCache` holds. Any thread may use it."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.clear_on_all_ranks: Callable[[], None] | None = None  # once other ranks hold their shares of these
        self._snapshots: dict[Prefix, Cache] = {}  # the least recently used first
        self._lock = threading.RLock()

    @property
    def nbytes(self) -> int:
        with self._lock:
            return distinct_bytes(self._snapshots.values())

    def copy(self) -> dict[Prefix, Cache]:
        with self._lock:
            return dict(self._snapshots)

    def replace(self, snapshots: Mapping[Prefix, Cache]) -> None:
        with self._lock:
            self._snapshots = dict(snapshots)

    def clear(self) -> None:
        self.replace({})

    def find(self, config: TextConfig, wanted: Prefix, beyond: int, least_cut: int) -> _Found:
        """A cache of more than `beyond` tokens. No snapshot is cut to under `least_cut`, which any two may share."""
        with self._lock:
            shared = {prefix: prefix.shared_with(wanted) for prefix in self._snapshots}
            whole = sorted((prefix for prefix in shared if shared[prefix] == len(prefix)), key=len)
            longer = [prefix for prefix in shared if least_cut <= shared[prefix] < len(prefix)]
            cuts = [prefix for prefix in longer if self._snapshots[prefix].shortest_cut(config) <= shared[prefix]]
            best = max([*whole, *reversed(cuts)], key=shared.__getitem__, default=None)
            for prefix in [] if best is None else [*whole, best]:
                self._snapshots[prefix] = self._snapshots.pop(prefix)
            cache = self._snapshots[best].cut(shared[best]) if best is not None and shared[best] > beyond else None
        if cache:
            mx.eval(cache.arrays)
        return _Found(cache, max(shared.values(), default=0))

    def add(self, config: TextConfig, new: Prefix, cache: Cache) -> None:
        with self._lock:
            shared = {prefix: prefix.shared_with(new) for prefix in self._snapshots}
            if any(shared[prefix] == len(prefix) == len(new) for prefix in shared):
                return
            alike = max(shared, key=shared.__getitem__, default=None)
            base = Cache.empty(config) if alike is None else self._snapshots[alike].cut(shared[alike])
        snapshot = cache.snapshot(config, base)
        if distinct_bytes([snapshot]) > self.max_bytes:
            return
        mx.eval(snapshot.arrays)
        with self._lock:
            self._drop_superseded(new)
            self._snapshots[new] = snapshot
            self.shrink(self.max_bytes)

    def _drop_superseded(self, new: Prefix) -> None:
        earlier = sorted((prefix for prefix in self._snapshots if prefix.led_to(new)), key=new.shared_with)
        # After a tool loop, the next message drops the loop's thoughts, and so branches off where its turn began.
        turn = [prefix for prefix in earlier if prefix.shared_with(new) >= new.history]
        by_worth = list(dict.fromkeys([*earlier[:1], *turn[:1], *reversed(earlier)]))
        for prefix in by_worth[_KEPT_PER_CONVERSATION - 1 :]:
            del self._snapshots[prefix]

    def shrink(self, limit: int, in_use: Sequence[Block] = ()) -> int:
        """Drop the least recently used snapshots, until they hold at most `limit` bytes beyond `in_use`.

        Returns how many they then hold beyond it.
        """
        shared = distinct_bytes((), in_use)
        allowed = limit + shared
        with self._lock:
            while self._snapshots and (
                len(self._snapshots) > MAX_SNAPSHOTS or distinct_bytes(self._snapshots.values(), in_use) > allowed
            ):
                del self._snapshots[next(iter(self._snapshots))]
            return distinct_bytes(self._snapshots.values(), in_use) - shared
