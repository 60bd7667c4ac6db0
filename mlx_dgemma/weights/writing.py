"""Writes a planned conversion into a folder, holding one shard in memory at a time."""

import errno
import json
import re
import shutil
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx
from tqdm import tqdm

from ..config.checks import read_json_object
from ..config.model import FORMAT_KEY, FORMAT_VERSION, with_hub_spelling
from ..device import dtype_name
from .adapters import Adapter
from .checkpoint import INDEX_FILE, SIDE_FILES, read_shard_header
from .layout import Checkpoint, cast
from .plan import Plan
from .quantization import as_settings

SHARD_BYTES = 2_000_000_000


def is_written_by_conversion(name: str) -> bool:
    is_shard = re.fullmatch(r"model-\d{5}-of-\d{5}\.safetensors", name) is not None
    return is_shard or name in ("config.json", INDEX_FILE, *SIDE_FILES)


def write_conversion(source: Checkpoint, plan: Plan, adapter: Adapter | None, folder: Path) -> None:
    for name in SIDE_FILES:
        if (source.folder / name).is_file():
            shutil.copyfile(source.folder / name, folder / name)
    _write_json(folder / "config.json", _converted_config(source, plan))
    shards = _group_into_shards(plan.sizes)
    total = sum(plan.sizes.values())
    weight_map: dict[str, str] = {}
    with tqdm(total=total, desc="Converting", unit="B", unit_scale=True) as progress:
        for number, modules in enumerate(shards, 1):
            arrays: dict[str, mx.array] = {}
            for path, names in modules.items():
                arrays |= _convert_module(source, plan, adapter, path, names)
                mx.eval(arrays)
                mx.clear_cache()
                progress.update(sum(plan.sizes[name] for name in names))
            file = folder / f"model-{number:05d}-of-{len(shards):05d}.safetensors"
            save_shard(file, arrays)
            weight_map |= dict.fromkeys(arrays, file.name)
    _write_json(folder / INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": weight_map})


def save_shard(file: Path, arrays: dict[str, mx.array]) -> None:
    try:
        mx.save_safetensors(str(file), arrays, {"format": "mlx"})
        read_shard_header(file)
    except (RuntimeError, ValueError):  # MLX passes on no error number
        raise OSError(errno.ENOSPC, f"{file.name} was cut short, as on a full disk") from None


def _converted_config(source: Checkpoint, plan: Plan) -> dict[str, Any]:
    config = with_hub_spelling(read_json_object(source.folder / "config.json"), source.config.text)
    for key in ("quantization", "quantization_config", "torch_dtype"):
        config.pop(key, None)
    if plan.schemes:
        # The default is the experts' scheme, which is the figure that people know a build by.
        of_experts = [scheme for path, scheme in plan.schemes.items() if ".experts." in path]
        default = Counter(of_experts or plan.schemes.values()).most_common(1)[0][0]
        config["quantization"] = config["quantization_config"] = as_settings(default, plan.schemes)
    if source.config.vision is None:
        config.pop("vision_config", None)
    if source.config.end_tokens:
        config["eos_token_id"] = list(source.config.end_tokens)  # Google's lacks the one that ends a tool call
    return config | {"dtype": dtype_name(plan.dtype), FORMAT_KEY: {"format_version": FORMAT_VERSION}}


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")


def _group_into_shards(sizes: Mapping[str, int]) -> list[dict[str, list[str]]]:
    """Each shard's modules, with their tensors' names."""
    modules: dict[str, list[str]] = {}
    for name in sizes:
        modules.setdefault(name.rpartition(".")[0], []).append(name)
    shards: list[dict[str, list[str]]] = []
    filled = 0
    for path, names in modules.items():
        size = sum(sizes[name] for name in names)
        if not shards or filled + size > SHARD_BYTES:
            shards.append({})
            filled = 0
        shards[-1][path] = names
        filled += size
    return shards


def _convert_module(
    source: Checkpoint, plan: Plan, adapter: Adapter | None, path: str, names: list[str]
) -> dict[str, mx.array]:
    scheme = plan.schemes.get(path)
    if adapter and path in adapter.paths:
        weight = (source.read_matrix(path, mx.float32) + adapter.delta(path)).astype(plan.dtype)
    elif scheme != source.schemes.get(path):
        weight = source.read_matrix(path).astype(plan.dtype)
    else:
        return {name: cast(source.read(name), plan.dtype) for name in names}
    arrays = mx.quantize(weight, scheme.group_size, scheme.bits, scheme.mode) if scheme else [weight]
    return {f"{path}.{part}": array for part, array in zip(("weight", "scales", "biases"), arrays, strict=False)}
