"""The base model that an adapter records."""

import json
import shutil

import pytest
from click.testing import CliRunner

import mlx_dgemma
from mlx_dgemma.cli import main
from mlx_dgemma.weights.adapter_files import AdapterBase, AdapterRecord, find_adapter
from mlx_dgemma.weights.checkpoint import read_headers
from mlx_dgemma.weights.identity import identify_adapter, identify_weights

from .checkpoints import edit_json, rewrite_tensors
from .test_adapters import write_adapter

GENERATE = ["generate", "-p", "hi", "--seed", 0, "-m", 4, "--max-denoising-steps", 1]


def run(*arguments, **environment):
    return CliRunner().invoke(main, list(map(str, arguments)), env=environment)


def record_base(adapter, base):
    edit_json(adapter / "adapter_config.json", lambda config: config["mlx_dgemma"].update(base=base))


@pytest.fixture
def adapter(folder, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", folder)
    record_base(adapter, {"model": str(folder), "weights": identify_weights(read_headers(folder))})
    return adapter


def test_the_adapter_alone_is_enough(adapter, folder, tmp_path, caplog):
    expected = run(*GENERATE, "--model", folder, "--adapter-path", adapter)
    for environment in ({}, {"MLX_DGEMMA_MODEL": "demo"}):
        result = run(*GENERATE, "--adapter-path", adapter, **environment)
        assert (result.exit_code, result.stdout) == (0, expected.stdout) and f"Using {folder}" in result.stderr
    assert run("convert", "--adapter-path", adapter, "--mlx-path", tmp_path / "fused").exit_code == 0
    assert "--hf-path" in run("convert").stderr and caplog.text == ""


def test_the_record_leaves_out_the_home_folder_and_is_read_in_anothers(adapter, monkeypatch):
    monkeypatch.setenv("HOME", "/Users/ann")
    record = AdapterRecord(3, AdapterBase("/Users/ann/models/gemma", None, "0"))
    edit_json(adapter / "adapter_config.json", lambda config: config.update(record.as_config()))
    assert "Users" not in (adapter / "adapter_config.json").read_text()
    monkeypatch.setenv("HOME", "/Users/bob")
    assert find_adapter(adapter).read_record().base.model == "/Users/bob/models/gemma"


def test_a_base_that_was_moved_is_asked_for_and_then_known(adapter, folder, tmp_path, caplog):
    moved = shutil.move(folder, tmp_path / "moved")
    assert f"trained on {folder}, and there is no such folder" in run(*GENERATE, "--adapter-path", adapter).stderr
    assert run(*GENERATE, "--adapter-path", adapter, MLX_DGEMMA_MODEL=str(moved)).exit_code == 0
    assert caplog.text == ""


def test_another_base_gets_one_warning(adapter, folder, tmp_path, caplog):
    name = "model.decoder.norm.weight"
    rewrite_tensors(folder, lambda tensors: tensors.update({name: tensors[name] * 2}))
    mlx_dgemma.load(folder, adapter_path=adapter, lazy=True)
    assert caplog.text.count(f"was trained on {folder}, and this model has other weights") == 1
    mlx_dgemma.convert(folder, tmp_path / "fused", adapter_path=adapter)
    assert caplog.text.count("other weights") == 2


def test_quiet_leaves_out_the_notice_and_the_warning(adapter, folder, caplog):
    record_base(adapter, {"model": str(folder), "weights": "other"})
    result = run(*GENERATE, "--adapter-path", adapter, "--quiet")
    assert (result.exit_code, result.stderr, caplog.text) == (0, "", "")
    assert "Using" in run(*GENERATE, "--adapter-path", adapter).stderr and "other weights" in caplog.text


def test_an_adapter_of_an_earlier_release_loads_as_it_did(adapter, folder, caplog):
    fingerprint = identify_adapter(adapter)
    earlier = {"mlx_dgemma": {"format_version": 1, "base_layers": 3}}
    edit_json(adapter / "adapter_config.json", lambda config: config.update(earlier))
    result = run(*GENERATE, "--adapter-path", adapter, MLX_DGEMMA_MODEL=str(folder))
    assert (result.exit_code, caplog.text, identify_adapter(adapter)) == (0, "", fingerprint)


@pytest.mark.parametrize("base", [[], {"model": 1, "weights": "0"}, {"model": "demo"}], ids=json.dumps)
def test_a_damaged_record_is_named(adapter, base):
    record_base(adapter, base)
    assert "adapter_config.json is cut off or damaged (base" in run(*GENERATE, "--adapter-path", adapter).stderr
