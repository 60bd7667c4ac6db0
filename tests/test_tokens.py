"""Properties of causal sampling, masks and logprobs, against float64 and a full sort."""

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlx_dgemma.model.kernels.summary import NO_TOKEN
from mlx_dgemma.sampling.tokens import SamplingParams, sample_tokens, truncated
from mlx_dgemma.sampling.vocabulary import read_logits, read_logprobs

from .oracle import as_numpy
from .test_sampler import SOFTCAP, dtypes, exact_probabilities, seeds, temperatures, varied_rows

LAST_UNIFORM = np.nextafter(np.float32(1), np.float32(0))
vocab_sizes = st.sampled_from([4096, 576, 401, 64])
rules = st.builds(
    SamplingParams,
    temperatures,
    st.none() | st.integers(2, 5000),
    st.none() | st.floats(0, 1),
    st.none() | st.floats(0, 1),
)


def packed(allowed):
    """As llguidance gives it."""
    padded = np.pad(allowed, ((0, 0), (0, -allowed.shape[1] % 32)))
    return mx.array(np.packbits(padded, axis=-1, bitorder="little").view(np.int32))


def kept_by_sorting(row, probabilities, rule, slack):
    """With `slack`, the limits on probability move by that much."""
    falling = np.sort(row)[::-1]
    above = np.searchsorted(-falling, -row, side="left")
    kept = above < (rule.top_k or len(row))
    probabilities = probabilities * kept / probabilities[kept].sum()
    if rule.top_p is not None:
        mass_above = np.concatenate([[0], np.sort(probabilities)[::-1].cumsum()])[above]
        kept &= (mass_above < rule.top_p + slack) | (above == 0)
    return kept & ((probabilities >= (rule.min_p or 0) * (1 - slack) * probabilities.max()) | (above == 0))


def assert_truncates_as_a_sort_does(logits, rule):
    found = np.isfinite(as_numpy(truncated(logits, SOFTCAP, rule)))
    for row, chances, kept in zip(as_numpy(logits), exact_probabilities(logits, rule.temperature), found, strict=True):
        assert (kept >= kept_by_sorting(row, chances, rule, -1e-4)).all()
        assert (kept <= kept_by_sorting(row, chances, rule, 1e-4)).all()
    return found


@settings(max_examples=40)
@given(seeds, dtypes, vocab_sizes, rules)
def test_a_rule_keeps_the_tokens_that_a_sort_would_and_draws_among_them(seed, dtype, vocab_size, rule):
    logits = mx.array(varied_rows(seed, vocab_size)).astype(dtype)
    kept = assert_truncates_as_a_sort_does(logits, rule)
    uniforms = np.random.default_rng(seed).choice(np.array([0, 0.3, 0.8, LAST_UNIFORM], np.float32), (5, 2))
    assert kept[np.arange(5), np.array(sample_tokens(logits, SOFTCAP, rule, mx.array(uniforms)))].all()


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16])
def test_a_nucleus_may_hold_most_of_the_real_vocabulary(dtype):
    logits = mx.array(varied_rows(0, 262_144)[:1]).astype(dtype)
    assert 100_000 < assert_truncates_as_a_sort_does(logits, SamplingParams(1.0, top_p=0.9)).sum() < 250_000


def test_a_top_p_that_rounds_to_one_keeps_the_likeliest_token():
    logits = mx.array(np.concatenate([varied_rows(seed, 401) for seed in range(4)]))
    assert_truncates_as_a_sort_does(logits, SamplingParams(1.0, top_p=1 - 1e-9))


def test_tokens_are_drawn_in_proportion_to_what_the_rule_keeps():
    row = np.full(1024, -5.0, np.float32)
    row[[3, 500, 700, 1023]] = [9.0, 8.0, 8.5, 7.0]
    uniforms = mx.array(np.random.default_rng(0).random((1000, 2), np.float32))
    tokens = sample_tokens(mx.array(np.tile(row, (1000, 1))), SOFTCAP, SamplingParams(0.7, min_p=0.15), uniforms)
    expected = exact_probabilities(mx.array(row[[3, 500, 700]]), 0.7)
    assert set(tokens.tolist()) == {3, 500, 700}
    np.testing.assert_allclose(np.bincount(np.array(tokens))[[3, 500, 700]] / 1000, expected, atol=0.04)


@settings(max_examples=25)
@given(seeds, dtypes, vocab_sizes, st.sampled_from([0, 0.01, 0.5]))
def test_a_mask_is_hard_even_where_it_leaves_only_the_least_likely_tokens(seed, dtype, vocab_size, share):
    random, raw = np.random.default_rng(seed), varied_rows(seed, vocab_size)
    allowed = random.random(raw.shape) < share
    allowed[np.arange(5), raw.argmin(axis=-1)] = True
    raw[0, allowed[0]] = -1000  # the softcap puts these at its floor
    logits, uniforms = mx.array(raw).astype(dtype), mx.array(random.random((5, 2), np.float32))
    exact = exact_probabilities(logits, 1.0) * allowed
    exact /= exact.sum(axis=-1, keepdims=True)

    reading = read_logits(logits, SOFTCAP, mx.array(1.0), uniforms, packed(allowed))
    entropy = -(exact * np.log(np.maximum(exact, 1e-300))).sum(axis=-1)
    np.testing.assert_allclose(as_numpy(reading.entropy), entropy, atol=1e-4)
    greedy, drawn = (
        sample_tokens(logits, SOFTCAP, rule, uniforms, packed(allowed))
        for rule in (SamplingParams(0), SamplingParams(1.0, 50, 0.99, 1e-4))
    )
    assert greedy.tolist() == reading.argmax.tolist() == exact.argmax(axis=-1).tolist()
    assert allowed[np.arange(5), [reading.sampled.tolist(), drawn.tolist()]].all()


@pytest.mark.parametrize("rule", [SamplingParams(0), SamplingParams(0.8), SamplingParams(0.8, 5, 0.9, 0.1)])
def test_a_faulty_row_gives_no_token_and_leaves_the_others_alone(rule):
    raw, allowed, uniforms = varied_rows(0, 576), np.ones((5, 576), bool), mx.full((5, 2), 0.5)
    clean = sample_tokens(mx.array(raw[3:]), SOFTCAP, rule, uniforms[3:]).tolist()
    raw[0, 77], raw[1, 500], allowed[2] = np.nan, np.inf, False
    assert sample_tokens(mx.array(raw), SOFTCAP, rule, uniforms, packed(allowed)).tolist() == [NO_TOKEN] * 3 + clean


@settings(max_examples=25)
@given(seeds, dtypes, vocab_sizes, st.integers(0, 20))
def test_logprobs_are_those_of_the_whole_vocabulary(seed, dtype, vocab_size, count):
    logits = mx.array(varied_rows(seed, vocab_size)).astype(dtype)
    tokens = np.random.default_rng(seed).integers(0, vocab_size, 5)
    exact, found = np.log(exact_probabilities(logits, 1.0)), read_logprobs(logits, SOFTCAP, mx.array(tokens), count)
    likeliest = np.argsort(-exact, kind="stable")[:, :count]
    assert found.top_tokens.tolist() == likeliest.tolist()
    np.testing.assert_allclose(np.array(found.chosen), exact[np.arange(5), tokens], atol=1e-4)
    np.testing.assert_allclose(np.array(found.top), np.take_along_axis(exact, likeliest, axis=-1), atol=1e-4)
