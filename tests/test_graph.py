"""The graphs that Metal gets, at the real widths. They are exported, never evaluated."""

import importlib
import inspect
import pkgutil
from contextlib import ExitStack
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_map

from benchmarks.graph import as_compiled, compiled_functions, trace
from benchmarks.launches import VOCAB, Cost, cost, cost_by_part, launches
from benchmarks.shapes import REAL_TEXT, lazy_model, raw_config
from benchmarks.step_graphs import extension_graph, on_metal, sampler_graph, step_graph, token_graph
from mlx_dgemma import complete
from mlx_dgemma.config.tuning import CHOICES, Variants
from mlx_dgemma.engine.prefill import MAX_QUERY_KEY_PAIRS, chunk_size
from mlx_dgemma.model import borrowed, feed_forward
from mlx_dgemma.model.kernels.logits import masked
from mlx_dgemma.system import cpu

NEEDED = np.array([1] * 200 + [200] * 16 + [257] * 40)  # candidates by row; the last 40 rows are dense


def two_layers(dtype=mx.float16):
    return lazy_model(raw_config(REAL_TEXT, num_hidden_layers=2), dtype)  # one sliding and one global


@pytest.fixture(scope="module")
def model():
    return two_layers()


@pytest.fixture(scope="module")
def step(model):
    return step_graph(model, 32_768)


def names(graph):
    return [launch.name for launch in launches(graph)]


def test_the_count_of_a_graph_that_can_be_counted_by_hand():
    table = mx.zeros((20, 100))
    graph = trace(lambda a: mx.exp(mx.concatenate([a, a]) @ table).sum(axis=0), mx.zeros((5, 20)), weights=[table])
    assert names(graph) == ["Concatenate", "Concatenate", "Matmul", "Exp", "Reduce"]
    other = 4 * 400 + (800 + 4000) + 2 * 4000 + (4000 + 400)
    assert vars(cost(graph)) == pytest.approx(vars(Cost(5, 2 * 10 * 20 * 100 / 1e9, 8000 / 1e9, 0, 0, other / 1e9)))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: -x[:2].reshape(-1), ["Negative"]),
        (lambda x: -x.T.reshape(-1), ["Copy for Reshape", "Negative"]),
        (lambda x: mx.fast.rms_norm(x[:, :4], None, 1e-6), ["Copy for RMSNorm", "RMSNorm"]),
        (lambda x: mx.exp(x) + mx.exp(x), ["Exp", "Add", "Repeat"]),
        (lambda x: mx.sort(mx.broadcast_to(x[0, 0], (4096,))), ["Sort"] * 4),
    ],
)
def test_the_count_knows_which_operations_launch_kernels(function, expected):
    assert names(trace(function, mx.zeros((4, 8)))) == expected


@pytest.mark.parametrize("is_read_again", [False, True])
def test_an_update_copies_only_an_array_that_is_read_again(is_read_again):
    held = mx.zeros((1000, 8))

    def run(row):
        before = -held if is_read_again else row
        held[5:6] = row
        return held, before

    assert cost(trace(run, mx.zeros((1, 8)), cache=[held])).cache * 1e9 == pytest.approx(
        64_000 if is_read_again else 32
    )


def kernels_of(function, *args):
    """How many kernels MLX's compile pass makes of a call."""
    given = tree_map(lambda x: mx.zeros(x.shape, x.dtype) if isinstance(x, mx.array) else x, args)
    return len(on_metal(lambda _: as_compiled(function)(*given), mx.zeros(1)).named("Compiled"))


def test_a_chain_that_mlx_splits_is_counted_as_split():
    def deep(x):
        for _ in range(12):
            x = mx.exp(x)
        return x

    assert kernels_of(mx.compile(lambda x: mx.exp(x * 2) + 1), mx.zeros(4)) == 1
    assert kernels_of(mx.compile(deep), mx.zeros(4)) == 2


