"""FP8 and NVFP4, from compressed-tensors and ModelOpt, and the global scales on every path that uses a matrix."""

import json
import shutil
from typing import NamedTuple

import mlx.core as mx
import numpy as np
import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file, save_file

from mlx_dgemma import convert, load
from mlx_dgemma.cli import main
from mlx_dgemma.measuring.reference.loading import load_reference
from mlx_dgemma.model.borrowed import SwitchLinear
from mlx_dgemma.model.memory import array_bytes
from mlx_dgemma.model.products import project_by_expert
from mlx_dgemma.weights import source as sources
from mlx_dgemma.weights import writing
from mlx_dgemma.weights.layout import open_checkpoint
from mlx_dgemma.weights.quantization import EIGHT_BITS, SCALED_NVFP4, Scheme

from .checkpoints import GLOBAL, SLIDING, edit_json, rewrite_tensors
from .foreign import (
    assert_same_weights,
    logits_of,
    read_weights,
    relative_errors,
    split_experts,
    write_compressed,
    write_plain,
)
from .oracle import TOLERANCE, reference_logits
from .samples.make import SAMPLES
from .test_adapters import write_adapter

LAYER = "model.decoder.layers.1"
EXPERTS, DENSE, QUERIES = (f"{LAYER}.{path}" for path in ("experts.gate_up_proj", "mlp.up_proj", "self_attn.q_proj"))
GATE = f"{LAYER}.experts.2.gate_proj"


class Case(NamedTuple):
    source: object
    decoded: dict
    converted: object
    plain: object  # the decoded weights as a checkpoint


@pytest.fixture(scope="module")
def cases(build_pair, tmp_path_factory):
    base = build_pair(num_experts=3, layer_types=[SLIDING, GLOBAL]).folder
    weights, random = read_weights(base), np.random.default_rng(0)
    for name in (name for name in weights if ".experts." in name):  # so that no two global scales are alike
        for matrix in split_experts(name, weights[name]).values():
            matrix *= random.uniform(0.3, 3)

    def build(preset):
        home = tmp_path_factory.mktemp(preset)
        decoded = write_compressed(base, home / "source", preset, weights)
        converted = convert(home / "source", home / "converted")
        return Case(home / "source", decoded, converted, write_plain(base, home / "plain", decoded))

    return {"FP8": build("FP8_DYNAMIC"), "NVFP4": build("NVFP4")}


@pytest.fixture
def nvfp4(cases):
    return cases["NVFP4"]


def assert_holds_modelopts_decoding(folder, decoded):
    weights = read_weights(folder)
    ours = {
        path: each
        for name in weights
        if ".experts." in name
        for path, each in split_experts(name, weights[name]).items()
    }
    assert ours.keys() == decoded.keys()
    for path, matrix in ours.items():
        np.testing.assert_allclose(matrix, decoded[path].numpy(), rtol=3e-7, atol=0)


def test_nvfp4_from_compressed_tensors_is_repacked_exactly(nvfp4, tmp_path, monkeypatch, capsys):
    assert_same_weights(nvfp4.converted, nvfp4.decoded)
    schemes = open_checkpoint(nvfp4.converted).schemes
    assert (schemes[EXPERTS], schemes[DENSE], schemes.get(QUERIES)) == (SCALED_NVFP4, SCALED_NVFP4, None)
    monkeypatch.setattr(sources, "SLAB_ELEMENTS", 48 * 64)  # slabs that end inside an expert
    for source in (nvfp4.source, nvfp4.converted):
        assert_same_weights(convert(source, tmp_path / "copy", force=True), nvfp4.decoded)
        assert "It added no error" in capsys.readouterr().err
        assert_same_weights(
            convert(source, tmp_path / "back", dequantize=True, dtype="float32", force=True), nvfp4.decoded
        )


def test_nvfp4_from_modelopt_is_repacked_exactly(tmp_path):
    converted = convert(SAMPLES / "modelopt", tmp_path / "converted")
    assert_holds_modelopts_decoding(converted, load_file(SAMPLES / "modelopt/decoded.safetensors"))
    assert "modelopt" not in (converted / "config.json").read_text()


def test_fp8_is_read_exactly_and_becomes_8_bits_with_the_error_that_is_reported(cases, tmp_path, capsys):
    fp8 = cases["FP8"]
    assert_same_weights(convert(fp8.source, tmp_path / "back", dequantize=True, dtype="float32"), fp8.decoded)
    errors = relative_errors(read_weights(convert(fp8.source, tmp_path / "8")), fp8.decoded)
    worst = max(errors, key=errors.get)
    assert 0.002 < errors[worst] < 0.01
    messages = capsys.readouterr().err
    assert f"that it added is {100 * errors[worst]:.2g}%, in {worst}" in messages
    assert "no form for FP8, so what is in it (17 of the matrices) is rounded again, to 8 bits" in messages
    schemes = open_checkpoint(tmp_path / "8").schemes
    assert set(schemes.values()) == {EIGHT_BITS}
    assert {name for name in errors if errors[name]} == {f"{path}.weight" for path in schemes}


