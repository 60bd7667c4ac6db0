"""Dequantizing a matrix, and packing integer codes as MLX does: one bit stream per row, lowest bit first."""

from collections.abc import Mapping

import mlx.core as mx
import numpy as np

from ..system import cpu
from .quantization import GLOBAL_SCALES, Scheme


def decode(parts: Mapping[str, mx.array], scheme: Scheme) -> mx.array:
    """To float32. `parts` are a module's tensors, keyed as in `Scheme.parts`."""
    weight, scales, biases = parts["weight"], parts["scales"], parts.get("biases")
    if biases is not None:
        scales, biases = scales.astype(mx.float32), biases.astype(mx.float32)
        if cpu.takes_shortcut():
            return cpu.dequantize_now(weight, scales, biases, scheme.bits)
    values = mx.dequantize(weight, scales, biases, scheme.group_size, scheme.bits, scheme.mlx_mode, dtype=mx.float32)
    if (factors := parts.get(GLOBAL_SCALES)) is None:
        return values
    return (values.reshape(*factors.shape, -1) * factors[..., None]).reshape(values.shape)


def pack(codes: np.ndarray, bits: int) -> np.ndarray:
    """[rows, width] uint8 codes to [rows, width * bits / 32] uint32. `np.packbits` takes several times as long."""
    words = np.ascontiguousarray(codes).view(np.uint64)
    for lane in (1, 2, 4):  # close the gap between each pair of neighbouring lanes
        low = np.uint64(cpu.low_lanes_mask(lane, bits))
        words = (words & low) | ((words & ~low) >> np.uint64(lane * (8 - bits)))
    return np.ascontiguousarray(words.view(np.uint8).reshape(-1, 8)[:, :bits]).reshape(len(codes), -1).view(np.uint32)
