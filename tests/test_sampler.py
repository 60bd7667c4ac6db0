"""Properties of one step: its reading of the logits, self-conditioning, and the rules for a canvas."""

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import mlx_dgemma
from benchmarks.fast_cost import replay
from benchmarks.synthetic import short_reply_entropies
from mlx_dgemma.config.sampler import SamplerConfig, SamplerSettings
from mlx_dgemma.config.tuning import CHOICES, Variants
from mlx_dgemma.model.kernels import summary
from mlx_dgemma.sampling.canvas import Canvas, Noise, Prediction, accept, advance
from mlx_dgemma.sampling.conditioning import condition
from mlx_dgemma.sampling.fast import FrozenRows, choose_rows, reply_length
from mlx_dgemma.sampling.vocabulary import MAX_DROPPED_MASS, read_logits

from .oracle import as_numpy

SOFTCAP = 30.0
seeds = st.integers(0, 2**32 - 1)
dtypes = st.sampled_from([mx.float32, mx.bfloat16, mx.float16])
temperatures = st.floats(0.3, 1.5)


def varied_rows(seed, vocab_size):
    """Raw logits: flat, peaked, heavy-tailed, a spike over a plateau, and a tie."""
    random = np.random.default_rng(seed)
    ranks = np.arange(vocab_size)
    spike, tie = np.zeros(vocab_size), np.full(vocab_size, -25.0)
    spike[0], tie[:3] = random.uniform(4, 25), 12.0
    zipf = 20 - random.uniform(0.6, 3) * np.log(ranks + random.uniform(0.05, 8))
    rows = [random.normal(0, random.uniform(0, 1), vocab_size), random.normal(0, 9, vocab_size), zipf, spike, tie]
    return np.stack([random.permutation(row) for row in rows]).astype(np.float32)


