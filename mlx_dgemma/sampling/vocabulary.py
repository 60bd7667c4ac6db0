"""All that a step reads from its [rows, vocab] logits, with no sort of the vocabulary. `kernels` has the passes."""

from typing import Any, NamedTuple

import mlx.core as mx

from ..model.kernels.candidates import likeliest
from ..model.kernels.summary import log_weights, summarize, weigh
from ..model.memory import candidate_count
from ..system.device import fused_by_shape

# Self-conditioning may leave out this much of a row's probability.
MAX_DROPPED_MASS = 1e-3


class Distribution(NamedTuple):
    """Enough to recompute any token's probability. The fields are those of `summarize` and its result."""

    logits: mx.array
    allowed: mx.array | None
    peak: mx.array
    total: mx.array
    temperature: mx.array
    softcap: float
    weights: mx.array | None

    def of_rows(self, rows: mx.array) -> "Distribution":
        own: list[Any] = [each[rows] if isinstance(each, mx.array) and each.ndim == 2 else each for each in self]
        return Distribution(*own)


class SamplerOutput(NamedTuple):
    argmax: mx.array  # [rows]
    sampled: mx.array  # [rows]
    entropy: mx.array  # [rows], in nats; NaN where the logits are not finite
    candidates: mx.array  # [rows, k], the likeliest tokens in falling order
    probabilities: mx.array  # [rows, k], theirs
    needed: mx.array  # [rows], how many candidates hold all but MAX_DROPPED_MASS; above k where none do
    distribution: Distribution


class Logprobs(NamedTuple):
    chosen: mx.array  # [rows], of the given tokens; NaN where the logits are not finite
    top_tokens: mx.array  # [rows, count], in falling order
    top: mx.array  # [rows, count], theirs


def read_logits(
    logits: mx.array,
    softcap: float,
    temperature: mx.array,
    uniforms: mx.array,
    allowed: mx.array | None = None,
    *,
    kernel: bool = False,
) -> SamplerOutput:
    """`logits` are from before the softcap. `temperature` is a scalar or [rows, 1]; `uniforms` is [rows, 2].

    `allowed` is a mask as `masked` takes it. The other tokens, and those at -inf, have no probability at all.
    """
    summary = summarize(kernel, logits, allowed, softcap, temperature, uniforms)
    argmax, sampled, entropy, peak, total, maxima, weights = summary
    candidates, values = likeliest(kernel, logits, allowed, maxima, max(1, candidate_count(logits.shape[1])))
    top_probabilities = probabilities(values, peak, total, temperature, softcap, "float32")
    needed = 1 + (top_probabilities.cumsum(axis=-1) < 1 - MAX_DROPPED_MASS).sum(axis=-1)
    distribution = Distribution(logits, allowed, peak, total, temperature, softcap, weights)
    return SamplerOutput(argmax, sampled, entropy, candidates, top_probabilities, needed, distribution)


def read_logprobs(logits: mx.array, softcap: float, tokens: mx.array, count: int, *, kernel: bool = False) -> Logprobs:
    """Of `tokens`, [rows], and of each row's `count` likeliest, at temperature 1."""
    (rows, vocab), one = logits.shape, mx.array(1.0)
    summary = summarize(kernel, logits, None, softcap, one, mx.zeros((rows, 2)))
    top_tokens, values = mx.zeros((rows, 0), mx.uint32), logits[:, :0]
    if count:
        top_tokens, values = likeliest(kernel, logits, None, summary.maxima, min(count, vocab))
    values = mx.concatenate([mx.take_along_axis(logits, tokens[:, None], axis=1), values], axis=1)
    logprobs = log_weights(values, summary.peak, one, softcap) - mx.log(summary.total)
    return Logprobs(logprobs[:, 0], top_tokens, logprobs[:, 1:])


@fused_by_shape
def probabilities(
    logits: mx.array, peak: mx.array, total: mx.array, temperature: mx.array, softcap: float, dtype: str
) -> mx.array:
    return (weigh(logits, peak, temperature, softcap)[0] / total).astype(getattr(mx, dtype))
