"""The model's matrix products, quantized or not. Only this module asks for the CPU shortcut."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

import mlx.core as mx
import mlx.nn as nn

from ..system import cpu
from ..system.device import fused

# Before its global scale, an NVFP4 weight is up to 6 * 448. A row of this absolute sum cannot overflow float16.
_SAFE_ROW_SUM = 16.0


def matmul(a: mx.array, b: mx.array) -> mx.array:
    return cpu.matmul(a, b) if cpu.takes_shortcut() else a @ b


class Adapted(nn.Module):
    """A projection with a low-rank update. The names and shapes are those of mlx-lm's `LoRALinear`."""

    def __init__(self, linear: nn.Module, lora_a: mx.array, lora_b: mx.array, scale: float) -> None:
        super().__init__()
        self.linear = linear
        self.lora_a = lora_a  # [in, rank]
        self.lora_b = lora_b  # [rank, out]
        self.scale = scale


def project(linear: nn.Module, x: mx.array) -> mx.array:
    if isinstance(linear, Adapted):
        update = ((x @ linear.lora_a) * linear.scale) @ linear.lora_b
        return project(linear.linear, x) + update.astype(x.dtype)
    product = partial(cpu.project, linear) if cpu.handles(linear, x.size // x.shape[-1]) else linear
    return _scaled(product, x, linear.global_scales) if "global_scales" in linear else product(x)


class Joined:
    """Projections of one input as one matrix. Each keeps its name and a view of its rows, so nothing is held twice."""

    def __init__(self, parts: Sequence[nn.Module], evaluate: bool) -> None:
        self.linear = copy.copy(parts[0])
        starts = list(accumulate(part.weight.shape[0] for part in parts[:-1]))
        for name in parts[0].parameters():
            self.linear[name] = mx.concatenate([part[name] for part in parts])
            for part, rows in zip(parts, mx.split(self.linear[name], starts), strict=True):
                part[name] = rows
        self._views = [part.get("weight") for part in parts]
        if evaluate:
            mx.eval([module.parameters() for module in (self.linear, *parts)])

    def stands_for(self, parts: Sequence[nn.Module]) -> bool:
        """Not once training or an adapter has replaced one of them."""
        return all(part.get("weight") is view for part, view in zip(parts, self._views, strict=True))


def join_products(module: nn.Module, evaluate: bool) -> None:
    """Join the projections that `module.joinable` names, where they are stored alike and have no adapter."""
    parts = [module[name] for name in module.joinable]
    formats = {(type(part), *(getattr(part, name, None) for name in ("bits", "group_size", "mode"))) for part in parts}
    if len(formats) == 1 and not any(isinstance(part, Adapted) or "global_scales" in part for part in parts):
        module.joined = Joined(parts, evaluate)


def project_jointly(module: nn.Module, x: mx.array) -> mx.array:
    """The outputs of the projections that `module.joinable` names, side by side."""
    parts = [module[name] for name in module.joinable]
    if (joined := getattr(module, "joined", None)) and joined.stands_for(parts):
        return project(joined.linear, x)
    module.joined = None  # which frees the old weights, if they were replaced
    return mx.concatenate([project(part, x) for part in parts], axis=-1)


def project_by_expert(experts: nn.Module, x: mx.array, indices: mx.array, *, is_sorted: bool = True) -> mx.array:
    """`x` is [..., 1, in]. With sorted indices, [pairs, 1, in] selects Metal's fast kernel."""

    def product(x: mx.array) -> mx.array:
        if cpu.handles_experts(experts, x, indices.size):
            return cpu.project(experts, x, indices, is_sorted)
        return experts(x, indices, sorted_indices=is_sorted)

    if "global_scales" in experts:
        return _scaled(product, x, experts.global_scales[indices][..., None, :])
    return product(x)


def _scaled(product: Callable[[mx.array], mx.array], x: mx.array, factors: mx.array) -> mx.array:
    """`product(x)`, of which each equal part of the outputs takes one of the [..., parts] `factors`.

    MLX's own global scale is for the GPU only, and cannot differ between gate and up.
    """
    if x.dtype == mx.float16:
        # A power of two adds no rounding. The small term covers rows of zeros, and what the sum lost to underflow.
        total = sum_last_axis(mx.abs(mx.stop_gradient(x)))[..., None] + 2**-10
        gain = 2 ** mx.floor(mx.log2(_SAFE_ROW_SUM / total))
        x, factors = _times(x, gain), factors / gain
    return _times(mx.unflatten(product(x), -1, (factors.shape[-1], -1)), factors[..., None]).flatten(-2)


@fused
def _times(x: mx.array, factor: mx.array) -> mx.array:
    return (x * factor).astype(x.dtype)


def project_to_vocabulary(embedding: nn.Module, x: mx.array) -> mx.array:
    return cpu.project(embedding, x) if cpu.handles(embedding, len(x)) else embedding.as_linear(x)


def mix_embeddings(embedding: nn.Module, weights: mx.array) -> mx.array:
    """[rows, vocab] weights to [rows, hidden] sums, without decoding a quantized table."""
    if cpu.takes_shortcut():
        return cpu.mix(embedding, weights)
    if "scales" not in embedding:
        return weights @ embedding.weight
    return mx.quantized_matmul(
        weights,
        embedding.weight,
        embedding.scales,
        embedding.get("biases"),
        transpose=False,
        group_size=embedding.group_size,
        bits=embedding.bits,
        mode=embedding.mode,
    )


def sum_last_axis(x: mx.array) -> mx.array:
    """A float32 sum of 16-bit values with no float32 copy of them: a product accumulates in float32, `sum` need not.

    The mean is what gets rounded to the type of `x`, so it cannot overflow.
    """
    size = x.shape[-1]
    shrink = 1 << (size - 1).bit_length()
    mean = matmul(x.reshape(-1, size), mx.full((size, 1), 1 / shrink, x.dtype))
    return mean.reshape(x.shape[:-1]).astype(mx.float32) * shrink
