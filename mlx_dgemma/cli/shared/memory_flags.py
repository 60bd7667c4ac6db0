"""--memory-gb and --resident-experts. A command does not receive them: whatever loads its model asks for them."""

import math
from collections.abc import Callable
from typing import Any

import click

MEMORY_FLAGS = ("memory_gb", "resident_experts")


def _keep(context: click.Context, option: click.Parameter, value: float | None) -> None:
    if value is not None and not math.isfinite(value):  # which a range lets through
        raise click.BadParameter(f"{value} is not a finite number.")
    context.meta[f"{__name__}.{option.name}"] = value


def memory_options(function: Callable[..., Any]) -> Callable[..., Any]:
    limit = click.option(
        "--memory-gb",
        type=click.FloatRange(0, min_open=True),
        metavar="FLOAT",
        expose_value=False,
        callback=_keep,
        help="The most that the model may take. [default: $MLX_DGEMMA_MEMORY_GB, or the GPU's memory limit]",
    )
    share = click.option(
        "--resident-experts",
        type=click.FloatRange(0, 1, min_open=True),
        metavar="SHARE",
        expose_value=False,
        callback=_keep,
        help="The share of experts to hold in memory, up to 1. The rest are read from disk. [default: all that fit]",
    )
    return limit(share(function))


def given_memory() -> dict[str, Any]:
    """As keywords of `load`."""
    meta = click.get_current_context().meta
    return {name: meta.get(f"{__name__}.{name}") for name in MEMORY_FLAGS}
