"""Writes a planned conversion into a folder, holding one shard in memory at a time."""

import copy
import errno
import json
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx

from ..config.model import FORMAT_KEY, FORMAT_VERSION, GLOBAL_SCALES_VERSION, with_hub_spelling
from ..config.published import PLACEHOLDER_VISION_CONFIG
from ..system.device import dtype_name
from ..system.progress import progress_bar
from .adapters import Adapter
from .checkpoint import INDEX_FILE, SIDE_FILES, is_of_experts, read_shard_header
from .plan import Plan
from .quantization import as_settings
from .rounding import convert_tensor
from .source import WeightSource

SHARD_BYTES = 2_000_000_000


def is_written_by_conversion(name: str) -> bool:
    is_shard = re.fullmatch(r"model-\d{5}-of-\d{5}\.safetensors", name) is not None
    return is_shard or name in ("config.json", INDEX_FILE, *SIDE_FILES)


def write_conversion(source: WeightSource, plan: Plan, adapter: Adapter | None, folder: Path) -> dict[str, float]:
    """Returns the relative error that each tensor gained."""
    for name, content in source.side_files().items():
        (folder / name).write_bytes(content)
    config = _converted_config(source, plan)
    if plan.for_transformers:
        _adapt_for_transformers(config, folder)
    _write_json(folder / "config.json", config)
    source.check_scales()
    shards = _group_into_shards(plan.sizes)
    total = sum(plan.sizes.values())
    weight_map: dict[str, str] = {}
    errors = {}
    with progress_bar(total=total, desc="Converting", unit="B", unit_scale=True) as progress:
        for number, names in enumerate(shards, 1):
            arrays: dict[str, mx.array] = {}
            for name in names:
                errors[name] = _add_tensor(arrays, source, plan, adapter, name)
                mx.clear_cache()
                progress.update(plan.sizes[name])
            file = folder / f"model-{number:05d}-of-{len(shards):05d}.safetensors"
            save_shard(file, arrays, "pt" if plan.for_transformers else "mlx")
            weight_map |= dict.fromkeys(arrays, file.name)
            arrays.clear()
            mx.clear_cache()
    _write_json(folder / INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": weight_map})
    return errors


def save_shard(file: Path, arrays: dict[str, mx.array], library: str) -> None:
    try:
        mx.save_safetensors(str(file), arrays, {"format": library})
        read_shard_header(file)
    except (RuntimeError, ValueError):  # MLX passes on no error number
        raise OSError(errno.ENOSPC, f"{file.name} was cut short, as on a full disk") from None


def _add_tensor(
    shard: dict[str, mx.array], source: WeightSource, plan: Plan, adapter: Adapter | None, name: str
) -> float:
    arrays, error = convert_tensor(source, plan, adapter, name)
    has_no_suffix = plan.for_transformers and is_of_experts(name)
    shard |= {name.removesuffix(".weight"): arrays[name]} if has_no_suffix else arrays
    return error


def _converted_config(source: WeightSource, plan: Plan) -> dict[str, Any]:
    config = with_hub_spelling(copy.deepcopy(source.raw_config), source.config.text)
    if source.config.vision is None:
        config.pop("vision_config", None)
    config.pop("optiq_vision", None)  # it names the tower's own file, and here the tower is in the shards
    for section in (config, config["text_config"], config.get("vision_config") or {}):
        for key in ("quantization", "quantization_config", "torch_dtype"):
            section.pop(key, None)
        if section is config or "dtype" in section:
            section["dtype"] = dtype_name(plan.dtype)
    if plan.schemes:
        # The default is the experts' scheme, whose bits give a build its name.
        of_experts = [scheme for path, scheme in plan.schemes.items() if is_of_experts(path)]
        default = Counter(of_experts or plan.schemes.values()).most_common(1)[0][0]
        config["quantization"] = config["quantization_config"] = as_settings(default, plan.schemes)
    if source.config.end_tokens:
        config["eos_token_id"] = list(source.config.end_tokens)  # Google's config lacks the one that ends a tool call
    is_scaled = any(scheme.has_global_scales for scheme in plan.schemes.values())
    return config | {FORMAT_KEY: {"format_version": GLOBAL_SCALES_VERSION if is_scaled else FORMAT_VERSION}}


def _adapt_for_transformers(config: dict[str, Any], folder: Path) -> None:
    config.setdefault("architectures", ["DiffusionGemmaForBlockDiffusion"])
    config.setdefault("vision_config", PLACEHOLDER_VISION_CONFIG)
    # mlx-community's configs have this inside, where transformers does not look.
    generation = config.pop("generation_config", None)
    if generation and not (folder / "generation_config.json").exists():
        _write_json(folder / "generation_config.json", generation)


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")


def _group_into_shards(sizes: Mapping[str, int]) -> list[list[str]]:
    shards: list[list[str]] = []
    filled = 0
    for name, size in sizes.items():
        if not shards or filled + size > SHARD_BYTES:
            shards.append([])
            filled = 0
        shards[-1].append(name)
        filled += size
    return shards
