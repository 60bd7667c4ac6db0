"""Digests that tell one model from another. Saved prompt caches hold them, so they must not change."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from .products import Adapted
from .transformer import Network

_SAMPLES = 4096
_WORDS = {1: mx.uint8, 2: mx.uint16, 4: mx.uint32}


def fingerprint(arrays: Iterable[mx.array], settings: object = None) -> str:
    """Of each array's shape, the sum of its bits and a sample: the GPU reads the model in the time of a few tokens."""
    digest = hashlib.sha256(json.dumps(settings).encode())
    for array in arrays:
        words = array.view(_WORDS[array.itemsize]).flatten()
        sample = words[:: max(1, words.size // _SAMPLES)].astype(mx.uint32)
        digest.update(json.dumps(array.shape).encode())
        digest.update(np.array(mx.concatenate([words.sum(keepdims=True).astype(mx.uint32), sample])).tobytes())
    return digest.hexdigest()


def weights_fingerprint(network: Network, on_disk: Mapping[str, Callable[[], mx.array]] | None = None) -> str:
    """The same with and without an adapter. `on_disk` reads the tensors that the network lacks, by name."""
    text = network.config.text
    layers = [[each.window, each.rotated_dims, float(each.rope_theta), float(each.rope_factor)] for each in text.layers]
    return fingerprint(_weights(network, on_disk), [text.rms_norm_eps, text.top_k_experts, layers])


def adapter_fingerprint(network: Network) -> str | None:
    adapted = sorted((path, module) for path, module in network.named_modules() if isinstance(module, Adapted))
    factors = [factor for _, module in adapted for factor in (module.lora_a, module.lora_b)]
    return fingerprint(factors, [[path, float(module.scale)] for path, module in adapted]) if adapted else None


def tower_fingerprint(network: Network) -> str | None:
    vision = network.config.vision
    return None if vision is None else fingerprint(_weights(network.vision()), vision.bidirectional)


def _weights(tree: nn.Module, on_disk: Mapping[str, Callable[[], mx.array]] | None = None) -> Iterator[mx.array]:
    """In the order of the checkpoint's names, and one at a time."""
    named = {name.replace(".linear.", "."): array for name, array in tree_flatten(tree.parameters())}
    for name in sorted([*named, *(on_disk or ())]):
        if ".lora_" not in name:
            yield on_disk[name]() if on_disk and name in on_disk else named[name]
