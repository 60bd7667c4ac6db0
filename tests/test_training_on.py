"""Training on: a finished run with more steps, and a new run from an adapter."""

import json
import shutil

import numpy as np
import pytest
from click.testing import CliRunner

import mlx_dgemma
from mlx_dgemma.cli import main
from mlx_dgemma.training import run as training_run
from mlx_dgemma.training.data import Rendering
from mlx_dgemma.weights.identity import identify_adapter

from .checkpoints import GLOBAL, SLIDING
from .loopback_hub import COMMIT, serve
from .test_adapters import QUERIES, edit_factors
from .test_peft import make_peft
from .test_training_runs import SHORT, contents, finetune, log_of, tensors, write_rows

PRIVATE = "my secret"


@pytest.fixture(scope="module")
def small(build_pair):
    return build_pair(layer_types=(SLIDING, GLOBAL), canvas_length=8, num_experts=2, update_scale=0.5)


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    rows = write_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", {PRIVATE: "1"})
    return ["--data", rows, "--valid-data", rows, *SHORT, "--iters", 3, "--dtype", "float32"]


@pytest.fixture(scope="module")
def finished(small, settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    finetune("--model", small.folder, *settings, "--lora-rank", 2, "--lora-scale", 3, "--output", folder)
    return folder


def validation_losses(folder):
    return [entry["loss"] for entry in log_of(folder) if entry["split"] == "valid"]


def test_a_finished_run_trains_on_with_more_steps(finished, settings, tmp_path):
    run = shutil.copytree(finished, tmp_path / "run")
    command = [*settings, "--lora-rank", 2, "--lora-scale", 3, "--output", run, "--resume"]
    assert "raise --iters" in finetune(*command).stderr and identify_adapter(run) == identify_adapter(finished)
    finetune(*command, "--iters", 6)
    assert log_of(run)[: len(log_of(finished))] == log_of(finished) and log_of(run)[-1]["step"] == 6
    assert validation_losses(run)[-1] < validation_losses(finished)[-1]
    assert identify_adapter(run) != identify_adapter(finished)
    finetune(*command, error="--iters was 6 and is now 3")


@pytest.mark.parametrize("form", ["file", "wider", "peft"])
def test_a_run_starts_where_an_adapter_ended(small, finished, settings, tmp_path, form):
    start = {"file": [finished / "adapters.safetensors"], "wider": [finished, "--lora-rank", 4, "--lora-scale", 1]}
    if form == "peft":
        exported = mlx_dgemma.convert(small.folder, tmp_path / "peft", adapter_path=finished, to_peft=True)
        start["peft"] = [exported, "--model", small.folder]
    command = [*settings, "--iters", 1, "--output", tmp_path / "run", "--resume-adapter-file", *start[form]]
    finetune(*command)
    assert validation_losses(tmp_path / "run")[0] == pytest.approx(validation_losses(finished)[-1], rel=1e-5)
    assert len(tensors(tmp_path / "run")[f"{QUERIES}.lora_b"]) == (4 if form == "wider" else 2)


def test_such_a_run_resumes_only_from_the_same_adapter(finished, settings, tmp_path):
    start = shutil.copytree(finished, tmp_path / "start")
    edit_factors(start, lambda factors: [factors.pop(name) for name in list(factors) if QUERIES not in name])
    command = [*settings, "--iters", 1, "--output", tmp_path / "run", "--resume-adapter-file"]
    finetune(*command, start)
    assert all(np.any(each) for each in tensors(tmp_path / "run", "adapters.safetensors").values())
    finetune(*command, finished, "--resume", error="the starting adapter differs")
    finetune(*command, start, "--resume", "--iters", 2)


def test_an_adapter_that_cannot_be_trained_on_is_refused(small, finished, settings, tmp_path):
    make_peft(small, tmp_path / "peft")
    command = ["--model", small.folder, *settings, "--output", tmp_path / "run", "--resume-adapter-file"]
    finetune(*command, tmp_path / "peft", error="the two passes differently")
    finetune(*command, finished, "--lora-rank", 1, error="has rank 2")
    finetune(*command, finished, "--fine-tune-type", "full", error="no effect on full training")
    finetune(*command, tmp_path / "absent", "--dry-run", error="no adapter folder")
    assert not (tmp_path / "run").exists()


@pytest.fixture
def hub(small, tmp_path, monkeypatch):
    yield from serve({"owner/model": small.folder}, tmp_path, monkeypatch)


def test_an_adapter_records_the_commit_of_its_base(hub, settings, tmp_path, caplog):
    result = finetune("--model", "owner/model", *settings, "--iters", 1, "--output", tmp_path / "run")
    assert result.stderr.endswith(f"Chat with it: mlx-dgemma chat --adapter-path {tmp_path / 'run'}\n")
    base = json.loads((tmp_path / "run/adapter_config.json").read_text())["mlx_dgemma"]["base"]
    assert (base["model"], base["revision"]) == ("owner/model", COMMIT)
    hub.stop()
    reply = CliRunner().invoke(main, ["generate", "-p", "hi", "-m1", "--seed=0", f"--adapter-path={tmp_path / 'run'}"])
    assert reply.exit_code == 0 and "trained on" not in caplog.text, reply.stderr


def test_progress_in_a_log_is_a_line_now_and_then(small, settings, tmp_path):
    shown = finetune("--model", small.folder, *settings, "--iters", 3, "--output", tmp_path / "run").stderr
    assert "\r" not in shown and "3/3" in shown


def test_no_file_of_a_run_holds_a_prompt(small, finished):
    tokens = small.tokenizer.encode_text(PRIVATE)
    forms = [PRIVATE.encode(), np.array(tokens, np.int32).tobytes(), json.dumps(tokens)[1:-1].encode()]
    assert not [name for name, content in contents(finished).items() for form in forms if form in content]


def test_a_run_that_began_on_a_tables_nulls_resumes_on_them(small, tmp_path, monkeypatch):
    call = {"function": {"name": "f", "arguments": {"ghost": None}}}
    messages = [{"role": "user", "content": "1", "tool_calls": None}, {"role": "assistant", "tool_calls": [call]}]
    (tmp_path / "train.jsonl").write_text(json.dumps({"messages": messages}))
    command = ["--model", small.folder, "--data", tmp_path, *SHORT, "--output", tmp_path / "run"]
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(training_run, "_rendering_of", lambda _: Rendering.WITH_NULLS)
        finetune(*command, "--iters", 1)
    finetune(*command, "--iters", 2, "--resume")
