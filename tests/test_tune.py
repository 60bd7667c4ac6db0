"""`tune` on a clock that the tests move, its stored file, and what `load` makes of that."""

import itertools
import json
import os
import time
from dataclasses import fields, replace
from types import SimpleNamespace

import mlx.core as mx
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import mlx_dgemma
from mlx_dgemma.cli import main
from mlx_dgemma.config import published
from mlx_dgemma.config.model import parse_config
from mlx_dgemma.config.tuning import CHOICES, M2_MAX_LATENCIES, Latencies, Variants, estimated_latencies
from mlx_dgemma.engine import prefill, runner
from mlx_dgemma.measuring.tune import checking, clock, disk, latencies, layers, passes, search
from mlx_dgemma.model.feed_forward import Experts
from mlx_dgemma.model.transformer import Network
from mlx_dgemma.sampling import reading
from mlx_dgemma.system import cpu
from mlx_dgemma.system.tuned import Tuning, read_tuning, tuning_path, write_tuning
from mlx_dgemma.weights.layout import open_checkpoint
from mlx_dgemma.weights.loading import CheckpointWeights

from .checkpoints import PLAIN, SHARED, needs_shared
from .metal import executing, shader_names
from .test_bench import JSON

# Nothing in it is a default.
OTHER = Tuning(
    "bfloat16",
    Variants(**{name: next(o for o in CHOICES[name].options if o != getattr(Variants(), name)) for name in CHOICES}),
    Latencies([1, 8], [2.0, 3.0], 0.25),
)


@pytest.fixture(autouse=True)
def own_state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture
def brief(monkeypatch):
    """One round, on short contexts."""
    for module, values in {
        passes: {"CONTEXT": 8, "LONG_CONTEXT": 30, "PREFILL": 30, "TOKENS": 2},
        clock: {"MIN_ROUNDS": 1, "MAX_ROUNDS": 1},
        latencies: {"CAUSAL_ROWS": (1, 4), "CANVAS_ROWS": (16,)},
    }.items():
        for name, value in values.items():
            monkeypatch.setattr(module, name, value)


@pytest.fixture
def plant(brief, monkeypatch):
    """`cost(model, rows)` is a layer's milliseconds, and the head takes 10. `change(model, logits)` plants a fault."""

    def plant(cost, change=lambda model, logits: logits):
        now, forward, head = [0.0], Network.forward, Network.head

        def slow_forward(model, x, *rest, **named):
            now[0] += len(model.config.text.layers) * cost(model, x.shape[0]) / 1e3
            return forward(model, x, *rest, **named)

        def slow_head(model, hidden):
            now[0] += 0.01
            return change(model, head(model, hidden))

        monkeypatch.setattr(Network, "forward", slow_forward)
        monkeypatch.setattr(Network, "head", slow_head)
        monkeypatch.setattr(time, "perf_counter", lambda: now[0])
        monkeypatch.setattr(search, "CHOICES", {"prefill_chunk": CHOICES["prefill_chunk"]._replace(timed_on="step")})

    return plant


def run(*arguments, code=0):
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == code, result.output
    return result


def test_every_variant_is_timed_and_its_default_is_an_option():
    assert list(CHOICES) == [field.name for field in fields(Variants)]
    for name, (options, timed_on) in CHOICES.items():
        assert getattr(Variants(), name) in options and timed_on in passes.PASSES


def test_every_variant_gives_the_plain_graphs_logits_and_the_demo_runs_tuned(brief):
    result = run("tune", "--model", "demo")
    assert (
        result.stdout.count("chosen") + result.stdout.count("not timed") == 1 + len(CHOICES) and "[1/" in result.stderr
    )
    assert "differs" not in result.stdout and "fails" not in result.stdout
    assert mlx_dgemma.load("demo")[0].latencies.rows == [1, 4, 16]
    assert "Solved" in run("demo", "--seed", 1, "--givens", 18, "--delay", 0).stderr


@pytest.mark.slow
def test_with_the_kernels_source_running_every_choice_is_timed_and_agrees(build_pair, brief, tmp_path):
    quantized = mlx_dgemma.convert(build_pair("wide").folder, tmp_path / "four", quantize=True)
    with executing() as calls:
        output = run("tune", "--model", quantized).stdout
    assert set(calls) == shader_names()
    untimed = [line.split()[0] for line in output.splitlines() if "not timed" in line]
    assert untimed == (["compiled_layers"] if cpu.is_in_use() else [])
    assert output.count("chosen") + len(untimed) == 1 + len(CHOICES)
    assert "differs" not in output and "fails" not in output


