"""The processes that compute a network together. Here there is one; `distributed` has the case of several."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import mlx.core as mx

T = TypeVar("T")


class RowShare:
    """The rows of the head and the sampler that this process computes: all of them."""

    def __init__(self, count: int) -> None:
        self.count = count

    def own(self, whole: T) -> T:
        """This process's rows of an MLX or numpy array, or None."""
        return whole

    def gather(self, tree: T) -> T:
        """From arrays of this process's rows to arrays of all rows."""
        return tree


class Group:
    """Every process must call the same methods in the same order."""

    index, count = 0, 1

    @property
    def leads(self) -> bool:
        return self.index == 0

    def all_sum(self, array: mx.array) -> mx.array:
        return array

    def all_sum_each(self, *arrays: mx.array) -> tuple[mx.array, ...]:
        """Arrays of one shape, in one exchange."""
        return arrays

    def of_leader(self, tree: T) -> T:
        return tree

    def share_rows(self, total: int) -> RowShare:
        return RowShare(total)

    def seed(self, given: int | None) -> int | None:
        """A seed that every process has."""
        return given

    def agree(self, *values: object) -> bool:
        """Whether every process has the same numpy arrays, and the same `repr` of all else."""
        return True

    def require_agreement(self, *values: object) -> None:
        """Processes that went on from different `values` would hang, or add up unrelated arrays."""

    @contextmanager
    def in_step(self, *values: object) -> Iterator[None]:
        """For a block with exchanges, which every process must enter with the same `values`."""
        yield

    @contextmanager
    def together(self) -> Iterator[None]:
        """For a block without exchanges. If it fails in one process, it fails in all."""
        yield


ALONE = Group()
