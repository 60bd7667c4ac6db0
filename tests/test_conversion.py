"""What a conversion writes, and that it never harms what was there."""

import json
import resource
import shutil
import signal
import subprocess
import sys
import threading

import mlx.core as mx
import pytest
from safetensors import safe_open

from mlx_dgemma import canvas_logits, convert, load
from mlx_dgemma.weights import writing
from mlx_dgemma.weights.layout import open_checkpoint
from mlx_dgemma.weights.quantization import Scheme

from .checkpoints import END_TOKENS, read_matrix


def snapshot(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def logits_of(folder):
    return canvas_logits(load(folder, dtype="float32")[0], [2, 40, 41], [50, 51])


def before_each_shard(monkeypatch, action):
    save = writing.save_shard
    monkeypatch.setattr(writing, "SHARD_BYTES", 400_000)
    monkeypatch.setattr(writing, "save_shard", lambda file, *rest: (action(file), save(file, *rest)))


def test_a_plain_conversion_changes_no_logit_and_keeps_the_side_files(pair, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "SHARD_BYTES", 400_000)
    output = convert(pair.folder, tmp_path / "new" / "model")
    assert mx.array_equal(logits_of(output), logits_of(pair.folder))
    for name in ("tokenizer.json", "chat_template.jinja", "generation_config.json", "processor_config.json"):
        assert (output / name).read_bytes() == (pair.folder / name).read_bytes()
    config = json.loads((output / "config.json").read_text())
    assert (config["mlx_dgemma"], config["eos_token_id"]) == ({"format_version": 1}, END_TOKENS)
    assert open_checkpoint(output).config.vision == pair.model.config.vision
    shards = sorted(output.glob("*.safetensors"))
    assert len(shards) > 2
    assert all(shard.stat().st_size < 420_000 for shard in shards)
    assert safe_open(shards[0], "numpy").metadata() == {"format": "mlx"}
    assert list(output.parent.iterdir()) == [output]


@pytest.mark.parametrize(
    ("options", "experts", "rest"),
    [
        ({}, Scheme(64, 4, "affine"), Scheme(64, 8, "affine")),
        ({"q_bits": 6, "q_group_size": 32}, Scheme(32, 6, "affine"), Scheme(32, 8, "affine")),
        ({"q_mode": "nvfp4"}, Scheme(16, 4, "nvfp4"), Scheme(64, 8, "affine")),
    ],
)
def test_the_recipe(pair, tmp_path, options, experts, rest):
    checkpoint = open_checkpoint(convert(pair.folder, tmp_path / "q", quantize=True, dtype="bfloat16", **options))
    for name, tensor in checkpoint.tensors.items():
        if name.endswith(".weight") and len(tensor.shape) > 1:
            expected = None if "vision_tower" in name else experts if ".experts." in name else rest
            assert checkpoint.schemes.get(name.removesuffix(".weight")) == expected
        assert tensor.dtype in ("BF16", "U32", "U8")
    assert json.loads((checkpoint.folder / "config.json").read_text())["quantization"]["bits"] == experts.bits


def test_layers_that_cannot_be_quantized_as_asked_are_reported(pair, build_pair, tmp_path, capsys):
    odd = build_pair("odd").folder
    assert mx.array_equal(logits_of(convert(odd, tmp_path / "odd", quantize=True)), logits_of(odd))
    assert "Not quantized: model.decoder.layers.3.experts.down_proj, whose width 19" in capsys.readouterr().err
    convert(pair.folder, tmp_path / "coarse", quantize=True, q_group_size=128)
    assert "Quantized in groups of 64: model.decoder.embed_tokens" in capsys.readouterr().err


def test_a_quantized_source_is_rounded_again_only_when_asked(pair, tmp_path, capsys):
    eight = convert(pair.folder, tmp_path / "8", quantize=True, q_bits=8)
    assert mx.array_equal(logits_of(convert(eight, tmp_path / "copy")), logits_of(eight))
    assert "rounded again" not in capsys.readouterr().err
    four = convert(eight, tmp_path / "4", quantize=True)
    assert "6 matrices were quantized already" in capsys.readouterr().err
    before, after = (
        read_matrix(open_checkpoint(each), "model.decoder.layers.0.experts.down_proj") for each in (eight, four)
    )
    assert 0 < mx.abs(after - before).max() < mx.abs(before).max() / 7  # a step of the 4-bit grid


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"q_bits": 4}, "quantize=True"),
        ({"quantize": True, "q_bits": 7}, "q_bits"),
        ({"quantize": True, "q_group_size": 48}, "q_group_size"),
        ({"quantize": True, "q_mode": "mxfp4", "q_bits": 8}, "In mxfp4 mode, q_bits"),
        ({"quantize": True, "q_mode": "gptq"}, "q_mode"),
        ({"dtype": "float64"}, "dtype"),
    ],
)
def test_a_bad_option_is_named(pair, tmp_path, options, words):
    with pytest.raises(ValueError, match=words):
        convert(pair.folder, tmp_path / "out", **options)
    assert snapshot(tmp_path) == {}


