"""All layers' slots, and a layer's routed experts computed from them while the missing ones are read."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ...config.tuning import Variants
from ..feed_forward import Experts
from ..kernels.experts import combine_pairs
from .pool import LayerSlots, Pool
from .reads import Fetch, Reader, ReadExpert, Wave

# From this many pairs an expert on, as in a canvas or a prefill, a pass uses much the same experts as the last such.
_WIDE_PAIRS = 4


class StreamedExperts(nn.Module):
    """Stands in for a layer's `Experts`. It has no parameters, and no gradient."""

    reads_from_disk = True

    def __init__(self, store: "ExpertStore", index: int) -> None:
        super().__init__()
        self._store, self._index = store, index

    def __call__(self, x: mx.array, chosen: mx.array, weights: mx.array, variants: Variants) -> mx.array:
        mx.eval(chosen)
        results, places = self._store.compute(self._index, x, np.array(chosen))
        return combine_pairs(variants.combining_kernel, results, places, weights)


class ExpertStore:
    """One thread at a time may use it. A layer has from one to `most` slots, as memory allows."""

    def __init__(self, layers: Sequence[Experts], read: ReadExpert, most: int) -> None:
        self.layers = [LayerSlots(index, like) for index, like in enumerate(layers)]
        self.reader = Reader(read)
        self._most = most
        for layer in self.layers:
            layer.allowed = most
        self._products: list[mx.array] = []  # queued, and perhaps still reading their slots
        self._guess: Fetch | None = None  # the reads that have started for the next layer
        self._was_broken_off = False

    @property
    def allowed_bytes(self) -> int:
        return sum(layer.allowed * layer.slot_bytes for layer in self.layers)

    def limit(self, spare_bytes: int) -> None:
        """Hold at most so much beyond one slot a layer. Memory is freed now, and taken back as passes need it.

        Pools are halved one after another, since resizing one copies what it keeps: trimming all would copy all.
        """
        sizes = [self._most] * len(self.layers)
        excess = (self._most - 1) * sum(layer.slot_bytes for layer in self.layers) - spare_bytes
        while excess > 0 and (largest := max(sizes)) > 1:
            index = sizes.index(largest)
            sizes[index] = largest // 2
            excess -= (largest - sizes[index]) * self.layers[index].slot_bytes
        for layer, size in zip(self.layers, sizes, strict=True):
            layer.allowed = size
            if layer.table.size > size:
                with self._using_slots():
                    self._drop_guess()
                    _resize(layer)

    def read_whole(self, index: int) -> Experts:
        """All of a layer's experts, for use without the store. Its slots and the spare pools are freed first."""
        with self._using_slots():
            self._drop_guess()
            self.reader.drop_spare_pools()
            layer = self.layers[index] = LayerSlots(index, self.layers[index].like)
            layer.allowed = count = layer.like.count
            mx.clear_cache()
            pool = Pool(layer.like, count)
            self.reader.finish(self.reader.start(layer, pool, {expert: expert for expert in range(count)}))
        return pool.experts

    def compute(self, index: int, x: mx.array, chosen: np.ndarray) -> tuple[mx.array, mx.array]:
        """Every (row, expert) pair's result, [pairs, hidden], and each pair's place among those, [rows, top_k]."""
        layer = self.layers[index]
        rows = np.bincount(chosen.ravel(), minlength=layer.like.count)
        wanted: list[int] = np.argsort(-rows, kind="stable")[: np.count_nonzero(rows)].tolist()
        is_wide = chosen.size >= _WIDE_PAIRS * layer.like.count
        layer.table.note_pass(wanted)
        if is_wide:
            layer.last_wide_pass = wanted
        guesses = is_wide and index + 1 < len(self.layers) and bool(self.layers[index + 1].last_wide_pass)
        pairs = []
        with self._using_slots():
            for wave in self._waves(layer, wanted, guesses):
                own, slots = _pairs_by_slot(wave, chosen, layer.like.count)
                copies = x[mx.array(own // chosen.shape[1], mx.uint32)][:, None]
                product = wave.pool.project(copies, slots).squeeze(-2)
                mx.async_eval(product)
                self._products.append(product)
                pairs.append(own)
        places = np.argsort(np.concatenate(pairs)).astype(np.uint32).reshape(chosen.shape)
        return mx.concatenate(self._products), mx.array(places)

    def _waves(self, layer: LayerSlots, wanted: list[int], guesses: bool) -> Iterator[Wave]:
        """The resident experts, then the others as they arrive. Each wave's product must be queued before the next."""
        if self._guess and self._guess.layer is not layer:
            self._drop_guess()
        fetch, self._guess = self._guess or self._new_fetch(layer), None
        resident = {expert: slot for expert in wanted if (slot := layer.table.slot_of.get(expert)) is not None}
        self.reader.counts.hits += len(resident)
        self.reader.counts.misses += len(wanted) - len(resident)
        fetch.want(wanted)
        self.reader.taken = {wave.pool for wave in fetch.waves}
        self._start_reads(fetch, guesses)
        if resident:
            assert layer.pool is not None
            yield Wave(layer.pool, resident)
        before: tuple[Pool, mx.array] | None = None
        while fetch.waves:
            yield (wave := fetch.next_wave())
            # The wave before this one is waited for, so that the GPU has work meanwhile.
            if before and (fetch.unplaced or (self._guess and self._guess.unplaced)):
                self._release(*before)
                self._start_reads(fetch, guesses)
            before = wave.pool, self._products[-1]

    def _start_reads(self, fetch: Fetch, guesses: bool) -> None:
        """The next layer's likely experts follow this one's, or the disk would stand idle through its attention."""
        fetch.use_spare_pools()
        if guesses and not fetch.unplaced:
            if self._guess is None:
                self._guess = self._new_fetch(following := self.layers[fetch.layer.index + 1])
                self._guess.want(following.last_wide_pass)
            self._guess.use_spare_pools()

    def _new_fetch(self, layer: LayerSlots) -> Fetch:
        if layer.table.size != layer.allowed:
            _resize(layer)
        return Fetch(self.reader, layer)

    def _release(self, pool: Pool, product: mx.array) -> None:
        mx.eval(product)
        self.reader.taken.discard(pool)

    def _drop_guess(self) -> None:
        if self._guess:
            self._guess.want([])
            self._guess = None

    @contextmanager
    def _using_slots(self) -> Iterator[None]:
        """Inside, no earlier product reads a slot, and no read but the guess's writes to one."""
        if self._was_broken_off:  # by a failed read or by Ctrl-C, at any line
            self._guess = None
            self.reader.call_off_all()
        self._was_broken_off = True
        self._finish_products()
        yield
        self._was_broken_off = False

    def _finish_products(self) -> None:
        """Within a pass this waits for nothing, since the routing came of them. Another pass's may still be queued."""
        products, self._products = self._products, []
        mx.eval(products)


def _resize(layer: LayerSlots) -> None:
    layer.resize()
    mx.clear_cache()  # or MLX would keep the old pool's memory


def _pairs_by_slot(wave: Wave, chosen: np.ndarray, experts: int) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of the pairs whose experts are in the wave, and their slots. Metal's kernel needs those sorted."""
    slot_of = np.full(experts, -1)
    slot_of[list(wave.slots)] = list(wave.slots.values())
    slots = slot_of[chosen.ravel()]
    own = np.flatnonzero(slots >= 0)
    own = own[np.argsort(slots[own], kind="stable")]
    return own, slots[own]
