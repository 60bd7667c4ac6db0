"""What a conversion says of its result: sizes by part, the error that it added, and the Macs that it fits."""

import math
from collections.abc import Mapping

import mlx.core as mx

from ..config.checks import format_size
from ..config.model import ModelConfig
from ..model.memory import cache_bytes, in_flight_bytes, workspace_bytes
from ..system.macs import WORKING_SETS, raising_command, smallest_mac
from ..text.tables import layout
from .checkpoint import VISION_PREFIXES
from .plan import Plan

CONTEXT_TOKENS = 4096

_TOWER, _REST = "Vision tower", "Other"
_PARTS = {".experts.": "Experts", ".self_attn.": "Attention", ".mlp.": "Dense MLP", ".embed_tokens.": "Embedding"}


def text_bytes(plan: Plan) -> int:
    return sum(size for name, size in plan.sizes.items() if not name.startswith(VISION_PREFIXES))


def memory_needed(plan: Plan, config: ModelConfig) -> int:
    """To answer in text, at `CONTEXT_TOKENS` of context."""
    cache = cache_bytes(config.text, plan.dtype, CONTEXT_TOKENS)
    return text_bytes(plan) + cache + workspace_bytes(config.text, plan.dtype, config.sampler.canvas_length)


def describe_memory(plan: Plan, config: ModelConfig) -> list[str]:
    needed, tower = memory_needed(plan, config), sum(plan.sizes.values()) - text_bytes(plan)
    lines = [
        f"It needs {format_size(needed)} of memory at {CONTEXT_TOKENS // 1024}K of context, and {_describe_fit(needed)}"
    ]
    if tower:
        lines.append(f"With images it needs {format_size(needed + tower)}, and {_describe_fit(needed + tower)}")
    in_flight = format_size(in_flight_bytes(config.text, plan.dtype))
    lines.append("With less memory it reads some of its experts from disk, which is slower.")
    return [*lines, f"Where memory is free, work that is queued for the GPU takes up to {in_flight} more."]


def _describe_fit(needed: int) -> str:
    memory = smallest_mac(needed)
    fit = f"fits Macs with {memory} GB or more." if memory else "fits no Mac."
    for smaller, working_set in WORKING_SETS.items():
        if needed > working_set and (command := raising_command(needed, smaller << 30)):
            return f"{fit} One with {smaller} GB holds it after: {command}"
    return fit


def describe_use(plan: Plan, config: ModelConfig) -> list[str]:
    lines = describe_memory(plan, config)
    if plan.for_transformers:
        lines.append("transformers loads it with DiffusionGemmaForBlockDiffusion.from_pretrained.")
    elif config.vision is None:
        lines.append("It is text-only, like its source.")
    if plan.dtype == mx.float32 and any(scheme.mode == "affine" for scheme in plan.schemes.values()):
        lines.append("Its scales are float32. Run it with --dtype float32, or a GPU rounds them to 16 bits.")
    if any(scheme.has_global_scales for scheme in plan.schemes.values()):
        lines.append("Other MLX runners refuse it, for its global scales. For them, convert with -q --q-mode affine.")
    return lines


def describe_parts(plan: Plan, errors: Mapping[str, float] | None = None) -> str:
    """`errors` are by tensor. A dry run has none."""
    parts: dict[str, list[str]] = {part: [] for part in (*_PARTS.values(), _REST, _TOWER)}
    for name in plan.sizes:
        of_text = next((part for infix, part in _PARTS.items() if infix in name), _REST)
        parts[_TOWER if name.startswith(VISION_PREFIXES) else of_text].append(name)
    rows = [["", "Size", "Bits per weight"]]
    if errors is not None:
        rows[0].append("Largest error added")
    for part, names in (parts | {"All": list(plan.sizes)}).items():
        if names:
            size, weights = sum(plan.sizes[name] for name in names), sum(math.prod(plan.shapes[name]) for name in names)
            error = [] if errors is None else [_percent(max(errors[name] for name in names))]
            rows.append([part, format_size(size), f"{8 * size / weights:.2f}", *error])
    return layout(rows)


def describe_error(errors: Mapping[str, float]) -> str:
    worst = max(errors, key=errors.__getitem__)
    if not errors[worst]:
        return "It added no error: every weight is as it was in the source."
    return f"The largest relative error that it added is {_percent(errors[worst])}, in {worst}."


def _percent(error: float) -> str:
    if 0 < error < 1e-5:
        return "under 0.001%"
    return f"{100 * error:.2g}%" if 0 < error < 0.1 else f"{error:.0%}"
