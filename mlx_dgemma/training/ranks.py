"""The processes of a data-parallel run. Without `mlx.launch` there is one, and nothing is sent."""

import hashlib

import mlx.core as mx
import numpy as np
from mlx.nn.utils import average_gradients

from .gradients import Arrays


class Ranks:
    def __init__(self) -> None:
        self._group = mx.distributed.init()
        self.index, self.count = self._group.rank(), self._group.size()

    @property
    def leads(self) -> bool:
        """The first rank alone reads and writes the run's folder, so the others need no shared disk."""
        return self.index == 0

    def mean(self, arrays: Arrays) -> Arrays:
        if self.count == 1:
            return arrays
        # As a list: `average_gradients` would take dotted names for a tree.
        names = sorted(arrays)
        means = average_gradients([arrays[name] for name in names], self._group)
        mx.eval(means)
        return dict(zip(names, means, strict=True))

    def from_leader(self, arrays: Arrays) -> Arrays:
        if self.count == 1:
            return arrays
        return {name: self.sum(arrays[name] if self.leads else mx.zeros_like(arrays[name])) for name in sorted(arrays)}

    def sum(self, array: mx.array) -> mx.array:
        total = mx.distributed.all_sum(array, group=self._group, stream=mx.default_stream(mx.cpu))
        mx.eval(total)
        return total

    def any(self, condition: bool) -> bool:
        return bool(self.sum(mx.array(int(condition))))

    def require_same(self, description: str) -> None:
        digest = mx.array(np.frombuffer(hashlib.sha256(description.encode()).digest(), np.uint8).astype(np.int32))
        if not mx.array_equal(self.sum(digest), digest * self.count):
            raise ValueError("The ranks differ in their model, data or settings. Give every machine the same files.")
