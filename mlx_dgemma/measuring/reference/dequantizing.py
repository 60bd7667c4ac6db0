"""MLX's quantized formats, decoded without MLX."""

import torch

from ...weights.quantization import Scheme

# Decoding takes several times a slab's size in temporaries.
_SLAB_ELEMENTS = 1 << 24
_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def dequantize_into(
    target: torch.Tensor,
    packed: torch.Tensor,
    scales: torch.Tensor,
    biases: torch.Tensor | None,
    scheme: Scheme,
    global_scales: torch.Tensor | None = None,
) -> None:
    """Computed in float32 on the target's device, and rounded once to its type."""
    rows, stream = target.flatten(0, -2), packed.view(torch.uint8).flatten(0, -2)
    step = max(1, _SLAB_ELEMENTS // rows.shape[1])
    for slab in (slice(start, start + step) for start in range(0, len(rows), step)):
        codes = _unpack(stream[slab].to(target.device), scheme.bits).unflatten(-1, (-1, scheme.group_size))
        scale = scales.flatten(0, -2)[slab, :, None]
        if biases is not None:
            bias = biases.flatten(0, -2)[slab, :, None]
            values = codes * scale.float().to(target.device) + bias.float().to(target.device)
        else:
            code_format = "e2m1" if scheme.bits == 4 else "e4m3"
            scale_format = "e4m3" if scheme.mlx_mode == "nvfp4" else "e8m0"
            values = _decode(codes, code_format) * _decode(scale.to(target.device), scale_format)
        if global_scales is not None:
            by_row = global_scales.flatten().repeat_interleave(len(rows) // global_scales.numel())
            values = values * by_row[slab, None, None].to(target.device)
        rows[slab] = values.flatten(-2)


def _unpack(stream: torch.Tensor, bits: int) -> torch.Tensor:
    """A row is one run of codes, lowest bit first. A code may lie across two bytes."""
    starts = torch.arange(0, stream.shape[1] * 8, bits, device=stream.device)
    wide = torch.nn.functional.pad(stream.int(), (0, 1))
    byte_pairs = wide[:, :-1] | (wide[:, 1:] << 8)
    return (byte_pairs[:, starts // 8] >> (starts % 8).int()) & ((1 << bits) - 1)


def _decode(codes: torch.Tensor, float_format: str) -> torch.Tensor:
    if float_format == "e2m1":
        table = torch.tensor([*_FP4_MAGNITUDES, *(-value for value in _FP4_MAGNITUDES)])
    elif float_format == "e4m3":
        table = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    else:
        table = 2.0 ** torch.arange(-127.0, 129.0)
    return table.to(codes.device)[codes.int()]
