"""The vision tower and its projection into the text model. Its tree has the checkpoint's names."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..config.model import VisionConfig
from .feed_forward import geglu
from .products import project


def tower_dtype(model_dtype: mx.Dtype) -> mx.Dtype:
    """The tower's activations overflow float16, so beside a float16 model it runs in bfloat16."""
    return mx.float32 if model_dtype == mx.float32 else mx.bfloat16


class _Projection(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, outputs, bias=False)

    def __call__(self, x: mx.array) -> mx.array:
        return project(self.linear, x)


class _Attention(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.config = config
        query_size, key_size = (n * config.head_dim for n in (config.num_attention_heads, config.num_key_value_heads))
        self.q_proj = _Projection(config.hidden_size, query_size)
        self.k_proj = _Projection(config.hidden_size, key_size)
        self.v_proj = _Projection(config.hidden_size, key_size)
        self.o_proj = _Projection(query_size, config.hidden_size)
        self.q_norm = nn.RMSNorm(config.head_dim, config.rms_norm_eps)
        self.k_norm = nn.RMSNorm(config.head_dim, config.rms_norm_eps)

    def __call__(self, x: mx.array, cos: mx.array, sin: mx.array) -> mx.array:
        by_head = (x.shape[0], -1, self.config.head_dim)
        queries = _rotate(self.q_norm(self.q_proj(x).reshape(by_head)), cos, sin)
        keys = _rotate(self.k_norm(self.k_proj(x).reshape(by_head)), cos, sin)
        values = mx.fast.rms_norm(self.v_proj(x).reshape(by_head), None, self.config.rms_norm_eps)
        queries, keys, values = (array.swapaxes(0, 1)[None] for array in (queries, keys, values))
        attended = mx.fast.scaled_dot_product_attention(queries, keys, values, scale=1.0)
        return self.o_proj(attended[0].swapaxes(0, 1).reshape(x.shape[0], -1))


def _rotate(x: mx.array, cos: mx.array, sin: mx.array) -> mx.array:
    """The first half of a head turns with the patch's column, the second with its row."""
    first, second = mx.split(x.reshape(*x.shape[:2], 2, -1), 2, axis=-1)
    turned = mx.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
    return turned.reshape(x.shape).astype(x.dtype)


class _Layer(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        size, inner, eps = config.hidden_size, config.intermediate_size, config.rms_norm_eps
        self.self_attn = _Attention(config)
        self.mlp = {
            "gate_proj": _Projection(size, inner),
            "up_proj": _Projection(size, inner),
            "down_proj": _Projection(inner, size),
        }
        self.input_layernorm = nn.RMSNorm(size, eps)
        self.post_attention_layernorm = nn.RMSNorm(size, eps)
        self.pre_feedforward_layernorm = nn.RMSNorm(size, eps)
        self.post_feedforward_layernorm = nn.RMSNorm(size, eps)

    def __call__(self, x: mx.array, cos: mx.array, sin: mx.array) -> mx.array:
        x = x + self.post_attention_layernorm(self.self_attn(self.input_layernorm(x), cos, sin))
        normed = self.pre_feedforward_layernorm(x)
        update = self.mlp["down_proj"](geglu(self.mlp["gate_proj"](normed), self.mlp["up_proj"](normed)))
        return x + self.post_feedforward_layernorm(update)


class _Tower(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.config = config
        self.patch_embedder = {
            "input_proj": nn.Linear(3 * config.patch_size**2, config.hidden_size, bias=False),
            "position_embedding_table": mx.ones((2, config.position_embedding_size, config.hidden_size)),
        }
        self.encoder = {"layers": [_Layer(config) for _ in range(config.num_hidden_layers)]}
        if config.standardize:
            self.std_bias = mx.zeros(config.hidden_size)
            self.std_scale = mx.ones(config.hidden_size)

    def __call__(self, patches: mx.array) -> mx.array:
        config = self.config
        rows, columns, _ = patches.shape
        table = self.patch_embedder["position_embedding_table"]
        x = project(self.patch_embedder["input_proj"], (2 * (patches - 0.5)).astype(table.dtype))
        x = (x + (table[0, None, :columns] + table[1, :rows, None])).reshape(rows * columns, -1)

        index = mx.arange(rows * columns)
        half = config.head_dim // 2
        frequencies = 1 / config.rope_theta ** (mx.arange(0, half, 2) / half)
        angles = mx.stack([index % columns, index // columns], axis=-1)[:, None, :, None] * frequencies
        cos, sin = mx.cos(angles), mx.sin(angles)
        for layer in self.encoder["layers"]:
            x = layer(x, cos, sin)

        # In float32: the bias cancels values that are too large for 16 bits to hold precisely.
        kernel = config.pooling_kernel_size
        cells = x.astype(mx.float32).reshape(rows // kernel, kernel, columns // kernel, kernel, -1)
        pooled = cells.mean(axis=(1, 3)).reshape(-1, config.hidden_size) * config.hidden_size**0.5
        return (pooled - self.std_bias) * self.std_scale if config.standardize else pooled


class Vision(nn.Module):
    def __init__(self, config: VisionConfig, text_hidden_size: int) -> None:
        super().__init__()
        projection = nn.Linear(config.hidden_size, text_hidden_size, bias=False)
        self.model: dict[str, Any] = {
            "encoder": {"vision_tower": _Tower(config), "embed_vision": {"embedding_projection": projection}}
        }

    def __call__(self, patches: mx.array) -> mx.array:
        """[rows, columns, pixels of a patch], from 0 to 1, to [soft tokens, text hidden]."""
        tower = self.model["encoder"]["vision_tower"]
        normed = mx.fast.rms_norm(tower(patches), None, tower.config.rms_norm_eps)
        dtype = tower.patch_embedder["position_embedding_table"].dtype
        return project(self.model["encoder"]["embed_vision"]["embedding_projection"], normed.astype(dtype))
