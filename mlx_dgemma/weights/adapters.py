"""LoRA adapters in mlx-lm's format: adapter_config.json beside adapters.safetensors."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_unflatten

from ..config.checks import read_json_object, require_choice, require_int, require_number
from ..config.model import FORMAT_KEY
from ..model.products import Adapted
from .checkpoint import FLOAT_TYPES, Tensor, read_shard_header
from .layout import Checkpoint, plain_shapes

if TYPE_CHECKING:
    from ..model.transformer import Model
    from .source import Source

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapters.safetensors"
ADAPTER_VERSION = 1

_FACTORS = ("lora_a", "lora_b")
_DECODER = "model.decoder."
_SHAPES_REMEDY = "Use the adapter with the model that it was trained on."


@dataclass(frozen=True)
class Adapter:
    file: Path
    scale: float
    paths: tuple[str, ...]  # the modules that it changes

    def attach(self, model: Model) -> None:
        attach_factors(model, self._read(*self.paths), self.scale)

    def delta(self, path: str) -> mx.array:
        """What to add to the module's unquantized weight."""
        a, b = self._read(path).values()
        return self.scale * (b.T @ a.T)

    def _read(self, *paths: str) -> dict[str, mx.array]:
        try:
            stored: Any = mx.load(str(self.file))
            names = [f"{path}.{factor}" for path in paths for factor in _FACTORS]
            mx.eval([stored[name] for name in names])  # a cast on the GPU must not wait for the disk
            factors = {name: stored[name].astype(mx.float32) for name in names}
            mx.eval(factors)
        except (RuntimeError, KeyError) as error:
            raise OSError(f"Cannot read {self.file} ({error}). Check that it is still there and whole.") from None
        if not mx.stack([mx.isfinite(factor).all() for factor in factors.values()]).all():
            raise ValueError(f"{self.file} holds NaN or infinite values. Train the adapter again.")
        return factors


def attach_factors(model: Model, factors: Mapping[str, mx.array], scale: float) -> None:
    """`factors` has `PATH.lora_a` and `PATH.lora_b` for each projection to adapt."""
    modules: dict[str, nn.Module] = dict(model.named_modules())
    paths = sorted({name.rpartition(".")[0] for name in factors})
    adapted = [
        (path, Adapted(modules[path], factors[f"{path}.lora_a"], factors[f"{path}.lora_b"], scale)) for path in paths
    ]
    model.update_modules(tree_unflatten(adapted))
    model.identity = object()


def adaptable(checkpoint: Checkpoint | Source) -> dict[str, tuple[int, int]]:
    """The (in, out) sizes of attention, dense MLP, router and self-conditioning: every projection but the experts."""
    return {
        name.removesuffix(".weight"): (shape[1], shape[0])
        for name, shape in sorted(plain_shapes(checkpoint.config).items())
        if name.startswith(_DECODER) and name.endswith("proj.weight") and len(shape) == 2
    }


def adapter_config(checkpoint: Checkpoint, rank: int, scale: float) -> dict[str, Any]:
    return {
        "fine_tune_type": "lora",
        "num_layers": len(checkpoint.config.text.layers),
        "lora_parameters": {"rank": rank, "scale": scale, "dropout": 0.0, "keys": list(adaptable(checkpoint))},
        FORMAT_KEY: {"format_version": ADAPTER_VERSION, "base_layers": len(checkpoint.config.text.layers)},
    }


def read_adapter(path: str | os.PathLike[str], checkpoint: Checkpoint | Source) -> Adapter:
    """Checked against the checkpoint from headers alone."""
    folder = _find_folder(path)
    rank, scale, base_layers = _read_settings(folder / CONFIG_FILE)
    if base_layers not in (None, layers := len(checkpoint.config.text.layers)):
        raise ValueError(f"{folder} is for a model of {base_layers} layers, and this has {layers}. {_SHAPES_REMEDY}")
    tensors = {tensor.stored_name: tensor for tensor in read_shard_header(folder / WEIGHTS_FILE)}
    if not tensors:
        raise ValueError(f"{folder / WEIGHTS_FILE} holds no tensors. Train the adapter again.")
    sizes = adaptable(checkpoint)
    for tensor in tensors.values():
        _check_factor(tensor, sizes, rank)
    paths = tuple(sorted({name.rpartition(".")[0] for name in tensors}))
    if missing := sorted({f"{path}.{factor}" for path in paths for factor in _FACTORS} - tensors.keys()):
        raise ValueError(f"{folder / WEIGHTS_FILE} lacks {missing[0]}. Fetch or train the adapter again.")
    return Adapter(folder / WEIGHTS_FILE, scale, paths)


def _find_folder(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"adapter_path must be a folder, not {type(path).__name__}.")
    folder = Path(path).expanduser().absolute()
    if not path or not folder.is_dir():
        raise FileNotFoundError(f"There is no adapter folder {str(path)!r}. Give the folder that holds {WEIGHTS_FILE}.")
    if (folder / WEIGHTS_FILE).is_file() and (folder / CONFIG_FILE).is_file():
        return folder
    if (folder / "adapter_model.safetensors").is_file():
        raise ValueError(
            f"{folder} is a PEFT adapter, and only mlx-lm's format is read. Train one with: mlx-dgemma finetune"
        )
    if (folder / "config.json").is_file():
        raise ValueError(f"{folder} is a whole model, not an adapter. Give it as the model (--model).")
    raise FileNotFoundError(f"{folder} needs both {CONFIG_FILE} and {WEIGHTS_FILE}, as mlx-dgemma finetune writes.")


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


def _check_factor(tensor: Tensor, sizes: Mapping[str, tuple[int, int]], rank: int) -> None:
    path, _, factor = tensor.stored_name.rpartition(".")
    if path not in sizes or factor not in _FACTORS:
        raise ValueError(
            f"{tensor.file} holds {tensor.stored_name}, which is no LoRA factor of this model's attention, dense MLP, "
            f"router or self-conditioning. {_SHAPES_REMEDY}"
        )
    inputs, outputs = sizes[path]
    expected = (inputs, rank) if factor == "lora_a" else (rank, outputs)
    if tensor.shape != expected:
        raise ValueError(
            f"{tensor.stored_name} in {tensor.file} has the shape {tensor.shape}, and at rank {rank} this model needs "
            f"{expected}. {_SHAPES_REMEDY}"
        )
    if tensor.dtype not in FLOAT_TYPES:
        raise ValueError(f"{tensor.stored_name} in {tensor.file} has the type {tensor.dtype}, not a floating one.")
