"""Snapshots of the model's cache, found by prefix and bounded in bytes."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import mlx.core as mx

from ...config.checks import require_int
from ...config.model import TextConfig
from ...model.cache import Block, Cache, distinct_bytes
from .prefix import Prefix

if TYPE_CHECKING:
    from ...model.transformer import Network

# The real model's whole context takes 5.8 GB.
DEFAULT_MAX_BYTES = 6_000_000_000
# Of one conversation's snapshots, these stay: its first, the first of its last turn, and the latest.
_KEPT_PER_CONVERSATION = 5
# A look-up reads every snapshot, and those of short prompts are too small for the bound in bytes to keep them few.
MAX_SNAPSHOTS = 256


class _Found(NamedTuple):
    cache: Cache | None  # the longest that a snapshot gives
    shared: int  # the most tokens in common with a snapshot, even where it cannot be cut back that far


class PromptCache:
    """Remembers prompts, so that a later one prefills only what follows the part that they share.

    Always pass the whole conversation. One instance may serve several models and threads.
    """

    def __init__(self, max_bytes: int = DEFAULT_MAX_BYTES) -> None:
        self._max_bytes = require_int("max_bytes", max_bytes, 0)
        self._snapshots: dict[Prefix, Cache] = {}  # the least recently used first
        self._lock = threading.RLock()
        self._leader: Any = None  # a model's, once the other ranks hold their shares of this cache

    @property
    def max_bytes(self) -> int:
        return self._max_bytes

    @property
    def nbytes(self) -> int:
        """The memory held. A block that snapshots share counts once."""
        with self._lock:
            return distinct_bytes(self._snapshots.values())

    def clear(self) -> None:
        if self._leader:
            self._leader.with_cache(self, "clear")
        else:
            self._clear()

    def save(self, path: str | os.PathLike[str], model: Network) -> None:
        """Write the snapshots of `model` to one file, which holds the prompts' tokens too. Each rank writes its own."""
        from .storage import checked_path

        file = checked_path(path, model)
        if model.leader:
            model.leader.with_cache(self, "save", path=os.fspath(path))
        else:
            self._save(file, model)

    @classmethod
    def load(cls, path: str | os.PathLike[str], model: Network, *, max_bytes: int = DEFAULT_MAX_BYTES) -> PromptCache:
        """The latest snapshots that fit. A file from other weights, another adapter or another type is refused."""
        from .storage import checked_path

        loaded, file = cls(max_bytes), checked_path(path, model)
        if model.leader:
            model.leader.with_cache(loaded, "load", path=os.fspath(path))
        else:
            loaded._load(file, model)
        return loaded

    # The rest is for the package's requests and ranks.

    def _clear(self) -> None:
        with self._lock:
            self._snapshots.clear()

    def _save(self, file: Path, model: Network) -> None:
        from .storage import write_snapshots

        with self._lock:
            snapshots = dict(self._snapshots)
        with model.ranks.together():
            write_snapshots(file, model, snapshots)

    def _load(self, file: Path, model: Network) -> None:
        from .storage import read_snapshots

        with model.ranks.together():
            snapshots = read_snapshots(file, model, self._max_bytes)
        if not model.ranks.agree(*(part for each in snapshots for part in (each.tokens, each.images, each.history))):
            raise ValueError(f"{file} and the other ranks' files were not saved together. Name another file.")
        self._snapshots = snapshots

    def _find(self, config: TextConfig, wanted: Prefix, beyond: int, least_cut: int) -> _Found:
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

    def _store(self, config: TextConfig, new: Prefix, cache: Cache) -> None:
        with self._lock:
            shared = {prefix: prefix.shared_with(new) for prefix in self._snapshots}
            if any(shared[prefix] == len(prefix) == len(new) for prefix in shared):
                return
            alike = max(shared, key=shared.__getitem__, default=None)
            base = Cache.empty(config) if alike is None else self._snapshots[alike].cut(shared[alike])
        snapshot = cache.snapshot(config, base)
        if distinct_bytes([snapshot]) > self._max_bytes:
            return
        mx.eval(snapshot.arrays)
        with self._lock:
            self._drop_superseded(new)
            self._snapshots[new] = snapshot
            self._shrink(self._max_bytes)

    def _drop_superseded(self, new: Prefix) -> None:
        earlier = sorted((prefix for prefix in self._snapshots if prefix.led_to(new)), key=new.shared_with)
        # After a tool loop, the next message drops the loop's thoughts, and so branches off where its turn began.
        turn = [prefix for prefix in earlier if prefix.shared_with(new) >= new.history]
        by_worth = list(dict.fromkeys([*earlier[:1], *turn[:1], *reversed(earlier)]))
        for prefix in by_worth[_KEPT_PER_CONVERSATION - 1 :]:
            del self._snapshots[prefix]

    def _shrink(self, limit: int, in_use: Sequence[Block] = ()) -> None:
        """Drop the least recently used snapshots, until they hold at most `limit` bytes beyond `in_use`."""
        allowed = limit + distinct_bytes((), in_use)
        with self._lock:
            while self._snapshots and (
                len(self._snapshots) > MAX_SNAPSHOTS or distinct_bytes(self._snapshots.values(), in_use) > allowed
            ):
                del self._snapshots[next(iter(self._snapshots))]
