"""A checkpoint folder's files and tensor headers. Only safetensors are ever opened, so no code or pickle can run."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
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
    dtype: str  # as its file's format spells it
    shape: tuple[int, ...]
    offset: int  # in the file
    nbytes: int


def is_of_experts(name: str) -> bool:
    return ".experts." in name


def files_in(folder: Path) -> list[str]:
    """The names of what is in it, and one folder down."""
    return [path.relative_to(folder).as_posix() for pattern in ("*", "*/*") for path in folder.glob(pattern)]


def listed_shards(folder: Path, present: Collection[str]) -> list[str]:
    """Those of the index, which may name one by a place that it was moved from, or else the model*.safetensors."""
    if not (folder / INDEX_FILE).is_file():
        return sorted(name for name in present if re.fullmatch(r"model[^/]*\.safetensors", name))
    own = _own_safetensors(present)

    def found(name: str) -> str:
        namesakes = [other for other in own if Path(other).name == Path(name).name]
        return namesakes[0] if name not in present and len(namesakes) == 1 else name

    return sorted(set(map(found, set(read_index(folder).values()))))


def shard_names(folder: Path, present: Collection[str], read_header: Callable[[str], list[Tensor]]) -> list[str]:
    """The listed shards come last, after any file that holds just the vision tower which they lack."""
    listed = listed_shards(folder, present)

    def holds_only_the_tower(name: str) -> bool:
        try:
            tensors = read_header(name)
        except ValueError:
            if "vision" in name.lower():  # or the model would pass for text-only
                raise
            return False
        return bool(tensors) and all(map(_is_of_the_tower, tensors))

    towers = [
        name for name in _own_safetensors(present) if listed and name not in listed and holds_only_the_tower(name)
    ]
    if towers and any(_is_of_the_tower(each) for name in listed if name in present for each in read_header(name)):
        return listed
    return towers + listed


def _own_safetensors(present: Collection[str]) -> list[str]:
    """Not those that are hidden, or in the folder of another model or of an adapter."""
    others = {Path(name).parent for name in present if Path(name).name in ("config.json", "adapter_config.json")}
    names = (name for name in present if re.fullmatch(r"([^./][^/]*/)?[^./][^/]*\.safetensors", name))
    return sorted(name for name in names if "/" not in name or Path(name).parent not in others)


def _is_of_the_tower(tensor: Tensor) -> bool:
    return _model_name(tensor.stored_name).startswith(VISION_PREFIXES)


def read_index(folder: Path) -> dict[str, str]:
    """Each tensor's shard."""
    shards = read_json_object(folder / INDEX_FILE).get("weight_map")
    if not isinstance(shards, dict) or not all(map(_is_shard_name, shards.values())):
        raise ValueError(
            f"{folder / INDEX_FILE} must map tensors to safetensors files beside it, or in a subfolder. Fetch it again."
        )
    return shards


def _is_shard_name(name: object) -> bool:
    return isinstance(name, str) and name.endswith(".safetensors") and not {"", ".."} & set(name.split("/"))


def shards_in(folder: Path) -> list[str]:
    return shard_names(folder, files_in(folder), lambda name: read_shard_header(folder / name))


def read_headers(folder: Path) -> dict[str, Tensor]:
    return by_model_name(folder, [read_shard_header(folder / name) for name in shards_in(folder)])


def _model_name(stored: str) -> str:
    """Google's experts lack the `.weight`, and OptiQ's tower lacks the start of its names."""
    if stored.endswith((".experts.gate_up_proj", ".experts.down_proj")):
        return f"{stored}.weight"
    whole = "model.encoder." + stored.removeprefix("model.").removeprefix("encoder.")
    return whole if whole.startswith(VISION_PREFIXES) else stored


def by_model_name(folder: Path, shards: Sequence[Iterable[Tensor]]) -> dict[str, Tensor]:
    """By the names of the model's tree."""
    if not shards:
        raise FileNotFoundError(
            f"{folder} has no model*.safetensors files. Pickled weights (.bin, .pt) are never opened, since they can "
            "run code; save the model as safetensors."
        )
    tensors: dict[str, Tensor] = {}
    for tensor in (tensor for shard in shards for tensor in shard):
        name = _model_name(tensor.stored_name)
        if name in tensors:
            raise ValueError(f"{name} is in both {tensors[name].file} and {tensor.file}. Remove the stale file.")
        tensors[name] = tensor
    return tensors


def read_shard_header(path: Path) -> list[Tensor]:
    if not path.is_file():
        raise FileNotFoundError(f"The shard {path} is missing. Download or convert the model again.")
    try:
        with safetensors.safe_open(path, framework="numpy"), path.open("rb") as file:
            # The library has checked the header by now, but does not tell the offsets.
            entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
    except safetensors.SafetensorError as error:
        raise damaged_shard(path, error) from None
    entries.pop("__metadata__", None)
    return [as_tensor(path, name, entry, start) for name, entry in entries.items()]


def as_tensor(path: Path, name: str, entry: dict[str, Any], start: int) -> Tensor:
    begin, end = entry["data_offsets"]
    return Tensor(path, name, entry["dtype"], tuple(entry["shape"]), start + begin, end - begin)


def mapped_bytes(tensor: Tensor) -> np.ndarray:
    try:
        return np.memmap(tensor.file, np.uint8, "r", tensor.offset, (tensor.nbytes,))
    except ValueError as error:
        raise damaged_shard(tensor.file, error) from None


def damaged_shard(path: object, cause: object) -> ValueError:
    return ValueError(f"The shard {path} is cut off or damaged ({cause}). Delete it and fetch it again.")


def check_quantization_config(folder: Path) -> dict[str, Any]:
    """MLX's quantization settings, empty for a plain checkpoint. Refuses other libraries' formats."""
    raw = read_json_object(folder / "config.json")
    settings = raw.get("quantization") or raw.get("quantization_config") or {}
    if not isinstance(settings, dict):
        raise ValueError(f"The quantization settings in {folder / 'config.json'} are malformed. Fetch it again.")
    if settings and ("quant_method" in settings or "bits" not in settings):
        raise ValueError(
            f"{folder} is quantized with {settings.get('quant_method', 'another library')}, in a form that cannot be "
            "read. Use Google's BF16 checkpoint or an MLX build, or convert one in FP8, NVFP4 or GGUF."
        )
    return settings
