"""Adapters: mlx-lm's format, loading, fusing, and what is refused."""

import json
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest
from click.testing import CliRunner
from mlx.utils import tree_flatten
from mlx_lm.tuner.lora import LoRALinear
from mlx_lm.tuner.utils import load_adapters

import mlx_dgemma
from mlx_dgemma.cli import main
from mlx_dgemma.weights.adapters import adaptable, adapter_config, read_adapter
from mlx_dgemma.weights.layout import open_checkpoint

from .checkpoints import edit_json
from .oracle import TOLERANCE, random_ids

QUERIES = "model.decoder.layers.0.self_attn.q_proj"


def write_adapter(folder, base):
    checkpoint, random = open_checkpoint(base), np.random.default_rng(0)
    factors = {}
    for path, (inputs, outputs) in adaptable(checkpoint).items():
        for name, shape in (("lora_a", (inputs, 4)), ("lora_b", (4, outputs))):
            factors[f"{path}.{name}"] = mx.array(random.normal(0, 0.05, shape).astype(np.float32))
    folder.mkdir()
    mx.save_safetensors(str(folder / "adapters.safetensors"), factors)
    (folder / "adapter_config.json").write_text(json.dumps(adapter_config(checkpoint, 4, 3.0)))
    return folder


def edit_factors(adapter, change):
    factors = mx.load(str(adapter / "adapters.safetensors"))
    mx.eval(factors)
    change(factors)
    mx.save_safetensors(str(adapter / "adapters.safetensors"), factors)


def logits(model):
    return np.array(mlx_dgemma.canvas_logits(model, random_ids(0, 12), random_ids(1, 16)))


@pytest.fixture
def adapter(pair, tmp_path):
    return write_adapter(tmp_path / "adapter", pair.folder)


def test_mlx_lm_loads_our_adapter_and_computes_the_same(pair, adapter, monkeypatch):
    ours = logits(mlx_dgemma.load(pair.folder, adapter_path=adapter, dtype="float32")[0])
    monkeypatch.setenv("MLX_DGEMMA_CPU_SHORTCUT", "0")  # so that its layers are simply called
    theirs, _ = mlx_dgemma.load(pair.folder, dtype="float32")
    monkeypatch.setattr(type(theirs.network), "layers", property(lambda model: model.decoder.layers), raising=False)
    load_adapters(theirs.network, adapter)
    assert isinstance(theirs.network.decoder.self_conditioning.up_proj, LoRALinear)
    assert np.abs(ours - logits(theirs)).max() < TOLERANCE < 0.1 < np.abs(ours - logits(pair.model)).max()


def test_a_fused_model_computes_what_the_adapter_does(pair, adapter, tmp_path, each_path):
    command = ["convert", "--hf-path", pair.folder, "--adapter-path", adapter, "--mlx-path", tmp_path / "fused"]
    assert CliRunner().invoke(main, list(map(str, command))).exit_code == 0
    fused, _ = mlx_dgemma.load(tmp_path / "fused", dtype="float32")
    adapted, _ = mlx_dgemma.load(pair.folder, adapter_path=adapter, dtype="float32")
    assert not any("lora" in name for name, _ in tree_flatten(fused.network.parameters()))
    assert np.abs(logits(fused) - logits(adapted)).max() < TOLERANCE


def test_a_lazy_model_takes_its_adapter_on_another_thread(pair, adapter):
    lazy, _ = mlx_dgemma.load(pair.folder, adapter_path=adapter, lazy=True)
    with ThreadPoolExecutor(1) as pool:
        elsewhere = pool.submit(logits, lazy).result()
    assert np.array_equal(elsewhere, logits(mlx_dgemma.load(pair.folder, adapter_path=adapter)[0]))
    assert np.array_equal(elsewhere, logits(lazy))


def test_an_adapter_with_only_mlx_lms_settings_and_some_layers_loads(pair, adapter):
    config = {"fine_tune_type": "lora", "num_layers": 1, "lora_parameters": {"rank": 4, "scale": 20.0, "dropout": 0.1}}
    (adapter / "adapter_config.json").write_text("\ufeff" + json.dumps(config), encoding="utf-8")
    edit_factors(adapter, lambda factors: [factors.pop(name) for name in list(factors) if QUERIES not in name])
    read = read_adapter(adapter, open_checkpoint(pair.folder))
    factors = mx.load(str(adapter / "adapters.safetensors"))
    assert read.paths == (QUERIES,)
    expected = 20 * (factors[f"{QUERIES}.lora_a"] @ factors[f"{QUERIES}.lora_b"]).T
    np.testing.assert_allclose(read.delta(QUERIES), expected, atol=1e-6)


def test_an_adapter_for_other_shapes_is_refused(pair, build_pair, adapter, tmp_path):
    with pytest.raises(ValueError, match="for a model of 3 layers, and this has 4"):
        mlx_dgemma.load(build_pair("odd").folder, adapter_path=adapter, lazy=True)
    other = write_adapter(tmp_path / "other", build_pair("odd").folder)
    edit_json(other / "adapter_config.json", lambda config: config.pop("mlx_dgemma"))
    with pytest.raises(ValueError, match=r"has the shape .* Use the adapter with the model that it was trained on"):
        mlx_dgemma.convert(pair.folder, tmp_path / "fused", adapter_path=other)
    assert not (tmp_path / "fused").exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda factors: factors.pop(f"{QUERIES}.lora_b"), "lacks .*lora_b"),
        (lambda factors: factors.clear(), "no tensors"),
        (lambda factors: factors.update({"model.layers.0.mlp.up_proj.lora_a": mx.ones((64, 4))}), "no LoRA factor"),
        (lambda factors: factors.update({f"{QUERIES}.lora_a": mx.ones((64, 4), mx.int32)}), "the type I32"),
        (lambda factors: factors.update({f"{QUERIES}.lora_a": mx.full((64, 4), mx.nan)}), "NaN"),
    ],
)
def test_bad_tensors_are_refused(pair, adapter, change, cause):
    edit_factors(adapter, change)
    with pytest.raises(ValueError, match=cause):
        mlx_dgemma.load(pair.folder, adapter_path=adapter)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"mlx_dgemma": {"format_version": 2}}, "Upgrade mlx-dgemma"),
        ({"fine_tune_type": "dora"}, "fine_tune_type must be 'lora'"),
        ({"lora_parameters": {"rank": 4, "alpha": 8}}, "lora_parameters.scale must be a number"),
        ({"lora_parameters": {"rank": 8, "scale": 1}}, "at rank 8"),
        ({"lora_parameters": []}, "malformed"),
    ],
)
def test_bad_settings_are_refused(pair, adapter, change, cause):
    edit_json(adapter / "adapter_config.json", lambda config: config.update(change))
    with pytest.raises(ValueError, match=cause):
        mlx_dgemma.load(pair.folder, adapter_path=adapter, lazy=True)


def test_what_is_no_adapter_is_named(pair, tmp_path):
    (tmp_path / "peft").mkdir()
    (tmp_path / "peft/adapter_model.bin").touch()
    causes = {tmp_path / "no": "no adapter folder", tmp_path: "needs both", tmp_path / "peft": "pickled"}
    for path, cause in (causes | {pair.folder: "whole model", "": "no adapter folder"}).items():
        with pytest.raises((ValueError, OSError), match=cause):
            mlx_dgemma.load(pair.folder, adapter_path=path, lazy=True)
