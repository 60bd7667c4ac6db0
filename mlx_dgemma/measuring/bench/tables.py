"""Results as plain tables."""

from collections.abc import Sequence

from ...text.tables import layout, number
from ..shared.results import Run, describe

_FIGURES = {
    "prefill_tokens_per_second": "Prefill, tokens/s",
    "ms_per_step": "ms per step",
    "steps_per_canvas": "Steps per canvas",
    "tokens_per_second": "Tokens/s",
    "first_text_seconds": "First text, s",
}


def side_by_side(runs: Sequence[Run]) -> str:
    marks = [f"[{index}]" for index in range(1, len(runs) + 1)]
    rows = [
        ["", *(f"{mark} {run.setup.runner}" for mark, run in zip(marks, runs, strict=True))],
        ["", *(run.mode for run in runs)],
        *([label, *(number(getattr(run.figures, name)) for run in runs)] for name, label in _FIGURES.items()),
        ["Peak memory, GB", *(number(run.peak_memory_gb) for run in runs)],
    ]
    if parts := dict.fromkeys(part for run in runs for part in run.ms_per_step_by_part):
        rows.append(["A step by part, ms:", *[""] * len(runs)])
        rows += [[f"- {part}", *(number(run.ms_per_step_by_part.get(part)) for run in runs)] for part in parts]

    legends: dict[str, list[str]] = {}
    for mark, run in zip(marks, runs, strict=True):
        legends.setdefault(describe(run.setup, run.workload), []).append(mark)
    lines = [layout(rows), "", *(f"{' '.join(sharing)} {legend}" for legend, sharing in legends.items())]
    if parts:
        lines.append("Parts are timed apart, waiting for the device after each, so they add up to more than a step.")
    if any(run.mode == "fast" for run in runs):
        lines.append("fast changes the algorithm. To see what that costs: mlx-dgemma compare --fast")
    if len({run.workload for run in runs}) > 1:
        lines.append("These runs were given different work, so compare ms per step, and not tokens per second.")
    return "\n".join(lines)
