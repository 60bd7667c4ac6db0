"""The same counts for mlx-vlm's step and for a token of mlx-lm's Gemma 4, at our shapes and bits.

`python -m benchmarks.step_peers CONFIG CONTEXT` runs in mlx-vlm's environment, and prints its costs as JSON.
"""

import json
import sys
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .graph import OTHER_PART, Graph, as_compiled, trace
from .launches import cost_by_part


def our_bits(path: str) -> int:
    return 4 if ".experts." in path else 8


def hub_bits(path: str) -> int:
    """Those of mlx-community/gemma-4-26b-a4b-it-4bit, which are also what `mlx_lm.convert -q` chooses."""
    return 8 if path.endswith("router.proj") else 4


def _quantized(model: nn.Module, dtype: mx.Dtype, bits: Callable[[str], int] = our_bits) -> nn.Module:
    def scheme(path: str, module: nn.Module) -> Any:
        return hasattr(module, "to_quantized") and {"group_size": 64, "bits": bits(path)}

    model.set_dtype(dtype)
    for module in model.modules():
        if "_freqs" in module:
            module._freqs = module._freqs.astype(mx.float32)
    nn.quantize(model, class_predicate=scheme)
    return model.eval()


def _parts(module: Any) -> dict[tuple[Any, str], tuple[str, str | None]]:
    return {
        (module.Attention, "__call__"): ("attention", OTHER_PART),
        (module.MLP, "__call__"): ("shared MLP", OTHER_PART),
        (module.Router, "__call__"): ("experts", None),
        (module.Experts, "__call__"): ("experts", OTHER_PART),
        (nn.QuantizedEmbedding, "as_linear"): ("head and sampler", None),
    }


def fill(caches: Sequence[Any], layers: Sequence[Any], lengths: Sequence[int], dtype: mx.Dtype) -> list[mx.array]:
    """Gives each layer's cache random keys and values, in passes of these lengths, and returns its arrays."""
    for cache, layer in zip(caches, layers, strict=True):
        for length in lengths:
            shape = (1, layer.self_attn.n_kv_heads, length, layer.self_attn.head_dim)
            cache.update_and_fetch(*(mx.random.uniform(-scale, scale, shape).astype(dtype) for scale in (0.3, 1.0)))
    return [array for cache in caches for array in (cache.keys, cache.values)]


def gemma4(text: dict[str, Any], dtype: mx.Dtype = mx.float16, bits: Callable[[str], int] = our_bits) -> Any:
    """mlx-lm's model, with lazy random weights."""
    from mlx_lm.models import gemma4_text

    unused = {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0, "use_double_wide_mlp": False}
    settings = text | unused | {"enable_moe_block": True, "attention_k_eq_v": True, "sliding_window_pattern": 6}
    return _quantized(gemma4_text.Model(gemma4_text.ModelArgs.from_dict(settings)), dtype, bits)


def gemma4_token_graph(text: dict[str, Any], context: int, bits: Callable[[str], int] = our_bits) -> Graph:
    """What mlx-lm's `generate_step` does for a token by default, which is greedy. Its cache has room for it."""
    from mlx_lm.models import gemma4_text

    model = gemma4(text, bits=bits)
    caches = model.make_cache()
    held = fill(caches, model.layers, (context, 1), mx.float16)

    def run(token: mx.array) -> Any:
        logits = model(token, cache=caches)[:, -1]
        logprobs = logits - mx.logsumexp(logits, keepdims=True)
        return logprobs.argmax(axis=-1), logprobs

    return trace(run, mx.zeros((1, 1), mx.int32), weights=model, cache=held, parts=_parts(gemma4_text))


def mlx_vlm_step_graph(raw: dict[str, Any], context: int, conditioned: bool) -> Graph:
    """The body of the loop in its `stream_diffusion_generate`, with the checkpoint's sampler."""
    from mlx_vlm.generate import diffusion
    from mlx_vlm.models import diffusion_gemma
    from mlx_vlm.models.diffusion_gemma import language

    config = diffusion_gemma.ModelConfig.from_dict(raw | {"vision_config": None})
    model = _quantized(diffusion_gemma.Model(config), mx.float16)
    model._softcap = as_compiled(model._softcap)
    caches, width, vocab = model.make_cache(), config.canvas_length, config.text_config.vocab_size
    held = fill(caches, model.model.decoder.layers, (context,), mx.float16)
    canvas = mx.zeros((1, width), mx.int32)
    masks = model.diffusion_decoder_masks(canvas, caches, None)  # made once a canvas, so not counted

    def run(canvas: mx.array, signal: mx.array, key: mx.array) -> Any:
        logits = model.diffusion_decoder_logits(canvas, caches, signal if conditioned else None, masks) / 0.8
        sampled = diffusion._diffusion_sample_canvas(logits, canvas.dtype, 1.0, rng=lambda: key)
        accepted = diffusion._diffusion_entropy_transfer_mask(diffusion._diffusion_token_entropy(logits), 0.1)
        noise = diffusion._diffusion_initialize_canvas(1, width, vocab, canvas.dtype, rng=lambda: key)
        following = mx.where(accepted, mx.where(accepted, sampled, canvas), noise)
        return following, logits.argmax(axis=-1).astype(canvas.dtype), model.diffusion_self_conditioning(logits, None)

    parts = _parts(language) | {(language.DecoderModel, "_embed_canvas"): ("self-conditioning", OTHER_PART)}
    inputs = canvas, mx.zeros((1, width, vocab)), mx.random.key(0)
    return trace(run, *inputs, weights=model, cache=[held, masks], parts=parts)


if __name__ == "__main__":
    graphs = (mlx_vlm_step_graph(json.loads(sys.argv[1]), int(sys.argv[2]), each) for each in (False, True))
    print(json.dumps([{part: vars(cost) for part, cost in cost_by_part(graph).items()} for graph in graphs]))
