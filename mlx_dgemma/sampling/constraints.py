"""Limits on what a step may write: pinned rows, and banned tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ..model.cache import Block
from ..model.transformer import Network
from .canvas import advance
from .reading import Reading
from .step import CanvasState, DenoisingStep, queued


class Constraints(NamedTuple):
    is_pinned: np.ndarray  # by row
    tokens: np.ndarray  # by row; only the pinned ones count
    allowed: mx.array | None = None  # for each row, a bit for each token that may be written there

    def pinned(self, tokens: np.ndarray) -> np.ndarray:
        return np.where(self.is_pinned, self.tokens, tokens)


@dataclass(frozen=True, eq=False, kw_only=True)
class ConstrainedStep(DenoisingStep):
    """A pinned row counts as a prediction that is certain."""

    constraints: Constraints

    def finish(self, network: Network, hidden: mx.array, blocks: tuple[Block, ...]) -> CanvasState:
        is_pinned, tokens, allowed = self.constraints
        noise = self.noise._replace(tokens=self.constraints.pinned(self.noise.tokens))
        reading = Reading(network, hidden, self.temperature, noise.uniforms, False, allowed)
        prediction = reading.prediction
        prediction.argmax[is_pinned] = prediction.sampled[is_pinned] = tokens[is_pinned]
        prediction.entropy[is_pinned] = 0
        reading.needed[is_pinned] = 1  # their conditioning is replaced
        canvas = advance(self.state.canvas, prediction, noise, self.settings)
        if canvas.finished:
            return CanvasState(canvas)
        conditioning = mx.where(mx.array(is_pinned)[:, None], network.embed(mx.array(tokens)), reading.conditioning())
        return CanvasState(canvas, queued(conditioning))


def banning(tokens: Sequence[int], rows: np.ndarray, vocab_size: int) -> mx.array:
    """The `allowed` that bans `tokens` wherever `rows` is true."""
    bits = np.ones(-(-vocab_size // 32) * 32, dtype=bool)
    bits[list(tokens)] = False
    return mx.array(np.where(rows[:, None], np.packbits(bits, bitorder="little").view("<u4"), np.uint32(2**32 - 1)))
