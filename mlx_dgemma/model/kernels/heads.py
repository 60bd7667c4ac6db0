"""From attention's projections to its queries, keys and values: their norms, the rotation, and the order by head."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from .kernel import SIMD_WIDTH, Kernel, Shader


class Heads(NamedTuple):
    queries: int
    keys: int
    query_weight: mx.array
    key_weight: mx.array
    periods: mx.array  # float32 positions per radian, for each pair of a head's two halves; infinite where none turns
    eps: float


def _split_plain(x: mx.array, positions: mx.array, width: int, heads: Heads) -> list[mx.array]:
    """[rows, heads, dim] to three of [rows / width, heads, width, dim].

    The last heads are the values, which may be the keys too.
    """
    x = mx.fast.rms_norm(x, None, heads.eps)
    pairs = (heads.query_weight, heads.queries), (heads.key_weight, heads.keys)
    weights = mx.concatenate([mx.broadcast_to(weight, (count, weight.size)) for weight, count in pairs])
    scaled = (x[:, : len(weights)] * weights)[:, :, None]
    turned = mx.fast.rope(
        scaled, x.shape[2], traditional=False, base=None, scale=1.0, offset=positions, freqs=heads.periods
    )
    by_row = *mx.split(turned.squeeze(2), [heads.queries], 1), x[:, -heads.keys :]
    return [mx.unflatten(each, 0, (-1, width)).swapaxes(1, 2) for each in by_row]


# A SIMD group writes one head of one row: the queries' heads come first, then the keys', then the values'.
_SPLIT = Shader(
    "split_heads",
    inputs="x positions query_weight key_weight periods query_heads width eps",
    outputs="queries keys values",
    source="""
    const int head = threadgroup_position_in_grid.x, row = threadgroup_position_in_grid.y;
    const int lane = thread_index_in_simdgroup, heads = x_shape[1], dim = x_shape[2];
    const int key_heads = (int(threadgroups_per_grid.x) - query_heads) / 2;
    const bool is_query = head < query_heads, is_value = head >= query_heads + key_heads;
    const int own = is_query ? head : (head - query_heads) % key_heads;
    auto from = x + (size_t(row) * heads + (is_value ? heads - key_heads + own : head)) * dim;
    const int place = (row / width * (is_query ? query_heads : key_heads) + own) * width + row % width;
    auto to = (is_query ? queries : is_value ? values : keys) + size_t(place) * dim;

    float squares = 0.0f;
    for (int i = lane; i < dim; i += 32) squares += float(from[i]) * float(from[i]);
    const float factor = metal::precise::rsqrt(simd_sum(squares) / float(dim) + eps);
    for (int i = lane; i < dim / 2; i += 32) {
      const int j = i + dim / 2;
      float a = float(from[i]) * factor, b = float(from[j]) * factor, cosine = 1.0f, sine = 0.0f;
      if (!is_value) {
        a *= is_query ? float(query_weight[i]) : float(key_weight[i]);
        b *= is_query ? float(query_weight[j]) : float(key_weight[j]);
        const float angle = float(positions[row]) * (1.0f / periods[i]);
        cosine = metal::precise::cos(angle);
        sine = metal::precise::sin(angle);
      }
      to[i] = T(a * cosine - b * sine);
      to[j] = T(b * cosine + a * sine);
    }
    """,
)


def _split_metal(x: mx.array, positions: mx.array, width: int, heads: Heads) -> list[mx.array]:
    rows, _, dim = x.shape
    counts = heads.queries, heads.keys, heads.keys
    numbers = heads.queries, width, heads.eps
    constants = heads.query_weight, heads.key_weight, heads.periods, *map(mx.array, numbers)
    outputs = [((rows // width, count, width, dim), x.dtype) for count in counts]
    return _SPLIT(x, positions, *constants, outputs=outputs, groups=(sum(counts), rows), threads=SIMD_WIDTH)


def _examples(dtype: mx.Dtype) -> Iterator[tuple[Any, ...]]:
    random = np.random.default_rng(0)
    periods = mx.array([*np.geomspace(1, 1e4, 30), *[np.inf] * 10], mx.float32)
    for rows, width, projected in ((9, 3, 4 + 2 + 2), (1, 1, 4 + 2)):
        drawn = random.uniform(-1, 1, (rows, projected, 80)), *random.uniform(0.3, 1, (2, 80))
        x, query_weight, key_weight = (mx.array(each).astype(dtype) for each in drawn)
        positions = mx.array(random.integers(0, 300, rows), mx.int32)
        yield x, positions, width, Heads(4, 2, query_weight, key_weight, periods, 1e-6)


split_heads = Kernel("head splitting", _split_plain, _split_metal, _examples)
