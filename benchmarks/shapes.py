"""The real model's shapes, a scale model of it, and checkpoints of either with random weights."""

import json
import multiprocessing
import resource
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_dgemma.config.model import LayerConfig, parse_config
from mlx_dgemma.config.published import FULL_SIZE_CONFIG
from mlx_dgemma.measuring.tune.layers import FOUR_BITS, random_weight
from mlx_dgemma.model.cache import BLOCK_TOKENS, Block, Cache
from mlx_dgemma.model.transformer import Network
from mlx_dgemma.weights.layout import build_trees, cast, parameters_of, quantize_tree
from mlx_dgemma.weights.plan import recipe_schemes
from mlx_dgemma.weights.quantization import as_settings

REAL_TEXT = FULL_SIZE_CONFIG["text_config"]
REAL_VISION = {
    "model_type": "gemma4_vision",
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "head_dim": 72,
    "position_embedding_size": 10240,
    "standardize": True,
}
SCALE_TEXT = REAL_TEXT | {
    "vocab_size": 24_576,
    "hidden_size": 256,
    "intermediate_size": 192,
    "moe_intermediate_size": 64,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_global_key_value_heads": 1,
    "head_dim": 64,
    "global_head_dim": 128,
}


def raw_config(text: dict[str, Any], **changes: Any) -> dict[str, Any]:
    """With a token vision tower, without which mlx-vlm loads nothing."""
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64, "position_embedding_size": 64}
    vision = {
        "model_type": "gemma4_vision",
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        **heads,
    }
    return {
        "model_type": "diffusion_gemma",
        "canvas_length": 256,
        "text_config": text | changes,
        "vision_config": vision,
    }


def lazy_model(raw: dict[str, Any], dtype: mx.Dtype = mx.float16) -> Network:
    """The 4-bit recipe over random weights that are never computed, so that any size costs no memory."""
    mx.random.seed(0)  # each earlier lazy draw lengthens the key's graph, until exporting it overflows the stack
    config = parse_config(raw)
    model = Network(config, dtype)
    model.set_dtype(dtype)
    quantize_tree(model, recipe_schemes(config, FOUR_BITS))
    model.join_products(evaluate=False)
    return model


def write_random_checkpoint(folder: Path, raw: dict[str, Any], quantized: bool) -> None:
    """In bfloat16, a shard per layer. Quantized matrices are random codes, which is quicker than quantizing."""
    config = parse_config(raw)
    schemes = recipe_schemes(config, FOUR_BITS) if quantized else {}
    shards: dict[str, dict[str, mx.array]] = {}
    for name, array in parameters_of(*build_trees(config, schemes)).items():
        layer = name.split(".")[3] if name.startswith("model.decoder.layers.") else "rest"
        shards.setdefault(layer, {})[name] = cast(name, array, mx.bfloat16)
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    for layer, arrays in shards.items():
        filled = {
            name: random_weight(random, name, like.shape, schemes.get(name.rpartition(".")[0]))
            for name, like in arrays.items()
        }
        mx.save_safetensors(str(folder / f"model-{layer}.safetensors"), filled, {"format": "mlx"})
        del filled
        mx.clear_cache()
    settings = {"quantization": as_settings(FOUR_BITS, schemes)} if quantized else {}
    (folder / "config.json").write_text(json.dumps(raw | settings))
    tokenizer = {"version": "1.0", "model": {"type": "BPE", "vocab": {"a": 0}, "merges": []}}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def peak_resident_gb() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak * (1 if sys.platform == "darwin" else 1024) / 1e9


def filler_cache(model: Network, length: int) -> Cache:
    """A lazy cache of random keys and values, in the blocks of a snapshot."""

    def block(layer: LayerConfig, tokens: int) -> Block:
        shape = (1, layer.kv_heads, tokens, layer.head_dim)
        return Block(*(mx.random.uniform(-scale, scale, shape).astype(model.dtype) for scale in (0.3, 1.0)))

    def sizes(layer: LayerConfig) -> list[int]:
        if layer.window:
            return [min(length, layer.window - 1)] if length else []
        return [min(BLOCK_TOKENS, length - start) for start in range(0, length, BLOCK_TOKENS)]

    layers = model.config.text.layers
    return Cache(length, tuple(tuple(block(layer, tokens) for tokens in sizes(layer)) for layer in layers))


def run_apart(function: Callable[..., None], *arguments: Any) -> None:
    """In a fresh process, so that its peak memory is its own."""
    process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
    process.start()
    process.join()
    if process.exitcode:
        raise SystemExit(f"{function.__name__} ended with exit code {process.exitcode}")
