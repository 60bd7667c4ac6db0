"""The way of a row to its experts and back. A pair is one row with one of its experts."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import numpy as np

from .headers import ORDER_KEY
from .kernel import MAX_THREADS, SIMD_WIDTH, Kernel, Shader


def _choose_plain(scores: mx.array, scales: mx.array, top_k: int) -> tuple[mx.array, mx.array]:
    """Each row's best experts, the lower index first in a tie, and their weights. Both are [rows, top_k]."""
    chosen = mx.stop_gradient(mx.argsort(-scores, axis=-1)[:, :top_k])
    return chosen, mx.softmax(mx.take_along_axis(scores, chosen, axis=-1), axis=-1, precise=True) * scales[chosen]


# A SIMD group takes a row. Each round finds the best expert that ranks after the last one, and one lane keeps it.
_CHOOSE = Shader(
    "choose_experts",
    inputs="scores scales top_k",
    outputs="chosen weights",
    header=ORDER_KEY,
    source="""
    const int row = threadgroup_position_in_grid.x, lane = thread_index_in_simdgroup, experts = scores_shape[1];
    auto own = scores + row * experts;
    uint last_key = 0xffffffffu;
    int last = -1, mine = 0;
    for (int turn = 0; turn < top_k; turn++) {
      uint best_key = 0;
      int best = experts;
      for (int expert = lane; expert < experts; expert += 32) {
        const uint key = order_key(float(own[expert]));
        if (key > best_key && (key < last_key || (key == last_key && expert > last))) {
          best_key = key;
          best = expert;
        }
      }
      last_key = simd_max(best_key);
      last = simd_min(best_key == last_key ? best : experts);
      if (lane == turn) mine = last;
    }
    const float score = lane < top_k ? float(own[mine]) : -INFINITY;
    const float weight = metal::precise::exp(score - simd_max(score));
    const float total = simd_sum(weight);
    if (lane < top_k) {
      chosen[row * top_k + lane] = uint(mine);
      weights[row * top_k + lane] = T(weight / total * float(scales[mine]));
    }
    """,
)


def _choose_metal(scores: mx.array, scales: mx.array, top_k: int) -> tuple[mx.array, mx.array]:
    if top_k > SIMD_WIDTH:
        return _choose_plain(scores, scales, top_k)
    shape = (scores.shape[0], top_k)
    outputs = [(shape, mx.uint32), (shape, scores.dtype)]
    chosen, weights = _CHOOSE(
        scores, scales, mx.array(top_k), outputs=outputs, groups=(shape[0], 1), threads=SIMD_WIDTH
    )
    return chosen, weights


def _sort_plain(x: mx.array, chosen: mx.array) -> tuple[mx.array, mx.array, mx.array]:
    """The pairs by expert: their rows of `x`, [pairs, 1, hidden], and their experts. Then each pair's place there."""
    order = mx.argsort(chosen.flatten())
    return x[order // chosen.shape[1]][:, None], chosen.flatten()[order], mx.argsort(order).reshape(chosen.shape)


# A threadgroup takes a row, and a SIMD group one of its pairs, whose place is the number of pairs that sort before it.
_SORT = Shader(
    "sort_pairs",
    inputs="x chosen",
    outputs="copies experts places",
    source="""
    const int row = threadgroup_position_in_grid.x, lane = thread_index_in_simdgroup;
    const int width = x_shape[1], top_k = chosen_shape[1], pairs = chosen_shape[0] * top_k;
    for (int slot = simdgroup_index_in_threadgroup; slot < top_k; slot += simdgroups_per_threadgroup) {
      const int pair = row * top_k + slot;
      const uint expert = chosen[pair];
      uint before = 0;
      for (int other = lane; other < pairs; other += 32) before += uint(chosen[other] < expert + uint(other < pair));
      const uint place = simd_sum(before);
      if (lane == 0) {
        experts[place] = expert;
        places[pair] = place;
      }
      for (int i = lane; i < width; i += 32) copies[size_t(place) * width + i] = x[size_t(row) * width + i];
    }
    """,
)


def _sort_metal(x: mx.array, chosen: mx.array) -> tuple[mx.array, mx.array, mx.array]:
    outputs = [((chosen.size, 1, x.shape[1]), x.dtype), ((chosen.size,), mx.uint32), (chosen.shape, mx.uint32)]
    threads = min(MAX_THREADS, SIMD_WIDTH * chosen.shape[1])
    copies, experts, places = _SORT(x, chosen, outputs=outputs, groups=(x.shape[0], 1), threads=threads)
    return copies, experts, places


def _combine_plain(results: mx.array, places: mx.array, weights: mx.array) -> mx.array:
    """[rows, hidden] weighted sums of the sorted pairs' `results`, which are [pairs, hidden]."""
    return (weights[:, None] @ results[places])[:, 0]


_COMBINE = Shader(
    "combine_pairs",
    inputs="results places weights",
    outputs="sums",
    source="""
    const int i = thread_position_in_grid.x, row = thread_position_in_grid.y;
    const int width = results_shape[1], top_k = places_shape[1];
    if (i >= width) return;
    float total = 0.0f;
    for (int pair = row * top_k; pair < (row + 1) * top_k; pair++) {
      total += float(weights[pair]) * float(results[size_t(places[pair]) * width + i]);
    }
    sums[size_t(row) * width + i] = T(total);
    """,
)


def _combine_metal(results: mx.array, places: mx.array, weights: mx.array) -> mx.array:
    rows, width = places.shape[0], results.shape[1]
    outputs, groups = [((rows, width), results.dtype)], (-(-width // MAX_THREADS), rows)
    return _COMBINE(results, places, weights, outputs=outputs, groups=groups, threads=MAX_THREADS)[0]


def _examples(dtype: mx.Dtype) -> Iterator[tuple[mx.array, mx.array, mx.array]]:
    """Scores with ties, which leave experts empty; scales; and rows."""
    random = np.random.default_rng(0)
    for rows, experts in ((9, 128), (1, 12)):
        drawn = random.normal(size=(rows, experts)).round(1), random.random(experts), random.normal(size=(rows, 300))
        scores, scales, x = (mx.array(each).astype(dtype) for each in drawn)
        yield scores, scales, x


def _choose_examples(dtype: mx.Dtype) -> list[tuple[Any, ...]]:
    return [(scores, scales, 8) for scores, scales, _ in _examples(dtype)]


def _sort_examples(dtype: mx.Dtype) -> list[tuple[Any, ...]]:
    return [(x, _choose_plain(scores, scales, 8)[0]) for scores, scales, x in _examples(dtype)]


def _combine_examples(dtype: mx.Dtype) -> Iterator[tuple[Any, ...]]:
    for scores, scales, x in _examples(dtype):
        chosen, weights = _choose_plain(scores, scales, 8)
        copies, experts, places = _sort_plain(x, chosen)
        yield copies[:, 0] * scales[experts][:, None], places, weights


choose_experts = Kernel("expert choice", _choose_plain, _choose_metal, _choose_examples)
sort_pairs = Kernel("pair sorting", _sort_plain, _sort_metal, _sort_examples)
combine_pairs = Kernel("pair combining", _combine_plain, _combine_metal, _combine_examples)
