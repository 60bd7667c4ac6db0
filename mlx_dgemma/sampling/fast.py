"""`fast` mode, which changes the algorithm: a step computes only the rows that are still unsettled.

The other rows, and all that follow an accepted end token, keep their keys, values and prediction from the last time
they were computed.
"""

from typing import NamedTuple

import numpy as np

from ..model.cache import Block
from .canvas import Canvas


class FrozenRows(NamedTuple):
    """What a partial pass takes from the passes before it."""

    blocks: tuple[Block, ...]
    tokens: np.ndarray  # the input from which each position's keys and values were computed


def choose_rows(canvas: Canvas, frozen: FrozenRows | None) -> np.ndarray | None:
    """The positions that the next step computes, or None for all of them."""
    if frozen is None:
        return None
    assert canvas.prediction is not None and canvas.accepted is not None
    width = len(canvas.tokens)
    dropped = np.arange(width) >= (canvas.length or width)
    # An accepted token is computed once more, so that the others attend to it and not to the noise before it.
    settled = canvas.accepted & (canvas.tokens == frozen.tokens)
    count = _rounded_up(int(np.sum(~settled & ~dropped)), width)
    if count >= width:
        return None
    # Spare rows go to the least sure of the settled positions, and then to those that follow the end token.
    urgency = np.where(dropped, -1, np.where(settled, canvas.prediction.entropy, np.inf))
    return np.sort(np.argsort(-urgency, kind="stable")[:count]).astype(np.int32)


def _rounded_up(rows: int, width: int) -> int:
    """To few sizes, since MLX compiles for each: of 256 rows, 8, 16 or a multiple of 32."""
    unit = max(1, width // 32)
    return next((size for size in (unit, 2 * unit) if rows <= size), -(-rows // (4 * unit)) * 4 * unit)
