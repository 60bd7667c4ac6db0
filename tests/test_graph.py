"""The shape of the graphs that Metal gets, at the real widths. They are exported, never evaluated."""

import inspect

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

from benchmarks.graph import trace
from benchmarks.shapes import REAL_TEXT, lazy_model, raw_config
from benchmarks.step_graphs import conditioning_graph, extension_graph, global_blocks, reading_graph
from mlx_dgemma import SamplerConfig, complete, cpu
from mlx_dgemma.generation.prefill import MAX_QUERY_KEY_PAIRS, chunk_end
from mlx_dgemma.model import borrowed, feed_forward
from mlx_dgemma.text.prompt import Prompt

VOCAB = 262_144


@pytest.fixture(scope="module")
def model():
    return lazy_model(raw_config(REAL_TEXT, num_hidden_layers=2))  # one sliding layer and one global


@pytest.fixture(scope="module")
def step(model):
    return reading_graph(model, 32_768)


def test_the_counter_on_a_graph_that_can_be_counted_by_hand():
    graph = trace(lambda a, b: mx.exp(mx.concatenate([a, a]) @ b * 2).sum(), mx.zeros((5, 20)), mx.zeros((20, 100)))
    assert graph.gflop() == 2 * 10 * 20 * 100 / 1e9
    assert [graph.copied_bytes([array]) for array in graph.inputs] == [2 * 400, 0]
    # The product is written and read, and so is the fused chain's result.
    assert graph.traffic_bytes(lambda array: array.shape == (10, 100)) == 4 * 4000


@pytest.mark.parametrize(("width", "canvases"), [(256, 1), (64, 1), (256, 4)])
def test_the_experts_meet_every_condition_of_the_fast_sorted_kernel(model, width, canvases):
    graph, rows = reading_graph(model, 1024, width, canvases=canvases), width * canvases
    gathers = graph.named("GatherQMM")
    assert len(gathers) == 2 * 2  # per layer: gate and up together, then down
    live = {array.name for node in graph.nodes for array in node.outputs}
    for gather in gathers:
        x, weight, scales, *_, lhs_indices, rhs_indices = gather.inputs
        assert x.shape[:2] == (rows * 8, 1) and rhs_indices.shape == (rows * 8,)
        assert x.shape[0] >= 4 * weight.shape[0]
        assert lhs_indices.name not in live  # MLX's own default
        assert list(gather.arguments[-3:]) == [True, False, True]  # transposed, and sorted on the right alone
        assert graph.makers[weight.name].name != "Slice"
        assert x.dtype == scales.dtype == gather.outputs[0].dtype == mx.float16


def test_indices_marked_as_sorted_are_sorted(pair, monkeypatch):
    seen, project = [], feed_forward.project_by_expert
    monkeypatch.setattr(feed_forward, "project_by_expert", lambda *given: seen.append(given[2]) or project(*given))
    complete(*pair[2:], "hi", max_tokens=16, sampler=SamplerConfig(fast=True))
    assert len(seen) == 2 * 3 * 5
    assert all(indices.tolist() == sorted(indices.tolist()) and len(set(indices.tolist())) > 1 for indices in seen)


def test_nothing_sorts_scans_or_draws_over_the_vocabulary(step):
    ordered = step.named("Sort", "ArgSort", "Partition", "ArgPartition", "Scan")
    assert max(node.inputs[0].shape[-1] for node in ordered) == VOCAB // 32
    assert not step.named("RandomBits")


def test_no_float32_array_as_wide_as_the_logits_is_stored(step):
    assert step.traffic_bytes(lambda array: array.size >= 256 * VOCAB and array.dtype == mx.float32) == 0
    assert step.traffic_bytes(lambda array: array.size >= 256 * VOCAB) == pytest.approx(8 * 256 * VOCAB * 2, rel=0.01)


def test_a_step_copies_no_global_key_and_its_scores_stay_one_block_wide(model, step):
    blocks = global_blocks(model, step)
    assert sum(array.shape[2] for array in blocks) == 2 * 32_768
    assert step.copied_bytes(blocks) == 0
    assert max(node.outputs[0].size for node in step.named("Matmul")) == 16 * 256 * (1023 + 256)


