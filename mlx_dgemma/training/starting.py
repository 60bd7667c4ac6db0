"""The adapter that a run starts from, if it is given one."""

from collections.abc import Mapping
from pathlib import Path

import mlx.core as mx

from ..weights.adapter_files import find_adapter
from ..weights.adapters import Adapter
from ..weights.peft_format import read_largest_rank_and_scale
from .gradients import Arrays
from .recipe import Recipe


def read_lora_settings(path: Path) -> Mapping[str, float]:
    """The fields of a recipe that suit the adapter."""
    files = find_adapter(path)
    rank, scale = read_largest_rank_and_scale(files) if files.is_peft else files.read_rank_and_scale()
    return {"lora_rank": rank, "lora_scale": scale}


def require_trainable(adapter: Adapter, paths: Mapping[str, object], recipe: Recipe) -> None:
    """`paths` are the projections that training adapts."""
    if any(path not in paths or update.causal_rank is not None for path, update in adapter.updates.items()):
        raise ValueError(
            f"{adapter.file.parent} adapts the vision tower, or the two passes differently, and finetune trains one "
            "adapter for both passes of the text model. Leave out --resume-adapter-file."
        )
    if (rank := max((len(update.b) for update in adapter.updates.values()), default=0)) > recipe.lora_rank:
        raise ValueError(f"{adapter.file.parent} has rank {rank}. Leave out --lora-rank, or give at least that.")


def with_adapter(fresh: Arrays, adapter: Adapter, scale: float) -> Arrays:
    """Factors that compute what the adapter does. Ranks and projections that it lacks stay as they are in `fresh`."""
    factors = dict(fresh)
    for path, update in adapter.updates.items():
        a, b, rank = f"{path}.lora_a", f"{path}.lora_b", len(update.b)
        factors[a] = mx.concatenate([update.a, fresh[a][:, rank:]], axis=1)
        factors[b] = mx.concatenate([update.b * (update.scale / scale), fresh[b][rank:]])
    return factors
