"""One denoising step: the rows that a canvas adds to a pass, and two graphs after it, each with a host sync."""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ..config.sampler import SamplerSettings
from ..distributed.rows import Rows
from ..model.cache import Block, Cache
from ..model.segments import CanvasSegment, PartialCanvasSegment, Segment
from ..model.transformer import Network
from ..system.device import dtype_name
from .canvas import Canvas, Noise, Prediction, advance
from .conditioning import condition
from .constraints import UNCONSTRAINED, Constraints
from .fast import FrozenRows, choose_rows
from .logprobs import TokenLogprob, as_token_logprobs
from .vocabulary import read_logits, read_logprobs


class CanvasState(NamedTuple):
    """A canvas between two steps. Its arrays are evaluated, so any thread may take the next one."""

    canvas: Canvas
    conditioning: mx.array | None = None  # [canvas, hidden]
    frozen: FrozenRows | None = None  # in fast mode
    choice_probabilities: Sequence[np.ndarray] = ()  # under constraints, each span's for its options
    logprobs: list[TokenLogprob] | None = None  # of each position's likeliest token


class Step(NamedTuple):
    """Every input of a denoising step, so that a failed pass can be run again."""

    cache: Cache
    state: CanvasState
    noise: Noise
    settings: SamplerSettings
    constraints: Constraints = UNCONSTRAINED
    greedy: bool = False  # an accepted position takes its likeliest token
    logprobs: int | None = None  # how many alternatives
    end_tokens: Sequence[int] = ()  # fast mode drops the rows after one

    @property
    def positions(self) -> np.ndarray | None:
        """Those that it computes, or None for all."""
        return choose_rows(self.state.canvas, self.state.frozen)

    @property
    def rows(self) -> int:
        return len(self.state.canvas.tokens if (positions := self.positions) is None else positions)

    def inputs(self, network: Network) -> tuple[mx.array, Segment]:
        tokens, conditioning, frozen = self.state.canvas.tokens, self.state.conditioning, self.state.frozen
        if (positions := self.positions) is None:
            return network.embed_canvas(mx.array(tokens), conditioning), CanvasSegment(self.cache, len(tokens))
        assert frozen is not None and conditioning is not None
        segment = PartialCanvasSegment(self.cache, len(positions), positions=mx.array(positions), earlier=frozen.blocks)
        return network.embed_canvas(mx.array(tokens[positions]), conditioning[segment.positions]), segment


def finish_step(network: Network, step: Step, hidden: mx.array, blocks: tuple[Block, ...]) -> CanvasState:
    before, noise, settings, constraints, rows = step.state, step.noise, step.settings, step.constraints, step.positions
    softcap, temperature = network.config.text.softcap, settings.temperature(before.canvas.steps)
    kernel = network.variants.vocabulary_kernel
    share = Rows(network.ranks, len(hidden), divided=not constraints.has_choices)
    logits, allowed = network.head(share.own(hidden)), share.own(constraints.allowed)
    uniforms = mx.array(share.own(noise.uniforms if rows is None else noise.uniforms[rows]))
    output = read_logits(logits, softcap, mx.array(temperature), uniforms, allowed, kernel=kernel)
    scores = constraints.score(logits, softcap, temperature)
    # Lazy, and computed only if the canvas may end on these rows.
    wanted = (
        None if step.logprobs is None else read_logprobs(logits, softcap, output.argmax, step.logprobs, kernel=kernel)
    )
    del logits  # so that MLX can free them as soon as they are read
    mx.eval(output, scores, blocks)

    sampled = output.argmax if step.greedy else output.sampled
    *predicted, needed = map(np.array, share.gather([output.argmax, sampled, output.entropy, output.needed]))
    prediction, tokens = Prediction(*predicted), before.canvas.tokens
    require_finite(network, bool(np.isfinite(prediction.entropy).all()))
    probabilities = constraints.choose(network.ranks.of_leader(scores), noise, prediction, needed)
    argmax = prediction.argmax.tolist()
    if rows is not None:
        assert before.frozen is not None and before.canvas.prediction is not None
        pairs = zip(before.canvas.prediction, prediction, strict=True)
        prediction = Prediction(*(_patched(old, rows, new) for old, new in pairs))
        tokens = _patched(before.frozen.tokens, rows, tokens[rows])
    noise = noise._replace(tokens=constraints.pinned(noise.tokens))
    canvas = advance(before.canvas, prediction, noise, settings, step.end_tokens)
    logprobs = None
    if wanted is not None and (canvas.finished or settings.fast):
        logprobs = as_token_logprobs(argmax, share.gather(wanted))
        if rows is not None:
            logprobs = _patched(np.array(before.logprobs), rows, np.array(logprobs)).tolist()
    if canvas.finished:
        return CanvasState(canvas, choice_probabilities=probabilities, logprobs=logprobs)

    conditioning = share.gather(condition(network, output, share.own(needed)))
    conditioning = constraints.conditioned(network, conditioning, probabilities)
    if rows is not None:
        assert before.conditioning is not None
        conditioning = mx.put_along_axis(before.conditioning, mx.array(rows)[:, None], conditioning, axis=0)
    mx.eval(conditioning)
    return CanvasState(
        canvas, conditioning, FrozenRows(blocks, tokens) if settings.fast else None, probabilities, logprobs
    )


def require_finite(network: Network, finite: bool) -> None:
    if not finite:
        wider = {mx.float16: "bfloat16", mx.bfloat16: "float32"}.get(network.dtype)
        remedy = f"Load it with dtype={wider!r} (--dtype {wider}). If that fails too, the" if wider else "The"
        raise ValueError(
            f"The model gave NaN or infinite logits with dtype {dtype_name(network.dtype)}. "
            f"{remedy} weights are damaged: download or convert them again."
        )


def _patched(old: np.ndarray, rows: np.ndarray, new: np.ndarray) -> np.ndarray:
    result = old.copy()
    result[rows] = new
    return result
