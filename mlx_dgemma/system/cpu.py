"""Everything particular to MLX's CPU backend on Linux.

There, quantized and 16-bit products are scalar loops. The shortcut runs them in float32 through OpenBLAS instead.
`MLX_DGEMMA_CPU_SHORTCUT=0` turns it off, which leaves the very operations that Metal runs.

MLX is imported inside the functions because OpenBLAS has to be loaded before it.
"""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import mlx.core as mx

# A matrix is decoded this many elements at a time, so that the shortcut adds little to the peak memory.
SLAB_ELEMENTS = 1 << 25
# Decoding a matrix takes as long as MLX's own quantized product does for this many rows.
_ROWS_WORTH_DECODING = 4
# So few rows, as in one token's attention, go one at a time: together they wake OpenBLAS's threads, which then spin.
_ROWS_WITHOUT_THREADS = 8

_openblas_problem: str | None = "OpenBLAS is only used on Linux"


def preload_openblas() -> None:
    """Put OpenBLAS's symbols ahead of the reference BLAS in MLX's Linux wheel."""
    global _openblas_problem
    if sys.platform != "linux":
        return
    if "mlx.core" in sys.modules:
        _openblas_problem = "mlx was imported before mlx_dgemma, too early for OpenBLAS; import mlx_dgemma first"
        return
    try:
        ctypes.CDLL("libopenblas.so.0", ctypes.RTLD_GLOBAL)
        _openblas_problem = None
    except OSError:
        _openblas_problem = "OpenBLAS is not installed (Debian and Ubuntu: apt install libopenblas0-pthread)"


def is_in_use() -> bool:
    import mlx.core as mx

    return mx.default_device().type == mx.DeviceType.cpu


def slowness_notice() -> str | None:
    if sys.platform == "linux" and _openblas_problem and is_in_use():
        return f"Running on the CPU with slow matrix products: {_openblas_problem}."
    return None


def takes_shortcut() -> bool:
    """On where OpenBLAS is loaded, unless the environment says otherwise."""
    return is_in_use() and os.environ.get("MLX_DGEMMA_CPU_SHORTCUT", "0" if _openblas_problem else "1") != "0"


def handles(layer: Any, rows: float) -> bool:
    """Whether to take the shortcut for a product with so many rows to a matrix."""
    return takes_shortcut() and ("scales" not in layer or rows >= _ROWS_WORTH_DECODING)


def handles_experts(layer: Any, x: mx.array, pairs: int) -> bool:
    """Without the shortcut too, 16-bit experts need a cast: the CPU's `gather_mm` takes float32 only."""
    return handles(layer, pairs / len(layer.weight)) or (is_in_use() and "scales" not in layer and x.dtype.size == 2)


def matmul(a: mx.array, b: mx.array) -> mx.array:
    if a.ndim > 2 and 1 < a.shape[-2] <= _ROWS_WITHOUT_THREADS:
        return matmul(a[..., None, :], b[..., None, :, :]).squeeze(-2)
    return (_float32(a) @ _float32(b)).astype(a.dtype)


def project(layer: Any, x: mx.array, experts: mx.array | None = None, is_sorted: bool = False) -> mx.array:
    """`x @ weight.T`, with each row's own expert if `experts` is given."""
    import mlx.core as mx

    if experts is not None and "scales" not in layer and x.dtype.size == 2 and experts.size < len(layer.weight):
        return matmul(x, layer.weight[experts].swapaxes(-1, -2))  # so that no unused expert is cast
    wide = _float32(x)
    parts: list[mx.array] = []
    for rows in _slabs(layer):
        weight = _decode(layer, rows, after=parts[-1] if parts else x).swapaxes(-1, -2)
        if experts is None:
            parts.append((wide @ weight).astype(x.dtype))
        else:
            parts.append(mx.gather_mm(wide, weight, rhs_indices=experts, sorted_indices=is_sorted).astype(x.dtype))
    return mx.concatenate(parts, axis=-1)


def mix(layer: Any, weights: mx.array) -> mx.array:
    """`weights @ weight`."""
    total = None
    for rows in _slabs(layer):
        part = _float32(weights[:, rows]) @ _decode(layer, rows, after=weights if total is None else total)
        total = part if total is None else total + part
    assert total is not None
    return total.astype(weights.dtype)


def dequantize_now(weight: mx.array, scales: mx.array, biases: mx.array, bits: int) -> mx.array:
    """Affine codes through numpy, which is not lazy, but several times quicker than MLX's own loop."""
    import mlx.core as mx
    import numpy as np

    # Each run of `bits` bytes holds eight codes. They are spread over a word, halving the lanes three times.
    padded = np.zeros((weight.nbytes // bits, 8), np.uint8)
    padded[:, :bits] = np.ascontiguousarray(weight).view(np.uint8).reshape(-1, bits)
    words = padded.view(np.uint64)
    for lane in (4, 2, 1):
        low = np.uint64(low_lanes_mask(lane, bits))
        words = (words & low) | ((words & ~low) << np.uint64(lane * (8 - bits)))
    codes = mx.array(words.view(np.uint8).reshape(*scales.shape, -1))
    return (codes * scales[..., None] + biases[..., None]).flatten(-2)


def low_lanes_mask(lane: int, bits: int) -> int:
    """In a 64-bit word, the codes in the lower of each two lanes of `lane` bytes."""
    return sum((1 << lane * bits) - 1 << start for start in range(0, 64, 16 * lane))


def _float32(x: mx.array) -> mx.array:
    import mlx.core as mx

    return x.astype(mx.float32)


def _slabs(layer: Any) -> Iterator[slice]:
    rows = layer.weight.shape[-2]
    elements = layer.scales.size * layer.group_size if "scales" in layer else layer.weight.size
    step = max(1, rows * SLAB_ELEMENTS // elements)
    return (slice(start, start + step) for start in range(0, rows, step))


def _decode(layer: Any, rows: slice, after: mx.array) -> mx.array:
    import mlx.core as mx

    # Without the dependency, MLX is free to decode every layer before it multiplies by the first.
    names = [name for name in ("weight", "scales", "biases") if layer.get(name) is not None]
    held = mx.depends([layer[name] for name in names], [mx.stop_gradient(after)])
    weight, *grid = (array[..., rows, :] for array in held)
    if not grid:
        return _float32(weight)
    scales, biases = map(_float32, grid) if layer.mode == "affine" else (grid[0], None)
    return mx.dequantize(weight, scales, biases, layer.group_size, layer.bits, layer.mode, dtype=mx.float32)
