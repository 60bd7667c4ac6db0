"""A row's likeliest token, normalizer, entropy and sample, over the whole vocabulary.

A token's weight is exp((tanh(logit / softcap) - peak) * softcap / temperature), where `peak` is the top token's tanh.
All sums are float32. A sample takes two uniforms: one draws a block of tokens, and one a token in it.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from ...system import cpu
from ...system.device import fused_by_shape
from .headers import READ_LOGIT
from .kernel import MAX_THREADS, SIMD_WIDTH, Kernel, Shader
from .logits import GROUP, MAX_VOCAB, example_logits, in_parts, masked, shader_inputs, take_parts

# What a row gives whose logits hold NaN or +inf, or whose mask allows nothing.
NO_TOKEN = -1
# A lower one counts as this, which keeps every exponent finite.
MIN_TEMPERATURE = 1e-5
BLOCK = 512


class Summary(NamedTuple):
    argmax: mx.array  # [rows], int32
    sampled: mx.array  # [rows], int32
    entropy: mx.array  # [rows], in nats. Like the next two, it is NaN where the tokens are NO_TOKEN
    peak: mx.array  # [rows, 1]
    total: mx.array  # [rows, 1], the sum of the weights
    maxima: mx.array  # [rows, groups], of the logits
    # [rows, vocab], kept under the CPU shortcut alone: there, tanh and exp cost far more than memory does.
    weights: mx.array | None = None


def log_weights(logits: mx.array, peak: mx.array, temperature: mx.array, softcap: float) -> mx.array:
    """Finite even for -inf, whose weight is 0 all the same."""
    return (mx.tanh(logits.astype(mx.float32) / softcap) - peak) * (softcap / mx.maximum(temperature, MIN_TEMPERATURE))


def weigh(logits: mx.array, *scaling: Any) -> tuple[mx.array, mx.array]:
    """Each token's weight, and that times its logarithm. The arguments are those of `log_weights`."""
    logarithms = log_weights(logits, *scaling)
    weights = mx.exp(logarithms) * (logits > -mx.inf)
    return weights, weights * logarithms


@fused_by_shape
def _add_quarters(result: int, quarters: list[mx.array], *scaling: Any) -> mx.array:
    """MLX stores a chain's result before it sums it. With four terms added in the chain, that is a quarter as much.

    It gives one result of `weigh`: a chain with both would store what they share.
    """
    a, b, c, d = (weigh(each, *scaling)[result] for each in quarters)
    return (a + b) + (c + d)


def _sum_in_groups(x: mx.array) -> mx.array:
    """The CPU adds one term after another, which over hundreds of equal ones costs the entropy its bound."""
    return mx.unflatten(x, -1, (-1, math.gcd(x.shape[-1], GROUP))).sum(axis=-1).sum(axis=-1)


def _draw(weights: mx.array, uniforms: mx.array) -> mx.array:
    """The inverse of the cumulative distribution, [rows, 1]. No rounding makes it draw a weight of 0."""
    cumulative = weights.cumsum(axis=-1)
    first_past_or_last = mx.where(cumulative > uniforms * cumulative[:, -1:], mx.inf, cumulative)
    return mx.where(weights > 0, first_past_or_last, -1.0).argmax(axis=-1, keepdims=True)


