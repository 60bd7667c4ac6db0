"""The weights that training starts from, drawn from the seed alone."""

import mlx.core as mx
import numpy as np

from ..config.model import TextConfig
from .gradients import Arrays

_STREAM = 3  # apart from those that batches draw from


def random_weights(like: Arrays, config: TextConfig, seed: int) -> Arrays:
    """For a model that is trained from its config alone."""
    random = np.random.default_rng([seed, _STREAM])

    def draw(name: str, shape: tuple[int, ...]) -> mx.array:
        if len(shape) > 1:
            return mx.array(random.standard_normal(shape, np.float32) * shape[-1] ** -0.5)
        if name.endswith(("q_norm.weight", "k_norm.weight")):
            return mx.full(shape, shape[0] ** -0.25)  # nothing else scales the attention scores
        if name.endswith(("post_attention_layernorm.weight", "post_feedforward_layernorm.weight")):
            return mx.full(shape, (2 * len(config.layers)) ** -0.5)  # or the updates would drown the embeddings
        return mx.ones(shape)

    return {name: draw(name, like[name].shape) for name in sorted(like)}


def zero_update(shapes: dict[str, tuple[int, int]], rank: int, seed: int) -> Arrays:
    """LoRA's two factors for projections of the given (in, out) sizes. Their product starts at zero."""
    random = np.random.default_rng([seed, _STREAM])
    factors = {}
    for path, (inputs, outputs) in shapes.items():
        bound = (6 / inputs) ** 0.5
        factors[f"{path}.lora_a"] = mx.array(random.uniform(-bound, bound, (inputs, rank)).astype(np.float32))
        factors[f"{path}.lora_b"] = mx.zeros((rank, outputs))
    return factors
