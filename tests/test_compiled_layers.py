"""Compiled layers, which a GPU always runs. On the CPU only these tests turn them on."""

import ctypes
import gc
import io
import re
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import cycle

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import mlx_dgemma
from benchmarks.absent_gpu import AbsentGPU
from benchmarks.graph import VIEWS
from mlx_dgemma.model import cache, transformer
from mlx_dgemma.model.cache import Cache
from mlx_dgemma.model.kernels.kernel import Kernel
from mlx_dgemma.model.segments import CanvasSegment, CausalSegment
from mlx_dgemma.model.transformer import Layer
from mlx_dgemma.system import cpu
from mlx_dgemma.weights.attaching import attach_updates
from mlx_dgemma.weights.factors import Update

from .lazy_passes import extend
from .oracle import TOLERANCE, as_numpy, random_ids

NO_FUSE = 2  # of CompileMode in mlx/compile.h, which Python does not offer


@pytest.fixture(autouse=True)
def compiling(monkeypatch, request):
    """The CPU takes seconds to build each fused kernel, so there only the slow test lets MLX fuse."""
    monkeypatch.setattr(transformer, "fuses_kernels", lambda: True)
    if cpu.is_in_use() and not request.node.get_closest_marker("slow"):
        set_compile_mode = ctypes.CDLL(mx.__file__)._ZN3mlx4core16set_compile_modeENS0_11CompileModeE
        set_compile_mode(NO_FUSE)
        request.addfinalizer(mx.enable_compile)


@pytest.fixture
def built(monkeypatch):
    """How often Python built the global layer's second half, by the widths of the pass's segments."""
    counts, after_attention = Counter(), Layer.after_attention

    def counted(layer, layout, *arguments):
        if not layer.self_attn.layer.window:
            counts[tuple(width for _, width in layout.shapes)] += 1
        return after_attention(layer, layout, *arguments)

    monkeypatch.setattr(Layer, "after_attention", counted)
    return counts


@pytest.fixture
def network(pair):
    return mlx_dgemma.load(pair.folder, dtype="float32")[0].network


def hidden(network, kind, widths, eager):
    empty = Cache.empty(network.config.text)
    caches = [extend(network, empty, mx.array(random_ids(seed, 5 + 9 * seed))) for seed in range(len(widths))]
    x = network.embed(mx.array(random_ids(0, sum(widths))))
    return as_numpy(network.forward(x, list(map(kind, caches, widths)), eager).hidden)


@pytest.mark.parametrize("tokens", [60, pytest.param(600, marks=pytest.mark.slow)])
def test_a_long_reply_is_traced_once_and_equals_the_plain_one(pair, built, monkeypatch, tokens):
    monkeypatch.setattr(cache, "SPARE_TOKENS", 8)  # so that the buffers move often
    model, tokenizer = mlx_dgemma.load(pair.folder, dtype="float32")
    never_ends = dict.fromkeys(tokenizer.end_tokens(model.config), -100)
    options = {"decoding": "causal", "speculate": False, "seed": 0, "logprobs": 0}
    compiled = mlx_dgemma.complete(model, tokenizer, "hi", max_tokens=tokens, logit_bias=never_ends, **options)
    assert compiled.causal_passes == tokens and built[1,] == 1
    model.network.variants = replace(model.network.variants, compiled_layers=False)
    plain = mlx_dgemma.complete(model, tokenizer, "hi", max_tokens=tokens, logit_bias=never_ends, **options)
    assert built[1,] == 1 + (tokens - 1) and compiled.tokens == plain.tokens
    ours, theirs = ([each.logprob for each in reply.logprobs] for reply in (compiled, plain))
    assert ours == pytest.approx(theirs, abs=1e-4)


@pytest.mark.parametrize(
    ("kind", "widths", "builds"),
    [(CausalSegment, (1, 1, 1), 1), (CanvasSegment, (16, 16), 1), (CausalSegment, (1, 4), 2), (CausalSegment, (7,), 2)],
)
def test_only_layouts_that_repeat_are_compiled_and_all_give_the_plain_result(network, built, kind, widths, builds):
    first, second = (hidden(network, kind, widths, eager=True) for _ in range(2))
    assert built[widths] == builds and np.array_equal(first, second)
    np.testing.assert_allclose(first, hidden(network, kind, widths, eager=False), atol=TOLERANCE)