def _summarize_plain(
    logits: mx.array, allowed: mx.array | None, softcap: float, temperature: mx.array, uniforms: mx.array
) -> Summary:
    """`temperature` is a scalar or [rows, 1], and `uniforms` is [rows, 2]."""
    logits = masked(logits, allowed)
    groups = in_parts(logits, GROUP)
    blocks = in_parts(logits, min(BLOCK, groups.shape[1] * GROUP))
    # Softcap and temperature keep the order, so maxima are taken on the raw logits.
    maxima = groups.max(axis=-1)
    top, top_group = maxima.max(axis=-1, keepdims=True), maxima.argmax(axis=-1, keepdims=True)
    argmax = top_group * GROUP + take_parts(groups, top_group).argmax(axis=-1, keepdims=True)

    sound = mx.abs(top) < mx.inf
    peak = mx.where(sound, mx.tanh(top.astype(mx.float32) / softcap), mx.nan)
    scaling, weights = (peak[..., None], temperature[..., None], softcap), None
    if cpu.takes_shortcut():
        terms = weigh(blocks, *scaling)
        weights = terms[0].flatten(1)[:, : logits.shape[1]]
        masses, weighted_logs = map(_sum_in_groups, terms)
    else:
        quarters = list(mx.split(blocks, 4, axis=-1))
        masses, weighted_logs = (_add_quarters(result, quarters, *scaling).sum(axis=-1) for result in (0, 1))
    total = _sum_in_groups(masses)[:, None]
    entropy = mx.log(total) - _sum_in_groups(weighted_logs)[:, None] / total

    block = _draw(masses, uniforms[:, :1])
    place = _draw(weigh(take_parts(blocks, block), peak, temperature, softcap)[0], uniforms[:, 1:])
    argmax, sampled = (mx.where(sound, each.astype(mx.int32), NO_TOKEN) for each in (argmax, block * BLOCK + place))
    return Summary(argmax[:, 0], sampled[:, 0], entropy[:, 0], peak, total, maxima, weights)


_HEADER = f"""{READ_LOGIT}
inline float capped(float logit, float softcap) {{
  return metal::precise::tanh(metal::clamp(logit / softcap, -20.0f, 20.0f));
}}
inline float rate_of(float softcap, float temperature) {{
  return softcap / metal::max(temperature, {MIN_TEMPERATURE}f);
}}
"""

# The one read of the logits. A SIMD group takes a block, a lane 16 tokens, so even one row is 16,384 threads.
# `sums` has each block's top logit, and its two sums with that logit as the peak.
_SUM_BLOCKS = Shader(
    "sum_blocks",
    inputs="logits allowed words softcap temperatures",
    outputs="sums maxima",
    header=_HEADER,
    source="""
    const int row = thread_position_in_grid.y, first = thread_position_in_grid.x * 16, block = first / 512;
    const int vocab = logits_shape[1], blocks = (vocab + 511) / 512, groups = (vocab + 31) / 32;
    if (block >= blocks) return;
    float own[16];
    float top = -INFINITY;
    for (int i = 0; i < 16; i++) {
      own[i] = read_logit(logits, allowed, vocab, words, row, first + i);
      top = metal::max(top, own[i]);
    }
    top = metal::max(top, simd_shuffle_xor(top, ushort(1)));
    if (first % 32 == 0 && first < vocab) maxima[row * groups + first / 32] = T(top);
    top = simd_max(top);

    const float peak = capped(top, softcap), rate = rate_of(softcap, temperatures[row % temperatures_shape[0]]);
    float mass = 0.0f, weighted_logs = 0.0f;
    for (int i = 0; i < 16; i++) {
      const float logarithm = (capped(own[i], softcap) - peak) * rate;
      const float weight = own[i] == -INFINITY ? 0.0f : metal::precise::exp(logarithm);
      mass += weight;
      weighted_logs += weight * logarithm;
    }
    mass = simd_sum(mass);
    weighted_logs = simd_sum(weighted_logs);
    if (first % 512 == 0) {
      sums[(row * blocks + block) * 3] = top;
      sums[(row * blocks + block) * 3 + 1] = mass;
      sums[(row * blocks + block) * 3 + 2] = weighted_logs;
    }
    """,
)

# `_draw`, for 16 weights a lane.
_DRAW = """
inline int draw_one(thread const float* weights, float fraction, int lane) {
  float own = 0.0f;
  for (int i = 0; i < 16; i++) own += weights[i];
  const float target = fraction * simd_sum(own);
  float cumulative = simd_prefix_exclusive_sum(own);
  int past = 512, last = 0;
  for (int i = 0; i < 16; i++) {
    cumulative += weights[i];
    if (weights[i] > 0.0f) {
      last = lane * 16 + i;
      if (cumulative > target) past = metal::min(past, last);
    }
  }
  past = simd_min(past);
  last = simd_max(last);
  return metal::min(past, last);
}
"""

