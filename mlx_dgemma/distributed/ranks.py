"""The processes that `mlx.launch` started, and all that they exchange.

Every exchange is evaluated at once. MLX's ring hangs for good on the second exchange after a peer has died, and Metal
kills a command buffer that waits long for one.
"""

import hashlib
import json
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, NoReturn, TypeVar

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten, tree_map

from ..model.group import Group, RowShare

T = TypeVar("T")

_LAUNCH = "mlx.launch --backend ring --hosts IP1,IP2 -- /path/to/python"


class RanksLostError(ConnectionError):
    """The ranks can exchange nothing more, so all that is left is to end."""


class Ranks(Group):
    """Without the launcher there is one rank, and nothing is sent."""

    def __init__(self, group: "mx.distributed.Group") -> None:
        self._group = group
        self.index, self.count = group.rank(), group.size()
        self.last_heard = time.monotonic()
        self.lost = threading.Event()
        self.why_lost = ""

    def all_sum(self, array: mx.array) -> mx.array:
        return array if self.count == 1 else self._run(mx.distributed.all_sum, array)

    def all_sum_each(self, *arrays: mx.array) -> tuple[mx.array, ...]:
        return arrays if self.count == 1 else tuple(self.all_sum(mx.stack(list(arrays))))

    def gather(self, tree: T, choose: Callable[[mx.array], mx.array]) -> T:
        """In one exchange, each array of `tree` to what `choose` makes of all the ranks' ones, [ranks, ...]."""
        arrays = [] if self.count == 1 else [leaf for _, leaf in tree_flatten([tree]) if _has_content(leaf)]
        if not arrays:
            return tree
        packed = mx.concatenate([array.flatten().view(mx.uint8) for array in arrays])
        ends = list(accumulate(array.nbytes for array in arrays))
        parts = iter(mx.split(self._run(mx.distributed.all_gather, packed[None]), ends[:-1], axis=1))

        def unpacked(own: mx.array | None) -> mx.array | None:
            if own is None:
                return None
            shape = (self.count, *own.shape)
            return choose(next(parts).flatten().view(own.dtype).reshape(shape) if own.size else mx.zeros(shape))

        return tree_map(unpacked, tree)

    def of_leader(self, tree: T) -> T:
        return self.gather(tree, lambda each: each[0])

    def share_rows(self, total: int) -> RowShare:
        return _DividedRows(self, total)

    def broadcast(self, text: str = "") -> str:
        """The leader's text, on every rank."""
        content = np.frombuffer(text.encode() if self.leads else b"", np.uint8)
        if not (size := int(self.all_sum(mx.array(content.size)))):
            return ""
        return bytes(self.all_sum(mx.array(content) if self.leads else mx.zeros(size, mx.uint8))).decode()

    def all_gather_json(self, value: Any) -> list[Any]:
        """Every rank's JSON value."""
        if self.count == 1:
            return [value]
        text = json.dumps(value).encode()
        longest = max(self._gather_bytes(len(text).to_bytes(4)))
        return [json.loads(each) for each in self._gather_bytes(text.ljust(int.from_bytes(longest)))]

    def agree(self, *values: object) -> bool:
        if self.count == 1:
            return True
        parts = (each.tobytes() if isinstance(each, np.ndarray) else ascii(each).encode() for each in values)
        return len(set(self._gather_bytes(hashlib.sha256(b"\0".join(parts)).digest()))) == 1

    def seed(self, given: int | None) -> int | None:
        return given if given is not None or self.count == 1 else int(self.broadcast(str(secrets.randbits(128))))

    def require_agreement(self, *values: object) -> None:
        if not self.agree(*values):
            self.lose(
                "The ranks are out of step: one has failed, or was called differently. Every rank must make the same "
                "calls, with the same arguments and from one thread."
            )

    @contextmanager
    def in_step(self, *values: object) -> Iterator[None]:
        """If a rank leaves the block early, the others wait for one that never comes."""
        self.require_agreement(*values)
        try:
            yield
        except BaseException as error:
            if self.count > 1:
                self.note_loss(f"Rank {self.index} broke off in the middle of a pass ({error!r}). Start all again.")
            raise

    @contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.all_gather_json(str(error))
            raise
        for index, failure in enumerate(self.all_gather_json(None)):
            if failure is not None:
                raise ValueError(f"On rank {index}: {failure}")

    def note_loss(self, why: str) -> None:
        self.why_lost = self.why_lost or why
        self.lost.set()

    def lose(self, why: str) -> NoReturn:
        self.note_loss(why)
        raise RanksLostError(self.why_lost) from None

    def _gather_bytes(self, own: bytes) -> list[bytes]:
        gathered = self._run(mx.distributed.all_gather, mx.array(np.frombuffer(own, np.uint8)[None]))
        return [row.tobytes() for row in np.array(gathered)]

    def _run(self, collective: Callable[..., mx.array], array: mx.array) -> mx.array:
        if self.lost.is_set():
            self.lose(self.why_lost)
        mx.eval(array)  # apart, so that a failure of the GPU is not taken for one of the network
        try:
            mx.eval(result := collective(array, group=self._group, stream=mx.default_stream(mx.cpu)))
        except RuntimeError as error:
            self.lose(
                f"Rank {self.index} has lost another rank ({error}). See why that one ended, and start all again."
            )
        self.last_heard = time.monotonic()
        return result


class _DividedRows(RowShare):
    """An equal share, filled up with repeats of the last row. Every rank has the whole table, so no logits are sent.

    All go on from the gathered results alone, so chips that round differently still write the same tokens.
    """

    def __init__(self, ranks: Ranks, total: int) -> None:
        super().__init__(-(-total // ranks.count))
        self._ranks, self._total = ranks, total

    def own(self, whole: T) -> T:
        if self.count == self._total or whole is None:
            return whole
        array: Any = whole
        rows = np.minimum(np.arange(self.count) + self._ranks.index * self.count, self._total - 1)
        return array[mx.array(rows) if isinstance(whole, mx.array) else rows]

    def gather(self, tree: T) -> T:
        return self._ranks.gather(tree, lambda each: each.flatten(0, 1)[: self._total])


def join_ranks() -> Ranks:
    """Waits until all are connected. Each later call returns at once."""
    try:
        ranks = Ranks(mx.distributed.init())
    except RuntimeError as error:
        raise ConnectionError(f"The ranks cannot connect ({error}). Check their addresses and ports.") from None
    if ranks.count == 1:
        raise ValueError(f"Sharding needs several ranks, and this process is alone. Start it with: {_LAUNCH} ...")
    return ranks


def _has_content(leaf: object) -> bool:
    return isinstance(leaf, mx.array) and leaf.size > 0
