"""What depends on the machine: the floating-point type, the memory at hand, and kernel fusion."""

import functools
import math
import os
import re
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import mlx.core as mx

from ..config.checks import DTYPE_NAMES, require_choice
from . import cpu

# Room for one step's temporaries, so that steps reuse buffers. MLX's own limit is 95% of the memory.
BUFFER_CACHE_BYTES = 1 << 30

P = ParamSpec("P")
R = TypeVar("R")


def chip_name() -> str:
    return str(mx.device_info().get("device_name", "unknown"))


def choose_dtype(name: str | None) -> mx.Dtype:
    if name is not None:
        return getattr(mx, require_choice("dtype", name, DTYPE_NAMES))
    if cpu.is_in_use():
        return mx.float32
    # M1 and M2 emulate bfloat16.
    return mx.float16 if re.match(r"Apple M[12]\b", chip_name()) else mx.bfloat16


def dtype_name(dtype: mx.Dtype) -> str:
    return str(dtype).removeprefix("mlx.core.")


def memory_budget() -> int:
    """The bytes that a model may use."""
    if override := os.environ.get("MLX_DGEMMA_MEMORY_GB"):
        try:
            gigabytes = float(override)
        except ValueError:
            gigabytes = math.nan
        if not 0 < gigabytes < math.inf:
            raise ValueError(f"MLX_DGEMMA_MEMORY_GB must be a positive number such as 24, not {override!r}.")
        return int(gigabytes * 1e9)
    return machine_budget()


def machine_budget() -> int:
    """For all processes together: the GPU's working set, or else the machine's memory."""
    info = mx.device_info()
    reported = info.get("max_recommended_working_set_size") or info.get("total_memory")
    return int(reported or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))


@functools.cache
def configure_memory(limit: int | None = None, buffer_cache_bytes: int = BUFFER_CACHE_BYTES) -> None:
    """For the whole process. `wiring.py` has the wired limit."""
    earlier_limit = mx.set_cache_limit(buffer_cache_bytes)
    if earlier_limit < buffer_cache_bytes:
        mx.set_cache_limit(earlier_limit)
    working_set = mx.device_info().get("max_recommended_working_set_size")
    if working_set:
        # Past it, MLX waits for the command buffers in flight, which keep their inputs.
        mx.set_memory_limit(limit or memory_budget())


def fuses_kernels() -> bool:
    """On the CPU, `mx.compile` runs a C++ compiler for a second or two per kernel."""
    return not cpu.is_in_use()


def fused(function: Callable[P, R]) -> Callable[P, R]:
    """Run an element-wise chain with one result as one kernel on the GPU, traced once for all shapes.

    MLX ends a kernel at depth 11, and at a value that is used twice. Here each binary operation counts two.
    """
    return _compiled_on_gpu(function, mx.compile(function, shapeless=True))


def fused_by_shape(function: Callable[P, R]) -> Callable[P, R]:
    """For a chain too deep for `fused`. It is traced again for every new shape, so those must be few."""
    return _compiled_on_gpu(function, mx.compile(function))


def _compiled_on_gpu(function: Callable[P, R], compiled: Callable[P, R]) -> Callable[P, R]:
    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        return (compiled if fuses_kernels() else function)(*args, **kwargs)

    return call
