"""What the ranks of a sharded model settle before any weights are read."""

from dataclasses import asdict, replace
from importlib.metadata import version

from .. import __version__
from ..config.tuning import Latencies
from ..system.device import dtype_name
from ..weights.identity import digest, identify_adapter, identify_side_files, identify_weights
from ..weights.loading import OpenedModel
from .latencies import shared_latencies
from .ranks import Ranks
from .weights import SharedWeights

# Beside our own code, these decide the noise, the tokens and what a schema allows.
_LIBRARIES = ("mlx", "numpy", "tokenizers", "llguidance")
_SAME_FILES = "Give every machine the same files, and for the Hub the same --revision."
_REMEDIES = {
    "versions": "Install the same on every machine.",
    "type": "Choose one with dtype (--dtype), since the default depends on the chip.",
}


def settle(weights: SharedWeights, opened: OpenedModel, ranks: Ranks) -> Latencies:
    """Refuse ranks that differ, and give all the same grounds for their schedulers' decisions."""
    with ranks.together():
        description = _describe(opened)
        own = weights.memory_limit(), asdict(opened.tuning.latencies), opened.tuning.variants.prefill_chunk
    described = ranks.all_gather_json(description)
    for what, first in described[0].items():
        for index, other in enumerate(described):
            if other.get(what) != first:
                raise ValueError(
                    f"The ranks differ in their {what}: rank 0 has {first}, and rank {index} has {other.get(what)}. "
                    + _REMEDIES.get(what, _SAME_FILES)
                )
    limits, latencies, chunks = zip(*ranks.all_gather_json(own), strict=True)
    weights.least_memory = min(limits)
    weights.network.variants = replace(opened.tuning.variants, prefill_chunk=chunks[0])
    by_rank = [Latencies(**own) for own in latencies]
    return shared_latencies(by_rank, opened.checkpoint.config.text, opened.dtype.size)


def _describe(opened: OpenedModel) -> dict[str, str]:
    """All that must be the same on every rank."""
    checkpoint = opened.checkpoint
    return {
        "versions": ", ".join([f"mlx-dgemma {__version__}", *(f"{name} {version(name)}" for name in _LIBRARIES)]),
        "type": dtype_name(opened.dtype),
        "configuration": digest([repr((checkpoint.config, sorted(checkpoint.schemes.items()))).encode()]),
        "weights": identify_weights(checkpoint.tensors),
        "tokenizer or template": identify_side_files(checkpoint.folder),
        "adapter": identify_adapter(opened.adapter.file) if opened.adapter else "none",
    }
