"""All that a step reads from its [rows, vocab] logits, in few passes over them and with no sort of the vocabulary.

Entropy and sampling cover the whole vocabulary. With 16-bit logits no float32 array of that width is stored:
the unnormalized probabilities are kept in float16 and summed block by block, and the blocks that decide the result,
the top token's and the sampled one, are computed again in float32.
"""

import math
from typing import NamedTuple

import mlx.core as mx

from ..device import fused
from ..model.memory import candidate_count
from ..model.products import sum_last_axis
from ..model.transformer import softcapped

# The top token's weight. With it, float16 holds probabilities down to 1e-11 of the top.
TOP_WEIGHT = 2.0**14
# Self-conditioning may leave out this much of a row's probability.
MAX_DROPPED_MASS = 1e-3

_MASS_BLOCK = 512
_MAXIMA_BLOCK = 32
_MIN_CANDIDATES = 8


class Reading(NamedTuple):
    argmax: mx.array  # [rows]
    sampled: mx.array  # [rows]
    entropy: mx.array  # [rows], in nats; NaN where the logits are not finite
    weights: mx.array  # [rows, vocab], proportional to the probabilities
    total: mx.array  # [rows, 1], the sum of the weights
    candidates: mx.array  # [rows, k], the likeliest tokens in falling order
    probabilities: mx.array  # [rows, k], theirs
    needed: mx.array  # [rows], how many candidates hold all but MAX_DROPPED_MASS; above k where none do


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
) -> Reading:
    """`logits` are from before the softcap. `temperature` is a scalar or [rows, 1]; `uniforms` is [rows, 2].

    `allowed` is [rows, ceil(vocab / 32)] 32-bit words, a bit for each token. The others have no probability at all.
    """
    logits = masked(logits, allowed)
    rows, vocab = logits.shape
    cap = mx.array(softcap)
    block_size, fine_size = math.gcd(vocab, _MASS_BLOCK), math.gcd(vocab, _MAXIMA_BLOCK)
    # Softcap and temperature keep the order, so maxima are taken on the raw logits.
    maxima = logits.reshape(rows, -1, fine_size).max(axis=-1)
    raw_top = maxima.max(axis=-1, keepdims=True)
    top = softcapped(raw_top, cap)

    def weigh_exactly(some: mx.array) -> mx.array:
        return _weigh(some.astype(mx.float32), top, cap, temperature)[0]

    weights, weighted_gaps = _weigh(logits, top, cap, temperature)
    top_block = maxima.argmax(axis=-1, keepdims=True) // (block_size // fine_size)
    top_logits = _take_blocks(logits, top_block, block_size)
    masses = sum_last_axis(weights.reshape(rows, -1, block_size))
    masses = mx.put_along_axis(masses, top_block, weigh_exactly(top_logits).sum(axis=-1, keepdims=True), axis=-1)
    total = masses.sum(axis=-1, keepdims=True)
    mean_gap = sum_last_axis(weighted_gaps.reshape(rows, -1, block_size)).sum(axis=-1, keepdims=True) / total
    entropy = mx.where(mx.isfinite(raw_top), mx.log(total / TOP_WEIGHT) + mean_gap, mx.nan)

    drawn_block = _draw(masses, uniforms[:, :1])
    drawn = _draw(weigh_exactly(_take_blocks(logits, drawn_block, block_size)), uniforms[:, 1:])

    candidates = _likeliest(logits, maxima, candidate_count(vocab) if candidate_count(vocab) >= _MIN_CANDIDATES else 1)
    probabilities = weigh_exactly(mx.take_along_axis(logits, candidates, axis=-1)) / total
    return Reading(
        argmax=top_block[:, 0] * block_size + top_logits.argmax(axis=-1),
        sampled=(drawn_block * block_size + drawn)[:, 0],
        entropy=entropy[:, 0],
        weights=weights,
        total=total,
        candidates=candidates,
        probabilities=probabilities,
        needed=1 + (probabilities.cumsum(axis=-1) < 1 - MAX_DROPPED_MASS).sum(axis=-1),
    )


def read_logprobs(logits: mx.array, softcap: float, tokens: mx.array, count: int, *, kernel: bool = False) -> Logprobs:
    """Of `tokens`, [rows], and of each row's `count` likeliest, at temperature 1."""
    rows, vocab = logits.shape
    maxima = logits.reshape(rows, -1, math.gcd(vocab, _MAXIMA_BLOCK)).max(axis=-1)
    likeliest = _likeliest(logits, maxima, min(count, vocab)) if count else mx.zeros((rows, 0), mx.uint32)
    picked = mx.take_along_axis(logits, mx.concatenate([tokens[:, None].astype(mx.uint32), likeliest], axis=1), axis=1)
    total = read_logits(logits, softcap, mx.array(1.0), mx.zeros((rows, 2))).total
    logprobs = softcapped(picked, softcap) - softcapped(maxima.max(axis=-1, keepdims=True), softcap)
    logprobs -= mx.log(total / TOP_WEIGHT)
    return Logprobs(logprobs[:, 0], likeliest, logprobs[:, 1:])


def masked(logits: mx.array, allowed: mx.array | None) -> mx.array:
    """A token that is not allowed gets -inf, which here means no probability, whatever the softcap makes of it."""
    if allowed is None:
        return logits
    bits = (allowed.astype(mx.uint32)[..., None] >> mx.arange(32, dtype=mx.uint32)) & 1
    return mx.where(bits.flatten(-2)[:, : logits.shape[1]], logits, -mx.inf)


@fused
def _weigh(logits: mx.array, top: mx.array, softcap: mx.array, temperature: mx.array) -> tuple[mx.array, mx.array]:
    """Each token's weight, and that times its gap below the top. Entropy is log(total) plus the mean gap."""
    gap = mx.minimum(mx.abs(top - softcapped(logits, softcap)) / temperature, 80.0)
    weight = mx.where(logits == -mx.inf, 0.0, mx.exp(-gap) * TOP_WEIGHT)
    # float16 beside a bfloat16 model too: bfloat16 has too few digits for the bound on the sampled distribution.
    dtype = mx.float32 if logits.dtype == mx.float32 else mx.float16
    return weight.astype(dtype), (weight * gap).astype(dtype)


def _take_blocks(logits: mx.array, blocks: mx.array, size: int) -> mx.array:
    rows = logits.shape[0]
    return mx.take_along_axis(logits.reshape(rows, -1, size), blocks[..., None], axis=1).reshape(rows, -1)


def _draw(weights: mx.array, uniform: mx.array) -> mx.array:
    """The inverse of the cumulative distribution, [rows, 1]. No rounding makes it draw a weight of zero."""
    cumulative = weights.cumsum(axis=-1)
    reached = mx.where(cumulative > uniform * cumulative[:, -1:], mx.inf, cumulative)
    return mx.where(weights > 0, reached, -1.0).argmax(axis=-1, keepdims=True)


def _likeliest(logits: mx.array, maxima: mx.array, count: int) -> mx.array:
    """The top k tokens lie in the k blocks with the highest maxima, so only those blocks are sorted."""
    if count == 1:
        return logits.argmax(axis=-1, keepdims=True)
    size = logits.shape[1] // maxima.shape[1]
    blocks = mx.sort(mx.argsort(-maxima, axis=-1)[:, :count], axis=-1)
    best = mx.argsort(-_take_blocks(logits, blocks, size), axis=-1)[:, :count]
    return mx.take_along_axis(blocks, best // size, axis=-1) * size + best % size
