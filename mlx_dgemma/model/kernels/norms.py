"""A layer's norms and residual sums, before and after its feed-forward half. A threadgroup takes a row."""

from collections.abc import Iterator, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from ...system.device import fused
from .kernel import MAX_THREADS, SIMD_WIDTH, Kernel, Shader

# From each thread's sum of squares to the row's factor. `sums` serves one call, so no second barrier guards it.
_NORM_FACTOR = """
inline float norm_factor(float squares, threadgroup float* sums, int lead, int groups, int width, float eps) {
  squares = simd_sum(squares);
  if (lead % 32 == 0) sums[lead / 32] = squares;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  float total = 0.0f;
  for (int group = 0; group < groups; group++) total += sums[group];
  return metal::precise::rsqrt(total / float(width) + eps);
}
"""
_ROW = """
    const int lead = thread_index_in_threadgroup, groups = simdgroups_per_threadgroup, width = x_shape[1];
    const size_t row = threadgroup_position_in_grid.x, first = row * width;
"""


def _add_attention_plain(x: mx.array, attended: mx.array, weights: Sequence[mx.array], eps: float) -> list[mx.array]:
    """The residual stream after attention, and then its norms for the shared MLP, the experts and the router."""
    own, shared, routed, router = weights
    x = x + mx.fast.rms_norm(attended, own, eps)
    normed = mx.fast.rms_norm(x, None, eps)
    return [x, *(normed * weight for weight in (shared, routed, router * x.shape[1] ** -0.5))]


_ADD_ATTENTION = Shader(
    "add_attention",
    inputs="x attended own shared routed router eps",
    outputs="sum for_shared for_routed for_router",
    header=_NORM_FACTOR,
    source=_ROW
    + """
    threadgroup float sums[2 * 32];
    float squares = 0.0f;
    for (int i = lead; i < width; i += 32 * groups) squares += float(attended[first + i]) * float(attended[first + i]);
    const float inner = norm_factor(squares, sums, lead, groups, width, eps);
    squares = 0.0f;
    for (int i = lead; i < width; i += 32 * groups) {
      const T value = T(float(x[first + i]) + float(attended[first + i]) * inner * float(own[i]));
      sum[first + i] = value;
      squares += float(value) * float(value);
    }
    const float outer = norm_factor(squares, sums + 32, lead, groups, width, eps);
    const float shrink = metal::precise::rsqrt(float(width));
    for (int i = lead; i < width; i += 32 * groups) {
      const float normed = float(sum[first + i]) * outer;
      for_shared[first + i] = T(normed * float(shared[i]));
      for_routed[first + i] = T(normed * float(routed[i]));
      for_router[first + i] = T(normed * float(router[i]) * shrink);
    }
    """,
)


def _add_attention_metal(x: mx.array, attended: mx.array, weights: Sequence[mx.array], eps: float) -> list[mx.array]:
    return _by_row(_ADD_ATTENTION, x, attended, *weights, mx.array(eps), results=4)


def _add_feed_forward_plain(
    x: mx.array, shared: mx.array, routed: mx.array, weights: Sequence[mx.array], scalar: mx.array, eps: float
) -> mx.array:
    """The layer's output. `scalar` is [1] or [rows, 1]."""
    update = mx.fast.rms_norm(shared, weights[0], eps) + mx.fast.rms_norm(routed, weights[1], eps)
    return _add_and_scale(x, mx.fast.rms_norm(update, weights[2], eps), scalar)


@fused
def _add_and_scale(residual: mx.array, update: mx.array, scalar: mx.array) -> mx.array:
    return (residual + update) * scalar


_ADD_FEED_FORWARD = Shader(
    "add_feed_forward",
    inputs="x shared routed of_shared of_routed of_both scalar eps",
    outputs="sum",
    header=_NORM_FACTOR,
    source=_ROW
    + """
    threadgroup float sums[3 * 32];
    float a = 0.0f, b = 0.0f, squares = 0.0f;
    for (int i = lead; i < width; i += 32 * groups) {
      a += float(shared[first + i]) * float(shared[first + i]);
      b += float(routed[first + i]) * float(routed[first + i]);
    }
    a = norm_factor(a, sums, lead, groups, width, eps);
    b = norm_factor(b, sums + 32, lead, groups, width, eps);
    for (int i = lead; i < width; i += 32 * groups) {
      const T both = T(float(shared[first + i]) * a * float(of_shared[i])
                       + float(routed[first + i]) * b * float(of_routed[i]));
      sum[first + i] = both;
      squares += float(both) * float(both);
    }
    const float outer = norm_factor(squares, sums + 64, lead, groups, width, eps);
    const float scale = float(scalar[scalar_shape[0] > 1 ? row : 0]);
    for (int i = lead; i < width; i += 32 * groups) {
      sum[first + i] = T((float(x[first + i]) + float(sum[first + i]) * outer * float(of_both[i])) * scale);
    }
    """,
)


def _add_feed_forward_metal(
    x: mx.array, shared: mx.array, routed: mx.array, weights: Sequence[mx.array], scalar: mx.array, eps: float
) -> mx.array:
    return _by_row(_ADD_FEED_FORWARD, x, shared, routed, *weights, scalar, mx.array(eps), results=1)[0]


def _by_row(shader: Shader, x: mx.array, *others: mx.array, results: int) -> list[mx.array]:
    threads = min(MAX_THREADS, -(-x.shape[1] // SIMD_WIDTH) * SIMD_WIDTH)
    return shader(x, *others, outputs=[(x.shape, x.dtype)] * results, groups=(x.shape[0], 1), threads=threads)


def _examples(dtype: mx.Dtype) -> Iterator[tuple[list[mx.array], list[mx.array], mx.array]]:
    """Three sets of rows, four weights, and a scalar for each row."""
    random = np.random.default_rng(0)
    for rows in (9, 1):
        drawn = random.uniform(-1, 1, (3, rows, 300)), random.uniform(0.3, 1, (4, 300)), random.random((rows, 1))
        inputs, weights, scalar = (mx.array(each).astype(dtype) for each in drawn)
        yield list(inputs), list(weights), scalar


def _attention_examples(dtype: mx.Dtype) -> list[tuple[Any, ...]]:
    return [(*inputs[:2], weights, 1e-6) for inputs, weights, _ in _examples(dtype)]


def _feed_forward_examples(dtype: mx.Dtype) -> list[tuple[Any, ...]]:
    return [(*inputs, weights[:3], scalar, 1e-6) for inputs, weights, scalar in _examples(dtype)]


add_attention = Kernel("attention residual", _add_attention_plain, _add_attention_metal, _attention_examples)
add_feed_forward = Kernel(
    "feed-forward residual", _add_feed_forward_plain, _add_feed_forward_metal, _feed_forward_examples
)
