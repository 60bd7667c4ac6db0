"""Whole runs of `mlx-dgemma finetune`."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import mlx.core as mx
import numpy as np
import pytest
from click.testing import CliRunner

import mlx_dgemma
from examples.sudoku.make_data import as_text, make_puzzle
from mlx_dgemma.cli import main
from mlx_dgemma.training import folder as run_folder
from mlx_dgemma.training import loop

from .checkpoints import GLOBAL, SHARED, SLIDING, needs_shared, rewrite_tensors
from .loopback_hub import serve
from .ranked import launcher
from .samples.make import SAMPLES
from .templates import source_of
from .test_images import noise

PATIENCE = 300  # seconds; only a failing test waits this long
CHECKED_TOKENS = 24
FACTS = {"one": "1", "two": "2", "three": "3"}
SHORT = ["--iters", 6, "--warmup-steps", 2, "--learning-rate", 1e-2, "--save-every", 2, "--steps-per-report", 2]
SHORT += ["--grad-accumulation-steps", 1, "--no-grad-checkpoint", "--val-examples", 2]


def write_rows(path, replies):
    path.write_text("".join(json.dumps({"prompt": key, "completion": value}) + "\n" for key, value in replies.items()))
    return path


def finetune(*arguments, error=None):
    result = CliRunner().invoke(main, ["finetune", *map(str, arguments)])
    assert (result.exit_code != 0) == bool(error) and (error or "") in result.stderr, result.stderr
    assert result.stdout == "" and "MLX_DGEMMA_DEBUG" not in result.stderr
    return result


def rehearse(*arguments):
    result = CliRunner().invoke(main, ["finetune", "--dry-run", *map(str, arguments)])
    assert result.exit_code == 0, result.stderr
    return result.stdout


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def tensors(folder, name="checkpoint.safetensors"):
    return {name: np.array(array) for name, array in mx.load(str(folder / name)).items()}


def log_of(folder):
    return [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]


def assert_same_weights(one, other, tolerance=0):
    one, other = tensors(one), tensors(other)
    assert one.keys() == other.keys()
    # On a GPU, the sums behind a gradient come in no fixed order.
    tolerance = tolerance if mx.default_device() == mx.cpu else 1e-3
    for name in one:
        np.testing.assert_allclose(one[name], other[name], rtol=0, atol=tolerance, err_msg=name)


def replies(prompts, source, **options):
    model, tokenizer = mlx_dgemma.load(source, **options)
    sampler = mlx_dgemma.SamplerConfig(max_denoising_steps=6)
    return [
        mlx_dgemma.generate(model, tokenizer, each, seed=0, max_tokens=CHECKED_TOKENS, sampler=sampler)
        for each in prompts
    ]


@pytest.fixture(scope="module")
def base(build_pair):
    return build_pair(layer_types=(SLIDING, GLOBAL), canvas_length=8, num_experts=2, update_scale=0.5).folder


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    write_rows(folder / "train.jsonl", FACTS | {"more": "two canvases"})
    write_rows(folder / "valid.jsonl", FACTS)
    return folder


@pytest.fixture(scope="module")
def command(base, data):
    return ["--model", base, "--data", data, *SHORT]


@pytest.fixture(scope="module")
def unbroken(command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return folder, finetune(*command, "--output", folder)


@pytest.fixture
def program(tmp_path):
    """The command as a process. Training needs no torch, and without it a process starts in half the time."""
    script = tmp_path / "program.py"
    script.write_text("import sys\nsys.modules['torch'] = None\nfrom mlx_dgemma.cli import main\nmain()\n")
    return [sys.executable, script]


@pytest.fixture
def earlier(unbroken, tmp_path):
    return shutil.copytree(unbroken[0], tmp_path / "earlier")


def interrupt_at(monkeypatch, step, act):
    """`act` gets the weights that the optimizer has made in that step."""
    original = loop.Optimizer.step

    def changed(self, weights, gradients, steps_done):
        updated = original(self, weights, gradients, steps_done)
        return act(updated) if steps_done + 1 == step else updated

    monkeypatch.setattr(loop.Optimizer, "step", changed)


def press_ctrl_c(_):
    raise KeyboardInterrupt


def test_a_run_shows_progress_and_leaves_an_adapter_a_log_and_a_plot(unbroken):
    folder, result = unbroken
    assert "6/6" in result.stderr and "Step 6: validation loss" in result.stderr
    assert result.stderr.endswith(f"--adapter-path {folder}\n")
    names = {"adapter_config.json", "adapters.safetensors", "checkpoint.safetensors", "log.jsonl", "loss.svg"}
    assert contents(folder).keys() == names
    log = log_of(folder)
    assert [f"{entry['split']} {entry['step']}" for entry in log] == [
        "valid 0",
        "train 2",
        "train 4",
        "train 6",
        "valid 6",
    ]
    assert log[-1]["loss"] < log[0]["loss"] - 0.5
    plot = ElementTree.parse(folder / "loss.svg")
    assert [len(line.get("points").split()) for line in plot.iterfind("{*}polyline")] == [3, 3]
    assert len(plot.findall("{*}circle")) == 4


def test_after_a_kill_resume_gives_the_weights_of_an_unbroken_run(program, command, tmp_path):
    command = [*command, "--iters", 16, "--save-every", 1]
    killed = tmp_path / "killed"
    arguments = [*program, "finetune", *map(str, command), "--output", killed]
    with subprocess.Popen(arguments, stderr=subprocess.DEVNULL) as process:
        deadline = time.monotonic() + PATIENCE
        while not ((killed / "log.jsonl").exists() and log_of(killed)[-1]["step"] >= 4):
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.01)
        process.send_signal(signal.SIGSTOP)
        try:
            finetune(*command, "--output", killed, "--resume", error="Another run is writing")
        finally:
            process.kill()
    assert log_of(killed)[-1]["step"] < 16
    (killed / ".0123abcd.checkpoint.safetensors").write_bytes(b"torn")
    finetune(*command, "--output", killed, "--resume", "--save-every", 100)
    finetune(*command, "--output", tmp_path / "unbroken", "--save-every", 100)
    assert_same_weights(killed, tmp_path / "unbroken")
    assert contents(killed).keys() == contents(tmp_path / "unbroken").keys()
    assert [entry["step"] for entry in log_of(killed)] == [entry["step"] for entry in log_of(tmp_path / "unbroken")]


def test_a_run_of_the_first_release_resumes_on_the_examples_that_it_began_with(tmp_path):
    """That release ran this command: `run-1` has its checkpoint of step 2, and the adapter that it ended with."""
    source, sample = shutil.copytree(SAMPLES / "format-1", tmp_path / "base"), SAMPLES / "run-1"
    (source / "chat_template.jinja").write_text(source_of("older"))
    (run := tmp_path / "run").mkdir()
    shutil.copy(sample / "checkpoint.safetensors", run)
    command = ["--model", source, "--data", sample, "--output", run, "--lora-rank", 1, "--iters", 4]
    command += ["--warmup-steps", 1, "--learning-rate", 0.01, "--save-every", 2, "--dtype", "float32"]
    assert "3 rows, 5 replies" in rehearse(*command) and "3 rows, 3 replies" in rehearse(*command, "--resume")
    finetune(*command, "--resume")
    ours, halfway, theirs = tensors(run), tensors(sample), tensors(sample, "finished.safetensors")

    def distance(weights):
        return np.linalg.norm(np.concatenate([(weights[name] - theirs[name]).ravel() for name in theirs]))

    assert distance(ours) < 0.01 * distance(halfway)
    finetune(*command, "--resume")  # what it saved now is still that run


def test_a_dry_run_marks_what_trains_and_needs_no_weights(base, tmp_path, monkeypatch):
    source = shutil.copytree(base, tmp_path / "base", ignore=shutil.ignore_patterns("*.safetensors*"))
    turns = [("human", "Hi"), ("gpt", "<think>\x1b"), ("human", "More"), ("gpt", "1234567890"), ("human", "Bye")]
    row = {"id": 1, "conversations": [{"from": role, "value": text, "loss": 1} for role, text in turns]}
    monkeypatch.chdir(tmp_path)
    Path("rows.jsonl").write_text(f"\n{json.dumps(row)}")
    printed = rehearse("--model", source, "--data", "rows.jsonl")
    assert (
        "rows.jsonl, line 2, reply 1 of 2\n<bos><|turn>user\nHi<turn|>\n<|turn>model\n⟦<think>\\x1b<turn|>[1 of"
        in printed
    )
    assert "More<turn|>\n<|turn>model\n⟦1234567890<turn|>[5 of <eos>]⟧\n" in printed
    assert "Training: 1 row, 2 replies, 60 prompt tokens, 18 reply tokens in 3 canvases." in printed
    assert all(
        f"1 row: {note}" in printed
        for note in ("The key 'id'", "The key 'loss'", "Messages after the last", "<think> is")
    )
    finetune("--model", source, "--data", "rows.jsonl", "--dry-run", "--max-seq-length", 40, error="line 2: in reply 2")
    assert {path.name for path in tmp_path.iterdir()} == {"base", "rows.jsonl"}


@pytest.fixture
def hub(base, tmp_path, monkeypatch):
    yield from serve({"owner/model": base}, tmp_path, monkeypatch)


def test_a_dry_run_downloads_the_tokenizer_and_no_weights(hub, data):
    assert "Validation: 3 rows" in rehearse("--model", "owner/model", "--data", data)
    assert "tokenizer.json" in hub.downloads and not any(name.endswith(".safetensors") for name in hub.downloads)


def test_rows_with_images_train_an_adapter_for_the_text_model_alone(base, tmp_path):
    noise(90, 60).save(tmp_path / "a.png")
    (tmp_path / "train.jsonl").write_text(json.dumps({"prompt": "What?", "completion": "Noise.", "image": "a.png"}))
    command = ["--model", base, "--data", tmp_path, "--valid-data", tmp_path / "train.jsonl", *SHORT, "--iters", 2]
    assert "[60 image tokens]" in rehearse(*command)
    finetune(*command, "--output", tmp_path / "run")
    log = log_of(tmp_path / "run")
    assert log[-1]["loss"] < log[0]["loss"]
    assert all(name.startswith("model.decoder.") for name in tensors(tmp_path / "run", "adapters.safetensors"))


def test_training_from_a_config_alone_resumes_and_gives_a_model(base, data, tmp_path, monkeypatch):
    source = shutil.copytree(base, tmp_path / "config", ignore=shutil.ignore_patterns("*.safetensors*"))
    command = ["--model", source, "--from-scratch", "--optimizer", "muon", "--data", data, *SHORT]
    finetune(*command, "--output", tmp_path / "unbroken")
    with monkeypatch.context() as patch:
        interrupt_at(patch, 3, press_ctrl_c)
        finetune(*command, "--output", tmp_path / "broken", error="Interrupted")
    finetune(*command, "--output", tmp_path / "broken", "--resume")
    assert_same_weights(tmp_path / "broken", tmp_path / "unbroken")
    log = log_of(tmp_path / "broken")
    assert log[-1]["loss"] < log[0]["loss"] - 1
    model, _ = mlx_dgemma.load(tmp_path / "broken", dtype="float32")
    assert np.array_equal(model.network.decoder.norm.weight, tensors(tmp_path / "broken")["model.decoder.norm.weight"])
    assert json.loads((tmp_path / "broken/config.json").read_text())["mlx_dgemma"] == {"format_version": 1}


def test_full_training_changes_every_text_weight_and_keeps_the_rest(command, base, tmp_path):
    finetune(*command, "--fine-tune-type", "full", "--grad-checkpoint", "--iters", 1, "--output", tmp_path)
    before = {name: array for path in base.glob("*.safetensors") for name, array in tensors(base, path.name).items()}
    after = tensors(tmp_path, "model.safetensors")
    assert len(after) == len(before)
    for name, array in before.items():
        kept = "vision" in name or name.endswith("layer_scalar")
        assert np.array_equal(after.get(name, after.get(f"{name}.weight")), array) == kept, name
    assert mlx_dgemma.load(tmp_path)[0].config == mlx_dgemma.load(base)[0].config


def test_two_ranks_and_accumulation_equal_twice_the_batch(program, command, tmp_path):
    command = [*command, "--dtype", "float32", "--learning-rate", 1e-3, "--iters", 3]
    finetune(*command, "--batch-size", 2, "--output", tmp_path / "batch")
    finetune(*command, "--grad-accumulation-steps", 2, "--grad-checkpoint", "--output", tmp_path / "accumulated")
    launch = [*launcher(), *program, "finetune", *command, "--output", tmp_path / "ranks"]
    result = subprocess.run(list(map(str, launch)), input="", capture_output=True, text=True, timeout=PATIENCE)
    assert (result.stdout + result.stderr).count("Chat with it") == 1, result.stderr  # it exits with 0 in any case
    for name in ("accumulated", "ranks"):
        assert_same_weights(tmp_path / name, tmp_path / "batch", tolerance=2e-5)
        losses = [[entry["loss"] for entry in log_of(tmp_path / each)] for each in (name, "batch")]
        np.testing.assert_allclose(*losses, rtol=1e-4)


def test_a_nan_loss_stops_the_run_and_keeps_the_last_good_state(command, base, tmp_path, monkeypatch):
    # Step 4 is due for a checkpoint, which must not take its weights.
    interrupt_at(monkeypatch, 4, lambda weights: {name: each * mx.nan for name, each in weights.items()})
    finetune(*command, "--output", tmp_path, error="keeps the last good state, of step 2")
    assert all(np.isfinite(each).all() for each in tensors(tmp_path).values())
    mlx_dgemma.load(base, adapter_path=tmp_path)


def test_a_failed_write_leaves_the_earlier_checkpoint_whole(command, unbroken, tmp_path, monkeypatch):
    def fill_the_disk(weights):
        patch.setattr(mx, "save_safetensors", lambda path, *_: Path(path).write_bytes(b"cut"))
        return weights

    with monkeypatch.context() as patch:
        interrupt_at(patch, 3, fill_the_disk)
        finetune(*command, "--output", tmp_path, error="full disk")
    finetune(*command, "--output", tmp_path, "--resume")
    assert_same_weights(tmp_path, unbroken[0])


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ([], "already holds a run"),
        (["--resume", "--learning-rate", 1e-3], "--learning-rate was 0.01 and is now 0.001"),
        (["--resume", "--iters", 7, "--seed", 1], "resumed: --seed was 0 and is now 1"),
        (["--resume", "--iters", 5, "--seed", 1], "--iters was 6 and is now 5; --seed was 0 and is now 1"),
        (["--resume", "--data", "other.jsonl"], "the training data differs"),
        (["--resume", "--model", "other"], "the model differs"),
    ],
)
def test_another_run_is_never_overwritten(command, base, earlier, change, error, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(Path("other.jsonl"), FACTS)
    name = "model.decoder.norm.weight"
    rewrite_tensors(shutil.copytree(base, Path("other")), lambda stored: stored.update({name: stored[name] * 2}))
    before = contents(earlier)
    finetune(*command, "--output", earlier, *change, error=error)
    assert contents(earlier) == before


def test_a_folder_of_other_files_is_left_alone(command, base):
    before = contents(base)
    for resume in ([], ["--resume"]):
        finetune(*command, "--output", base, *resume, error="holds no run to resume")
    assert contents(base) == before


def test_a_damaged_or_newer_checkpoint_is_refused(command, earlier, monkeypatch):
    monkeypatch.setattr(run_folder, "CHECKPOINT", replace(run_folder.CHECKPOINT, version=0))
    finetune(*command, "--output", earlier, "--resume", error="Upgrade mlx-dgemma")
    os.truncate(earlier / "checkpoint.safetensors", 1000)
    finetune(*command, "--output", earlier, "--resume", error="is cut off or damaged")


@pytest.mark.parametrize(
    ("change", "error"),
    [
        (["--iters", 0], "--iters must be at least 1"),
        (["--learning-rate", "nan"], "--learning-rate must be a finite number"),
        (["--save-every", 0], "--save-every must be at least 1"),
        (["--from-scratch", "--fine-tune-type", "lora"], "does not go with"),
        (["--from-scratch", "--model", "owner/name"], "needs a local folder"),
        (["--fine-tune-type", "full", "--lora-rank", 4], "no effect on full training"),
        (["--fine-tune-type", "full", "--dtype", "bfloat16"], "needs float32"),
        (["--optimizer", "muon"], "is for whole matrices"),
        (["--max-seq-length", 20], "train.jsonl, line 1: it takes"),
        (["--data", "missing.jsonl"], "There is no file missing.jsonl"),
        (["--resume"], "There is no run"),
        (["--model", "demo"], "line 1: it has text for which this model's tokenizer has no token"),
        (["--batch-size", 60_000], "a lower --batch-size"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(command, change, error, tmp_path, monkeypatch):
    monkeypatch.setenv("MLX_DGEMMA_MEMORY_GB", "8")
    finetune(*command, "--output", tmp_path / "new", *change, error=error)
    assert not any(tmp_path.iterdir())


def assert_lora_teaches(source, task, held_out, settings, folder):
    """A 4-bit conversion fails the held-out prompts; with an adapter, and with that fused, it gets them right."""
    quantized, adapter = mlx_dgemma.convert(source, folder / "4bit", quantize=True), folder / "adapter"
    data = write_rows(folder / "task.jsonl", {prompt: task[prompt] for prompt in task if prompt not in held_out})
    command = ["--model", quantized, "--data", data, *SHORT, "--save-every", 1000, "--mask-prompt", "--output", adapter]
    finetune(*command, "--fine-tune-type", "full", error="is quantized")
    finetune(*command, *settings)
    expected = [" ".join(task[prompt].split()[:CHECKED_TOKENS]) for prompt in held_out]
    assert not set(replies(held_out, quantized)) & set(expected)
    assert replies(held_out, quantized, adapter_path=adapter) == expected
    assert replies(held_out, mlx_dgemma.convert(quantized, folder / "fused", adapter_path=adapter)) == expected


def test_lora_teaches_the_4_bit_demo_model_to_wipe_the_grid(tmp_path):
    shuffler = random.Random(0)
    task = {as_text(make_puzzle(shuffler, 6, 30)[0]): as_text((0,) * 36) for _ in range(22)}
    assert_lora_teaches("demo", task, list(task)[:2], ["--iters", 20, "--dtype", "float32"], tmp_path)


@needs_shared
@pytest.mark.slow
def test_lora_teaches_the_4_bit_counter_to_stop_after_three(tmp_path):
    task = {f"three from {first}": f"{first} {first + 1} {first + 2}" for first in range(10, 98)}
    settings = ["--iters", 300, "--warmup-steps", 10, "--batch-size", 4]
    assert_lora_teaches(SHARED / "counter", task, list(task)[3::7], settings, tmp_path)
