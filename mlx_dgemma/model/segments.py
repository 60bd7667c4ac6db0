"""The kinds of rows in a pass. A segment is consecutive rows that continue one cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ..config.tuning import Variants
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

    @property
    def offsets(self) -> mx.array:
        """Each row's position in its whole text."""
        return mx.array([*range(self.start, self.start + self.width)] * self.stack)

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

    @property
    def offsets(self) -> mx.array:
        return self.positions.astype(mx.int32) + self.start

    def own_block(self, layer: int, computed: Block) -> Block:
        places = self.positions[None, None, :, None]
        pairs = zip(self.earlier[layer], computed, strict=True)
        return Block(*(mx.put_along_axis(old, places, new, axis=2) for old, new in pairs))


class Layout(NamedTuple):
    """All that a layer needs to know of a pass, outside attention. It has no position and no cache."""

    shapes: tuple[tuple[int, int], ...]  # each segment's stack and width
    is_causal: bool | mx.array  # of all rows or, where they differ, of each: [rows, 1]
    variants: Variants

    @classmethod
    def of(cls, segments: Sequence[Segment], variants: Variants) -> "Layout":
        shapes = tuple((segment.stack, segment.width) for segment in segments)
        kinds = [isinstance(segment, CausalSegment) for segment in segments]
        if len(set(kinds)) == 1:
            return cls(shapes, kinds[0], variants)
        return cls(shapes, mx.array(np.repeat(kinds, [stack * width for stack, width in shapes])[:, None]), variants)
