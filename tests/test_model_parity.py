"""Logits against `transformers`, on random checkpoints."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

import mlx_dgemma
from mlx_dgemma import canvas_logits
from mlx_dgemma.engine import prefill
from mlx_dgemma.model.segments import CanvasSegment, CausalSegment, PartialCanvasSegment
from mlx_dgemma.model.transformer import softcapped
from mlx_dgemma.sampling.conditioning import condition_on_logits
from mlx_dgemma.system import cpu, device
from mlx_dgemma.text.prompt import Prompt

from .checkpoints import SHAPES
from .lazy_passes import predict
from .oracle import TOLERANCE, as_numpy, dequantized_reference, largest_difference, random_ids, reference_logits

CANVAS = random_ids(1, 16)


def conditioning_for(model, spread=4.0):
    shape = (len(CANVAS), model.config.text.vocab_size)
    return (spread * np.random.default_rng(2).standard_normal(shape)).astype(np.float32)


def prefilled(model, tokens):
    return prefill.prefill(model, Prompt(np.array(tokens, dtype=np.int32)))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("conditioned", [False, True])
def test_logits_before_at_and_past_the_window(build_pair, each_path, shape, conditioned):
    _, reference, model, _ = build_pair(shape)
    window = reference.config.text_config.sliding_window
    conditioning = conditioning_for(model) if conditioned else None
    for length in {1, max(1, window - len(CANVAS)), window - 1, window, window + 1, 3 * window + 2}:
        prompt = random_ids(length, length)
        ours = canvas_logits(model, prompt, CANVAS, self_conditioning_logits=conditioning)
        assert largest_difference(ours, reference_logits(reference, prompt, CANVAS, conditioning)) < TOLERANCE


def test_large_logits_are_softcapped(build_pair):
    _, reference, model, _ = build_pair(embedding_std=1.0)
    theirs = reference_logits(reference, [5, 6], CANVAS)
    assert np.abs(theirs).max() > 20
    assert largest_difference(canvas_logits(model, [5, 6], CANVAS), theirs) < TOLERANCE


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("chunk", [1, 5, 32])
def test_chunked_prefill_over_many_blocks(build_pair, each_path, monkeypatch, shape, chunk):
    _, reference, model, _ = build_pair(shape)
    monkeypatch.setattr(
        model.network, "variants", replace(model.network.variants, prefill_chunk=chunk, attention_block=200)
    )
    prompt = random_ids(3, 70 if chunk > 1 else 30)
    ours = canvas_logits(model, prompt, CANVAS)
    assert largest_difference(ours, reference_logits(reference, prompt, CANVAS)) < TOLERANCE


@pytest.mark.parametrize("shape", SHAPES)
def test_three_commits_equal_a_fresh_prefill(build_pair, shape):
    reference, model = build_pair(shape).reference, build_pair(shape).model.network
    window = reference.config.text_config.sliding_window
    for length in (max(1, window - len(CANVAS)), window - 1, window, window + 1):
        tokens = random_ids(4, length)
        cache = prefilled(model, tokens)
        for seed in range(3):
            tokens += (committed := random_ids(seed, len(CANVAS)))
            cache = prefill.commit(model, cache, np.array(committed))
            ours = softcapped(predict(model, cache, mx.array(CANVAS)), 30.0)
            assert largest_difference(ours, reference_logits(reference, tokens, CANVAS)) < TOLERANCE


def test_segments_of_one_pass_do_not_see_each_other(pair):
    model = pair.model.network
    jobs = [(prefilled(model, random_ids(0, 40)), mx.array(CANVAS)), (prefilled(model, [7, 8]), mx.array(CANVAS[:5]))]
    rows = model.embed_canvas(mx.concatenate([canvas for _, canvas in jobs]), None)
    together = model.forward(rows, [CanvasSegment(cache, canvas.size) for cache, canvas in jobs])
    alone = mx.concatenate([predict(model, cache, canvas) for cache, canvas in jobs])
    assert largest_difference(model.head(together.hidden), as_numpy(alone)) < TOLERANCE


def test_causal_rows_and_a_canvas_share_a_pass_and_a_run_is_partly_kept(pair):
    model, prompt, run = pair.model.network, random_ids(0, 40), random_ids(1, 6)
    cache = prefilled(model, prompt)
    causal, canvas = model.embed(mx.array(run)), model.embed_canvas(mx.array(CANVAS), None)
    mixed = model.forward(mx.concatenate([causal, canvas]), [CausalSegment(cache, 6), CanvasSegment(cache, 16)])
    alone = model.forward(causal, [CausalSegment(cache, 6)])
    assert largest_difference(mixed.hidden[:6], as_numpy(alone.hidden)) < TOLERANCE
    for found, kept in [(model.head(mixed.hidden[6:]), 0), (predict(model, mixed.extended(0, 4), mx.array(CANVAS)), 4)]:
        expected = reference_logits(pair.reference, prompt + run[:kept], CANVAS)
        assert largest_difference(softcapped(found, 30.0), expected) < TOLERANCE


def test_a_partial_pass_over_unchanged_rows_equals_the_full_one(pair):
    model, rows = pair.model.network, mx.array([0, 3, 4, 15])
    cache, embedded = prefilled(model, random_ids(0, 40)), model.embed_canvas(mx.array(CANVAS), None)
    full = model.forward(embedded, [CanvasSegment(cache, 16)])
    partial = model.forward(embedded[rows], [PartialCanvasSegment(cache, 4, positions=rows, earlier=full.blocks[0])])
    assert largest_difference(partial.hidden, as_numpy(full.hidden[rows])) < TOLERANCE


@pytest.mark.parametrize(
    "options",
    [{}, {"q_bits": 3, "q_group_size": 32}, {"q_bits": 8}, *({"q_mode": mode} for mode in ("mxfp4", "nvfp4", "mxfp8"))],
    ids=str,
)
def test_quantized_logits_equal_the_reference_on_decoded_weights(pair, each_path, monkeypatch, tmp_path, options):
    monkeypatch.setattr(cpu, "SLAB_ELEMENTS", 3000)
    folder = mlx_dgemma.convert(pair.folder, tmp_path / "quantized", quantize=True, **options)
    model, _ = mlx_dgemma.load(folder, dtype="float32")
    prompt, conditioning = random_ids(5, 30), conditioning_for(model)
    ours = canvas_logits(model, prompt, CANVAS, self_conditioning_logits=conditioning)
    decoded = dequantized_reference(pair.reference.config, folder)
    assert largest_difference(ours, reference_logits(decoded, prompt, CANVAS, conditioning)) < TOLERANCE
    assert largest_difference(ours, reference_logits(pair.reference, prompt, CANVAS, conditioning)) > 10 * TOLERANCE


@pytest.mark.parametrize(("dtype", "bound"), [("float16", 0.03), ("bfloat16", 0.25)])
def test_sixteen_bit_logits_with_flat_self_conditioning(build_pair, each_path, dtype, bound):
    folder, reference, _, _ = build_pair("wide")  # it uses every expert, so rounding cannot change the routing
    model, _ = mlx_dgemma.load(folder, dtype=dtype)
    prompt, flat = random_ids(6, 40), conditioning_for(model, spread=0.1)
    ours = canvas_logits(model, prompt, CANVAS, self_conditioning_logits=flat)
    assert largest_difference(ours, reference_logits(reference, prompt, CANVAS, flat)) < bound
    assert {array.dtype for array in prefilled(model.network, prompt).arrays} == {getattr(mx, dtype)}


def test_flat_probabilities_over_the_real_vocabulary_survive_float16(build_pair, each_path):
    folder, reference, _, _ = build_pair(vocab_size=262_144, hidden_size=8, layer_types=["full_attention"])
    model, _ = mlx_dgemma.load(folder, dtype="float16")
    logits = 0.5 * np.random.default_rng(0).standard_normal((2, 262_144)).astype(np.float32)
    probabilities = np.exp(logits) / np.exp(logits).sum(axis=-1, keepdims=True)
    exact = probabilities @ reference.lm_head.weight.detach().numpy() * 8**0.5
    error = largest_difference(condition_on_logits(model.network, mx.array(logits)), exact)
    assert error < 2e-3 * np.abs(exact).max()


def test_compiled_kernels_give_the_same_reply(build_pair, monkeypatch):
    """The GPU always runs them; on the CPU they take a C++ compiler."""
    _, reference, model, tokenizer = build_pair("wide")
    monkeypatch.setenv("MLX_DGEMMA_CPU_SHORTCUT", "0")
    prompt, options = random_ids(7, 30), {"seed": 0, "max_tokens": 16}
    monkeypatch.setattr(device, "fuses_kernels", lambda: False)
    plain = mlx_dgemma.complete(model, tokenizer, prompt, **options)
    monkeypatch.setattr(device, "fuses_kernels", lambda: True)
    ours = canvas_logits(model, prompt, CANVAS)
    assert largest_difference(ours, reference_logits(reference, prompt, CANVAS)) < TOLERANCE
    assert mlx_dgemma.complete(model, tokenizer, prompt, **options).tokens == plain.tokens