@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16], ids=str)
def test_every_fused_chain_is_one_kernel(dtype):
    """With the arguments that the passes give it, or where they do not call it, with 16-bit rows."""
    for package in map(
        importlib.import_module, ("mlx_dgemma.model.kernels", "mlx_dgemma.model", "mlx_dgemma.sampling")
    ):
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)
    found = [each for each in compiled_functions() if each[0].__name__.startswith("mlx_dgemma")]
    calls = {function: [] for *_, function in found}

    def recorded(function):
        return lambda *args: calls[function].append(args) or function.__wrapped__(*args)

    model = two_layers(dtype)
    with ExitStack() as stack:
        for module, name, function in found:
            stack.enter_context(mock.patch.object(module, name, recorded(function)))
        for variants in (model.variants, model.variants.without_kernels()):
            model.variants = variants
            step_graph(model, 4096), sampler_graph(model, NEEDED), token_graph(model, 4096)
        on_metal(masked, mx.zeros((2, VOCAB), dtype), mx.zeros((2, VOCAB // 32), mx.int32))
    assert sum(map(bool, calls.values())) >= 3
    for function, made in calls.items():
        rows = [mx.zeros((4, 64), dtype)] * len(inspect.signature(function).parameters)
        distinct = {
            str(tree_map(lambda x: (getattr(x, "ndim", x), getattr(x, "dtype", x)), args)): args for args in made
        }
        counts = {kernels_of(function, *args) for args in distinct.values() or [rows]}
        assert counts == {1}, function.__name__


def test_every_part_is_counted(step):
    costs = cost_by_part(step)
    assert len(costs) == 6
    assert costs["head and sampler"].gflop == 2 * 256 * 2816 * VOCAB / 1e9
    assert costs["shared MLP"].gflop == pytest.approx(2 * 2 * 256 * 3 * 2816 * 2112 / 1e9)


@pytest.mark.parametrize(("width", "canvases"), [(256, 1), (64, 1), (256, 4)])
def test_the_experts_meet_every_condition_of_the_fast_sorted_kernel(model, width, canvases):
    graph, rows = step_graph(model, 1024, width, canvases=canvases), width * canvases
    gathers = graph.named("GatherQMM")
    assert len(gathers) == 2 * 2  # per layer: gate and up together, then down
    for gather in gathers:
        x, weight, scales, *_, rhs_indices = gather.inputs
        assert x.shape[:2] == (rows * 8, 1) and rhs_indices.shape == (rows * 8,)
        assert x.shape[0] >= 4 * weight.shape[0]
        # Transposed, and sorted on the right alone, which MLX notes only where it has no lhs_indices.
        assert list(gather.arguments[-3:]) == [True, False, True]
        assert weight in graph.weights
        assert x.dtype == scales.dtype == gather.outputs[0].dtype == mx.float16


def test_indices_are_sorted_where_they_are_marked_so_which_is_where_metal_gains(pair, monkeypatch):
    seen, project = [], feed_forward.project_by_expert

    def recorded(experts, x, indices, *, is_sorted):
        seen.append((indices.flatten().tolist(), is_sorted))
        return project(experts, x, indices, is_sorted=is_sorted)

    monkeypatch.setattr(feed_forward, "project_by_expert", recorded)
    monkeypatch.setattr(pair.model.network, "variants", Variants(compiled_layers=False))  # a trace has no values
    for decoding in ("diffusion", "causal"):
        complete(*pair[2:], "hi", max_tokens=3, decoding=decoding, seed=0)
    assert {is_sorted for _, is_sorted in seen} == {False, True}
    for indices, is_sorted in seen:
        assert is_sorted == (len(indices) >= 4 * pair.model.config.text.num_experts)
        assert not is_sorted or (indices == sorted(indices) and len(set(indices)) > 1)


@pytest.mark.parametrize("forced", [False, True])
def test_attention_is_mlxs_choice_until_a_tuning_forces_its_kernel(model, monkeypatch, forced):
    assert not Variants().attention_kernel and CHOICES["attention_kernel"].timed_on == "step and prefill"
    monkeypatch.setattr(model, "variants", Variants(attention_kernel=forced))
    for graph in (step_graph(model, 1024), extension_graph(model, 0, 1024)):
        assert bool(graph.named("Attention")) == forced


def test_nothing_sorts_scans_or_draws_over_the_vocabulary(model):
    for graph in (sampler_graph(model, NEEDED), token_graph(model, 1024)):
        ordered = graph.named("Sort", "ArgSort", "Partition", "ArgPartition", "Scan")
        assert all(node.inputs[0].shape[-1] <= VOCAB // 32 for node in ordered)
        assert not graph.named("RandomBits")


def test_a_step_reads_each_key_once_and_its_scores_stay_one_block_wide(step):
    assert cost(step).cache == pytest.approx(2 * 2 * (32_768 * 2 * 512 + 1023 * 8 * 256) / 1e9, rel=0.1)
    assert max(node.outputs[0].size for node in step.named("Matmul")) <= 16 * Variants().attention_block


def test_each_block_of_keys_waits_for_both_sums_of_the_one_before(step):
    """Otherwise every block's scores stay in memory: 2 GB at the full context."""
    waits = step.named("Depends")
    assert len(waits) == 4
    assert all([array.shape[-1] for array in node.inputs[1:]] == [1, 512] for node in waits)


def test_only_unsure_rows_are_multiplied_by_the_whole_embedding_table(model):
    assert cost(sampler_graph(model, NEEDED)).gflop == pytest.approx(2 * 40 * VOCAB * 2816 / 1e9, rel=0.01)


def test_a_commit_leaves_out_what_the_cache_does_not_need(model):
    graph = extension_graph(model, 2048, 256)
    assert len(graph.named("GatherQMM")) == 2  # the last layer stops at its keys
    assert cost(graph).wide == 0


def test_a_step_syncs_once(pair, monkeypatch):
    """That the graphs above can be exported shows that there is no sync inside them."""
    complete(*pair[2:], "hi", max_tokens=16, seed=0)  # on a Mac, the kernels check themselves in this one
    syncs, evaluate = [], mx.eval
    monkeypatch.setattr(mx, "eval", lambda *trees: syncs.append(1) or evaluate(*trees))
    assert complete(*pair[2:], "hi", max_tokens=16, seed=0).denoising_steps == 4
    assert len(syncs) == 1 + 4  # the first is for the prompt's keys


def test_prefill_chunks_shrink_as_the_context_grows():
    sizes = {start: chunk_size(1024, start) for start in (0, 65_536, 100_000, 250_000)}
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
