"""The reads that bring a layer's missing experts into memory, on threads and a few experts at a time."""

import time
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

import numpy as np

from .counts import ReadCounts
from .pool import PROJECTIONS, LayerSlots, Pool
from .shapes import SPARE_POOLS, wave_size

# Fills the parts of one projection of (layer, expert), and returns the bytes that it read.
ReadExpert = Callable[[int, int, str, Mapping[str, np.ndarray]], int]

# An SSD reaches its speed only with about so many reads under way.
READ_THREADS = 12


@dataclass
class Wave:
    """Experts of one layer in one pool, which are computed together."""

    pool: Pool
    slots: dict[int, int]  # by expert
    reads: dict[int, list[Future[int]]] = field(default_factory=dict)  # by expert


class Reader:
    """The threads and the spare pools. Its methods are for the thread that runs the pass."""

    def __init__(self, read: ReadExpert) -> None:
        self.read = read
        self.counts = ReadCounts()
        self.taken: set[Pool] = set()  # the spare pools that a read or a product may still use
        self._spare: dict[object, list[Pool]] = {}  # by layout
        self._threads = ThreadPoolExecutor(READ_THREADS, "experts")

    def take_spare_pool(self, layer: LayerSlots) -> Pool | None:
        if layer.layout not in self._spare:
            self._spare[layer.layout] = [Pool(layer.like, wave_size(layer.like.count)) for _ in range(SPARE_POOLS)]
        if pool := next((pool for pool in self._spare[layer.layout] if pool not in self.taken), None):
            self.taken.add(pool)
        return pool

    def drop_spare_pools(self) -> None:
        self.taken, self._spare = set(), {}

    def start(self, layer: LayerSlots, pool: Pool, slots: dict[int, int]) -> Wave:
        def submit(expert: int, name: str) -> Future[int]:
            return self._threads.submit(self.read, layer.index, expert, name, pool.slot(name, slots[expert]))

        return Wave(pool, slots, {expert: [submit(expert, name) for name in PROJECTIONS] for expert in slots})

    def finish(self, wave: Wave) -> None:
        """Raises what a read raised."""
        began = time.perf_counter()
        self.counts.bytes += sum(read.result() for reads in wave.reads.values() for read in reads)
        self.counts.waited_seconds += time.perf_counter() - began

    def call_off(self, reads: Sequence[Future[int]]) -> None:
        """Those that have begun are waited for, since they write to their slots."""
        if begun := [read for read in reads if not read.cancel()]:
            began = time.perf_counter()
            wait(begun)
            self.counts.bytes += sum(read.result() for read in begun if not read.exception())
            self.counts.waited_seconds += time.perf_counter() - began

    def call_off_all(self) -> None:
        """Also any read that an exception has left without an owner."""
        self._threads.shutdown(cancel_futures=True)
        self._threads = ThreadPoolExecutor(READ_THREADS, "experts")


class Fetch:
    """One layer's reads in one pass. They may start on a guess, before its router has run."""

    def __init__(self, reader: Reader, layer: LayerSlots) -> None:
        self.layer, self._reader = layer, reader
        self.waves: deque[Wave] = deque()  # in the order in which they will arrive
        self.unplaced: list[int] = []  # the experts that wait for a spare pool
        self._wave_size = wave_size(layer.like.count)

    def want(self, experts: Sequence[int]) -> None:
        """In place of what was wanted before. The first of them get the layer's own slots, and so stay resident."""
        layer, wanted = self.layer, set(experts)
        self._keep_only(wanted)
        coming = {expert for wave in self.waves for expert in wave.slots}
        missing = [expert for expert in experts if expert not in coming and expert not in layer.table.slot_of]
        filling = [slot for wave in self.waves if wave.pool is layer.pool for slot in wave.slots.values()]
        placed = list(zip(missing, layer.table.vacate(len(missing), wanted, filling), strict=False))
        for start in range(0, len(placed), self._wave_size):
            assert layer.pool is not None
            self.waves.append(self._reader.start(layer, layer.pool, dict(placed[start : start + self._wave_size])))
        self.unplaced = missing[len(placed) :]

    def use_spare_pools(self) -> None:
        while self.unplaced and (pool := self._reader.take_spare_pool(self.layer)):
            experts, self.unplaced = self.unplaced[: self._wave_size], self.unplaced[self._wave_size :]
            self.waves.append(self._reader.start(self.layer, pool, {each: slot for slot, each in enumerate(experts)}))

    def next_wave(self) -> Wave:
        """Once all of it is in memory: Metal kills a command buffer that waits for a slow disk."""
        self._reader.finish(wave := self.waves.popleft())
        if wave.pool is self.layer.pool:
            self.layer.table.slot_of.update(wave.slots)
        return wave

    def _keep_only(self, wanted: Collection[int]) -> None:
        needless = []
        for wave in self.waves:
            for expert in [expert for expert in wave.slots if expert not in wanted]:
                del wave.slots[expert]
                needless += wave.reads.pop(expert)
        self._reader.call_off(needless)
        self.waves = deque(wave for wave in self.waves if wave.slots)