def test_load_takes_the_quickest_type_and_variants(pair, plant, monkeypatch):
    monkeypatch.setattr(search, "candidate_types", lambda: ["float32", "float16"])
    plant(lambda model, _: model.dtype.size * (1 if model.variants.prefill_chunk == 512 else 2))
    run("tune", "--model", pair.folder)
    model, _ = mlx_dgemma.load(pair.folder)
    assert (model.network.dtype, model.network.variants.prefill_chunk) == (mx.float16, 512)
    model, _ = mlx_dgemma.load(pair.folder, dtype="float32")
    assert (model.network.dtype, model.network.variants.prefill_chunk) == (mx.float32, 512)


def test_where_two_types_do_not_fit_in_memory_the_default_stays(pair, plant, monkeypatch):
    monkeypatch.setattr(search, "candidate_types", lambda: ["float32", "float16"])
    monkeypatch.setattr(search, "memory_budget", lambda: 2 * pair.model.weights.held_bytes())
    plant(lambda model, _: model.dtype.size)
    assert "float16" not in run("tune", "--model", pair.folder).stdout
    assert read_tuning(pair.model.config.text).dtype == "float32"


def test_the_hosts_share_is_what_queueing_saves(pair, plant, monkeypatch):
    plant(lambda *_: 1)
    clock_now, waits, run_pass = time.perf_counter, [], runner.run_pass
    for owner in (runner, prefill):  # every pass that is not queued ahead takes 2 ms more
        monkeypatch.setattr(owner, "run_pass", lambda *given: waits.append(0.002) or run_pass(*given))
    monkeypatch.setattr(time, "perf_counter", lambda: clock_now() + sum(waits))
    assert "The host adds 2" in run("tune", "--model", pair.folder).stdout
    found, layers = read_tuning(pair.model.config.text).latencies, len(pair.model.config.text.layers)
    assert (found.host_ms, found.of(1), found.with_host(4)) == pytest.approx((2, layers + 10, layers + 12))


@pytest.mark.parametrize("default", checking.BOUNDS)
def test_a_quick_option_that_differs_or_fails_is_not_chosen(pair, plant, monkeypatch, default):
    monkeypatch.setattr(search, "candidate_types", lambda: [default])

    def change(model, logits):
        if model.variants.prefill_chunk == 256:
            raise ValueError("no kernel for this shape")
        return logits * (1 + 3 * checking.BOUNDS[default] if model.variants.prefill_chunk == 512 else 1)

    plant(lambda model, _: model.variants.prefill_chunk, change)
    output = run("tune", "--model", pair.folder).stdout
    assert "differs" in output and "prefill_chunk 256 fails: no kernel for this shape" in output
    assert read_tuning(pair.model.config.text).variants.prefill_chunk == 1024


@pytest.mark.parametrize(("owner", "name"), [(Experts, "__call__"), (reading, "condition")])
def test_a_fault_in_the_layers_or_the_sampler_shows_in_bfloat16(pair, brief, monkeypatch, owner, name):
    model = mlx_dgemma.load(pair.folder, dtype="bfloat16")[0].network
    model.variants = Variants(compiled_layers=False)  # a trace would not see the fault that is planted below
    plain, right = checking.run_apart(model, "step")[1], getattr(owner, name)
    assert (
        checking.largest_error(plain, checking.run_apart(pair.model.network, "step")[1]) < checking.BOUNDS["bfloat16"]
    )
    monkeypatch.setattr(owner, name, lambda *given: right(*given) * (mx.arange(64) % 8 > 0))
    assert checking.largest_error(checking.run_apart(model, "step")[1], plain) > checking.BOUNDS["bfloat16"]


def test_with_no_model_a_few_random_layers_time_the_whole_and_a_near_tie_keeps_the_default(plant, monkeypatch):
    raw = {"model_type": "diffusion_gemma", "canvas_length": 16, "text_config": PLAIN | {"layer_types": None}}
    raw["text_config"]["num_hidden_layers"] = 15
    monkeypatch.setattr("mlx_dgemma.measuring.tune.run.FULL_SIZE_CONFIG", raw)
    plant(lambda model, rows: rows * (1 if model.variants.prefill_chunk == 1024 else 0.99))
    assert "Timing 6 of the 15 layers" in run("tune").stderr
    tuning = read_tuning(parse_config(raw).text)
    assert tuning.latencies.ms == pytest.approx([15 * rows + 10 for rows in (1, 4, 16)])
    assert tuning.variants.prefill_chunk == 1024


def test_the_real_shapes_take_under_4_gb_and_keep_their_share_of_global_layers():
    few = layers.first_layers(layers.RandomCheckpoint.of(parse_config(published.FULL_SIZE_CONFIG)))
    assert [layer.window for layer in few.config.text.layers] == [1024] * 5 + [None]
    assert 3e9 < CheckpointWeights(few, mx.float16).held_bytes() < 4e9


@needs_shared
def test_the_counter_counts_alike_with_every_other_variant():
    counter = SHARED / "counter"
    write_tuning(mlx_dgemma.load(counter, lazy=True)[0].config.text, OTHER)
    assert mlx_dgemma.load(counter, lazy=True)[0].network.variants == OTHER.variants
    assert run("generate", "--model", counter, "-p", "count from 95").stdout.startswith("95 96 97 98 99\n")


