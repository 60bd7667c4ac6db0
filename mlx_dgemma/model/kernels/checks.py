"""Every kernel's check on this machine, for a report."""

import pkgutil
from importlib import import_module
from pathlib import Path

import mlx.core as mx

from .kernel import Kernel, are_on, runs_metal


def check_kernels(dtype: mx.Dtype) -> dict[str, str]:
    """By the kernel's name: "passed", "failed", or why it is off."""
    modules = (
        import_module(f".{each.name}", __package__) for each in pkgutil.iter_modules([str(Path(__file__).parent)])
    )
    kernels = {each.name: each for module in modules for each in vars(module).values() if isinstance(each, Kernel)}
    if not are_on():
        return dict.fromkeys(sorted(kernels), "turned off" if runs_metal() else "off, without Metal")
    return {name: "passed" if kernels[name].is_usable(dtype) else "failed" for name in sorted(kernels)}
