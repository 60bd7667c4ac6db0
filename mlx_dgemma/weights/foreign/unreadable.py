"""Formats of compressed-tensors that cannot be converted. Their tensors have the same names as FP8's and NVFP4's."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from ...config.checks import read_json_object


def refuse_unreadable(name: str, folder: Path, tensor_names: Collection[str]) -> None:
    forms = sorted(set(_declared_forms(read_json_object(folder / "config.json").get("quantization_config"))))
    if not forms and any(each.endswith(".weight_shape") for each in tensor_names):
        forms = ["packed integer"]
    if forms:
        raise ValueError(
            f"{name} is in compressed-tensors' {' and '.join(forms)} format, which can be neither run nor converted. "
            "Use Google's BF16 checkpoint or an MLX build, or convert one in FP8, NVFP4 or GGUF."
        )


def _declared_forms(settings: Any) -> Iterator[str]:
    groups = settings.get("config_groups") if isinstance(settings, dict) else None
    for group in groups.values() if isinstance(groups, dict) else ():
        weights = group.get("weights") if isinstance(group, dict) else None
        if isinstance(weights, dict) and weights.get("type") == "int":
            yield f"INT{weights.get('num_bits')}"
        elif isinstance(weights, dict) and weights.get("group_size") == 32:
            yield f"MXFP{weights.get('num_bits')}"
