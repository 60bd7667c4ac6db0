"""Experts that are read from disk give the resident model's logits, whatever is evicted, queued or broken off."""

import time
from collections import Counter

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.streaming import lru_hits, our_hits, read_trace
from mlx_dgemma import PromptCache, batch_generate, canvas_logits, complete, convert, load
from mlx_dgemma.engine.runner import Runner
from mlx_dgemma.model.cache import Cache
from mlx_dgemma.model.memory import array_bytes
from mlx_dgemma.model.segments import CausalSegment
from mlx_dgemma.model.streaming.reads import Reader
from mlx_dgemma.model.streaming.store import ExpertStore
from mlx_dgemma.weights.expert_files import _converter
from mlx_dgemma.weights.quantization import SCALED_NVFP4, global_scales_shape

from .checkpoints import SHARED, edit_json, needs_shared, rewrite_tensors
from .runners import Watching
from .test_adapters import write_adapter
from .test_batching import PROMPTS, UNLIKE, gist

EXPERTS = 16
TOKENS = np.random.default_rng(0).integers(30, 500, 4096).tolist()


@pytest.fixture(scope="module")
def many(build_pair):
    """With more experts than the spare pools hold."""
    return build_pair(num_experts=EXPERTS)


def streamed(folder, slots, dtype="float32", **options):
    return load(folder, dtype=dtype, resident_experts=slots / EXPERTS, **options)


def logits_of(model, start=0, length=40):
    return np.array(canvas_logits(model, TOKENS[start : start + length], TOKENS[-16:]))


def lazy_pass(model, start, length):
    network = model.network
    x = network.embed(mx.array(TOKENS[start : start + length]))
    return network.forward(x, [CausalSegment(Cache.empty(model.config.text), length)]).hidden


def expose_hazards(patch, model):
    """A product runs as late as it may, and a read spoils its slot at once and fills it late."""
    patch.setattr(mx, "async_eval", lambda *_: None)
    reader = model.weights.store.reader
    read = reader.read

    def spoiling(layer, expert, projection, parts):
        for part in parts.values():
            part[:] = 0xFF
        time.sleep(0.001 * (expert % 3))
        return read(layer, expert, projection, parts)

    patch.setattr(reader, "read", spoiling)


def passes_agree(pair, slots, script):
    """All passes are queued before any is evaluated. Between them, the slots' memory is lent and given back."""
    model, _ = streamed(pair.folder, slots)
    with pytest.MonkeyPatch.context() as patch:
        expose_hazards(patch, model)
        queued = []
        for start, length, spare_slots in script:
            model.weights.store.limit(int(spare_slots * model.weights.sizes.slot_bytes))
            queued.append(lazy_pass(model, start, length))
        expected = [lazy_pass(pair.model, start, length) for start, length, _ in script]
        return all(mx.allclose(ours, theirs, atol=2e-5) for ours, theirs in zip(queued, expected, strict=True))


PASS = st.tuples(st.integers(0, 60), st.sampled_from([1, 2, 5, 32, 50]), st.sampled_from([EXPERTS, EXPERTS, 4.5, 1, 0]))


@settings(max_examples=20)
@given(st.integers(1, EXPERTS - 1), st.lists(PASS, min_size=2, max_size=5))
def test_queued_passes_equal_the_resident_models_through_evictions_and_loans(many, slots, script):
    assert passes_agree(many, slots, script)


@pytest.mark.parametrize(
    ("owner", "wait", "without_it"),
    [
        (ExpertStore, "_release", lambda store, pool, product: store.reader.taken.discard(pool)),
        (ExpertStore, "_finish_products", lambda store: setattr(store, "_products", [])),
        (Reader, "finish", lambda reader, wave: None),
    ],
)
def test_that_check_fails_if_a_slot_is_refilled_or_used_too_early(many, monkeypatch, owner, wait, without_it):
    script = [(0, 50, EXPERTS), (9, 50, EXPERTS), (20, 1, EXPERTS), (30, 1, EXPERTS)]
    assert passes_agree(many, 2, script)
    monkeypatch.setattr(owner, wait, without_it)
    assert not passes_agree(many, 2, script)


@pytest.fixture(scope="module")
def batch_of(many):
    options = UNLIKE | {"decoding": ["diffusion", "causal", "diffusion", "diffusion"], "max_tokens": [20, 9, 16, 8]}
    options["sampler"] = [None, None, *UNLIKE["sampler"][2:]]

    def run(model, tokenizer, batch_size):
        return batch_generate(model, tokenizer, PROMPTS, batch_size=batch_size, **options).responses

    return run, run(many.model, many.tokenizer, 4)