def test_a_tuning_is_for_one_shape_and_survives_an_editor(pair, caplog):
    path = write_tuning(pair.model.config.text, OTHER)
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_tuning(pair.model.config.text) == OTHER
    assert read_tuning(replace(pair.model.config.text, num_experts=9))[:2] == (None, Variants())
    assert not caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content["key"].update(mlx="0.1"), "is stale: its mlx is '0.1'"),
        (lambda content: content["key"].update(chip="Apple M9"), "is stale: its chip"),
        (lambda content: content["variants"].update(prefill_chunk="0"), "has no 'prefill_chunk' of '0'"),
        (lambda content: content["variants"].update(warp="True"), "has no 'warp'"),
        (lambda content: content.update(dtype="int8"), "damaged (dtype must be"),
        (lambda content: content["prices"].update(ms=[0, 1]), "each with a time above 0"),
        (lambda content: content["prices"].update(host_ms=-1), "host_ms cannot be below 0"),
        (lambda content: content.update(format_version=2), "from a newer mlx-dgemma"),
        (lambda content: content.clear(), "is not an mlx-dgemma tuning"),
    ],
)
def test_a_stale_or_damaged_file_is_reported_and_not_used(pair, caplog, change, message):
    path = write_tuning(pair.model.config.text, OTHER)
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))
    model, _ = mlx_dgemma.load(pair.folder, lazy=True)
    assert model.network.variants == Variants() and model.latencies != OTHER.latencies
    assert message in caplog.text and str(path) in caplog.text


def test_no_file_stops_a_load(pair):
    path = write_tuning(pair.model.config.text, OTHER)
    content = json.loads(path.read_text())

    @given(st.sampled_from(list(content)), JSON, st.integers(0, 2000))
    def check(field, value, length):
        path.unlink()
        path.write_text(json.dumps(content | {field: value})[:length])
        assert read_tuning(pair.model.config.text).latencies.of(3) > 0

    check()


def test_a_file_of_the_first_release_is_used_whole(pair, caplog):
    path = write_tuning(pair.model.config.text, OTHER)
    variants = {
        f"{name}_kernel": "True" for name in ("routing", "combining", "vocabulary", "norms", "heads", "attention")
    }
    variants |= {"attention_block": "262144", "conditioning_product": "whole", "prefill_chunk": "512"}
    stamp = {"format": "mlx-dgemma tuning", "format_version": 1, "key": json.loads(path.read_text())["key"]}
    path.write_text(json.dumps(stamp | {"dtype": "float16", "variants": variants, "prices": {"rows": [1], "ms": [7]}}))
    stored = Variants(attention_kernel=True, attention_block=1 << 18, conditioning_product="whole", prefill_chunk=512)
    assert read_tuning(pair.model.config.text)[:3] == ("float16", stored, Latencies([1], [7])) and not caplog.text


def test_a_choice_that_a_file_lacks_keeps_its_default(pair):
    path = write_tuning(pair.model.config.text, OTHER)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"variants": {"prefill_chunk": "256"}}))
    assert read_tuning(pair.model.config.text).variants == Variants(prefill_chunk=256)


def test_a_folder_that_cannot_be_written_is_refused_before_the_work(pair, tmp_path):
    (tmp_path / "state").touch()
    result = run("tune", "--model", pair.folder, code=1)
    assert "XDG_STATE_HOME" in result.output and "Timing" not in result.output
    assert not tuning_path(pair.model.config.text).exists()


def test_without_a_file_latencies_are_those_of_the_most_alike_chip():
    chips = ["Apple M3 Pro", "Apple M4", "Apple M1 Ultra", "Apple M5 Pro", "Apple M4 Max"]
    assert [estimated_latencies(chip).of(256) for chip in chips] == [940, 940, 261, 178, 300]
    assert estimated_latencies("NVIDIA H100") == M2_MAX_LATENCIES


def test_the_disk_is_timed_on_a_new_file_that_is_not_left(pair, tmp_path, monkeypatch):
    sizes, read = [], os.pread

    def noting(descriptor, *place):
        assert not os.fstat(descriptor).st_nlink  # so it is none of the model's, which may be cached
        sizes.append(len(content := read(descriptor, *place)))
        return content

    monkeypatch.setattr(os, "pread", noting)
    monkeypatch.setattr(disk, "time", SimpleNamespace(monotonic=itertools.count().__next__))  # so a second passes
    for checkpoint in (open_checkpoint(pair.folder), layers.RandomCheckpoint.of(pair.model.config)):
        sizes.clear()
        assert disk.measure_disk(checkpoint, tmp_path) == sum(sizes) / 1e9 > 0
        assert len(sizes) == 3 * 8 * 2 and not any(tmp_path.iterdir())
