"""How much of a Mac's memory its GPU may use, and how to get more."""

import math
import os

import mlx.core as mx

_GIB = 1 << 30
# By a Mac's memory in GB: two thirds of it in small Macs, and three quarters in large ones. For 32, the lowest
# figure that owners report.
WORKING_SETS = {
    **{memory: memory * _GIB * 2 // 3 for memory in (8, 16, 18, 24)},
    32: 21 * _GIB,
    **{memory: memory * _GIB * 3 // 4 for memory in (36, 48, 64, 96, 128, 192, 256, 512)},
}
_LEFT_FOR_MACOS = 4 * _GIB


def smallest_mac(needed: int) -> int | None:
    """In GB, with macOS's own limit on the GPU."""
    return next((memory for memory, working_set in WORKING_SETS.items() if needed <= working_set), None)


def raising_command(needed: int, memory: int) -> str | None:
    """What lets the GPU use `needed` of a Mac's `memory` bytes. None if macOS would have too little left."""
    limit = math.ceil(needed / _GIB) * _GIB
    return f"sudo sysctl iogpu.wired_limit_mb={limit >> 20}" if limit <= memory - _LEFT_FOR_MACOS else None


def advise_on_memory(needed: int, is_by_flag: bool = False) -> str:
    """How to raise the limit to `needed` bytes, for a refusal. `is_by_flag` says that --memory-gb has set it."""
    info = mx.device_info()
    unit = 10 ** max(0, len(str(needed)) - 3)
    gigabytes = f"{(needed // unit + 1) * unit / 1e9:g}"  # three digits, rounded up
    if is_by_flag:
        return f"If this machine can spare more, use --memory-gb {gigabytes}."
    if os.environ.get("MLX_DGEMMA_MEMORY_GB") or "max_recommended_working_set_size" not in info:
        return f"If this machine can spare more, set MLX_DGEMMA_MEMORY_GB={gigabytes}."
    if command := raising_command(needed, int(info.get("memory_size", 0))):
        return f"To let the GPU use more until the Mac restarts, run `{command}` and start again."
    return "Raising iogpu.wired_limit_mb that far would leave macOS too little."
