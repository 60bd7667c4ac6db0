"""The real source of the kernels for a layer's norms and heads, against the plain graph."""

import mlx.core as mx
import numpy as np
import pytest

from mlx_dgemma.model.kernels import heads, norms

from .metal import assert_equals_plain, assert_needs_each_barrier, executing


def drawn(*shapes):
    random = np.random.default_rng(0)
    return [mx.array(random.normal(size=shape), mx.float32) for shape in shapes]


@pytest.mark.parametrize(
    "subject", [heads.split_heads, norms.add_attention, norms.add_feed_forward], ids=lambda k: k.name
)
@pytest.mark.parametrize("dtype", [mx.float16, pytest.param(mx.bfloat16, marks=pytest.mark.slow)], ids=str)
def test_each_kernel_passes_its_own_check(subject, dtype):
    with executing():
        assert subject.find_fault(dtype) is None


@pytest.mark.parametrize(
    ("rows", "queries", "keys", "projected", "dim"), [(9, 16, 8, 32, 256), (8, 16, 2, 18, 512), (11, 3, 3, 9, 22)]
)
def test_heads_of_sliding_and_global_layers(rows, queries, keys, projected, dim):
    x, query_weight, key_weight = drawn((rows, projected, dim), dim, dim)
    periods = mx.array([10_000 ** (2 * i / dim) if i < dim / 4 else np.inf for i in range(dim // 2)], mx.float32)
    positions = mx.array(np.random.default_rng(0).permutation(rows) * 3, mx.int32)
    given = heads.Heads(queries, keys, query_weight, key_weight, periods, 1e-6)
    for width in {rows, 1, np.gcd(rows, 6).item()}:
        assert_equals_plain(heads.split_heads, x, positions, width, given, tolerance=1e-4)


@pytest.mark.parametrize(("rows", "width", "scalars"), [(2, 2816, (1,)), (3, 54, (3, 1)), (1, 9, (1,))])
def test_norms_and_residual_sums(rows, width, scalars):
    x, a, b, weights, scalar = drawn(*[(rows, width)] * 3, (4, width), scalars)
    a[0] = 0  # only eps keeps this row finite
    assert_equals_plain(norms.add_attention, x, a, list(weights), 1e-6, tolerance=1e-4)
    assert_equals_plain(norms.add_feed_forward, x, a, b, list(weights[:3]), scalar, 1e-6, tolerance=1e-4)


def test_a_norm_needs_its_barrier():
    x, a, weights = drawn((2, 300), (2, 300), (4, 300))
    assert_needs_each_barrier(norms.add_attention, norms._ADD_ATTENTION, x, a, list(weights), 1e-6, tolerance=1e-4)
