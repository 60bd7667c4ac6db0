"""What the ranks of a sharded model settle before any weights are read."""

import hashlib
from collections.abc import Iterable
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from .. import __version__
from ..config.tuning import Prices
from ..system.device import dtype_name, memory_budget
from ..weights.checkpoint import SIDE_FILES, Tensor, read_sample
from ..weights.layout import Checkpoint

if TYPE_CHECKING:
    from ..model.transformer import Network
    from ..weights.adapters import Adapter

# Beside our own code, these decide the noise, the tokens and what a schema allows.
_LIBRARIES = ("mlx", "numpy", "tokenizers", "llguidance")
_SAME_FILES = "Give every machine the same files, and for the Hub the same --revision."
_REMEDIES = {
    "versions": "Install the same on every machine.",
    "type": "Choose one with dtype (--dtype), since the default depends on the chip.",
}


def _describe(network: "Network", checkpoint: Checkpoint, adapter: "Adapter | None") -> dict[str, str]:
    """All that must be the same on every rank."""
    side_files = (checkpoint.folder / name for name in SIDE_FILES)
    return {
        "versions": ", ".join([f"mlx-dgemma {__version__}", *(f"{name} {version(name)}" for name in _LIBRARIES)]),
        "type": dtype_name(network.dtype),
        "configuration": _digest([repr((checkpoint.config, sorted(checkpoint.schemes.items()))).encode()]),
        "weights": _digest(_sample(name, tensor) for name, tensor in sorted(checkpoint.tensors.items())),
        "tokenizer or template": _digest(map(Path.read_bytes, filter(Path.is_file, side_files))),
        "adapter": _describe_adapter(adapter) if adapter else "none",
    }


def settle(network: "Network", checkpoint: Checkpoint, adapter: "Adapter | None") -> None:
    """Refuse ranks that differ, and give all the same grounds for their schedulers' decisions."""
    with network.ranks.together():
        description = _describe(network, checkpoint, adapter)
        own = memory_budget(), asdict(network.prices), network.variants.prefill_chunk
    described = network.ranks.all_gather_json(description)
    for what, first in described[0].items():
        for index, other in enumerate(described):
            if other.get(what) != first:
                raise ValueError(
                    f"The ranks differ in their {what}: rank 0 has {first}, and rank {index} has {other.get(what)}. "
                    + _REMEDIES.get(what, _SAME_FILES)
                )
    budgets, prices, chunks = zip(*network.ranks.all_gather_json(own), strict=True)
    network.agreed_budget, network.prices = min(budgets), Prices(**prices[0])
    network.variants = replace(network.variants, prefill_chunk=chunks[0])


def _describe_adapter(adapter: "Adapter") -> str:
    scales = sorted((path, update.scale) for path, update in adapter.updates.items())
    return _digest([repr(scales).encode(), adapter.file.read_bytes()])


def _sample(name: str, tensor: Tensor) -> bytes:
    return repr((name, tensor.dtype, tensor.shape)).encode() + read_sample(tensor)


def _digest(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:12]
