"""One model over real ranks on loopback, against the same model on one machine."""

import json
import shutil
from typing import NamedTuple

import mlx.core as mx
import numpy as np
import pytest

import mlx_dgemma
from benchmarks.shapes import REAL_TEXT, SCALE_TEXT, raw_config, write_random_checkpoint
from benchmarks.sharding import CountingRanks, count_rank, rank_model
from benchmarks.step_graphs import extension_graph
from mlx_dgemma.config.model import parse_config
from mlx_dgemma.config.published import FULL_SIZE_CONFIG
from mlx_dgemma.distributed.shares import Share
from mlx_dgemma.model.memory import array_bytes
from mlx_dgemma.weights.quantization import SCALED_NVFP4, global_scales_shape

from . import ranked
from .checkpoints import GLOBAL, SLIDING, edit_json, rewrite_tensors
from .oracle import TOLERANCE
from .test_adapters import write_adapter
from .test_peft import make_peft

REAL = parse_config(FULL_SIZE_CONFIG).text
LAYER = "model.decoder.layers.{}.{}"
# As in the real model: groups that no number of ranks divides, and fewer key heads than ranks.
UNEVEN = {"head_dim": 32, "intermediate_size": 224, "moe_intermediate_size": 160}


class Run(NamedTuple):
    job: dict
    statuses: list
    outputs: list  # of the ranks that lived


@pytest.fixture(scope="module")
def sources(build_pair, tmp_path_factory):
    plain, folder = build_pair(**UNEVEN).folder, tmp_path_factory.mktemp("sources")
    formats = {
        "4 bits": {"q_group_size": 32},
        "3 bits": {"q_bits": 3, "q_group_size": 32},
        "nvfp4": {"q_mode": "nvfp4"},
    }
    models = {"plain": {"path_or_hf_repo": str(plain)}}
    for name, options in formats.items():
        mlx_dgemma.convert(plain, folder / name, quantize=True, **options)
        models[name] = {"path_or_hf_repo": str(folder / name)}
    adapter = {"adapter_path": str(write_adapter(folder / "adapter", plain))}

    make_peft(build_pair(**UNEVEN), folder / "peft")
    models["peft"] = models["4 bits"] | {"adapter_path": str(folder / "peft")}

    def add_global_scales(tensors):
        for path in scaled:
            shape = global_scales_shape(path, tensors[f"{path}.weight"].shape)
            tensors[f"{path}.global_scales"] = mx.array(np.random.default_rng(0).uniform(0.5, 2, shape), mx.float32)

    scaled = {LAYER.format(0, f"experts.{name}"): SCALED_NVFP4._asdict() for name in ("gate_up_proj", "down_proj")}
    rewrite_tensors(folder / "nvfp4", add_global_scales)
    edit_json(folder / "nvfp4" / "config.json", lambda config: config["quantization"].update(scaled))

    def retrain(tensors):
        tensors[LAYER.format(1, "experts.down_proj.scales")] *= 1.5

    rewrite_tensors(shutil.copytree(folder / "4 bits", folder / "retrained"), retrain)
    (shutil.copytree(folder / "4 bits", folder / "reworded") / "chat_template.jinja").write_text("{{ messages }}")
    differences = {name: {"path_or_hf_repo": str(folder / name)} for name in ("retrained", "reworded", "absent")}
    return {
        "models": models | {"adapted": models["4 bits"] | adapter},
        "differences": differences | {"type": {"dtype": "float16"}, "adapter": adapter},
    }


@pytest.fixture(scope="module", params=[2, pytest.param(4, marks=pytest.mark.slow)])
def run(request, sources, tmp_path_factory):
    count, folder = request.param, tmp_path_factory.mktemp("ranks")
    job = sources | {"count": count, "folder": str(folder), "ending": "death", "replies": ["diffusion", "causal"]}
    if count == 2:
        job["replies"] += ["fast", "auto", "schema"]
        job |= {"others": job["models"]["4 bits"]["path_or_hf_repo"], "ending": "other prompt"}
    else:
        job["models"] = {name: job["models"][name] for name in ("plain", "4 bits", "adapted")}
    (folder / "job.json").write_text(json.dumps(job))
    with ranked.ranks(folder, *[[folder / "job.json"]] * count) as processes:
        statuses = ranked.statuses(processes)
        assert statuses[0] == 0, processes[0].log.read_text()
        return Run(job, statuses, [json.loads(each.out.read_text()) for each in processes if not each.returncode])


