"""A checkpoint folder's files and tensor headers. Only safetensors are ever opened, so no code or pickle can run."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import safetensors

from ..config.checks import read_json_object

INDEX_FILE = "model.safetensors.index.json"
# What a model needs beside its config and weights. A conversion copies them.
SIDE_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
)
FLOAT_TYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
VISION_PREFIXES = ("model.encoder.vision_tower.", "model.encoder.embed_vision.")


class Tensor(NamedTuple):
    file: Path
    stored_name: str
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]


def shard_names(folder: Path, present: Iterable[str]) -> list[str]:
    if not (folder / INDEX_FILE).is_file():
        return sorted(name for name in present if name.startswith("model") and name.endswith(".safetensors"))
    shards = read_json_object(folder / INDEX_FILE).get("weight_map")
    if not isinstance(shards, dict) or not all(
        isinstance(name, str) and name.endswith(".safetensors") and Path(name).name == name for name in shards.values()
    ):
        raise ValueError(f"{folder / INDEX_FILE} must map tensors to safetensors files beside it. Fetch it again.")
    return sorted(set(shards.values()))


def read_headers(folder: Path) -> dict[str, Tensor]:
    """By the names of the model's tree, which differ from Google's only in the experts' `.weight`."""
    names = shard_names(folder, (path.name for path in folder.iterdir()))
    if not names:
        raise FileNotFoundError(
            f"{folder} has no model*.safetensors files. Pickled weights (.bin, .pt) are never opened, since they can "
            "run code; save the model as safetensors."
        )
    tensors: dict[str, Tensor] = {}
    for tensor in (tensor for name in names for tensor in read_shard_header(folder / name)):
        is_bare = tensor.stored_name.endswith((".experts.gate_up_proj", ".experts.down_proj"))
        name = tensor.stored_name + ".weight" * is_bare
        if name in tensors:
            raise ValueError(f"{name} is in both {tensors[name].file} and {tensor.file}. Remove the stale file.")
        tensors[name] = tensor
    return tensors


def read_shard_header(path: Path) -> list[Tensor]:
    if not path.is_file():
        raise FileNotFoundError(f"The shard {path} is missing. Download or convert the model again.")
    try:
        with safetensors.safe_open(path, framework="numpy") as shard:
            views = {name: shard.get_slice(name) for name in shard.keys()}  # noqa: SIM118 (not a dict)
            return [Tensor(path, name, view.get_dtype(), tuple(view.get_shape())) for name, view in views.items()]
    except safetensors.SafetensorError as error:
        raise ValueError(f"The shard {path} is cut off or damaged ({error}). Delete it and fetch it again.") from None


def check_quantization_config(folder: Path) -> dict[str, Any]:
    """MLX's quantization settings, empty for a plain checkpoint. Refuses other libraries' formats."""
    raw = read_json_object(folder / "config.json")
    settings = raw.get("quantization") or raw.get("quantization_config") or {}
    if not isinstance(settings, dict):
        raise ValueError(f"The quantization settings in {folder / 'config.json'} are malformed. Fetch it again.")
    if settings and ("quant_method" in settings or "bits" not in settings):
        raise ValueError(
            f"{folder} is quantized with {settings.get('quant_method', 'another library')}, which cannot be read. "
            "Use Google's BF16 checkpoint or one of mlx-community's builds."
        )
    return settings
