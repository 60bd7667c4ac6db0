"""The experts' kernels against their plain graphs."""

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlx_dgemma.model.kernels.experts import choose_experts, combine_pairs, sort_pairs

from .metal import assert_equals_plain, executing

ROUNDING = {mx.float32: 1e-5, mx.float16: 3e-3, mx.bfloat16: 2e-2}
seeds, dtypes = st.integers(0, 2**32 - 1), st.sampled_from(list(ROUNDING))


@settings(max_examples=30)
@given(seeds, dtypes, st.integers(1, 40), st.integers(1, 200), st.integers(1, 32), st.sampled_from([1, 33, 300]))
def test_routing_on_odd_shapes_with_ties_and_empty_experts(seed, dtype, rows, experts, top_k, width):
    random, top_k = np.random.default_rng(seed), min(top_k, experts)
    # Whole numbers tie, both zeros among them, and some experts are too unpopular ever to be chosen.
    scores = (random.normal(size=(rows, experts)) * random.choice([0, 1, 50]) + random.normal(0, 3, experts)).round()
    drawn = scores, random.random(experts), random.normal(size=(rows, width)), random.normal(size=(rows * top_k, width))
    scores, scales, x, results = (mx.array(each).astype(dtype) for each in drawn)
    assert_equals_plain(choose_experts, scores, scales, top_k, tolerance=ROUNDING[dtype])
    chosen, weights = choose_experts.plain(scores, scales, top_k)
    assert_equals_plain(sort_pairs, x, chosen, tolerance=0)
    assert_equals_plain(combine_pairs, results, sort_pairs.plain(x, chosen)[2], weights, tolerance=ROUNDING[dtype])


def test_scores_that_overflowed_choose_real_experts_and_give_nan_weights():
    scores = mx.array([[mx.nan] * 4, [1, mx.nan, 2, 3], [1, mx.inf, 2, 3], [-mx.inf] * 4])
    with executing():
        chosen, weights = choose_experts.metal(scores, mx.ones(4), 2)
    assert chosen.tolist() == [[0, 1], [1, 3], [1, 3], [0, 1]]
    assert mx.isnan(weights).any(axis=-1).all()


@pytest.mark.parametrize("dtype", list(ROUNDING))
def test_each_passes_its_own_check(dtype):
    with executing():
        assert [each.find_fault(dtype) for each in (choose_experts, sort_pairs, combine_pairs)] == [None] * 3
