"""The shared MLP and the routed experts."""

import math

import mlx.core as mx
import mlx.nn as nn

from ..config.model import TextConfig
from ..config.tuning import Variants
from ..system.device import fused
from .borrowed import SwitchLinear
from .kernels.experts import choose_experts, combine_pairs, sort_pairs
from .products import RowKinds, project, project_by_expert, project_jointly

# Metal's tiled kernel for sorted pairs starts at this many an expert. Below it, sorting gains nothing.
_MIN_SORTED_PAIRS = 4
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)


@fused
def geglu(gate: mx.array, up: mx.array) -> mx.array:
    """The tanh form of GELU, written with a sigmoid and in this order so that it is one kernel.

    In float32 inside the kernel: the cube overflows float16 from 41 on.
    """
    x = gate.astype(mx.float32)
    return ((x * up) * mx.sigmoid(x * (_GELU_SLOPE + _GELU_SLOPE * 0.044715 * mx.square(x)))).astype(up.dtype)


class MLP(nn.Module):
    joinable = ("gate_proj", "up_proj")

    def __init__(self, config: TextConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def __call__(self, x: mx.array, is_causal: RowKinds = None) -> mx.array:
        gate, up = mx.split(project_jointly(self, x, is_causal), 2, axis=-1)
        return project(self.down_proj, geglu(gate, up), is_causal)


class Router(nn.Module):
    def __init__(self, config: TextConfig) -> None:
        super().__init__()
        self.top_k = config.top_k_experts
        self.proj = nn.Linear(config.hidden_size, config.num_experts, bias=False)
        self.scale = mx.ones(config.hidden_size)
        self.per_expert_scale = mx.ones(config.num_experts)

    def __call__(self, x: mx.array, variants: Variants, is_causal: RowKinds = None) -> tuple[mx.array, mx.array]:
        """Each row's experts and their weights, both [rows, top_k]. The layer has normed `x` with `scale`."""
        scores = project(self.proj, x, is_causal)
        return choose_experts(variants.routing_kernel, scores, self.per_expert_scale, self.top_k)


class Experts(nn.Module):
    reads_from_disk = False  # a stand-in that does evaluates the routing, so no compiled function may call it

    def __init__(self, config: TextConfig) -> None:
        super().__init__()
        hidden, inner = config.hidden_size, config.moe_intermediate_size
        self.count = config.num_experts
        self.gate_up_proj = SwitchLinear(hidden, 2 * inner, config.num_experts, bias=False)
        self.down_proj = SwitchLinear(inner, hidden, config.num_experts, bias=False)

    def __call__(self, x: mx.array, chosen: mx.array, weights: mx.array, variants: Variants) -> mx.array:
        """Two gathered products over all (row, expert) pairs."""
        if chosen.size < _MIN_SORTED_PAIRS * self.count:
            results = self.project(mx.expand_dims(x, (1, 2)), chosen, is_sorted=False).squeeze(-2)
            return (weights[:, None] @ results).squeeze(1)
        copies, experts, places = sort_pairs(variants.routing_kernel, x, chosen)
        results = self.project(copies, experts, is_sorted=True).squeeze(-2)
        return combine_pairs(variants.combining_kernel, results, places, weights)

    def project(self, x: mx.array, experts: mx.array, *, is_sorted: bool) -> mx.array:
        gate, up = mx.split(project_by_expert(self.gate_up_proj, x, experts, is_sorted=is_sorted), 2, axis=-1)
        return project_by_expert(self.down_proj, geglu(gate, up), experts, is_sorted=is_sorted)