def approximately(value):
    if isinstance(value, dict):
        return {key: approximately(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(approximately, value))
    return pytest.approx(value, abs=TOLERANCE) if isinstance(value, float) else value


def test_logits_are_those_of_one_machine(run):
    expected = ranked.logits(run.job, False)
    assert np.abs(np.subtract(expected["adapted"], expected["4 bits"])).max() > 100 * TOLERANCE
    for output in run.outputs:
        for name, logits in expected.items():
            assert np.abs(np.subtract(output["logits"][name], logits)).max() < TOLERANCE, name


def test_the_same_seed_gives_the_reply_of_one_machine(run):
    expected = ranked.replies(run.job, False)
    assert expected["causal"][1][2] > 3  # guessed tokens, so its rows were divided
    assert "cached" not in expected or expected["cached"][1][3] > 70
    for output in run.outputs:
        assert output["replies"] == approximately(expected)
        assert output["replies"] == run.outputs[0]["replies"]  # to the last bit


def test_without_a_seed_the_ranks_draw_one_together(run):
    first, second = run.outputs[0]["unseeded"]
    assert first != second and all(output["unseeded"] == [first, second] for output in run.outputs)


def test_each_rank_holds_a_share_and_all_plan_with_the_least_memory(run):
    whole = array_bytes(mlx_dgemma.load(**run.job["models"]["4 bits"], dtype="float32")[0].network.parameters())
    count = run.job["count"]
    held, planned = zip(*(output["bytes"] for output in run.outputs), strict=True)
    assert len(set(planned)) == 1 and max(held) <= planned[0] < whole * (1 / count + 0.2)
    assert {output["budget"] for output in run.outputs} == {(11 - count) * 10**9}


def test_ranks_that_differ_are_refused_on_every_rank(run):
    causes = {
        "retrained": "differ in their weights",
        "reworded": "differ in their tokenizer or template",
        "type": f"rank 0 has float32, and rank {run.job['count'] - 1} has float16",
        "adapter": "differ in their adapter: rank 0 has none",
        "version": "differ in their versions",
        "absent": "absent",
    }
    for output in run.outputs:
        assert [name for name, cause in causes.items() if cause not in (output["refusals"][name] or "")] == []
    assert run.outputs[0]["refusals"]["absent"].startswith(f"On rank {run.job['count'] - 1}: ")


def test_a_rank_that_dies_or_is_called_differently_is_an_error_on_all(run):
    died = run.job["ending"] == "death"
    assert run.statuses == ([0, 0, 0, 9] if died else [0, 0])
    assert all(("has lost another rank" if died else "out of step") in output["ending"] for output in run.outputs)


def test_a_prefill_stops_at_the_last_layers_keys():
    model = rank_model(
        raw_config(SCALE_TEXT, num_hidden_layers=2, moe_intermediate_size=128), ranks := CountingRanks(0, 2)
    )
    extension_graph(model, 0, 8)
    assert ranks.summed == 3 * 8 * model.config.text.hidden_size * model.dtype.size  # of the first layer alone


def test_one_process_cannot_shard(pair):
    with pytest.raises(ValueError, match="this process is alone.*mlx.launch"):
        mlx_dgemma.load(pair.folder, shard=True)


@pytest.mark.parametrize("count", [2, 4, 8])
@pytest.mark.parametrize("group", [1, 16, 64])
def test_the_real_shapes_are_divided_in_whole_tiles_with_nothing_left_out(count, group):
    names = ("mlp.down_proj", "experts.down_proj", "self_attn.o_proj")
    paths = [LAYER.format(index, name) for index in range(30) for name in names]
    shares = [Share(REAL, dict.fromkeys(paths, group), index, count) for index in range(count)]
    for path in paths:
        cuts = [share.cut(f"{path}.weight") for share in shares]
        assert [place for cut in cuts for place in cut.parts[0]] == list(range(cuts[0].length))
        assert all(len(cut.parts[0]) % 64 == 0 for cut in cuts)
    experts = {f"{path}.weight": 704 for path in paths if "experts" in path}
    held = [share.held_of(experts) for share in shares]
    assert max(held) - min(held) <= 2 * 64


@pytest.mark.parametrize(
    ("count", "groups", "cause"),
    [
        (3, {}, "3 ranks cannot share 16 attention heads with 2 or 8 key heads"),
        (16, {LAYER.format(0, "experts.down_proj"): 64}, "experts.down_proj is too narrow"),
        (16, {LAYER.format(0, "self_attn.o_proj"): 512}, "o_proj is too narrow"),
    ],
)
def test_a_number_of_ranks_that_does_not_divide_the_model_is_refused(count, groups, cause):
    with pytest.raises(ValueError, match=cause):
        Share(REAL, groups, 0, count)


@pytest.mark.slow
@pytest.mark.parametrize(("count", "weights", "arithmetic"), [(2, 0.56, 0.55), (4, 0.32, 0.30)])
def test_the_counts_at_the_real_shapes_meet_their_targets(count, weights, arithmetic):
    raw, needed = raw_config(REAL_TEXT), np.full((1, 256), 1000)  # every row dense
    alone = count_rank(raw, 0, 1, needed)
    for each in (count_rank(raw, index, count, needed) for index in range(count)):
        assert each.weights <= weights * alone.weights and each.gflop.sum() <= arithmetic * alone.gflop.sum()
        assert 100e6 < each.step.combined <= 150e6


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 4])
def test_logits_at_the_real_width(count, tmp_path):
    """In 16 bits, the sums round apart from one machine's. They must stay as near to float32 as that does."""
    raw = raw_config(REAL_TEXT, num_hidden_layers=2, layer_types=[SLIDING, GLOBAL], num_experts=16, vocab_size=4096)
    write_random_checkpoint(tmp_path / "model", raw, quantized=True)
    source = {"path_or_hf_repo": str(tmp_path / "model")}
    job = {"models": {dtype: source | {"dtype": dtype} for dtype in ("float32", "float16", "bfloat16")}}
    (tmp_path / "job.json").write_text(json.dumps(job))
    with ranked.ranks(tmp_path, *[[tmp_path / "job.json"]] * count) as processes:
        assert ranked.statuses(processes) == [0] * count, processes[0].log.read_text()
    sharded, alone = json.loads(processes[0].out.read_text()), ranked.logits(job, False)
    for dtype in job["models"]:
        errors = [np.abs(np.subtract(each[dtype], alone["float32"])).max() for each in (sharded, alone)]
        print(f"{dtype} on {count} ranks: {errors[0]:.1e} from float32, and on one machine {errors[1]:.1e}")
        assert errors[0] < max(TOLERANCE, 2 * errors[1])