def test_a_batch_copies_no_global_key_and_reads_the_vocabulary_a_canvas_at_a_time(model):
    graph = reading_graph(model, 2048, canvases=3)
    assert graph.copied_bytes(global_blocks(model, graph)) == 0
    assert max(array.size for node in graph.nodes for array in node.outputs) == 256 * VOCAB


def test_each_block_of_keys_waits_for_both_sums_of_the_one_before(step):
    """Otherwise every block's scores stay in memory: 2 GB at the full context."""
    waits = step.named("Depends")
    assert len(waits) == 32
    assert all([array.shape[-1] for array in node.inputs[1:]] == [1, 512] for node in waits)


def test_only_unsure_rows_are_multiplied_by_the_whole_embedding_table(model):
    graph = conditioning_graph(model, np.array([1] * 200 + [200] * 16 + [257] * 40))
    (dense,) = graph.named("QuantizedMatmul")
    assert dense.inputs[0].shape == (40, VOCAB)


def test_a_commit_leaves_out_what_the_cache_does_not_need(model):
    graph = extension_graph(model, 2048, 256)
    assert len(graph.named("GatherQMM")) == 2  # the last layer stops at its keys
    assert len(graph.named("QuantizedMatmul")) == 8 + 2
    assert all(node.outputs[0].shape[-1] != VOCAB for node in graph.nodes)


def test_a_step_syncs_twice_and_a_canvass_last_once(pair, monkeypatch):
    """That the graphs above can be exported shows that there is no sync inside them."""
    syncs, evaluate = [], mx.eval
    monkeypatch.setattr(mx, "eval", lambda *trees: syncs.append(1) or evaluate(*trees))
    assert complete(*pair[2:], "hi", max_tokens=16, seed=0).denoising_steps == 4
    assert len(syncs) == 1 + 3 * 2 + 1  # the first is the prefill's


def test_prefill_chunks_shrink_as_the_context_grows():
    prompt = Prompt(np.zeros(262_143, np.int32))
    sizes = {start: chunk_end(prompt, start, 1024) - start for start in (0, 65_536, 100_000, 250_000)}
    assert list(sizes.values()) == [1024, 1024, 512, 256]
    assert all(start * size <= MAX_QUERY_KEY_PAIRS for start, size in sizes.items())


def test_the_contract_of_mlx_lms_switch_linear():
    layer = borrowed.SwitchLinear(64, 3, 5, bias=False)
    x, experts = mx.random.normal((4, 1, 64)), mx.array([0, 2, 2, 4])
    assert mx.allclose(layer(x, experts, sorted_indices=True), x @ layer.weight[experts].swapaxes(1, 2), atol=1e-4)
    holder = nn.Sequential(layer)
    nn.quantize(holder, 32, 8)
    quantized = holder.layers[0]
    assert sorted(quantized.parameters()) == ["biases", "scales", "weight"]
    assert (quantized.group_size, quantized.bits, quantized.mode) == (32, 8, "affine")
    assert "sorted_indices" in inspect.signature(quantized.__call__).parameters


def test_the_contract_of_mlx_lms_proportional_rope():
    turned = borrowed.ProportionalRoPE(8, 4, base=16.0, factor=2.0)(mx.ones((1, 1, 1, 8)), offset=3).flatten()
    angles = np.array([3 / 2, 3 / 2 / 16**0.25, 0, 0])
    np.testing.assert_allclose(turned, [*np.cos(angles) - np.sin(angles), *np.cos(angles) + np.sin(angles)], atol=1e-5)


def test_the_cpu_says_when_it_lacks_openblas(monkeypatch):
    def missing(*_):
        raise OSError

    monkeypatch.delenv("MLX_DGEMMA_CPU_SHORTCUT", raising=False)
    monkeypatch.setattr(cpu, "_openblas_problem", None)
    monkeypatch.setattr(cpu.sys, "platform", "linux")
    monkeypatch.setattr(cpu, "is_in_use", lambda: True)
    assert (cpu.slowness_notice(), cpu.takes_shortcut()) == (None, True)
    cpu.preload_openblas()
    assert "import mlx_dgemma first" in cpu.slowness_notice()
    with monkeypatch.context() as early:
        early.delitem(cpu.sys.modules, "mlx.core")
        early.setattr(cpu.ctypes, "CDLL", missing)
        cpu.preload_openblas()
    assert "apt install" in cpu.slowness_notice()
    assert not cpu.takes_shortcut()