def test_nothing_that_was_there_is_lost_or_changed(folder, tmp_path):
    earlier, annotated = convert(folder, tmp_path / "earlier"), convert(folder, tmp_path / "annotated")
    (annotated / "notes.txt").write_text("mine")
    (tmp_path / "link").symlink_to(earlier)
    (tmp_path / "file").write_text("mine")
    other = shutil.copytree(folder, tmp_path / "other")
    before = snapshot(tmp_path)
    for source, destination, force, words in [
        (folder, folder, True, "holds the input"),
        (folder, tmp_path, True, "holds the input"),
        (earlier, tmp_path / "link", True, "holds the input"),
        (folder, earlier, False, "--force"),
        (folder, other, True, "not an earlier conversion"),
        (folder, annotated, True, "notes.txt"),
        (folder, tmp_path / "file", True, "is a file"),
        (folder, tmp_path / "file" / "inside", False, "Cannot write in"),
        (tmp_path / "absent", earlier, True, "no folder"),
    ]:
        with pytest.raises((ValueError, OSError), match=words):
            convert(source, destination, force=force)
        assert snapshot(tmp_path) == before


def test_force_replaces_a_conversion_and_an_empty_folder_needs_none(pair, tmp_path):
    (tmp_path / "out").mkdir()
    convert(pair.folder, tmp_path / "out")
    assert open_checkpoint(convert(pair.folder, tmp_path / "out", quantize=True, force=True)).schemes
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_ctrl_c_midway_keeps_the_earlier_conversion(pair, tmp_path, monkeypatch):
    convert(pair.folder, tmp_path / "out")
    before = snapshot(tmp_path)
    before_each_shard(monkeypatch, lambda file: "00002-of" in file.name and signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        convert(pair.folder, tmp_path / "out", force=True)
    assert snapshot(tmp_path) == before


KILLED_WRITER = """
import os, pathlib, signal, sys
from mlx_dgemma.weights.staging import staged_folder
destination = pathlib.Path(sys.argv[1])
with staged_folder(destination, lambda: None) as folder:
    (folder / "model-00001-of-00009.safetensors").write_text("half")
    if destination.exists():
        destination.rename(folder.with_name("old"))  # the moment between the two renames
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_rerun_after_a_kill_clears_the_leftovers_and_brings_back_what_was_there(pair, tmp_path):
    def kill_a_writer():
        assert subprocess.run([sys.executable, "-c", KILLED_WRITER, tmp_path / "out"]).returncode == -signal.SIGKILL
        assert [path.name.startswith(".") for path in tmp_path.iterdir()] == [True]

    kill_a_writer()
    convert(pair.folder, tmp_path / "out")
    whole = snapshot(tmp_path)
    assert not any("00009" in path.name or "partial" in str(path) for path in whole)
    kill_a_writer()
    with pytest.raises(FileExistsError, match="--force"):
        convert(pair.folder, tmp_path / "out")
    assert snapshot(tmp_path) == whole


def test_a_second_writer_is_refused(pair, tmp_path, monkeypatch):
    errors = []

    def second_writer():
        try:
            convert(pair.folder, tmp_path / "out", force=True)
        except FileExistsError as error:
            errors.append(str(error))

    def meanwhile(_):
        (thread := threading.Thread(target=second_writer)).start()
        thread.join()

    before_each_shard(monkeypatch, meanwhile)
    output = convert(pair.folder, tmp_path / "out")
    assert errors
    assert all("Another conversion is writing" in error for error in errors)
    assert mx.array_equal(logits_of(output), logits_of(pair.folder))


def test_disk_space_is_checked_first(pair, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(OSError, match="Not enough disk space for the conversion"):
        convert(pair.folder, tmp_path / "out")
    assert snapshot(tmp_path) == {}


def test_a_disk_that_fills_midway_leaves_nothing(pair, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
    try:
        with pytest.raises(OSError, match="Cannot write .*Free some disk space"):
            convert(pair.folder, tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert snapshot(tmp_path) == {}
