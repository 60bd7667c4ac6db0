"""ggml's blocks as MLX's affine form: 32 integer codes, each times a scale, plus a bias."""

from collections.abc import Callable
from typing import NamedTuple

import gguf
import numpy as np

from ..codes import pack
from ..quantization import Scheme

GROUP_SIZE = 32

Unpacked = tuple[np.ndarray, np.ndarray, np.ndarray]  # codes, scales and biases, in the order of the weights


class _BlockFormat(NamedTuple):
    bits: int
    unpack: Callable[[np.ndarray], Unpacked]


def scheme_of(kind: str) -> Scheme | None:
    """None where MLX cannot hold the codes, as with Q6_K's groups of 16."""
    return Scheme(GROUP_SIZE, _LAYOUTS[kind].bits, "affine") if kind in _LAYOUTS else None


def can_decode(kind: str) -> bool:
    try:
        decode(np.zeros((1, _block_bytes(kind)), np.uint8), kind)
    except NotImplementedError:
        return False
    return True


def decode(rows: np.ndarray, kind: str) -> np.ndarray:
    """[rows, bytes] to float32, by the `gguf` package."""
    with np.errstate(invalid="ignore", over="ignore"):  # the caller refuses what is not finite
        return gguf.dequantize(rows, gguf.GGMLQuantizationType[kind])


def repack(rows: np.ndarray, kind: str) -> dict[str, np.ndarray]:
    """[rows, bytes] to MLX's tensors. The scales and biases are float32, in which they are exact."""
    bits, unpack = _LAYOUTS[kind]
    codes, scales, biases = (each.reshape(len(rows), -1) for each in unpack(rows.reshape(-1, _block_bytes(kind))))
    return {"weight": pack(codes, bits), "scales": scales, "biases": biases}


def has_finite_scales(rows: np.ndarray, kind: str) -> bool:
    blocks = rows.reshape(-1, _block_bytes(kind))
    return all(np.isfinite(_half(blocks, start)).all() for start in SCALE_OFFSETS[kind])


def _block_bytes(kind: str) -> int:
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][1]


def _half(blocks: np.ndarray, start: int) -> np.ndarray:
    return blocks[:, start : start + 2].view(np.float16).astype(np.float32)


def _nibbles(data: np.ndarray) -> np.ndarray:
    """A run of bytes holds its first codes in the low nibbles, and as many more in the high ones."""
    return np.concatenate([data & 0x0F, data >> 4], axis=-1)


def _small_codes(blocks: np.ndarray, bits: int) -> np.ndarray:
    """A block of 32 ends with 16 bytes of nibbles. Before them come the fifth bits, if there are any."""
    codes = _nibbles(blocks[:, -16:])
    return codes if bits == 4 else codes | np.unpackbits(blocks[:, -20:-16], axis=-1, bitorder="little") << 4


def _centred(bits: int) -> _BlockFormat:
    """Q4_0, Q5_0 and Q8_0: zero is the middle code. Q8_0's are signed."""

    def unpack(blocks: np.ndarray) -> Unpacked:
        scales = _half(blocks, 0)
        return blocks[:, 2:] ^ 0x80 if bits == 8 else _small_codes(blocks, bits), scales, scales * -(1 << bits - 1)

    return _BlockFormat(bits, unpack)


def _with_minimum(bits: int) -> _BlockFormat:
    """Q4_1 and Q5_1."""
    return _BlockFormat(bits, lambda blocks: (_small_codes(blocks, bits), _half(blocks, 0), _half(blocks, 2)))


def _nested(bits: int) -> _BlockFormat:
    """Q4_K and Q5_K: eight groups, whose 6-bit scales and minima have a float16 scale each."""

    def unpack(blocks: np.ndarray) -> Unpacked:
        scales, minima = gguf.quants.Q4_K.get_scale_min(blocks[:, 4:16])
        codes = _nibbles(blocks[:, -128:].reshape(-1, 4, GROUP_SIZE)).reshape(-1, 8, GROUP_SIZE)
        if bits == 5:  # bit g of byte i belongs to code i of group g
            codes |= (blocks[:, None, 16:48] >> np.arange(8, dtype=np.uint8)[:, None] & 1) << 4
        return codes, _half(blocks, 0) * scales, -_half(blocks, 2) * minima

    return _BlockFormat(bits, unpack)


_LAYOUTS = {
    **{f"Q{bits}_0": _centred(bits) for bits in (4, 5, 8)},
    **{f"Q{bits}_1": _with_minimum(bits) for bits in (4, 5)},
    **{f"Q{bits}_K": _nested(bits) for bits in (4, 5)},
}
# Where a block's float16 scales lie. Those of rarer types are checked as they are decoded.
SCALE_OFFSETS = {kind: (0,) if kind.endswith("_0") else (0, 2) for kind in _LAYOUTS} | {"Q6_K": (208,)}
