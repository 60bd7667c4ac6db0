"""LoRA adapters. Ours are in mlx-lm's format: adapter_config.json beside adapters.safetensors."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import mlx.core as mx

from ..config.checks import read_json_object, require_choice, require_int, require_number
from ..config.model import FORMAT_KEY
from .adapter_files import CONFIG_FILE, WEIGHTS_FILE, find_adapter  # noqa: F401
from .checkpoint import VISION_PREFIXES, read_shard_header
from .factors import SHAPES_REMEDY, Update, check_factor, projection_sizes, read_factors
from .layout import Checkpoint
from .peft_format import read_peft

if TYPE_CHECKING:
    from .source import Source

ADAPTER_VERSION = 1

_FACTORS = ("lora_a", "lora_b")


@dataclass(frozen=True)
class Adapter:
    file: Path
    updates: Mapping[str, Update]  # by the module that each changes

    @property
    def paths(self) -> tuple[str, ...]:
        return tuple(self.updates)

    def delta(self, path: str) -> mx.array:
        """What to add to the module's unquantized weight."""
        a, b, scale, causal_rank = self.updates[path]
        assert causal_rank is None
        return scale * (b.T @ a.T)

    def require_fusable(self) -> None:
        if count := sum(update.causal_rank is not None for update in self.updates.values()):
            raise ValueError(
                f"{self.file.parent} cannot be fused: in {count} projections it adapts the causal pass (PEFT's "
                "encoder) and the canvas pass (its decoder) differently, and both passes use one set of weights. "
                "Convert without it, and give it as --adapter-path when you run the model."
            )


def as_updates(factors: Mapping[str, mx.array], scale: float) -> dict[str, Update]:
    """`factors` has `PATH.lora_a` and `PATH.lora_b` for each projection to adapt."""
    paths = sorted({name.rpartition(".")[0] for name in factors})
    return {path: Update(factors[f"{path}.lora_a"], factors[f"{path}.lora_b"], scale) for path in paths}


def adaptable(checkpoint: Checkpoint | Source) -> dict[str, tuple[int, int]]:
    """The (in, out) sizes of what we train: attention, dense MLP, router and self-conditioning."""
    return {
        path: size for path, size in projection_sizes(checkpoint.config).items() if not path.startswith(VISION_PREFIXES)
    }


def adapter_config(checkpoint: Checkpoint, rank: int, scale: float) -> dict[str, Any]:
    return {
        "fine_tune_type": "lora",
        "num_layers": len(checkpoint.config.text.layers),
        "lora_parameters": {"rank": rank, "scale": scale, "dropout": 0.0, "keys": list(adaptable(checkpoint))},
        FORMAT_KEY: {"format_version": ADAPTER_VERSION, "base_layers": len(checkpoint.config.text.layers)},
    }


def read_adapter(path: str | os.PathLike[str], checkpoint: Checkpoint | Source) -> Adapter:
    """Ours or PEFT's, checked against the checkpoint's config."""
    files = find_adapter(path)
    file = files.weights
    return Adapter(file, read_peft(file, checkpoint.config) if files.is_peft else _read_ours(file, checkpoint))


def _read_ours(file: Path, checkpoint: Checkpoint | Source) -> dict[str, Update]:
    rank, scale, base_layers = _read_settings(file.with_name(CONFIG_FILE))
    if base_layers not in (None, layers := len(checkpoint.config.text.layers)):
        raise ValueError(
            f"{file.parent} is for a model of {base_layers} layers, and this has {layers}. {SHAPES_REMEDY}"
        )
    tensors, sizes = {tensor.stored_name: tensor for tensor in read_shard_header(file)}, adaptable(checkpoint)
    for name, tensor in tensors.items():
        path, _, factor = name.rpartition(".")
        if path not in sizes or factor not in _FACTORS:
            raise ValueError(
                f"{file} holds {name}, which is no LoRA factor of this model's attention, dense MLP, router or "
                f"self-conditioning. {SHAPES_REMEDY}"
            )
        check_factor(tensor, (sizes[path][0], rank) if factor == "lora_a" else (rank, sizes[path][1]), rank)
    needed = {f"{name.rpartition('.')[0]}.{factor}" for name in tensors for factor in _FACTORS}
    if missing := sorted(needed - tensors.keys()):
        raise ValueError(f"{file} lacks {missing[0]}. Fetch or train the adapter again.")
    return as_updates(read_factors(file, list(tensors)), scale)


def _read_settings(path: Path) -> tuple[int, float, int | None]:
    config = read_json_object(path)
    try:
        ours = config.get(FORMAT_KEY, {})
        if (version := require_int("format_version", ours.get("format_version", ADAPTER_VERSION))) > ADAPTER_VERSION:
            raise ValueError(f"it has format version {version}, from a newer mlx-dgemma. Upgrade mlx-dgemma.")
        require_choice("fine_tune_type", config.get("fine_tune_type", "lora"), ["lora"])
        lora = config.get("lora_parameters", {})
        rank = require_int("lora_parameters.rank", lora.get("rank"))
        scale = require_number("lora_parameters.scale", lora.get("scale"), allow_zero=True)
        return rank, scale, ours.get("base_layers")
    except (ValueError, TypeError) as error:
        raise ValueError(f"Cannot use {path}: {error}") from None
    except AttributeError:
        raise ValueError(f"{path} is malformed. Fetch or train the adapter again.") from None
