"""The vocabulary's kernels against their plain graphs, which `test_sampler.py` and `test_tokens.py` hold to float64."""

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlx_dgemma.model.kernels.candidates import LIKELIEST, likeliest
from mlx_dgemma.model.kernels.summary import NO_TOKEN, summarize
from mlx_dgemma.sampling.tokens import SamplingParams, sample_tokens

from .metal import assert_equals_plain, assert_needs_each_barrier, count_reads, executing
from .test_sampler import SOFTCAP, dtypes, seeds, temperatures, varied_rows
from .test_tokens import LAST_UNIFORM, packed


def assert_both_equal_plain(logits, allowed, temperature, uniforms, count):
    arguments = logits, allowed, SOFTCAP, mx.array(temperature), mx.array(uniforms)
    assert_equals_plain(summarize, *arguments, tolerance=1e-4)
    assert_equals_plain(likeliest, logits, allowed, summarize.plain(*arguments).maxima, count, tolerance=0)


@settings(max_examples=25)
@given(seeds, dtypes, temperatures, st.sampled_from([3, 64, 401, 512, 513, 9000]), st.integers(1, 70), st.booleans())
def test_odd_vocabularies_with_ties_and_masks(seed, dtype, temperature, vocab_size, count, has_mask):
    random = np.random.default_rng(seed)
    logits = mx.array(varied_rows(seed, vocab_size).round(random.integers(3))).astype(dtype)
    allowed = packed(random.random(logits.shape) < random.choice([0.002, 0.1, 0.9], (5, 1))) if has_mask else None
    by_row = temperature * random.uniform(0.5, 1, (5, 1)).astype(np.float32)
    uniforms = random.random((5, 2), np.float32)
    assert_both_equal_plain(logits, allowed, by_row if seed % 2 else temperature, uniforms, min(count, vocab_size))


def test_the_real_vocabulary():
    raw = varied_rows(0, 262_144)[1:4]
    raw[0, -1] = 100
    uniforms = np.random.default_rng(0).random((3, 2), np.float32)
    assert_both_equal_plain(mx.array(raw).astype(mx.float16), None, 0.6, uniforms, 256)


def test_the_logits_are_read_once_and_then_only_picked_from():
    """The benchmarks count on these figures."""
    logits = mx.array(varied_rows(0, 32_768)[:1]).astype(mx.bfloat16)
    arguments = logits, None, SOFTCAP, mx.array(1.0), mx.zeros((1, 2))
    assert count_reads(summarize.metal, *arguments) == 32_768 + 1024
    maxima = summarize.plain(*arguments).maxima
    assert count_reads(likeliest.metal, logits, None, maxima, 64) == maxima.size + 33 * 64


@pytest.mark.parametrize(
    "rule", [SamplingParams(0), SamplingParams(1e-4), SamplingParams(0.8), SamplingParams(0.8, 40, 0.9, 0.01)]
)
def test_causal_tokens_are_the_same_and_faulty_rows_give_none(rule):
    random = np.random.default_rng(0)
    raw, allowed = np.tile(varied_rows(0, 1500), (2, 1)), random.random((10, 1500)) < 0.5
    raw[0, 77], raw[1, 1499], allowed[:2], allowed[2] = np.nan, np.inf, True, False
    arguments = mx.array(raw), SOFTCAP, rule, mx.array(random.random((10, 2), np.float32)), packed(allowed)
    with executing() as calls:
        tokens = sample_tokens(*arguments, kernel=True).tolist()
    assert tokens == sample_tokens(*arguments).tolist() and calls["sum_rows"]
    assert tokens[:3] == [NO_TOKEN] * 3 and allowed[np.arange(3, 10), tokens[3:]].all()


@pytest.mark.parametrize("uniform", [0, LAST_UNIFORM, 1])
def test_the_extreme_uniforms_draw_the_first_and_the_last_allowed_token(uniform):
    allowed = np.zeros((1, 3000), bool)
    allowed[0, 700:2100:7] = True
    arguments = mx.zeros((1, 3000)), packed(allowed), SOFTCAP, mx.array(1.0), mx.full((1, 2), float(uniform))
    with executing():
        drawn = [form(*arguments).sampled.item() for form in (summarize.plain, summarize.metal)]
    assert drawn == [2093 if uniform else 700] * 2


@pytest.mark.parametrize("form", [summarize.plain, summarize.metal])
@pytest.mark.parametrize("shape", [(1, 3), (2, 2)])
def test_a_mask_of_another_shape_is_refused(form, shape):
    with pytest.raises(ValueError, match="does not fit"):
        form(mx.zeros((2, 70)), mx.ones(shape, mx.int32), SOFTCAP, mx.array(1.0), mx.zeros((2, 2)))


def test_the_search_for_candidates_needs_each_of_its_barriers():
    logits = mx.array(varied_rows(0, 4096)[1:2])
    assert_needs_each_barrier(likeliest, LIKELIEST, logits, None, logits.reshape(1, -1, 32).max(-1), 100, tolerance=0)


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16])
def test_each_passes_its_own_check(dtype):
    with executing():
        assert [each.find_fault(dtype) for each in (summarize, likeliest)] == [None] * 2
