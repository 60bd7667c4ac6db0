"""Sampling for causal rows. top_k and top_p find their cutoff in a histogram of the logits, so nothing is sorted."""

from typing import NamedTuple

import mlx.core as mx

from ..model.kernels.logits import masked
from ..model.kernels.summary import MIN_TEMPERATURE, summarize
from ..model.transformer import softcapped

# Probabilities are summed as integers, so the order in which a GPU adds them cannot move the cutoff.
_WHOLE_MASS = 2.0**31
_DIGIT_BITS = 16


class SamplingParams(NamedTuple):
    """Applied in this order, as in `transformers`. Tokens that tie with the last one kept are kept too."""

    temperature: float
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None


def sample_tokens(
    logits: mx.array,
    softcap: float,
    rule: SamplingParams,
    uniforms: mx.array,
    allowed: mx.array | None = None,
    *,
    kernel: bool = False,
) -> mx.array:
    """[rows] int32 tokens, or `summary.NO_TOKEN`. The arguments are those of `read_logits`."""
    if rule.temperature < MIN_TEMPERATURE or rule.top_k == 1:
        return summarize(kernel, logits, allowed, softcap, mx.array(1.0), uniforms).argmax
    if any(limit is not None for limit in (rule.top_k, rule.top_p, rule.min_p)):
        logits, allowed = truncated(masked(logits, allowed), softcap, rule), None
    return summarize(kernel, logits, allowed, softcap, mx.array(float(rule.temperature)), uniforms).sampled


def truncated(logits: mx.array, softcap: float, rule: SamplingParams) -> mx.array:
    """The logits, with -inf for each token that the rule leaves out."""
    if rule.top_k and rule.top_k < logits.shape[1]:
        logits = _keep_highest(logits, mx.array(1, mx.uint32), mx.array(rule.top_k, mx.uint32))
    if rule.top_p is not None and rule.top_p < 1:
        tempered = mx.where(logits == -mx.inf, -mx.inf, softcapped(logits, softcap) / rule.temperature)
        masses = mx.round(mx.softmax(tempered, axis=-1) * _WHOLE_MASS).astype(mx.uint32)
        total = masses.sum(axis=-1, keepdims=True)
        logits = _keep_highest(logits, masses, mx.clip((total * rule.top_p).astype(mx.uint32), 1, total))
    if rule.min_p:
        gaps = softcapped(logits.max(axis=-1, keepdims=True), softcap) - softcapped(logits, softcap)
        logits = mx.where(mx.exp(-gaps / rule.temperature) < rule.min_p, -mx.inf, logits)
    return logits


def _keep_highest(logits: mx.array, masses: mx.array, target: mx.array) -> mx.array:
    """Keeps each token above which lies less than `target` of the `masses`: a radix select, a digit at a time."""
    rows, width, bins = logits.shape[0], 8 * logits.dtype.size, 1 << _DIGIT_BITS
    bits = logits.view(mx.uint32 if width == 32 else mx.uint16).astype(mx.uint32)
    sign = mx.array(1 << width - 1, mx.uint32)
    keys = mx.where(logits < 0, bits, (sign - 1) - (bits & (sign - 1)))  # they rise as the logits fall
    cutoff = mx.zeros((rows, 1), mx.uint32)
    for shift in range(width - _DIGIT_BITS, -1, -_DIGIT_BITS):
        # Keys before the digits found so far fall in the first bin, and those after them in the last.
        digits = mx.minimum((mx.maximum(keys, cutoff) - cutoff) >> shift, bins - 1)
        histogram = mx.zeros((rows, bins), mx.uint32).at[mx.arange(rows)[:, None], digits].add(masses)
        cutoff += (histogram.cumsum(axis=-1) >= target).argmax(axis=-1, keepdims=True) << shift
    return mx.where(keys > cutoff, -mx.inf, logits)
