"""How much memory a request needs, computed from shapes."""

import mlx.core as mx
from mlx.utils import tree_flatten

from ..config.model import LayerConfig, TextConfig
from ..config.tuning import CHOICES
from .cache import GROWTH_TOKENS, SPARE_TOKENS

# The most tokens of text in one causal pass. Metal's blocked causal attention starts at this many.
PREFILL_TOKENS = 1024
# The most tokens per row whose embeddings self-conditioning gathers.
MAX_CANDIDATES = 256
# A Metal command buffer keeps its inputs until it has run. MLX closes one once they pass this many elements, and lets
# this many buffers be in flight. At its memory limit, which `configure_memory` sets, it waits for all but the open one.
_COMMAND_BUFFER_ELEMENTS = 50 << 20
_COMMAND_BUFFERS = 11


def candidate_count(vocab_size: int) -> int:
    return min(MAX_CANDIDATES, vocab_size // 256)


def array_bytes(tree: object) -> int:
    return sum(leaf.nbytes for _, leaf in tree_flatten(tree) if isinstance(leaf, mx.array))


def cache_bytes(config: TextConfig, dtype: mx.Dtype, tokens: int) -> int:
    """Of a running request's cache, with its buffers' spare capacity."""
    spare = sum(_row_bytes(layer, dtype) * (SPARE_TOKENS if layer.window else GROWTH_TOKENS) for layer in config.layers)
    return key_value_bytes(config, dtype, tokens) + spare


def key_value_bytes(config: TextConfig, dtype: mx.Dtype, tokens: int, lookback: int = 0) -> int:
    """Of the rows alone, as a snapshot holds them."""
    return window_bytes(config, dtype, tokens, lookback) + global_bytes(config, dtype, tokens)


def window_bytes(config: TextConfig, dtype: mx.Dtype, tokens: int, lookback: int = 0) -> int:
    return sum(
        _row_bytes(each, dtype) * min(tokens, each.window - 1 + lookback) for each in config.layers if each.window
    )


def global_bytes(config: TextConfig, dtype: mx.Dtype, tokens: int) -> int:
    return tokens * sum(_row_bytes(layer, dtype) for layer in config.layers if not layer.window)


def growth_bytes(config: TextConfig, dtype: mx.Dtype, tokens: int) -> int:
    """What a contiguous cache adds: a global layer's old buffer while it moves to a larger one."""
    return tokens * max((_row_bytes(layer, dtype) for layer in config.layers if not layer.window), default=0)


def _row_bytes(layer: LayerConfig, dtype: mx.Dtype) -> int:
    return 2 * layer.kv_heads * layer.head_dim * dtype.size


def workspace_bytes(config: TextConfig, dtype: mx.Dtype, canvas_length: int) -> int:
    """The temporaries of the largest phase, and one command buffer's inputs. None of them grows with the context."""
    rows = max(PREFILL_TOKENS, canvas_length)
    # While a pass extends the cache, the old windows live beside the new ones.
    layers = _layer_elements(config, rows) * dtype.size + key_value_bytes(config, dtype, max(_window(config), rows))
    logits = canvas_length * config.vocab_size * dtype.size
    gathered = canvas_length * candidate_count(config.vocab_size) * config.hidden_size * (dtype.size + 1)
    return max(layers, 4 * logits, 2 * logits + gathered) + _held_bytes(config, dtype, 1)


def long_pass_bytes(config: TextConfig, dtype: mx.Dtype, canvas_length: int, rows: int) -> int:
    """What a pass of more than `PREFILL_TOKENS` rows takes beyond `workspace_bytes`, where it is run layer by layer.

    It then holds every layer's output, keys and values until it ends.
    """
    if rows <= PREFILL_TOKENS:
        return 0
    kept = rows * sum(config.hidden_size * dtype.size + _row_bytes(layer, dtype) for layer in config.layers)
    needed = _layer_elements(config, rows) * dtype.size + kept + window_bytes(config, dtype, rows)
    return max(0, needed + _held_bytes(config, dtype, 1) - workspace_bytes(config, dtype, canvas_length))


def in_flight_bytes(config: TextConfig, dtype: mx.Dtype) -> int:
    """What the other command buffers may hold beyond `workspace_bytes`, where the memory is free."""
    return _held_bytes(config, dtype, _COMMAND_BUFFERS) - _held_bytes(config, dtype, 1)


def _held_bytes(config: TextConfig, dtype: mx.Dtype, buffers: int) -> int:
    whole_pass = len(config.layers) * _layer_elements(config, PREFILL_TOKENS)
    return min(buffers * _COMMAND_BUFFER_ELEMENTS, whole_pass) * dtype.size


def _layer_elements(config: TextConfig, rows: int) -> int:
    experts = rows * config.top_k_experts * 3 * (config.hidden_size + config.moe_intermediate_size)
    scores = 3 * config.num_attention_heads * max(*CHOICES["attention_block"].options, rows * (_window(config) + rows))
    return experts + scores


def _window(config: TextConfig) -> int:
    return max(layer.window or 0 for layer in config.layers)
