"""The head and the sampler, divided by rows. Every rank has the whole embedding table, so no logits are sent."""

from typing import Any, TypeVar

import mlx.core as mx
import numpy as np

from .ranks import Ranks

T = TypeVar("T")


class Rows:
    """Each rank's equal share of `total` rows, filled up with repeats of the last. Undivided, each takes them all.

    All go on from the gathered results alone, so chips that round differently still write the same tokens.
    """

    def __init__(self, ranks: Ranks, total: int, divided: bool = True) -> None:
        self._ranks, self._total = ranks, total
        self.count = -(-total // ranks.count) if divided else total

    def own(self, whole: T) -> T:
        """Of an MLX or numpy array, or None."""
        if self.count == self._total or whole is None:
            return whole
        array: Any = whole
        rows = np.minimum(np.arange(self.count) + self._ranks.index * self.count, self._total - 1)
        return array[mx.array(rows) if isinstance(whole, mx.array) else rows]

    def gather(self, tree: T) -> T:
        """Each array of its own rows, to one of all."""
        return self._ranks.gather(tree, lambda each: each.flatten(0, 1)[: self._total])
