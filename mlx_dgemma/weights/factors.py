"""An adapter's low-rank factors, whichever library wrote them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx

from ..config.model import ModelConfig
from .checkpoint import FLOAT_TYPES, Tensor
from .layout import plain_shapes

SHAPES_REMEDY = "Use the adapter with the model that it was trained on."


class Update(NamedTuple):
    """`scale * x @ a @ b` is added to a projection of `x`."""

    a: mx.array  # [in, rank]
    b: mx.array  # [rank, out]
    scale: float
    # Where the passes have an update each: so many of the ranks are the causal pass's, and the others the canvas's.
    causal_rank: int | None = None

    @staticmethod
    def for_each_pass(causal: "Update | None", canvas: "Update | None") -> "Update":
        given = causal or canvas
        assert given is not None
        if causal and canvas and causal.scale == canvas.scale and all(map(mx.array_equal, causal[:2], canvas[:2])):
            return given
        zero = Update(mx.zeros_like(given.a[:, :1]), mx.zeros_like(given.b[:1]), 1.0)
        both = causal or zero, canvas or zero
        a, b = mx.concatenate([each.a for each in both], axis=1), mx.concatenate([each.b * each.scale for each in both])
        return Update(a, b, 1.0, len(both[0].b))


def projection_sizes(config: ModelConfig) -> dict[str, tuple[int, int]]:
    """The (in, out) sizes of every projection but the experts, the vision tower's included."""
    return {
        name.removesuffix(".weight"): (shape[1], shape[0])
        for name, shape in sorted(plain_shapes(config).items())
        if len(shape) == 2 and not name.endswith(".embed_tokens.weight")
    }


def check_factor(tensor: Tensor, shape: tuple[int, int], rank: int) -> None:
    if tensor.shape != shape:
        raise ValueError(
            f"{tensor.stored_name} in {tensor.file} has the shape {tensor.shape}, and at rank {rank} this model needs "
            f"{shape}. {SHAPES_REMEDY}"
        )
    if tensor.dtype not in FLOAT_TYPES:
        raise ValueError(f"{tensor.stored_name} in {tensor.file} has the type {tensor.dtype}, not a floating one.")


def read_factors(file: Path, names: Sequence[str]) -> dict[str, mx.array]:
    """In float32, and evaluated."""
    if not names:
        raise ValueError(f"{file} holds no tensors for this model. Train the adapter again.")
    try:
        stored: Any = mx.load(str(file))
        mx.eval([stored[name] for name in names])  # a cast on the GPU must not wait for the disk
        factors = {name: stored[name].astype(mx.float32) for name in names}
        mx.eval(factors)
    except (RuntimeError, KeyError) as error:
        raise OSError(f"Cannot read {file} ({error}). Check that it is still there and whole.") from None
    if not mx.stack([mx.isfinite(factor).all() for factor in factors.values()]).all():
        raise ValueError(f"{file} holds NaN or infinite values. Train the adapter again.")
    return factors
