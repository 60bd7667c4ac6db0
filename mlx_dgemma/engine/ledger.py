"""One account of an engine's memory: the weights, a pass's workspace, running caches, snapshots and queued bodies.

Where experts are read from disk, the weights count with one slot a layer, and get what all else leaves. Weights that
fit count so only while the running requests could not go on beside them.
"""

import weakref
from bisect import bisect_right
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple, Protocol

from ..config.checks import format_size
from ..model.cache import Cache
from ..model.memory import (
    PREFILL_TOKENS,
    cache_bytes,
    global_bytes,
    growth_bytes,
    key_value_bytes,
    long_pass_bytes,
    window_bytes,
    workspace_bytes,
)
from ..text.prompt import PromptTooLongError
from ..weights.loading import Weights
from .prompt_cache.snapshots import Snapshots

# How far back a snapshot can be cut, for a prompt that differs near its end. The shorter is for where memory is short.
LOOKBACK, SHORT_LOOKBACK = 1024, 64
# Where every pass reads most experts from disk, a prefill's chunk grows up to this, in steps of the second.
MAX_PASS_ROWS, _ROWS_STEP = 4096, 256


class PassNeeds(NamedTuple):
    """What decides the memory that a request's passes take."""

    canvas_length: int
    with_vision: bool = False


class Holder(Protocol):
    """A request's cache, as the ledger sees it."""

    cache: Cache
    needs: PassNeeds
    peak_bytes: int  # the most that the request will hold between passes
    other_bytes: int  # what it holds besides the cache

    @property
    def length(self) -> int:
        """Its tokens so far, with those that the cache has yet to take in."""


