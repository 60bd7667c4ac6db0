"""LoRA adapters. Ours are in mlx-lm's format: adapter_config.json beside adapters.safetensors."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import mlx.core as mx

from ..text.terminal import printable
from .adapter_files import AdapterBase, AdapterFiles, AdapterRecord, find_adapter
from .checkpoint import VISION_PREFIXES, Tensor, read_shard_header
from .factors import SHAPES_REMEDY, Update, check_factor, projection_sizes, read_factors
from .identity import identify_weights
from .layout import Checkpoint
from .peft_format import read_peft

if TYPE_CHECKING:
    from .source import WeightSource

_FACTORS = ("lora_a", "lora_b")
_ONE_PASS = {
    "causal": "the causal pass (PEFT's encoder), which reads prompts and writes causal tokens. Canvases are denoised",
    "canvas": "the canvas pass (PEFT's decoder). Prompts are read, and causal tokens are written,",
}
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Adapter:
    file: Path
    updates: Mapping[str, Update]  # by the module that each changes
    base: AdapterBase | None = None

    @property
    def paths(self) -> tuple[str, ...]:
        return tuple(self.updates)

    def delta(self, path: str) -> mx.array:
        """What to add to the module's unquantized weight."""
        a, b, scale, causal_rank = self.updates[path]
        assert causal_rank is None
        return scale * (b.T @ a.T)

    def warn_of_another_base(self, tensors: Mapping[str, Tensor]) -> None:
        if self.base and self.base.weights != identify_weights(tensors):
            commit = f" at commit {self.base.revision}" if self.base.revision else ""
            notice = (
                f"Warning: the adapter in {self.file.parent} was trained on {self.base.model}{commit}, and this "
                "model has other weights. Check its replies, or use the model that it was trained on."
            )
            log.warning(printable(notice))

    def warn_of_one_pass(self) -> None:
        if len(passes := {name for path, update in self.updates.items() for name in _passes(path, update)}) == 1:
            log.warning(f"The adapter in {self.file.parent} changes only {_ONE_PASS[passes.pop()]} without it.")

    def require_fusable(self) -> None:
        if count := sum(update.causal_rank is not None for update in self.updates.values()):
            raise ValueError(
                f"{self.file.parent} cannot be fused: in {count} projections it adapts the causal pass (PEFT's "
                "encoder) and the canvas pass (its decoder) differently, and both passes use one set of weights. "
                "Convert without it, and give it as --adapter-path when you run the model."
            )


def _passes(path: str, update: Update) -> list[str]:
    """Those that an update changes. The vision tower runs before both."""
    if path.startswith(VISION_PREFIXES):
        return []
    if ".self_conditioning." in path:
        return ["canvas"]
    if (rank := update.causal_rank) is None:
        return ["causal", "canvas"]
    return [name for name, part in (("causal", update.b[:rank]), ("canvas", update.b[rank:])) if part.any()]


def as_updates(factors: Mapping[str, mx.array], scale: float) -> dict[str, Update]:
    """`factors` has `PATH.lora_a` and `PATH.lora_b` for each projection to adapt."""
    paths = sorted({name.rpartition(".")[0] for name in factors})
    return {path: Update(factors[f"{path}.lora_a"], factors[f"{path}.lora_b"], scale) for path in paths}


def adaptable(checkpoint: Checkpoint | WeightSource) -> dict[str, tuple[int, int]]:
    """The (in, out) sizes of what we train: attention, dense MLP, router and self-conditioning."""
    return {
        path: size for path, size in projection_sizes(checkpoint.config).items() if not path.startswith(VISION_PREFIXES)
    }


def adapter_config(checkpoint: Checkpoint, rank: int, scale: float, base: AdapterBase | None = None) -> dict[str, Any]:
    return {
        "fine_tune_type": "lora",
        "num_layers": len(checkpoint.config.text.layers),
        "lora_parameters": {"rank": rank, "scale": scale, "dropout": 0.0, "keys": list(adaptable(checkpoint))},
        **AdapterRecord(len(checkpoint.config.text.layers), base).as_config(),
    }


def read_adapter(path: str | os.PathLike[str], checkpoint: Checkpoint | WeightSource) -> Adapter:
    """Ours or PEFT's, checked against the config. For a checkpoint that is to run, it warns of what may surprise."""
    files = find_adapter(path)
    if files.is_peft:
        adapter = Adapter(files.weights, read_peft(files, checkpoint.config))
    else:
        record = files.read_record()
        adapter = Adapter(files.weights, _read_ours(files, record.base_layers, checkpoint), record.base)
    if isinstance(checkpoint, Checkpoint):
        adapter.warn_of_another_base(checkpoint.tensors)
        adapter.warn_of_one_pass()
    return adapter


def _read_ours(
    files: AdapterFiles, base_layers: int | None, checkpoint: Checkpoint | WeightSource
) -> dict[str, Update]:
    file, (rank, scale) = files.weights, files.read_rank_and_scale()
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
