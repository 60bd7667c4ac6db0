"""What `tune` times: a model's first few layers with its head, from a checkpoint or with random weights."""

import re
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import mlx.core as mx
import numpy as np

from ...config.model import ModelConfig
from ...weights.checkpoint import VISION_PREFIXES, Tensor
from ...weights.layout import Checkpoint, build_trees, parameters_of
from ...weights.plan import recipe_schemes
from ...weights.quantization import Scheme

# In the real model, five sliding layers and a global one: the pattern that the rest repeats.
FEW_LAYERS = 6
FOUR_BITS = Scheme(64, 4, "affine")


def first_layers(checkpoint: Checkpoint) -> Checkpoint:
    """At least up to the first global layer, and without the vision tower."""
    text = checkpoint.config.text
    count = max(FEW_LAYERS, 1 + [layer.window for layer in text.layers].index(None))

    def is_kept(name: str) -> bool:
        layer = re.search(r"\.layers\.(\d+)\.", name)
        return not name.startswith(VISION_PREFIXES) and (layer is None or int(layer[1]) < count)

    config = replace(checkpoint.config, text=replace(text, layers=text.layers[:count]), vision=None)
    tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if is_kept(name)}
    return replace(checkpoint, config=config, tensors=tensors)


@dataclass(frozen=True)
class RandomCheckpoint(Checkpoint):
    """The 4-bit recipe. A tensor is made when it is read, and is the same each time."""

    @classmethod
    def of(cls, config: ModelConfig) -> "RandomCheckpoint":
        schemes = recipe_schemes(config, FOUR_BITS)
        tensors = {
            name: Tensor(Path(), name, "U32" if array.dtype == mx.uint32 else "F32", array.shape, 0, array.nbytes)
            for name, array in parameters_of(*build_trees(config, schemes)).items()
        }
        return cls(Path(), config, tensors, schemes)

    def read(self, name: str) -> mx.array:
        random = np.random.default_rng(zlib.crc32(name.encode()))
        return random_weight(random, name, self.tensors[name].shape, self.schemes.get(name.rpartition(".")[0]))


def random_weight(random: np.random.Generator, name: str, shape: tuple[int, ...], scheme: Scheme | None) -> mx.array:
    """In bfloat16. A quantized matrix is random affine codes, which is quicker than quantizing."""
    if len(shape) == 1:
        # Attention is not divided by sqrt(head_dim); trained norms do that.
        return mx.full(shape, 0.25 if name.endswith(("q_norm.weight", "k_norm.weight")) else 1.0, mx.bfloat16)
    if scheme and name.endswith(".weight"):
        return mx.array(random.integers(0, 2**32, shape, dtype=np.uint32))
    if scheme:  # the codes then stand for weights from -0.03 to 0.03
        return mx.full(shape, -0.03 if name.endswith(".biases") else 0.06 / (2**scheme.bits - 1), mx.bfloat16)
    # A random sign and mantissa under one exponent: magnitudes from 1/64 to 1/32.
    bits = random.integers(0, 2**16, shape, dtype=np.uint16)
    bits &= 0x807F
    bits |= 0x3C80
    return mx.array(bits).view(mx.bfloat16)
