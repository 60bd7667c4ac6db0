"""The device that the reference runs on."""

import os
import re
import resource
import sys

import torch

from ...config.checks import format_size
from ..shared.system import processor_name


def choose_device(name: str | None) -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name is None:
        return torch.device(next(kind for kind, present in available.items() if present))
    if not re.fullmatch(r"cuda(:(0|[1-9][0-9]?))?|mps|cpu", name.lower()):
        raise ValueError(f"--device must be cuda, cuda:N, mps or cpu, not {name!r}.")
    device = torch.device(name.lower())
    if not available[device.type] or (device.index and device.index >= torch.cuda.device_count()):
        raise ValueError(f"torch {torch.__version__} finds no {name} device here. Leave --device out, or use cpu.")
    return device


def choose_dtype(name: str | None, device: torch.device) -> str:
    return name or ("float32" if device.type == "cpu" else "bfloat16")


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{processor_name()} ({device.type.upper()})"


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def require_memory(size: int, dtype: str, device: torch.device) -> None:
    if device.type == "cuda":
        capacity = torch.cuda.get_device_properties(device).total_memory
    elif device.type == "mps":
        capacity = torch.mps.recommended_max_memory()
    else:
        capacity = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if size > capacity:
        remedy = "Use --dtype bfloat16, or run" if dtype == "float32" and size / 2 < capacity else "Run"
        raise ValueError(
            f"In {dtype} the reference takes {format_size(size)}, and the {device.type} device has "
            f"{format_size(capacity)}. {remedy} it on a larger machine and bring the trace or the result here."
        )


def reset_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)


def peak_memory(device: torch.device) -> int:
    """In bytes. MPS reports no peak, so its pool, which never shrinks, stands in. On the CPU it is the peak RSS."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def release_memory(device: torch.device) -> None:
    if device.type != "cpu":
        getattr(torch, device.type).empty_cache()
