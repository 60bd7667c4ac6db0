"""The shared MLP and the routed experts."""

import math

import mlx.core as mx
import mlx.nn as nn

from ..config.model import TextConfig
from ..config.tuning import Variants
from ..device import fused
from .borrowed import SwitchLinear
from .products import matmul, project, project_by_expert


@fused
def geglu(gate: mx.array, up: mx.array) -> mx.array:
    """In float32 inside the kernel: the cube overflows float16 from 41 on."""
    x = gate.astype(mx.float32)
    gelu = 0.5 * x * (1 + mx.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return (gelu * up).astype(up.dtype)


class MLP(nn.Module):
    def __init__(self, config: TextConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def __call__(self, x: mx.array) -> mx.array:
        return project(self.down_proj, geglu(project(self.gate_proj, x), project(self.up_proj, x)))


class Router(nn.Module):
    def __init__(self, config: TextConfig) -> None:
        super().__init__()
        self.top_k = config.top_k_experts
        self.eps = config.rms_norm_eps
        self.proj = nn.Linear(config.hidden_size, config.num_experts, bias=False)
        self.scale = mx.ones(config.hidden_size)
        self.per_expert_scale = mx.ones(config.num_experts)

    def __call__(self, x: mx.array, variants: Variants) -> tuple[mx.array, mx.array]:
        """Each row's experts and their weights, both [rows, top_k]."""
        scores = project(self.proj, mx.fast.rms_norm(x, self.scale * x.shape[-1] ** -0.5, self.eps))
        chosen = mx.stop_gradient(mx.argpartition(-scores, self.top_k - 1, axis=-1)[:, : self.top_k])
        weights = mx.softmax(mx.take_along_axis(scores, chosen, axis=-1), axis=-1, precise=True)
        return chosen, weights * self.per_expert_scale[chosen]


class Experts(nn.Module):
    def __init__(self, config: TextConfig) -> None:
        super().__init__()
        hidden, inner = config.hidden_size, config.moe_intermediate_size
        self.gate_up_proj = SwitchLinear(hidden, 2 * inner, config.num_experts, bias=False)
        self.down_proj = SwitchLinear(inner, hidden, config.num_experts, bias=False)

    def __call__(self, x: mx.array, chosen: mx.array, weights: mx.array, variants: Variants) -> mx.array:
        """Two gathered products over all (row, expert) pairs, sorted by expert."""
        rows, top_k = chosen.shape
        order = mx.argsort(chosen.flatten())
        experts = chosen.flatten()[order]
        gate, up = mx.split(project_by_expert(self.gate_up_proj, x[order // top_k][:, None], experts), 2, axis=-1)
        outputs = project_by_expert(self.down_proj, geglu(gate, up), experts)
        by_row = outputs[mx.argsort(order)].reshape(rows, top_k, -1)
        return matmul(weights[:, None], by_row)[:, 0]
