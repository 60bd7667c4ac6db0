"""Loading the reference without MLX, and the settings that it runs with."""

import json

import mlx.core as mx
import numpy as np
import pytest
import torch
from transformers import DiffusionGemmaConfig, LogitsProcessorList

import mlx_dgemma
from mlx_dgemma.config.model import parse_config
from mlx_dgemma.config.published import FULL_SIZE_CONFIG
from mlx_dgemma.measuring.reference import dequantizing, devices
from mlx_dgemma.measuring.reference.generating import generate
from mlx_dgemma.measuring.reference.loading import load_reference, random_reference
from mlx_dgemma.weights.quantization import make_scheme

from .checkpoints import SHARED, needs_shared, rewrite_tensors
from .oracle import random_ids, reference_logits


@pytest.mark.parametrize(
    ("mode", "bits"),
    [*(("affine", bits) for bits in (2, 3, 4, 5, 6, 8)), ("mxfp4", None), ("nvfp4", None), ("mxfp8", None)],
)
def test_dequantizing_equals_mlx(mode, bits, monkeypatch):
    monkeypatch.setattr(dequantizing, "_SLAB_ELEMENTS", 512)
    scheme = make_scheme(mode, bits, None)
    parts = mx.quantize(mx.random.normal((3, 5, 128), key=mx.random.key(0)), *scheme)
    packed, scales, biases = [*(torch.from_numpy(np.array(part)) for part in parts), None][:3]
    target = torch.empty(3, 5, 128)
    dequantizing.dequantize_into(target, packed, scales, biases, scheme)
    expected = mx.dequantize(*parts, **scheme._asdict(), dtype=mx.float32)
    np.testing.assert_allclose(target.numpy(), np.array(expected), atol=1e-6)


@pytest.mark.parametrize("shape", ["plain", "odd"])
@pytest.mark.parametrize("layout", ["google", "mlx"])
def test_both_layouts_load_as_the_model_that_was_saved(build_pair, tmp_path, shape, layout):
    pair = build_pair(shape)
    folder = pair.folder if layout == "google" else mlx_dgemma.convert(pair.folder, tmp_path / "converted")
    inputs = random_ids(0, 30), random_ids(1, 16)
    loaded = reference_logits(load_reference(folder, "", "float32", "cpu").model, *inputs)
    np.testing.assert_allclose(loaded, reference_logits(pair.reference, *inputs), atol=1e-4)


def test_a_missing_tensor_is_not_filled_at_random(folder):
    rewrite_tensors(folder, lambda tensors: tensors.pop("model.decoder.norm.weight"))
    with pytest.raises(ValueError, match="model.decoder.norm.weight is missing"):
        load_reference(folder, "", "float32", "cpu")


def test_random_weights_are_shared_by_both_passes(pair):
    model = random_reference(json.loads((pair.folder / "config.json").read_text()), "", "bfloat16", "cpu").model
    assert {id(each) for each in model.parameters()} == {id(each) for each in model.model.decoder.parameters()}
    assert {(each.device.type, each.dtype) for each in model.parameters()} == {("cpu", torch.bfloat16)}


def test_a_model_too_large_for_the_device_is_refused_before_it_is_built(monkeypatch):
    monkeypatch.setattr(devices.os, "sysconf", lambda name: 1000)
    with pytest.raises(ValueError, match="In bfloat16 the reference takes 50.5 GB"):
        random_reference(FULL_SIZE_CONFIG, "", "bfloat16", "cpu")


@needs_shared
def test_the_built_in_shapes_are_googles():
    google = json.loads((SHARED / "hub" / "google" / "config.json").read_text())
    assert parse_config(FULL_SIZE_CONFIG).text == parse_config(google).text
    as_read = DiffusionGemmaConfig.from_dict(json.loads(json.dumps(FULL_SIZE_CONFIG))).to_dict()
    assert parse_config(as_read).text == parse_config(google).text


def test_the_static_cache_is_right_only_inside_the_window(pair):
    """Why traces never use it, and timings only for short prompts. If this fails, transformers has mended it."""
    reference = load_reference(pair.folder, "", "float32", "cpu")

    def gap(length):
        seen = []

        class Keep:
            def __call__(self, input_ids, scores, cur_step):
                seen.append(scores)
                return scores

        sampler = mlx_dgemma.SamplerConfig(max_denoising_steps=1)
        for compiled in (False, True):
            with torch.compiler.set_stance("force_eager"):
                extras = {"compiled": compiled, "logits_processor": LogitsProcessorList([Keep()])}
                generate(reference, "", list(range(50, 50 + length)), sampler, 16, 0, **extras)
        return float((seen[0] - seen[1]).abs().max())

    assert gap(23) < 1e-4 < 0.01 < gap(24)
