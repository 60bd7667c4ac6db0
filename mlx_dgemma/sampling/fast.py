"""`fast` mode, which changes the algorithm: a step computes only the rows that are still unsettled.

The other rows, and all that follow an accepted end token, keep their keys, values and prediction from the last time
they were computed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ..config.sampler import SamplerSettings
from ..model.cache import Block, Cache
from ..model.segments import CausalSegment, PartialCanvasSegment, Segment
from ..model.transformer import Network
from .canvas import Canvas, Prediction, accept, advance
from .logprobs import TokenLogprob
from .reading import Reading
from .scored import ScoredState
from .step import CanvasState, DenoisingStep, queued


class FrozenRows(NamedTuple):
    """What a partial pass takes from the passes before it."""

    blocks: tuple[Block, ...]
    tokens: np.ndarray  # the input from which each position's keys and values were computed


@dataclass(frozen=True, eq=False, kw_only=True)
class FastState(ScoredState):
    frozen: FrozenRows


@dataclass(frozen=True, eq=False, kw_only=True)
class FastStep(DenoisingStep):
    end_tokens: Sequence[int] = ()
    alternatives: int | None = None  # for logprobs, if they are wanted

    keeps_blocks = True

    @cached_property
    def positions(self) -> np.ndarray | None:
        """Those that it computes, or None for all."""
        return choose_rows(self.state.canvas, self.state.frozen if isinstance(self.state, FastState) else None)

    @property
    def rows(self) -> int:
        return len(self.state.canvas.tokens if self.positions is None else self.positions)

    def inputs(self, network: Network, cache: Cache, after: CausalSegment | None) -> tuple[mx.array, Segment]:
        if self.positions is None:
            return super().inputs(network, cache, after)
        state, positions = self.state, mx.array(self.positions)
        assert isinstance(state, FastState) and state.conditioning is not None
        embedded = network.embed_canvas(mx.array(state.canvas.tokens[self.positions]), state.conditioning[positions])
        return embedded, PartialCanvasSegment(cache, self.rows, positions=positions, earlier=state.frozen.blocks)

    def finish(self, network: Network, hidden: mx.array, blocks: tuple[Block, ...]) -> CanvasState:
        before, rows = self.state, self.positions
        uniforms = self.noise.uniforms if rows is None else self.noise.uniforms[rows]
        mx.async_eval(hidden, blocks)
        reading = Reading(network, hidden, self.temperature, uniforms, self.greedy)
        prediction, tokens = reading.prediction, before.canvas.tokens
        logprobs = None if self.alternatives is None else reading.logprobs(self.alternatives)
        if rows is not None:
            prediction, tokens, logprobs = self._with_frozen_rows(rows, prediction, logprobs)
        length = reply_length(prediction, self.settings, self.end_tokens)
        canvas = advance(before.canvas, prediction, self.noise, self.settings, length)
        if canvas.finished:
            return ScoredState(canvas, logprobs=logprobs)
        conditioning = reading.conditioning()
        if rows is not None:
            assert before.conditioning is not None
            conditioning = mx.put_along_axis(before.conditioning, mx.array(rows)[:, None], conditioning, axis=0)
        return FastState(canvas, queued(conditioning), logprobs=logprobs, frozen=FrozenRows(blocks, tokens))

    def _with_frozen_rows(
        self, rows: np.ndarray, prediction: Prediction, logprobs: list[TokenLogprob] | None
    ) -> tuple[Prediction, np.ndarray, list[TokenLogprob] | None]:
        """The whole canvas's prediction, input tokens and logprobs, from those of the computed `rows`."""
        before = self.state
        assert isinstance(before, FastState) and before.canvas.prediction is not None
        pairs = zip(before.canvas.prediction, prediction, strict=True)
        prediction = Prediction(*(_patched(old, rows, new) for old, new in pairs))
        if logprobs is not None:
            logprobs = _patched(np.array(before.logprobs), rows, np.array(logprobs)).tolist()
        return prediction, _patched(before.frozen.tokens, rows, before.canvas.tokens[rows]), logprobs


def reply_length(prediction: Prediction, settings: SamplerSettings, end_tokens: Sequence[int]) -> int | None:
    """The positions up to the first accepted end token, if there is one."""
    accepted = accept(prediction.entropy, settings.entropy_bound)
    ends = np.flatnonzero(accepted & np.isin(prediction.argmax, end_tokens))
    return int(ends[0]) + 1 if len(ends) else None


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


def _patched(old: np.ndarray, rows: np.ndarray, new: np.ndarray) -> np.ndarray:
    result = old.copy()
    result[rows] = new
    return result
