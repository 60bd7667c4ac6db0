"""`fast` mode, which changes the algorithm: between full passes, a step computes only some rows of the canvas.

The other rows keep their keys, values and prediction from the last time they were computed. Only a full pass can end
a canvas, by the same rule as in the default mode.
"""

from typing import NamedTuple

import numpy as np

from ..config.sampler import SamplerSettings
from ..model.cache import Block
from .canvas import Canvas, is_confident

FULL_PASS_INTERVAL = 8
# In eighths of the canvas: 32 rows of 256, a tile of Metal's products. Under 64 the experts lose their fast kernel.
_MIN_EIGHTHS, _MAX_EIGHTHS = 2, 3


class Frozen(NamedTuple):
    """What a partial pass takes from the passes before it."""

    blocks: tuple[Block, ...]
    tokens: np.ndarray  # the input from which each position's keys and values were computed


def choose_rows(canvas: Canvas, frozen: Frozen | None, settings: SamplerSettings) -> np.ndarray | None:
    """The positions that the next step computes, or None for all of them."""
    if frozen is None:
        return None
    assert canvas.prediction is not None and canvas.accepted is not None
    # An accepted token is computed once more, so that the others attend to it and not to the noise before it.
    settled = canvas.accepted & (canvas.tokens == frozen.tokens)
    unsettled = np.count_nonzero(~settled)
    due = canvas.steps % FULL_PASS_INTERVAL == 0 or canvas.steps + 1 == settings.max_denoising_steps
    eighth = len(settled) // 8
    if due or not unsettled or not eighth or is_confident(canvas.prediction, settings):
        return None
    count = eighth * np.clip(-(-unsettled // eighth), _MIN_EIGHTHS, _MAX_EIGHTHS)
    if np.count_nonzero(canvas.accepted & ~settled) >= count:
        return None  # the newly accepted tokens would leave no row for the undecided positions
    # The surest unsettled positions are the next to be accepted. Spare rows go to the least sure settled ones.
    entropy = canvas.prediction.entropy
    return np.sort(np.lexsort((np.where(settled, -entropy, entropy), settled))[:count]).astype(np.int32)
