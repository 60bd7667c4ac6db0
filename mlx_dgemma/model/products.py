"""The model's matrix products, quantized or not. Only this module asks for the CPU shortcut."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ..system import cpu
from ..system.device import fused

# Before its global scale, an NVFP4 weight is up to 6 * 448. A row of this absolute sum cannot overflow float16.
_SAFE_ROW_SUM = 16.0

# Whether rows are causal, as `Layout.is_causal` has it; None outside the layers. An adapter may differ by it.
RowKinds = bool | mx.array | None


def matmul(a: mx.array, b: mx.array) -> mx.array:
    return cpu.matmul(a, b) if cpu.takes_shortcut() else a @ b


class Adapted(nn.Module):
    """A projection with a low-rank update. The names and shapes are those of mlx-lm's `LoRALinear`.

    With a `causal_rank`, so many first ranks update causal rows alone, and the others a canvas's rows alone.
    """

    def __init__(
        self, linear: nn.Module, lora_a: mx.array, lora_b: mx.array, scale: float, causal_rank: int | None = None
    ) -> None:
        super().__init__()
        self.linear = linear
        self.lora_a = lora_a  # [in, rank]
        self.lora_b = lora_b  # [rank, out]
        self.scale = scale
        self.causal_rank = causal_rank

    def update_of(self, x: mx.array, is_causal: RowKinds) -> mx.array:
        by_rank = (x @ self.lora_a) * self.scale
        if self.causal_rank is not None:
            assert is_causal is not None
            is_for_causal_rows = mx.array([rank < self.causal_rank for rank in range(len(self.lora_b))])
            by_rank = mx.where(is_for_causal_rows == is_causal, by_rank, 0)
        return (by_rank @ self.lora_b).astype(x.dtype)


def project(linear: nn.Module, x: mx.array, is_causal: RowKinds = None) -> mx.array:
    if isinstance(linear, Adapted):
        return project(linear.linear, x) + linear.update_of(x, is_causal)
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


def current_join(module: nn.Module) -> Joined | None:
    joined = vars(module).get("joined")
    return joined if joined and joined.stands_for([module[name] for name in module.joinable]) else None


def project_jointly(module: nn.Module, x: mx.array, is_causal: RowKinds = None) -> mx.array:
    """The outputs of the projections that `module.joinable` names, side by side."""
    if joined := current_join(module):
        return project(joined.linear, x)
    module.joined = None  # which frees the old weights, if they were replaced
    return mx.concatenate([project(module[name], x, is_causal) for name in module.joinable], axis=-1)


def project_by_expert(experts: nn.Module, x: mx.array, indices: mx.array, *, is_sorted: bool = True) -> mx.array:
    """`x` is [..., 1, in]. With sorted indices, [pairs, 1, in] selects Metal's fast kernel."""

    def product(x: mx.array) -> mx.array:
        if cpu.handles_experts(experts, x, indices.size):
            return cpu.project(experts, x, indices, is_sorted)
        if is_sorted or "scales" not in experts:
            return experts(x, indices, sorted_indices=is_sorted)
        # MLX would launch a kernel to number the rows of `x`.
        rows = np.arange(x.size // x.shape[-1], dtype=np.uint32).reshape(x.shape[:-2])
        pairs = mx.array(np.broadcast_to(rows, indices.shape)), indices
        stored_as = {"group_size": experts.group_size, "bits": experts.bits, "mode": experts.mode}
        return mx.gather_qmm(x, experts.weight, experts.scales, experts.get("biases"), *pairs, **stored_as)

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