class Ledger:
    """Any thread may ask what fits. Only the scheduler's turn changes the account."""

    def __init__(self, weights: Weights) -> None:
        self.pass_rows = PREFILL_TOKENS  # the most rows that the workspace is reckoned for
        self.reserved_bytes = 0  # held by whoever feeds the engine, as the server holds the bodies in its queue
        self.holders: list[Holder] = []
        self._weights, self._config, self._dtype = weights, weights.network.config.text, weights.network.dtype
        self._stores = weakref.WeakValueDictionary[int, Snapshots]()  # the least recently used first
        self._uses = count()
        self._streams = self._always_streams = weights.resident_share < 1

    @property
    def prefill_chunk(self) -> int:
        """The most tokens of one prompt in a pass, which `pass_rows` bounds too."""
        return MAX_PASS_ROWS if self._streams else self._weights.network.variants.prefill_chunk

    @property
    def streamed_bytes(self) -> int:
        return self._weights.read_counts.bytes

    def for_caches(self, needs: PassNeeds) -> int:
        """The bytes that the workspace leaves, and the weights once they have given up all that they can."""
        workspace = workspace_bytes(self._config, self._dtype, needs.canvas_length)
        return self._weights.memory_limit() - self._weights.least_bytes(needs.with_vision) - workspace

    def cache_bytes(self, tokens: int) -> int:
        return cache_bytes(self._config, self._dtype, tokens)

    def fitting_tokens(self, needs: PassNeeds) -> int:
        """The longest cache of a request that runs alone."""
        lengths = range(1, self._config.max_position_embeddings + 1)
        return bisect_right(lengths, self.for_caches(needs), key=self.cache_bytes)

    def require_fit(self, prompt_tokens: int, needs: PassNeeds) -> int:
        """`fitting_tokens`, or an error if the prompt has more."""
        if prompt_tokens <= (fitting := self.fitting_tokens(needs)):
            return fitting
        limit = self._weights.memory_limit()
        needed = limit - self.for_caches(needs) + self.cache_bytes(prompt_tokens + needs.canvas_length)
        at_hand, advice = f"the {format_size(limit)} of memory at hand", self._weights.advise(needed)
        if not fitting:  # no shorter prompt would help
            tower = self._weights.least_bytes(needs.with_vision) - self._weights.least_bytes()
            share = f" Of that, {format_size(tower)} is the vision tower, which only images need." if tower else ""
            raise ValueError(f"This request needs {format_size(needed)}, more than {at_hand}.{share} {advice}")
        raise PromptTooLongError(
            f"The prompt has {prompt_tokens:,} tokens, but only {fitting:,} fit beside the weights in {at_hand}. "
            f"Shorten it, or make room. {advice}"
        )

    def has_room_for(self, holder: Holder) -> bool:
        """Whether it can run to its end beside those that are running. Alone it always can: its reply is cut to fit."""
        together = [*self.holders, holder]
        needed = self.reserved_bytes + sum(each.peak_bytes for each in together)
        return not self.holders or needed <= self._shared_room(together)

    def release(self, holder: Holder) -> None:
        """After the last, the experts get their slots back. Until then, they do with the others' next plans."""
        self.holders.remove(holder)
        if self.holders:
            return
        self._streams = self._always_streams
        if self._streams:
            free = self.for_caches(PassNeeds(self._weights.network.config.sampler.canvas_length))
            self._weights.make_room(free - self._snapshot_bytes(), with_vision=False)

    def size_pass(self, wanted_rows: int) -> None:
        """Set `pass_rows`. A longer pass reads the experts less often for a token, which is worth more than slots."""
        self.pass_rows = PREFILL_TOKENS
        if self._streams and wanted_rows > PREFILL_TOKENS:
            claimed = self.reserved_bytes + self._snapshot_bytes() + sum(map(self._most_in_a_pass, self.holders))
            free = self._shared_room(self.holders) - claimed
            while self.pass_rows < min(wanted_rows, MAX_PASS_ROWS) and self._long_pass_bytes(_ROWS_STEP) <= free:
                self.pass_rows += _ROWS_STEP

    def lay_out(self, holder: Holder, length: int, expected: int, store: Snapshots | None) -> int:
        """Choose how its cache grows to `length` tokens. Returns the bytes that are then left for snapshots."""
        config, dtype, cache = self._config, self._dtype, holder.cache
        others = [each for each in self.holders if each is not holder]
        self._streams = self._always_streams or self._must_borrow([holder, *others])
        lengths = [length, *(max(each.cache.length, each.cache.expected) for each in others)]
        free = self._shared_room([holder, *others]) - self.reserved_bytes - sum(map(self.cache_bytes, lengths))
        # A snapshot holds a copy of a contiguous cache's rows, where it shares another's blocks.
        copy = key_value_bytes(config, dtype, length, SHORT_LOOKBACK) if store else 0
        growth = growth_bytes(config, dtype, length)
        cache.contiguous = free >= growth + copy
        cache.expected = expected if cache.contiguous else 0
        return free - growth if cache.contiguous else free

    def lay_out_for_snapshot(self, holder: Holder, length: int, store: Snapshots, free: int) -> int:
        """Choose the lookback of a prefill that will be stored. Returns what is left of `free`."""
        config, dtype, cache = self._config, self._dtype, holder.cache
        if cache.contiguous:
            free -= global_bytes(config, dtype, length)
        windows = window_bytes(config, dtype, length)
        for lookback in (LOOKBACK, SHORT_LOOKBACK):
            # The further rows count twice, since the old and the new windows are both alive in a pass.
            added = 2 * (window_bytes(config, dtype, length, lookback) - windows)
            if windows + added <= free and key_value_bytes(config, dtype, length, lookback) <= store.max_bytes:
                cache.lookback = lookback
                return free - added
        cache.lookback = 0
        return free

    def window_bytes(self, cache: Cache, length: int) -> int:
        return window_bytes(self._config, self._dtype, length, cache.lookback)

    def note_use(self, store: Snapshots) -> None:
        """From now on its snapshots count, for every request of this engine."""
        for use in [use for use, each in self._stores.items() if each is store]:
            del self._stores[use]
        self._stores[next(self._uses)] = store

    def evict(self, free: int) -> None:
        """Until snapshots that no running request shares, and the experts' further slots, take at most `free` bytes."""
        in_use = [block for each in self.holders for block in each.cache.lasting_blocks(self._config)]
        allowed, kept = self._for_snapshots(free), 0
        for store in reversed(list(self._stores.values())):
            kept += store.shrink(allowed - kept, in_use)
        spare = free - kept - sum(each.other_bytes for each in self.holders)
        with_vision = any(each.needs.with_vision for each in self.holders)
        if self._streams:
            self._weights.make_room(spare - self._long_pass_bytes(), with_vision)
        else:
            self._weights.take_back(spare, with_vision)

    def _must_borrow(self, holders: Sequence[Holder]) -> bool:
        """By their lengths now, so a reply that may grow long slows nothing until it does."""
        if not self._weights.lendable_bytes:
            return False
        needed = (min(each.peak_bytes, self.cache_bytes(each.length + each.needs.canvas_length)) for each in holders)
        return sum(needed) > self._most_room(holders) - self._weights.lendable_bytes

    def _for_snapshots(self, free: int) -> int:
        """Slots keep half, unless the running requests' own snapshots need more: a lost one is a whole prefill."""
        if not self._streams:
            return free
        return min(free, max(free // 2, sum(map(self._own_snapshot_bytes, self.holders))))

    def _snapshot_bytes(self) -> int:
        return sum(store.nbytes for store in list(self._stores.values()))

    def _own_snapshot_bytes(self, holder: Holder) -> int:
        """Enough for two: one of the prompt, and one of its first turn."""
        return 2 * key_value_bytes(self._config, self._dtype, holder.length, LOOKBACK) if self._stores else 0

    def _most_in_a_pass(self, holder: Holder) -> int:
        cache = self.cache_bytes(holder.length) + growth_bytes(self._config, self._dtype, holder.length)
        return cache + holder.other_bytes + self._own_snapshot_bytes(holder)

    def _long_pass_bytes(self, more_rows: int = 0) -> int:
        widest = max(each.needs.canvas_length for each in self.holders)
        return long_pass_bytes(self._config, self._dtype, widest, self.pass_rows + more_rows)

    def _shared_room(self, holders: Sequence[Holder]) -> int:
        return self._most_room(holders) - (0 if self._streams else self._weights.lendable_bytes)

    def _most_room(self, holders: Sequence[Holder]) -> int:
        widest = max(each.needs.canvas_length for each in holders)
        return self.for_caches(PassNeeds(widest, any(each.needs.with_vision for each in holders)))
