"""The processes of a data-parallel run. Without `mlx.launch` there is one, and nothing is sent."""

import mlx.core as mx
from mlx.nn.utils import average_gradients

from .ranks import Ranks

Arrays = dict[str, mx.array]


class DataParallel(Ranks):
    """The leader alone reads and writes the run's folder, so the others need no shared disk."""

    def __init__(self) -> None:
        super().__init__(mx.distributed.init())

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
        return {
            name: self.all_sum(arrays[name] if self.leads else mx.zeros_like(arrays[name])) for name in sorted(arrays)
        }

    def any(self, condition: bool) -> bool:
        return bool(self.all_sum(mx.array(int(condition))))

    def require_same(self, description: str) -> None:
        if not self.agree(description):
            raise ValueError("The ranks differ in their model, data or settings. Give every machine the same files.")
