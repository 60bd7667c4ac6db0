"""A layer's work before and after attention, compiled. Python then makes two calls where it would make hundreds.

Attention itself stays outside, since its shapes change with every token. So nothing is traced again as a text grows.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import mlx.core as mx

from .attention import Attention
from .segments import Layout

# The layouts that are compiled: up to so many segments of one kind, and of one of these widths. Tracing one takes about
# as long as building ten passes does, so the others are built each time. No row is added to fit: it would cost experts.
COMPILED_WIDTHS = (1, 2, 3, 4, 6, 8, 16, 32, 64, 128, 256)
MAX_COMPILED_SEGMENTS = 16


class Stages(NamedTuple):
    """Of one layer, for one layout."""

    before_attention: Callable[[mx.array, mx.array], list[list[mx.array]]]
    attention: Attention
    after_attention: Callable[[mx.array, list[mx.array]], mx.array]


def repeats(layout: Layout) -> bool:
    """Whether it is one of the few layouts that pass after pass has."""
    (_, width), *others = set(layout.shapes)
    is_uniform = not others and isinstance(layout.is_causal, bool)
    return is_uniform and width in COMPILED_WIDTHS and len(layout.shapes) <= MAX_COMPILED_SEGMENTS


class CompiledLayers(threading.local):
    """Each thread has its own, as MLX keeps its traces. A trace holds the weights that it saw."""

    def __init__(self) -> None:
        self._weights: Hashable = None
        self._by_layout: dict[Layout, Sequence[Stages]] = {}

    def get(self, weights: Hashable, layout: Layout, make: Callable[[Layout], Sequence[Stages]]) -> Sequence[Stages]:
        """`weights` is a token that changes with them. `make` gives every layer's stages, if they are not here yet."""
        if weights != self._weights:
            self._weights, self._by_layout = weights, {}
        if (stages := self._by_layout.get(layout)) is None:
            stages = self._by_layout[layout] = make(layout)
        return stages
