"""One denoising step, for one canvas or several: two graphs a canvas, and a host sync after each.

The canvases pass the layers together. Then each is read in turn, so nothing as wide as the vocabulary grows with
their number.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ..config.sampler import SamplerSettings
from ..device import dtype_name
from ..model.attention import Segment
from ..model.cache import Block, Cache
from ..model.transformer import Model
from .canvas import Canvas, Noise, Prediction, advance
from .conditioning import condition
from .constraints import UNCONSTRAINED, Constraints
from .fast import Frozen, choose_rows
from .vocabulary import read_logits


class Denoising(NamedTuple):
    """A canvas between two steps. Its arrays are evaluated, so any thread may take the next one."""

    canvas: Canvas
    conditioning: mx.array | None = None  # [canvas, hidden]
    frozen: Frozen | None = None  # in fast mode
    chances: Sequence[np.ndarray] = ()  # under constraints, each span's probabilities for its options


class Step(NamedTuple):
    """All that decides a step's result, so it can be taken again."""

    cache: Cache
    state: Denoising
    noise: Noise
    settings: SamplerSettings
    constraints: Constraints = UNCONSTRAINED


class Rows(NamedTuple):
    """The positions of one canvas that a pass computes."""

    segment: Segment
    tokens: mx.array
    conditioning: mx.array | None


def denoise(model: Model, steps: Sequence[Step]) -> list[Denoising]:
    chosen = [choose_rows(each.state.canvas, each.state.frozen, each.settings) for each in steps]
    passed = run_layers(model, [_rows_of(step, rows) for step, rows in zip(steps, chosen, strict=True)])
    # Only fast mode keeps the keys and values. Dropped now, they are freed layer by layer.
    passed = [(own[0], own[1] if step.settings.fast else ()) for step, own in zip(steps, passed, strict=True)]
    return [_finish(model, step, rows, *own) for step, rows, own in zip(steps, chosen, passed, strict=True)]


def run_layers(model: Model, canvases: Sequence[Rows]) -> list[tuple[mx.array, tuple[Block, ...]]]:
    """Each canvas's hidden states, and its keys and values."""
    embedded = mx.concatenate([model.embed_canvas(each.tokens, each.conditioning) for each in canvases])
    result = model.forward(embedded, [each.segment for each in canvases])
    starts = list(accumulate((each.segment.width for each in canvases), initial=0))
    return [(result.hidden[starts[index] : starts[index + 1]], blocks) for index, blocks in enumerate(result.blocks)]


def _rows_of(step: Step, rows: np.ndarray | None) -> Rows:
    canvas, conditioning, frozen, _ = step.state
    if rows is None:
        return Rows(Segment(step.cache, len(canvas.tokens)), mx.array(canvas.tokens), conditioning)
    assert frozen is not None and conditioning is not None
    segment = Segment(step.cache, len(rows), positions=mx.array(rows), earlier=frozen.blocks)
    return Rows(segment, mx.array(canvas.tokens[rows]), conditioning[segment.positions])


def _finish(
    model: Model, step: Step, rows: np.ndarray | None, hidden: mx.array, blocks: tuple[Block, ...]
) -> Denoising:
    _, before, noise, settings, constraints = step
    softcap, temperature = model.config.text.softcap, settings.temperature(before.canvas.steps)
    logits = constraints.masked(model.head(hidden))
    uniforms = noise.uniforms if rows is None else noise.uniforms[rows]
    reading = read_logits(logits, softcap, mx.array(temperature), mx.array(uniforms))
    scores = constraints.score(logits, softcap, temperature)
    del logits  # so that MLX can free them as soon as they are read
    mx.eval(reading, scores, blocks)

    prediction = Prediction(np.array(reading.argmax), np.array(reading.sampled), np.array(reading.entropy))
    require_finite(model, bool(np.isfinite(prediction.entropy).all()))
    needed, tokens = np.array(reading.needed), before.canvas.tokens
    chances = constraints.choose(scores, noise, prediction, needed)
    if rows is not None:
        assert before.frozen is not None and before.canvas.prediction is not None
        pairs = zip(before.canvas.prediction, prediction, strict=True)
        prediction = Prediction(*(_patched(old, rows, new) for old, new in pairs))
        tokens = _patched(before.frozen.tokens, rows, tokens[rows])
    noise = noise._replace(tokens=constraints.pinned(noise.tokens))
    canvas = advance(before.canvas, prediction, noise, settings, may_converge=rows is None)
    if canvas.finished:
        return Denoising(canvas, chances=chances)

    conditioning = constraints.conditioned(model, condition(model, reading, needed), chances)
    if rows is not None:
        assert before.conditioning is not None
        conditioning = mx.put_along_axis(before.conditioning, mx.array(rows)[:, None], conditioning, axis=0)
    mx.eval(conditioning)
    return Denoising(canvas, conditioning, Frozen(blocks, tokens) if settings.fast else None, chances)


def require_finite(model: Model, finite: bool) -> None:
    if not finite:
        wider = {mx.float16: "bfloat16", mx.bfloat16: "float32"}.get(model.dtype)
        remedy = f"Load it with dtype={wider!r} (--dtype {wider}). If that fails too, the" if wider else "The"
        raise ValueError(
            f"The model gave NaN or infinite logits with dtype {dtype_name(model.dtype)}. "
            f"{remedy} weights are damaged: download or convert them again."
        )


def _patched(old: np.ndarray, rows: np.ndarray, new: np.ndarray) -> np.ndarray:
    result = old.copy()
    result[rows] = new
    return result
