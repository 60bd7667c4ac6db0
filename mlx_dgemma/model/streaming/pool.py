"""Slots for experts: MLX arrays that threads fill in place. On a Mac, the GPU shares that memory."""

import copy
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np

from ...system import cpu
from ..feed_forward import Experts
from .slots import SlotTable

PROJECTIONS = ("gate_up_proj", "down_proj")


def _writable_bytes(array: Any) -> np.ndarray:
    """Of an evaluated array, with no copy. numpy has no bfloat16, so it goes through a memoryview."""
    return np.asarray(memoryview(array).cast("B"))


def _with_arrays(like: Experts, make: Callable[[mx.array], mx.array]) -> Experts:
    experts = copy.copy(like)
    for name in PROJECTIONS:
        experts[name] = copy.copy(like[name]).update(
            {part: make(each) for part, each in like[name].parameters().items()}
        )
    return experts


class Pool:
    """MLX does not know of the writes. So a slot may be filled only while no product that reads it is unfinished."""

    def __init__(self, like: Experts, size: int) -> None:
        self.experts = _with_arrays(like, lambda array: mx.zeros((size, *array.shape[1:]), array.dtype))
        mx.eval(self.experts.parameters())
        self._bytes = {  # [slots, bytes], by projection and part
            name: {part: _writable_bytes(array).reshape(size, -1) for part, array in parts.items()}
            for name, parts in self.experts.parameters().items()
        }

    def project(self, x: mx.array, slots: np.ndarray) -> mx.array:
        """Each of the [pairs, 1, hidden] rows through the expert in its slot. The slots are sorted."""
        experts = self.experts
        if cpu.takes_shortcut():  # which would decode every slot of the pool, for each wave
            used, slots = np.unique(slots, return_inverse=True)
            experts = _with_arrays(experts, lambda array: array[mx.array(used)])
        return experts.project(x, mx.array(slots.astype(np.uint32)), is_sorted=True)

    def slot(self, projection: str, slot: int) -> dict[str, np.ndarray]:
        """Its bytes, to write to, by part: the weight, the scales and so on."""
        return {part: slots[slot] for part, slots in self._bytes[projection].items()}


class LayerSlots:
    """A pool for each layer, since Metal's tiled kernel wants a few pairs for every slot of the pool."""

    def __init__(self, index: int, like: Experts) -> None:
        self.index, self.like = index, _with_arrays(like, lambda array: array)  # only for its shapes and types
        self.table = SlotTable(like.count)
        self.pool: Pool | None = None
        self.allowed = 0  # the slots that it may have. It grows to them with its next pass
        self.last_wide_pass: list[int] = []  # its experts, those with the most rows first
        arrays = [array for name in PROJECTIONS for array in like[name].parameters().values()]
        self.layout = tuple(array.shape for array in arrays)  # layers may be quantized differently
        self.slot_bytes = sum(array.nbytes for array in arrays) // like.count

    def resize(self) -> None:
        """To the size that is allowed, with the most used experts."""
        table, old, new = self.table, self.pool, Pool(self.like, self.allowed)
        kept = {expert: slot for slot, expert in enumerate(table.most_used()[: self.allowed])}
        for expert, slot in kept.items():
            assert old is not None
            for name in PROJECTIONS:
                for part, stored in old.slot(name, table.slot_of[expert]).items():
                    new.slot(name, slot)[part][:] = stored
        table.slot_of, table.size = {}, 0  # true of either pool, if Ctrl-C strikes here
        self.pool = new
        table.size, table.slot_of = self.allowed, kept