@pytest.mark.parametrize(
    ("form", "options", "experts", "dense"),
    [
        ("FP8", {}, Scheme(64, 4, "affine"), EIGHT_BITS),
        ("NVFP4", {}, SCALED_NVFP4, SCALED_NVFP4),
        ("NVFP4", {"q_bits": 3}, Scheme(64, 3, "affine"), SCALED_NVFP4),
        ("NVFP4", {"q_mode": "affine"}, Scheme(64, 4, "affine"), EIGHT_BITS),
    ],
)
def test_quantizing_keeps_the_codes_that_suit_the_options(cases, tmp_path, form, options, experts, dense):
    folder = convert(cases[form].source, tmp_path / "q", quantize=True, **options)
    schemes = open_checkpoint(folder).schemes
    assert (schemes[EXPERTS], schemes[DENSE], schemes[QUERIES]) == (experts, dense, EIGHT_BITS)
    assert max(relative_errors(read_weights(folder), cases[form].decoded).values()) < 0.25
    version = json.loads((folder / "config.json").read_text())["mlx_dgemma"]["format_version"]
    assert version == (2 if dense == SCALED_NVFP4 else 1)


def test_global_scales_are_applied_in_every_type(nvfp4, each_path):
    expected = logits_of(nvfp4.plain)
    assert np.abs(logits_of(nvfp4.converted) - expected).max() < TOLERANCE
    for dtype, bound in (("float16", 0.02), ("bfloat16", 0.1)):
        assert np.abs(logits_of(nvfp4.converted, dtype) - expected).mean() < bound
    model, _ = load(nvfp4.converted, dtype="float16")
    assert model.network.decoder.layers[0].experts.down_proj.global_scales.dtype == mx.float32
    assert model.weights.held_bytes() == array_bytes(model.network.parameters())


@pytest.mark.parametrize("size", [0, 1e-3, 1, 300])
def test_float16_neither_overflows_nor_underflows_before_the_global_scale(each_path, size):
    """The largest code and block scale throughout, and inputs of one sign: the worst case."""
    experts = SwitchLinear(64, 4, 2, bias=False).to_quantized(16, 4, "nvfp4")
    experts.weight, experts.scales = mx.full((2, 4, 8), 0x77777777, mx.uint32), mx.full((2, 4, 4), 126, mx.uint8)
    experts.global_scales = factors = mx.array([[1e-5, 3e-5], [2e-5, 1e-4]])
    x = (size * mx.random.uniform(0.5, 1, (2, 1, 64), key=mx.random.key(0))).astype(mx.float16)
    expected = x.astype(mx.float32).sum(-1) * 6 * 448 * mx.repeat(factors, 2, axis=-1)
    product = project_by_expert(experts, x, mx.arange(2))
    assert product.dtype == mx.float16
    np.testing.assert_allclose(np.array(product[:, 0]), np.array(expected), rtol=4e-3)


def test_a_runner_that_knows_no_global_scales_fails_on_the_folders_mode(nvfp4):
    config = json.loads((nvfp4.converted / "config.json").read_text())
    assert config["mlx_dgemma"] == {"format_version": 2}
    with pytest.raises(ValueError, match="nvfp4_scaled"):
        mx.quantize(mx.ones((4, 64)), **config["quantization"])


def test_a_folder_that_lost_its_global_scales_is_refused(nvfp4, tmp_path):
    folder = shutil.copytree(nvfp4.converted, tmp_path / "copy")
    rewrite_tensors(folder, lambda tensors: tensors.pop(f"{DENSE}.global_scales"))
    with pytest.raises(ValueError, match=f"lacks 1 tensor.*{DENSE}.global_scales"):
        load(folder)


def test_the_reference_applies_them_too(nvfp4):
    reference = load_reference(nvfp4.converted, "", "float32", "cpu").model
    assert np.abs(reference_logits(reference, [2, 40, 41], [50, 51]) - logits_of(nvfp4.plain)).max() < TOLERANCE


