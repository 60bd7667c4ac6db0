"""Weighted sums of a quantized embedding table's rows, taken a slab of the vocabulary at a time.

MLX's quantized product walks its whole inner axis in each thread, and here that axis is the vocabulary.
"""

import mlx.core as mx
import mlx.nn as nn

from ..system import cpu

# By `Variants.conditioning_product`. A decoded slab of the real table takes 46 MB.
_SLABS = {"whole": 1, "batched": 8, "decoded": 32}
_TILE = 64


def slab_count(embedding: nn.Module, product: str) -> int:
    """1 where `mix_embeddings` serves as well."""
    slabs = _SLABS[product]
    suits = "scales" in embedding and embedding.weight.shape[0] % (slabs * _TILE) == 0
    return slabs if suits and not cpu.takes_shortcut() else 1


def mix_slabs(embedding: nn.Module, weights: mx.array, product: str) -> mx.array:
    """[slabs, rows, vocab / slabs] weights to [rows, hidden] sums."""
    names = [name for name in ("weight", "scales", "biases") if embedding.get(name) is not None]
    table = {name: mx.unflatten(embedding[name], 0, (weights.shape[0], -1)) for name in names}
    codes = table["weight"]
    stored_as = {"group_size": embedding.group_size, "bits": embedding.bits, "mode": embedding.mode}
    if product == "batched":
        sums = mx.quantized_matmul(weights, codes, table["scales"], table.get("biases"), transpose=False, **stored_as)
    else:
        parts: list[mx.array] = []
        for index, own in enumerate(weights):
            # Without the dependency, MLX is free to decode every slab before it multiplies by the first.
            (slab,) = mx.depends([codes[index]], parts[-1:] or [own])
            biases = table["biases"][index] if "biases" in table else None
            parts.append(own @ mx.dequantize(slab, table["scales"][index], biases, dtype=weights.dtype, **stored_as))
        sums = mx.stack(parts)
    return sums.astype(mx.float32).sum(axis=0).astype(weights.dtype)
