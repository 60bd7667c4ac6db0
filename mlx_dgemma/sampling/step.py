"""One denoising step: two graphs, and a host sync after each."""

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
from .fast import Frozen, choose_rows
from .vocabulary import Reading, read_logits


class Denoising(NamedTuple):
    """A canvas between two steps. Its arrays are evaluated, so any thread may take the next one."""

    canvas: Canvas
    conditioning: mx.array | None = None  # [canvas, hidden]
    frozen: Frozen | None = None  # in fast mode


def read_canvas(
    model: Model,
    segment: Segment,
    tokens: mx.array,
    conditioning: mx.array | None,
    temperature: mx.array,
    uniforms: mx.array,
) -> tuple[Reading, tuple[Block, ...]]:
    """The step's first graph, from tokens to all that the sampler needs of the logits."""
    result = model.forward(model.embed_canvas(tokens, conditioning), [segment], causal=False)
    return read_logits(model.head(result.hidden), model.config.text.softcap, temperature, uniforms), result.blocks[0]


def denoise(model: Model, cache: Cache, state: Denoising, noise: Noise, settings: SamplerSettings) -> Denoising:
    canvas, conditioning, frozen = state
    rows = choose_rows(canvas, frozen, settings) if frozen else None
    if rows is None:
        segment, tokens, uniforms = Segment(cache, len(canvas.tokens)), canvas.tokens, noise.uniforms
    else:
        assert frozen is not None and conditioning is not None
        segment = Segment(cache, len(rows), positions=mx.array(rows), earlier=frozen.blocks)
        tokens, uniforms, conditioning = canvas.tokens[rows], noise.uniforms[rows], conditioning[segment.positions]

    temperature = mx.array(settings.temperature(canvas.steps))
    reading, blocks = read_canvas(model, segment, mx.array(tokens), conditioning, temperature, mx.array(uniforms))
    blocks = blocks if settings.fast else ()
    mx.eval(reading, blocks)
    prediction = prediction_of(model, reading)

    if rows is not None:
        assert frozen is not None and canvas.prediction is not None
        prediction = Prediction(
            *(_patched(old, rows, new) for old, new in zip(canvas.prediction, prediction, strict=True))
        )
        tokens = _patched(frozen.tokens, rows, tokens)
    canvas = advance(canvas, prediction, noise, settings, may_converge=rows is None)
    if canvas.finished:
        return Denoising(canvas)

    conditioning = condition(model, reading, np.array(reading.needed))
    if segment.positions is not None:
        assert state.conditioning is not None
        conditioning = mx.put_along_axis(state.conditioning, segment.positions[:, None], conditioning, axis=0)
    mx.eval(conditioning)
    return Denoising(canvas, conditioning, Frozen(blocks, tokens) if settings.fast else None)


def prediction_of(model: Model, reading: Reading) -> Prediction:
    prediction = Prediction(np.array(reading.argmax), np.array(reading.sampled), np.array(reading.entropy))
    require_finite(model, bool(np.isfinite(prediction.entropy).all()))
    return prediction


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
