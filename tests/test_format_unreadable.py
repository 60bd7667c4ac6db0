"""Formats of compressed-tensors that are refused, each under its own name."""

import pytest
import torch
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from safetensors.torch import save_file

from mlx_dgemma import convert, load

from .foreign import copy_side_files

PACKED = ("weight_packed", "weight_scale", "weight_shape")


@pytest.mark.parametrize(
    ("preset", "parts", "name"),
    [
        ("W4A16", PACKED, "INT4"),
        ("W8A8", ("weight", "weight_scale"), "INT8"),
        ("MXFP4A16", PACKED[:2], "MXFP4"),
        (None, PACKED, "packed integer"),
    ],
)
def test_the_refusal_names_the_format(pair, tmp_path, preset, parts, name):
    groups = {"group_0": preset_name_to_scheme(preset, ["Linear"])} if preset else {}
    settings = QuantizationConfig(config_groups=groups).model_dump(mode="json")
    copy_side_files(pair.folder, source := tmp_path / "source", quantization_config=settings)
    tensors = {f"model.decoder.layers.0.mlp.up_proj.{part}": torch.ones(2, 2).int() for part in parts}
    save_file(tensors, source / "model.safetensors")
    for attempt in (load, lambda source: convert(source, tmp_path / "out")):
        with pytest.raises(ValueError, match=f"is in compressed-tensors' {name} format, which can be neither run nor"):
            attempt(source)