@settings(max_examples=3)
@given(st.integers(1, EXPERTS - 1), st.integers(1, 4))
def test_a_batch_of_canvases_tokens_and_an_image_gives_the_resident_models_replies(many, batch_of, slots, batch_size):
    run, expected = batch_of
    model, tokenizer = streamed(many.folder, slots)
    with pytest.MonkeyPatch.context() as patch:
        expose_hazards(patch, model)
        replies = run(model, tokenizer, batch_size)
    assert list(map(gist, replies)) == list(map(gist, expected))
    assert all(reply.streamed_bytes for reply in replies) and not any(reply.streamed_bytes for reply in expected)


def test_tokens_that_are_queued_ahead_are_the_same_too(many, monkeypatch):
    options = {"decoding": "causal", "speculate": False, "seed": 1, "max_tokens": [12, 5]}
    model, tokenizer = streamed(many.folder, 2)
    assert not model.runner.queues_ahead and Runner.queues_ahead
    model.runner = Watching()
    expose_hazards(monkeypatch, model)
    replies = batch_generate(model, tokenizer, PROMPTS[:2], **options)
    assert any(work.queued for work in model.runner.works)
    assert replies.texts == batch_generate(many.model, many.tokenizer, PROMPTS[:2], **options).texts


def test_auto_a_schema_an_adapter_and_a_saved_prompt_cache_work(many, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", many.folder)
    resident, ours = load(many.folder, adapter_path=adapter), streamed(many.folder, 3, adapter_path=adapter)
    for options in ({"decoding": "auto"}, {"json_schema": {"type": "array", "items": {"type": "integer"}}}):
        replies = [complete(*loaded, "hi", seed=2, max_tokens=10, **options) for loaded in (resident, ours)]
        assert gist(replies[0]) == gist(replies[1])
    for writer, reader in ((resident, ours), (ours, resident)):
        complete(*writer, TOKENS[:40], max_tokens=1, prompt_cache=(cache := PromptCache()))
        cache.save(tmp_path / "cache", writer[0])
        again = complete(
            *reader, TOKENS[:50], max_tokens=1, prompt_cache=PromptCache.load(tmp_path / "cache", reader[0])
        )
        assert again.cached_tokens == 40


def requantize(folder, schemes):
    """Each layer's experts in its own scheme."""
    settings = {"group_size": 64, "bits": 4}

    def change(tensors):
        for layer, scheme in enumerate(schemes):
            for name in ("gate_up_proj", "down_proj"):
                path, scaled = f"model.decoder.layers.{layer}.experts.{name}", scheme == SCALED_NVFP4
                parts = mx.quantize(tensors.pop(f"{path}.weight"), *scheme[:2], "nvfp4" if scaled else scheme[2])
                tensors.update(zip((f"{path}.weight", f"{path}.scales", f"{path}.biases"), parts, strict=False))
                settings[path] = dict(zip(("group_size", "bits", "mode"), scheme, strict=True))
                if scaled:
                    shape = global_scales_shape(path, parts[0].shape)
                    tensors[f"{path}.global_scales"] = mx.array(np.random.default_rng(0).uniform(0.5, 2, shape))

    rewrite_tensors(folder, change)
    edit_json(folder / "config.json", lambda config: config.update(quantization=settings))


@pytest.mark.parametrize(
    ("stored", "held", "schemes"),
    [
        ("bfloat16", "float16", [(64, 4, "affine"), (32, 3, "affine"), (64, 8, "affine")]),
        ("bfloat16", "bfloat16", [SCALED_NVFP4, (32, 4, "mxfp4"), (32, 8, "mxfp8")]),
        ("bfloat16", "float32", [(16, 4, "nvfp4")]),
        ("float32", "bfloat16", [(64, 4, "affine")] * 3),
    ],
)
def test_every_layout_gives_the_same_bits(many, tmp_path, monkeypatch, stored, held, schemes):
    monkeypatch.setenv("MLX_DGEMMA_CPU_SHORTCUT", "0")
    monkeypatch.setattr("mlx_dgemma.weights.expert_files._PIECE", 96)
    folder = convert(many.folder, tmp_path / "model", dtype=stored)
    requantize(folder, schemes)
    expected, model = logits_of(load(folder, dtype=held)[0]), streamed(folder, 3, held)[0]
    if len(schemes) == 3:
        np.testing.assert_array_equal(logits_of(model), expected)
    np.testing.assert_allclose(logits_of(model), expected, atol=2e-5)  # BLAS may order a plain product's sums otherwise
    store = model.weights.store
    pools = [*(layer.pool for layer in store.layers), *(pool for own in store.reader._spare.values() for pool in own)]
    held_now = array_bytes([model.network.parameters(), *(pool.experts.parameters() for pool in pools)])
    assert held_now == model.weights.held_bytes()


def test_the_cpu_shortcut_reads_slots_too(many, tmp_path, monkeypatch):
    monkeypatch.setenv("MLX_DGEMMA_CPU_SHORTCUT", "1")
    folder = convert(many.folder, tmp_path / "model", quantize=True)
    np.testing.assert_allclose(
        logits_of(streamed(folder, 3)[0]), logits_of(load(folder, dtype="float32")[0]), atol=1e-4
    )


@pytest.mark.parametrize("held", [mx.float16, mx.bfloat16])
@given(st.lists(st.floats(width=32, allow_nan=False), min_size=1))
def test_float32_is_rounded_as_mlx_does(held, values):
    ties = np.array([0x3F808000, 0x3F818000, 0x3F801000, 0x3F803000], np.uint32).view(np.float32)
    source = np.concatenate([np.array(values, np.float32), ties])
    into = np.empty(len(source), np.uint16)
    _converter(mx.float32, held)(source.view(np.uint8), into.view(np.uint8))
    assert into.tolist() == mx.array(source).astype(held).view(mx.uint16).tolist()


def counting_reads(model):
    reader, reads = model.weights.store.reader, []
    read = reader.read
    reader.read = lambda *arguments: (reads.append(arguments[:3]), read(*arguments))[1]
    return reads


@pytest.mark.parametrize("slots", [1, 8])
def test_a_scan_reads_an_expert_at_most_once_and_hits_in_every_slot(many, slots):
    model, _ = streamed(many.folder, slots)
    reads, counts = counting_reads(model), model.weights.read_counts
    for hits in (0, slots, slots):
        reads.clear()
        before = counts.hits
        mx.eval(lazy_pass(model, 0, 300))
        assert set(Counter(reads).values()) == {1}
        assert counts.hits - before == 3 * hits
        assert len(reads) == 2 * sum(len(layer.last_wide_pass) - hits for layer in model.weights.store.layers)
    assert len(reads) > 2 * 3 * (EXPERTS - 3 - slots)  # so it was a scan


def test_a_reply_reports_what_it_read_and_a_repeated_token_reads_nothing(many):
    model, tokenizer = streamed(many.folder, 4)
    reads, expert_bytes = counting_reads(model), 3 * 64 * 64 * 4
    first, again = (complete(model, tokenizer, [40], decoding="causal", max_tokens=1) for _ in range(2))
    assert (len(reads), first.streamed_bytes, again.streamed_bytes) == (2 * 3 * 2, 3 * 2 * expert_bytes, 0)


def test_reads_start_before_the_resident_experts_compute_and_before_the_next_layers_router(many, monkeypatch):
    model, _ = streamed(many.folder, 8)
    mx.eval(lazy_pass(model, 0, 300))
    events, start, queue, store = [], Reader.start, mx.async_eval, model.weights.store
    monkeypatch.setattr(Reader, "start", lambda *given: (events.append(f"read {given[1].index}"), start(*given))[1])
    monkeypatch.setattr(mx, "async_eval", lambda array: (events.append(array.shape), queue(array))[1])
    mx.eval(lazy_pass(model, 0, 300))
    routers = [index for index, event in enumerate(events) if event == (300, 2)]
    assert events[:3] == [(300, 2), (300, 64), "read 0"]  # the routing, the shared MLP, and then no product yet
    assert events.index("read 1") < routers[1] and store.reader.counts.hits


@needs_shared
@pytest.mark.parametrize("slots", [8, 16, 32, 64])
def test_on_a_real_trace_it_hits_as_often_as_lru(slots):
    layers = read_trace(SHARED / "routing/gemma4.tsv")
    assert sum(our_hits(passes, slots) - lru_hits(passes, slots) for passes in layers) >= 0


def test_the_latencies_count_expected_reads_and_not_what_is_resident(many):
    few, most = streamed(many.folder, 1), streamed(many.folder, 12)
    for rows in (1, 8, 256):
        assert few[0].latencies.of(rows) > most[0].latencies.of(rows) > many.model.latencies.of(rows)
    before = few[0].latencies
    complete(*few, "hi", max_tokens=4, seed=0)
    assert few[0].weights.expect_reads(many.model.latencies) == before
