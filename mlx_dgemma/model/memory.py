"""How much memory a request needs, computed from shapes."""

import mlx.core as mx
from mlx.utils import tree_flatten

from ..config.model import TextConfig
from .cache import BLOCK_TOKENS

# The most tokens of text in one causal pass. Metal's blocked causal attention starts at this many.
PREFILL_TOKENS = 1024
# The most tokens per row whose embeddings self-conditioning gathers.
MAX_CANDIDATES = 256


def candidate_count(vocab_size: int) -> int:
    return min(MAX_CANDIDATES, vocab_size // 256)


def array_bytes(tree: object) -> int:
    return sum(leaf.nbytes for _, leaf in tree_flatten(tree) if isinstance(leaf, mx.array))


def cache_bytes(config: TextConfig, dtype: mx.Dtype, tokens: int) -> int:
    return sum(
        2 * layer.kv_heads * layer.head_dim * dtype.size * (min(tokens, layer.window - 1) if layer.window else tokens)
        for layer in config.layers
    )


def workspace_bytes(config: TextConfig, dtype: mx.Dtype, canvas_length: int) -> int:
    """The temporaries of the largest phase. None of them grows with the context."""
    window = max(layer.window or 0 for layer in config.layers)
    rows = max(PREFILL_TOKENS, canvas_length)
    experts = rows * config.top_k_experts * 3 * (config.hidden_size + config.moe_intermediate_size)
    scores = 3 * config.num_attention_heads * rows * max(BLOCK_TOKENS, window + rows)
    # While a pass extends the cache, the old windows live beside the new ones.
    layers = (experts + scores) * dtype.size + cache_bytes(config, dtype, max(window, rows))
    logits = canvas_length * config.vocab_size * dtype.size
    gathered = canvas_length * candidate_count(config.vocab_size) * config.hidden_size * (dtype.size + 1)
    return max(layers, 4 * logits, 2 * logits + gathered)