def test_an_adapter_that_comes_later_applies_to_its_own_rows(network):
    before = {kind: hidden(network, kind, (1,), eager=True) for kind in (CausalSegment, CanvasSegment)}
    width, random = network.config.text.hidden_size, np.random.default_rng(0)
    outputs = network.config.text.intermediate_size
    update = Update(mx.array(random.normal(size=(width, 2))), mx.array(random.normal(size=(2, outputs))), 0.1)
    attach_updates(network, {"model.decoder.layers.0.mlp.up_proj": Update.for_each_pass(None, update)})
    after = {kind: hidden(network, kind, (1,), eager=True) for kind in before}
    assert {type(layer) for layer in network.decoder.layers} == {Layer}
    np.testing.assert_allclose(after[CausalSegment], before[CausalSegment], atol=TOLERANCE)
    np.testing.assert_allclose(after[CanvasSegment], hidden(network, CanvasSegment, (1,), eager=False), atol=TOLERANCE)
    assert np.abs(after[CanvasSegment] - before[CanvasSegment]).max() > 100 * TOLERANCE


def test_layers_share_a_trace_only_where_they_are_built_alike(network, monkeypatch):
    """The first two differ only in their weights, until their adapters get different scales."""
    traced, before_attention = [], Layer.before_attention
    monkeypatch.setattr(Layer, "before_attention", lambda *given: traced.append(1) or before_attention(*given))
    random, (outputs, width) = np.random.default_rng(0), network.decoder.layers[0].self_attn.q_proj.weight.shape
    segments = [CausalSegment(Cache.empty(network.config.text), 4)]
    x = network.embed(mx.array(random_ids(0, 4)))
    for scales, traces in (((0.1, 0.1), 2), ((0.1, 0.3), 3)):
        updates = {
            f"model.decoder.layers.{index}.self_attn.q_proj": Update(
                mx.array(random.normal(size=(width, 2))), mx.array(random.normal(size=(2, outputs))), scale
            )
            for index, scale in enumerate(scales)
        }
        attach_updates(network, updates)
        traced.clear()
        compiled = network.forward(x, segments, eager=True).hidden
        assert len(traced) == traces
        np.testing.assert_allclose(compiled, network.forward(x, segments).hidden, atol=TOLERANCE)


def test_quantized_layers_of_different_bits_give_the_plain_result(build_pair, monkeypatch):
    monkeypatch.setenv("MLX_DGEMMA_CPU_SHORTCUT", "0")
    network = mlx_dgemma.load(build_pair("wide").folder, dtype="float32")[0].network
    for layer, (group_size, bits) in zip(network.decoder.layers, cycle([(32, 8), (64, 4)]), strict=False):
        nn.quantize(layer, group_size, bits)
    network.join_products()
    for kind, widths in ((CausalSegment, (1,)), (CanvasSegment, (16,))):
        np.testing.assert_allclose(*(hidden(network, kind, widths, eager) for eager in (True, False)), atol=TOLERANCE)


def test_no_threads_traces_keep_a_dropped_models_weights(pair):
    def held_bytes():
        mx.synchronize()
        return mx.get_active_memory()

    gc.collect()
    before, networks = held_bytes(), [mlx_dgemma.load(pair.folder, dtype="float32")[0].network]
    weights, layer = held_bytes() - before, weakref.ref(networks[0].decoder.layers[0])
    with ThreadPoolExecutor(1) as pool:
        theirs = pool.submit(lambda: hidden(networks[0], CausalSegment, (1,), eager=True)).result()
        assert np.array_equal(theirs, hidden(networks[0], CausalSegment, (1,), eager=True))
        networks.clear()
        gc.collect()
        assert layer() is None and held_bytes() - before < weights / 10
        pool.submit(mx.clear_streams).result()


@pytest.mark.parametrize(("kind", "widths"), [(CausalSegment, (1, 1)), (CanvasSegment, (16,))])
def test_on_metal_a_compiled_layer_launches_the_plain_ones_kernels(network, monkeypatch, kind, widths):
    """So the kernels' source, which other tests execute in plain layers, is what a compiled layer runs."""
    monkeypatch.setattr(Kernel, "is_usable", lambda *_: True)
    mx.enable_compile()  # nothing is evaluated, so fusing is free

    def operations(eager):
        segments = [kind(Cache.empty(network.config.text), width) for width in widths]
        x, dot = mx.zeros((sum(widths), network.config.text.hidden_size)), io.StringIO()
        mx.export_to_dot(dot, network.run_layer(0, x, segments, network._plan(segments, eager))[0])
        labels = re.findall(r'label ="(Compiled|\w+)', dot.getvalue())
        return Counter(label for label in labels if label not in VIEWS)

    compiled, plain = AbsentGPU().run(lambda: (operations(eager=True), operations(eager=False)))
    assert compiled == plain and plain["CustomKernel"] >= 4
