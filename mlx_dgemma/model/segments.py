"""The kinds of rows in a pass. A segment is consecutive rows that continue one cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import mlx.core as mx
import numpy as np

from .cache import Block, Cache


@dataclass(frozen=True, eq=False)
class Segment:
    """What the three kinds below share."""

    cache: Cache
    width: int
    # Training: this many sequences of `width` rows each, which the cache stacks along its first axis.
    stack: int = 1
    # For a canvas: earlier rows of the same pass, which lie between the cache and it, as a prompt's last chunk does.
    after: "CausalSegment | None" = None

    @property
    def start(self) -> int:
        """The position of its first row."""
        return self.cache.length + (self.after.width if self.after else 0)

    @property
    def keys(self) -> int:
        """How many keys follow the cache's."""
        return self.width

    @cached_property
    def offsets(self) -> mx.array:
        """Each row's position in its whole text."""
        return mx.array(np.tile(np.arange(self.width, dtype=np.int32), self.stack) + self.start)

    def own_block(self, layer: int, computed: Block) -> Block:
        """The keys and values that follow the cache's, from those that this pass computed."""
        return computed


@dataclass(frozen=True, eq=False, kw_only=True)
class CausalSegment(Segment):
    """Each row sees only those before it: a prefill, a commit, or causal tokens."""

    # The (start, stop) rows of each image, inside which attention sees both ways.
    images: tuple[tuple[int, int], ...] = ()
    # Whether only the cache wants its rows, as in a prefill or a commit.
    keys_only: bool = False
    # Whether the GPU starts on the first layers while Python still builds the rest. Such a pass cannot be traced.
    eager: bool = False


class CanvasSegment(Segment):
    """All rows see each other."""


@dataclass(frozen=True, eq=False, kw_only=True)
class PartialCanvasSegment(CanvasSegment):
    """Some of a canvas's rows, in fast mode. The others keep their keys and values."""

    positions: mx.array  # of each row in the canvas
    earlier: Sequence[Block]  # the whole canvas's keys and values from the pass before, by layer

    @property
    def keys(self) -> int:
        return self.earlier[0].tokens

    @cached_property
    def offsets(self) -> mx.array:
        return self.positions.astype(mx.int32) + self.start

    def own_block(self, layer: int, computed: Block) -> Block:
        places = self.positions[None, None, :, None]
        pairs = zip(self.earlier[layer], computed, strict=True)
        return Block(*(mx.put_along_axis(old, places, new, axis=2) for old, new in pairs))


def causal_rows(segments: Sequence[Segment]) -> bool | mx.array:
    """Whether the rows are causal: one answer if they are all alike, and otherwise [rows, 1]."""
    kinds = [isinstance(segment, CausalSegment) for segment in segments]
    if len(set(kinds)) == 1:
        return kinds[0]
    return mx.array(np.repeat(kinds, [segment.stack * segment.width for segment in segments])[:, None])