def test_adapters_attach_and_fuse_over_them(nvfp4, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", nvfp4.converted)
    expected = logits_of(nvfp4.plain, adapter_path=adapter)
    assert np.abs(logits_of(nvfp4.converted, adapter_path=adapter) - expected).max() < TOLERANCE
    exact = read_weights(convert(nvfp4.plain, tmp_path / "exact", adapter_path=adapter))
    fused = convert(nvfp4.source, tmp_path / "fused", adapter_path=adapter)
    errors = relative_errors(read_weights(fused), exact)
    assert errors[f"{EXPERTS}.weight"] < 1e-6 < errors[f"{DENSE}.weight"] <= max(errors.values()) < 0.01


def test_training_on_them_equals_training_on_the_decoded_weights(nvfp4, tmp_path, monkeypatch):
    monkeypatch.setenv("MLX_DGEMMA_CPU_SHORTCUT", "0")
    (tmp_path / "rows.jsonl").write_text('{"prompt": "one", "completion": "1"}\n{"prompt": "two", "completion": "2"}\n')
    factors = []
    for base in (nvfp4.converted, nvfp4.plain):
        command = ["finetune", "--model", base, "--data", tmp_path / "rows.jsonl", "--output", tmp_path / base.name]
        command += ["--iters", 2, "--warmup-steps", 1, "--grad-accumulation-steps", 1, "--dtype", "float32"]
        result = CliRunner().invoke(main, list(map(str, command)))
        assert result.exit_code == 0, result.stderr
        trained = mx.load(str(tmp_path / base.name / "adapters.safetensors"))
        assert all(name.endswith(("lora_a", "lora_b")) for name in trained)
        factors.append(np.array(trained["model.decoder.layers.0.self_attn.o_proj.lora_b"]))
    assert np.linalg.norm(factors[0] - factors[1]) < 0.02 * np.linalg.norm(factors[1])


def without(*ends):
    return lambda tensors: [tensors.pop(name) for name in list(tensors) if any(end in name for end in ends)]


def filled(name, value):
    return lambda tensors: tensors.update({name: torch.full(tensors[name].shape, value).to(tensors[name].dtype)})


@pytest.mark.parametrize(
    ("form", "change", "words"),
    [
        ("FP8", without(f"{GATE}.weight_scale"), f"lacks 1 tensor.*{GATE}.weight_scale"),
        ("FP8", without(".weight_scale"), "lacks 31 tensor.*weight_scale"),
        ("FP8", filled(f"{GATE}.weight_scale", np.nan), f"{GATE}.weight_scale .* NaN"),
        ("FP8", lambda all: all.update({f"{GATE}.weight_scale": torch.ones(2, 2)}), r"shape \(2, 2\).*scaled by row"),
        ("FP8", lambda all: all.update({f"{GATE}.weight_zero_point": torch.ones(1)}), "no place for.*zero_point"),
        ("NVFP4", without(f"{LAYER}.experts.1."), f"lacks 3 tensor.*{LAYER}.experts.1.down_proj"),
        ("NVFP4", without(f"{GATE}.weight_global"), f"lacks 1 tensor.*{GATE}.weight_global_scale"),
        ("NVFP4", filled(f"{GATE}.weight_scale", np.nan), f"{GATE}.weight_scale .* NaN"),
        ("NVFP4", filled(f"{GATE}.weight_global_scale", np.nan), f"{GATE}.weight_global_scale .* NaN"),
        ("NVFP4", filled(f"{GATE}.weight_global_scale", 0.0), "otherwise impossible"),
        ("NVFP4", lambda all: all.update({f"{GATE}.weight_packed": torch.ones(64, 8).int()}), "type I32, not U8"),
    ],
)
def test_damage_is_refused_before_any_tensor_is_converted(cases, tmp_path, monkeypatch, form, change, words):
    source = shutil.copytree(cases[form].source, tmp_path / "source")
    tensors = load_file(cases[form].source / "model.safetensors")
    change(tensors)
    save_file(tensors, source / "model.safetensors")
    monkeypatch.delattr(writing, "convert_tensor")
    with pytest.raises(ValueError, match=words):
        convert(source, tmp_path / "new" / "out")
    assert list(tmp_path.iterdir()) == [source]


def test_a_cut_off_file_a_false_header_and_another_architecture(nvfp4, tmp_path):
    source = shutil.copytree(nvfp4.source, tmp_path / "source")
    whole = (source / "model.safetensors").read_bytes()
    for content in (whole[:-1], whole[:100], b"", (2**40).to_bytes(8, "little") + whole[8:]):
        (source / "model.safetensors").write_bytes(content)
        with pytest.raises(ValueError, match="cut off or damaged"):
            convert(source, tmp_path / "out")
    edit_json(source / "config.json", lambda config: config.update(model_type="gemma4"))
    with pytest.raises(ValueError, match="model_type is 'gemma4'"):
        convert(source, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [source]


def test_the_format_is_told_from_the_tensors_and_one_of_the_files_stands_for_its_folder(nvfp4, tmp_path):
    source = shutil.copytree(nvfp4.source, tmp_path / "source")
    edit_json(source / "config.json", lambda config: config.pop("quantization_config"))
    assert_same_weights(convert(source / "model.safetensors", tmp_path / "out"), nvfp4.decoded)