# A SIMD group takes a row: first its blocks' sums, and then the tokens of the top block and of the drawn one.
_SUM_ROWS = Shader(
    "sum_rows",
    inputs="logits allowed words softcap temperatures uniforms sums",
    outputs="argmax sampled entropy peaks totals",
    header=_HEADER + _DRAW,
    source="""
    const int row = threadgroup_position_in_grid.x, lane = thread_index_in_simdgroup;
    const int vocab = logits_shape[1], blocks = sums_shape[1], count = metal::clamp(blocks - lane * 16, 0, 16);
    const int start = (row * blocks + lane * 16) * 3;
    float top = -INFINITY;
    for (int i = 0; i < count; i++) top = metal::max(top, sums[start + i * 3]);
    top = simd_max(top);

    const float peak = capped(top, softcap), rate = rate_of(softcap, temperatures[row % temperatures_shape[0]]);
    float weights[16];
    float total = 0.0f, weighted_logs = 0.0f;
    int top_block = blocks;
    for (int i = 0; i < 16; i++) weights[i] = 0.0f;
    for (int i = 0; i < count; i++) {
      const float block_top = sums[start + i * 3], mass = sums[start + i * 3 + 1];
      const float shift = (capped(block_top, softcap) - peak) * rate, factor = metal::precise::exp(shift);
      weights[i] = factor * mass;
      total += weights[i];
      weighted_logs += factor * (sums[start + i * 3 + 2] + shift * mass);
      if (block_top == top) top_block = metal::min(top_block, lane * 16 + i);
    }
    total = simd_sum(total);
    weighted_logs = simd_sum(weighted_logs);
    const int top_first = simd_min(top_block) * 512 + lane * 16;
    const int drawn_first = draw_one(weights, uniforms[row * 2], lane) * 512;

    int best = vocab;
    for (int i = 0; i < 16; i++) {
      if (read_logit(logits, allowed, vocab, words, row, top_first + i) == top) best = metal::min(best, top_first + i);
      const float logit = read_logit(logits, allowed, vocab, words, row, drawn_first + lane * 16 + i);
      weights[i] = logit == -INFINITY ? 0.0f : metal::precise::exp((capped(logit, softcap) - peak) * rate);
    }
    best = simd_min(best);
    const int drawn = drawn_first + draw_one(weights, uniforms[row * 2 + 1], lane);
    if (lane == 0) {
      const bool sound = metal::abs(top) < INFINITY;
      argmax[row] = sound ? best : -1;
      sampled[row] = sound ? drawn : -1;
      entropy[row] = sound ? metal::precise::log(total) - weighted_logs / total : NAN;
      peaks[row] = sound ? peak : NAN;
      totals[row] = sound ? total : NAN;
    }
    """,
)


def _summarize_metal(
    logits: mx.array, allowed: mx.array | None, softcap: float, temperature: mx.array, uniforms: mx.array
) -> Summary:
    rows, vocab = logits.shape
    if vocab > MAX_VOCAB:
        return _summarize_plain(logits, allowed, softcap, temperature, uniforms)
    blocks = -(-vocab // BLOCK)
    inputs = *shader_inputs(logits, allowed), mx.array(float(softcap)), temperature.reshape(-1)
    sums, maxima = _SUM_BLOCKS(
        *inputs,
        outputs=[((rows, blocks, 3), mx.float32), ((rows, -(-vocab // GROUP)), logits.dtype)],
        groups=(-(-blocks * SIMD_WIDTH // MAX_THREADS), rows),
        threads=min(MAX_THREADS, blocks * SIMD_WIDTH),
    )
    outputs = [*[((rows,), mx.int32)] * 2, ((rows,), mx.float32), *[((rows, 1), mx.float32)] * 2]
    results = _SUM_ROWS(*inputs, uniforms, sums, outputs=outputs, groups=(rows, 1), threads=SIMD_WIDTH)
    return Summary._make([*results, maxima, None])


def _examples(dtype: mx.Dtype) -> Iterator[tuple[Any, ...]]:
    for logits, allowed in example_logits(dtype):
        uniforms = np.random.default_rng(0).random((logits.shape[0], 2), np.float32)
        yield logits, allowed, 30.0, mx.array(0.8), mx.array(uniforms)


summarize = Kernel("vocabulary", _summarize_plain, _summarize_metal, _examples)
