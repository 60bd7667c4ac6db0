"""How much memory a training step needs, computed from shapes."""

from typing import NamedTuple

import mlx.core as mx

from ..config.checks import format_size
from ..config.model import LayerConfig, ModelConfig, TextConfig
from ..model.memory import array_bytes
from ..model.transformer import Network
from ..system.macs import advise_on_memory
from ..weights.adapters import adaptable
from ..weights.fitting import MemoryRequest
from ..weights.layout import quantize_tree
from ..weights.sizes import WeightSizes
from .base import Base
from .loss import CHUNK_LOGITS
from .recipe import Recipe

# How many arrays of each kind live at once while a gradient is evaluated. benchmarks/training_memory.py checks them.
_HIDDEN_COPIES, _INNER_COPIES, _HEAD_COPIES, _SCORE_COPIES, _LOGIT_COPIES = 40, 16, 12, 4, 6
# Beside each trained weight: its gradient, the sum of those, two moments, and the new values during an update.
_STATE_COPIES = 7


class Footprint(NamedTuple):
    """In bytes."""

    weights: int
    optimizer: int
    kept: int  # from the forward pass for the backward one
    temporaries: int

    @property
    def total(self) -> int:
        return sum(self)


def footprint(
    config: ModelConfig, dtype: mx.Dtype, recipe: Recipe, tokens: int, weight_bytes: int, trained: int
) -> Footprint:
    """For examples of `tokens` tokens, and `trained` numbers to train."""
    text, canvas = config.text, config.sampler.canvas_length
    rows = recipe.batch_size * (tokens + canvas)
    layers = [recipe.batch_size * _layer_bytes(text, layer, dtype, tokens, canvas) for layer in text.layers]
    if recipe.grad_checkpoint:
        keys = sum(2 * layer.kv_heads * layer.head_dim for layer in text.layers) * recipe.batch_size * tokens
        kept = ((len(text.layers) + 3) * rows * text.hidden_size + keys) * dtype.size
        temporaries = max(*layers, _LOGIT_COPIES * 4 * min(CHUNK_LOGITS, rows * text.vocab_size))
    else:
        kept, temporaries = sum(layers), _LOGIT_COPIES * 4 * rows * text.vocab_size
    copies = _STATE_COPIES + 1 if recipe.is_lora else _STATE_COPIES
    return Footprint(weight_bytes, copies * 4 * trained, kept, temporaries)


def footprint_of(base: Base, tokens: int) -> Footprint:
    shapes = Network(base.config)  # lazy, so it takes no memory
    shapes.set_dtype(base.dtype)
    trained = array_bytes(shapes.parameters()) // base.dtype.size
    if base.checkpoint and base.recipe.is_lora:
        quantize_tree(shapes, base.checkpoint.schemes)
        trained = base.recipe.lora_rank * sum(map(sum, adaptable(base.checkpoint).values()))
    return footprint(base.config, base.dtype, base.recipe, tokens, array_bytes(shapes.parameters()), trained)


def require_fit(base: Base, tokens: int, with_images: bool) -> None:
    needed, limit = footprint_of(base, tokens).total, MemoryRequest(base.memory_gb).limit
    if with_images and base.checkpoint:
        needed += WeightSizes(base.checkpoint, base.dtype).vision_bytes
    if needed > limit:
        helps = {
            "--grad-checkpoint": not base.recipe.grad_checkpoint,
            "LoRA": not base.recipe.is_lora,
            "a lower --batch-size with more --grad-accumulation-steps": base.recipe.batch_size > 1,
            "shorter rows": True,
        }
        remedies = [remedy for remedy, applies in helps.items() if applies]
        raise ValueError(
            f"Training on rows of up to {tokens:,} tokens needs about {format_size(needed)}, more than the "
            f"{format_size(limit)} of memory that this device can work with, and it cannot read experts from disk. "
            f"Use {', '.join(remedies)} or a smaller model. {advise_on_memory(needed, base.memory_gb is not None)}"
        )


def _layer_bytes(text: TextConfig, layer: LayerConfig, dtype: mx.Dtype, tokens: int, canvas: int) -> int:
    """One example's temporaries in one layer, forward and backward."""
    hidden = (_HIDDEN_COPIES + 5 * text.top_k_experts) * text.hidden_size * dtype.size
    inner = _INNER_COPIES * (text.intermediate_size + text.top_k_experts * text.moe_intermediate_size) * 4  # float32
    heads = _HEAD_COPIES * text.num_attention_heads * layer.head_dim * dtype.size
    scores = _SCORE_COPIES * text.num_attention_heads * tokens * dtype.size
    return (tokens + canvas) * (hidden + inner + heads + scores)
