"""A row's likeliest tokens. The top k lie in the k groups with the highest maxima, so only those are searched."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx

from .headers import ORDER_KEY, READ_LOGIT
from .kernel import MAX_THREADS, SIMD_WIDTH, Kernel, Shader
from .logits import GROUP, MAX_VOCAB, example_logits, in_parts, masked, shader_inputs, take_parts


def _likeliest_plain(
    logits: mx.array, allowed: mx.array | None, maxima: mx.array, count: int
) -> tuple[mx.array, mx.array]:
    """The tokens and their logits, both [rows, count], in falling order and with the lower token first in a tie."""
    groups = _highest(maxima, min(count, maxima.shape[1]))
    pooled = take_parts(in_parts(masked(logits, allowed), GROUP), groups)
    best = _highest(pooled, count)
    best = mx.take_along_axis(best, mx.argsort(-mx.take_along_axis(pooled, best, axis=-1), axis=-1), axis=-1)
    tokens = mx.take_along_axis(groups, best // GROUP, axis=-1) * GROUP + best % GROUP
    return tokens, mx.take_along_axis(pooled, best, axis=-1)


def _highest(values: mx.array, count: int) -> mx.array:
    """Their indices, rising."""
    return mx.sort(mx.argpartition(-values, count - 1, axis=-1)[:, :count], axis=-1)


_HEADER = """
// The sum of `own` over the threads before this one. `total` gets the sum over all.
inline uint sum_before(uint own, thread uint& total, threadgroup uint* subtotals, int index, int threads) {
  uint before = simd_prefix_exclusive_sum(own);
  if (index % 32 == 31) subtotals[index / 32] = before + own;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  total = 0;
  for (int i = 0; i < threads / 32; i++) {
    total += subtotals[i];
    if (i < index / 32) before += subtotals[i];
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  return before;
}

inline uint count_above(thread const uint* keys, uint limit) {
  uint count = 0;
  for (int i = 0; i < 32; i++) count += uint(keys[i] > limit);
  return count;
}

// `_highest`, for 32 keys a thread, whose indices start at `first`. The lowest key to keep is found bit by bit.
inline void keep_highest(
    thread const uint* keys, int first, uint count, threadgroup int* kept,
    threadgroup uint* subtotals, int index, int threads) {
  uint cutoff = 0, total = 0;
  for (uint bit = 0x80000000u; bit > 0; bit >>= 1) {
    sum_before(count_above(keys, (cutoff | bit) - 1), total, subtotals, index, threads);
    if (total >= count) cutoff |= bit;
  }
  const uint above = count_above(keys, cutoff);
  uint ties = sum_before(count_above(keys, cutoff - 1) - above, total, subtotals, index, threads);
  uint slot = sum_before(above, total, subtotals, index, threads);
  const uint room_for_ties = count - total;
  slot += metal::min(ties, room_for_ties);
  for (int i = 0; i < 32; i++) {
    if (keys[i] > cutoff || (keys[i] == cutoff && ties++ < room_for_ties)) kept[slot++] = first + i;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}
"""

# A threadgroup takes a row. A thread takes 32 of the maxima, then one kept group, and last one kept token.
LIKELIEST = Shader(
    "likeliest",
    inputs="logits allowed words maxima count",
    outputs="tokens values",
    header=ORDER_KEY + READ_LOGIT + _HEADER,
    source="""
    threadgroup uint subtotals[8];
    threadgroup int kept[256];
    threadgroup uint kept_keys[256];
    const int row = threadgroup_position_in_grid.x, vocab = logits_shape[1], groups = maxima_shape[1];
    const int index = thread_index_in_threadgroup, threads = threads_per_threadgroup.x;
    const int kept_groups = metal::min(int(count), groups);
    uint keys[32];
    for (int i = 0; i < 32; i++) {
      keys[i] = index * 32 + i < groups ? order_key(float(maxima[row * groups + index * 32 + i])) : 0u;
    }
    keep_highest(keys, index * 32, uint(kept_groups), kept, subtotals, index, threads);

    const int first = index < kept_groups ? kept[index] * 32 : vocab;
    for (int i = 0; i < 32; i++) {
      keys[i] = first + i < vocab ? order_key(read_logit(logits, allowed, vocab, words, row, first + i)) : 0u;
    }
    keep_highest(keys, first, uint(count), kept, subtotals, index, threads);

    const int token = index < count ? kept[index] : vocab;
    const float logit = read_logit(logits, allowed, vocab, words, row, token);
    const uint key = order_key(logit);
    kept_keys[index] = key;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (index < count) {
      int ahead = 0;
      for (int i = 0; i < count; i++) ahead += int(kept_keys[i] > key || (kept_keys[i] == key && i < index));
      tokens[row * count + ahead] = uint(token);
      values[row * count + ahead] = T(logit);
    }
    """,
)


def _likeliest_metal(
    logits: mx.array, allowed: mx.array | None, maxima: mx.array, count: int
) -> tuple[mx.array, mx.array]:
    rows, vocab = logits.shape
    if vocab > MAX_VOCAB or count > MAX_THREADS:
        return _likeliest_plain(logits, allowed, maxima, count)
    busy = max(count, -(-maxima.shape[1] // 32))
    tokens, values = LIKELIEST(
        *shader_inputs(logits, allowed),
        maxima,
        mx.array(count),
        outputs=[((rows, count), mx.uint32), ((rows, count), logits.dtype)],
        groups=(rows, 1),
        threads=busy + -busy % SIMD_WIDTH,
    )
    return tokens, values


def _examples(dtype: mx.Dtype) -> Iterator[tuple[Any, ...]]:
    for (logits, allowed), count in zip(example_logits(dtype), (MAX_THREADS, 5, 1, 5), strict=True):
        yield logits, allowed, in_parts(masked(logits, allowed), GROUP).max(axis=-1), count


likeliest = Kernel("candidates", _likeliest_plain, _likeliest_metal, _examples)