def exact_probabilities(logits, temperature):
    tempered = SOFTCAP * np.tanh(as_numpy(logits).astype(np.float64) / SOFTCAP) / temperature
    weights = np.exp(tempered - tempered.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def read(logits, temperature, uniforms=None):
    uniforms = np.full((logits.shape[0], 2), 0.5) if uniforms is None else uniforms
    return read_logits(logits, SOFTCAP, mx.array(temperature), mx.array(uniforms.astype(np.float32)))


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(seeds, dtypes, temperatures, st.sampled_from([262_144, 24_576, 576, 401]))
def test_entropy_and_the_sampled_distribution_keep_their_bounds(each_path, seed, dtype, temperature, vocab_size):
    logits = mx.array(varied_rows(seed, vocab_size)).astype(dtype)
    exact = exact_probabilities(logits, temperature)
    drawn_from = []
    with pytest.MonkeyPatch.context() as patch:
        draw = summary._draw
        patch.setattr(summary, "_draw", lambda weights, u: drawn_from.append(weights) or draw(weights, u))
        reading = read(logits, temperature)

    entropy = -(exact * np.log(np.maximum(exact, 1e-300))).sum(axis=-1)
    np.testing.assert_allclose(as_numpy(reading.entropy), entropy, atol=1e-4)
    assert reading.argmax.tolist() == exact.argmax(axis=-1).tolist()

    # A block is drawn by these masses. The next test follows the draw inside it, token by token.
    masses = as_numpy(drawn_from[0]).astype(np.float64)
    exact_masses = np.add.reduceat(exact, np.arange(0, vocab_size, summary.BLOCK), axis=-1)
    assert np.abs(masses / masses.sum(axis=-1, keepdims=True) - exact_masses).sum(axis=-1).max() / 2 <= 1e-4


@settings(max_examples=25)
@given(seeds, dtypes, temperatures)
def test_sampling_inverts_the_cumulative_distribution(seed, dtype, temperature):
    logits = mx.array(np.tile(varied_rows(seed, 4096), (4, 1))).astype(dtype)
    uniforms = np.random.default_rng(seed).random((20, 2), dtype=np.float32)
    uniforms[:5], uniforms[5:10] = 0, np.nextafter(np.float32(1), np.float32(0))
    sampled = read(logits, temperature, uniforms).sampled.tolist()
    for row, token, (first, second) in zip(exact_probabilities(logits, temperature), sampled, uniforms, strict=True):
        blocks = row.reshape(-1, 512)
        block, place = divmod(token, 512)
        assert blocks[:block].sum() - 1e-4 <= first <= blocks[: block + 1].sum() + 1e-4
        inside = blocks[block] / blocks[block].sum()
        assert inside[:place].sum() - 1e-4 <= second <= inside[: place + 1].sum() + 1e-4


@settings(max_examples=12)
@given(seeds, dtypes, temperatures)
def test_candidates_are_the_likeliest_and_their_count_knows_the_dropped_mass(seed, dtype, temperature):
    logits = mx.array(varied_rows(seed, 65_536)).astype(dtype)
    exact, reading = exact_probabilities(logits, temperature), read(logits, temperature)
    for row, candidates, needed in zip(exact, np.array(reading.candidates), reading.needed.tolist(), strict=True):
        assert len(set(candidates)) == 256
        np.testing.assert_array_equal(row[candidates], np.sort(row)[::-1][:256])
        dropped = 1 - row[candidates[:needed]].sum()
        assert dropped <= 1.1 * MAX_DROPPED_MASS if needed <= 256 else dropped > 0.9 * MAX_DROPPED_MASS


@pytest.mark.parametrize(("dtype", "rounding"), [("float32", 1e-5), ("float16", 4e-3), ("bfloat16", 3e-2)])
def test_conditioning_is_the_expected_embedding_in_every_group(build_pair, each_path, tmp_path, dtype, rounding):
    folder = build_pair(vocab_size=32_768, layer_types=["full_attention"]).folder
    model = mlx_dgemma.load(mlx_dgemma.convert(folder, tmp_path / "4bit", quantize=True), dtype=dtype)[0].network
    random = np.random.default_rng(0)
    heads = random.permutation([1, 3, 20, 50, *range(100, 108), 500, 32_768])
    rows = np.stack([random.permutation(np.where(np.arange(32_768) < head, 10.0, -20.0)) for head in heads])
    logits = mx.array(rows + random.normal(0, 0.3, rows.shape)).astype(model.dtype)
    allowed = np.full((14, 1024), -1, np.int32)
    allowed[heads == 32_768, 8:] = 0  # which leaves 256 tokens, and a dense row still
    reading = read_logits(logits, SOFTCAP, mx.array(0.8), mx.zeros((14, 2)), mx.array(allowed))
    needed = np.array(reading.needed)
    assert np.bincount(np.searchsorted([8, 64, 128], needed)).tolist() == [2, 2, 8, 2]

    table, exact = (
        as_numpy(model.embed(mx.arange(32_768))),
        exact_probabilities(logits, 0.8) * (allowed.repeat(32, 1) != 0),
    )
    expected = exact / exact.sum(axis=-1, keepdims=True) @ table
    for product in CHOICES["conditioning_product"].options:
        model.variants = Variants(conditioning_product=product)
        error = np.abs(as_numpy(condition(model, reading, needed)) - expected).max()
        assert error <= (MAX_DROPPED_MASS + rounding) * np.abs(table).max()


entropies = st.lists(st.floats(0, 12, width=32), min_size=1, max_size=64).map(lambda each: np.array(each, "f4"))


@given(entropies, st.floats(1e-3, 20))
def test_the_accepted_set_is_the_largest_of_the_surest_within_the_budget(entropy, bound):
    accepted = accept(entropy, bound)
    taken, left = entropy[accepted].astype(float), entropy[~accepted]
    assert taken.sum() - taken.max() <= bound + 1e-9
    if len(left):
        assert taken.max() <= left.min()
        assert taken.sum() > bound - 1e-9


@given(st.lists(st.tuples(st.integers(0, 1), st.booleans()), min_size=8, max_size=8), st.integers(0, 3))
def test_a_canvas_ends_when_stable_and_confident_or_at_the_cap(history, threshold):
    rules = SamplerSettings(max_denoising_steps=8, stability_threshold=threshold)
    canvas, noise = Canvas(np.zeros(3, "i4")), Noise(np.zeros((3, 2)), np.full(3, 7))
    for done, (token, sure) in enumerate(history, 1):
        entropy = np.array([0, 0, 0.001] if sure else [0, 1, 2], "f4")
        canvas = advance(canvas, Prediction(np.array([5, 5, token]), np.array([1, 2, 3]), entropy), noise, rules)
        stable = done > threshold and all(earlier == token for earlier, _ in history[done - 1 - threshold : done])
        assert canvas.converged == (stable and sure)
        assert canvas.finished == (canvas.converged or done == 8)
        assert canvas.tokens.tolist() == [1, 2, 3 if sure else 7]
        if canvas.finished:
            break


@given(seeds, st.floats(0, 1), st.none() | st.integers(1, 256))
def test_fast_mode_computes_every_unsettled_row_of_the_reply_in_few_sizes(seed, share, length):
    random = np.random.default_rng(seed)
    entropy, accepted, tokens = random.exponential(1, 256), random.random(256) < share, np.arange(256)
    is_new = random.random(256) > share
    canvas = Canvas(tokens, 1, Prediction(tokens, tokens, entropy), accepted, length)
    rows = choose_rows(canvas, FrozenRows((), tokens + is_new))
    unsettled = set(np.flatnonzero((~accepted | is_new)[:length]))
    size = min(size for size in (8, 16, *range(32, 257, 32)) if size >= len(unsettled))
    assert (rows is None) == (size == 256)
    if rows is not None:
        assert len(set(rows)) == len(rows) == size and unsettled <= set(rows)
        assert rows.max() < max(size, length or 256)


@pytest.mark.parametrize(("fast", "end_entropy", "converges"), [(True, 0, True), (True, 3, False), (False, 0, False)])
def test_only_fast_mode_ignores_what_follows_an_accepted_end_token(fast, end_entropy, converges):
    rules = SamplerSettings().overridden(SamplerConfig(fast=fast))
    canvas, noise = Canvas(np.zeros(4, int)), Noise(np.zeros((4, 2)), np.zeros(4, int))
    for after_end in (7, 8):
        tokens = np.array([5, 1, after_end, 1])
        prediction = Prediction(tokens, tokens, np.array([0.08, end_entropy, 2, 2]))
        canvas = advance(canvas, prediction, noise, rules, reply_length(prediction, rules, [1]) if fast else None)
    assert (canvas.converged, canvas.length) == (converges, 2 if converges else None)


@pytest.mark.parametrize(("own", "given", "used"), [(0.005, None, 0.05), (0.2, None, 0.2), (0.005, 0.01, 0.01)])
def test_fast_mode_stops_sooner_unless_told_when(own, given, used):
    rules = SamplerSettings(confidence_threshold=own).overridden(SamplerConfig(fast=True, confidence_threshold=given))
    assert rules.confidence_threshold == used


def test_fast_mode_spends_two_full_passes_on_a_published_short_reply():
    widths = ([len(rows) for rows in replay(short_reply_entropies(), 12, fast)] for fast in (False, True))
    assert list(widths) == [[256] * 5, [256, 256, 16, 8, 8]]
