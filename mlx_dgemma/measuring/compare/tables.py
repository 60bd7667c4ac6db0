"""A report as tables, for the terminal and for the page."""

from collections.abc import Sequence
from dataclasses import asdict
from statistics import fmean

from ...config.checks import format_size
from ...text.tables import layout, number, one_line, pairs
from ..shared.results import describe
from .metrics import StepFigures
from .report import FreeRun, ModelReport, Report

Table = list[list[str]]
_FIGURES = ("Largest logit diff.", "KL", "Top-1", "Accepted set")


def describe_speed(report: Report) -> str:
    speed = report.reference_speed
    return f"{number(speed.ms_per_step)} ms per step, {number(speed.steps_per_canvas)} steps per canvas"


def describe_thresholds(model: ModelReport) -> str:
    limits = {
        name.replace("_", " "): f"{value:g}" for name, value in asdict(model.thresholds).items() if value is not None
    }
    return f"Thresholds for {model.thresholds_for}: {pairs(limits)}"


def verdict(model: ModelReport) -> str:
    return "not judged" if model.mode == "fast" else "agrees" if model.agrees else "differs"


def fidelity(report: Report) -> Table:
    rows = [["Model", "Weights", "Size", *_FIGURES, "Verdict"]]
    for model in report.models:
        setup, summary = model.setup, model.summary
        weights = setup.quantization.partition(" + ")[0] if setup.quantization else setup.dtype
        figures = _cells(summary.logit_difference, summary.kl, summary.top1_agreement, summary.accepted_overlap)
        rows.append([model.label, weights, format_size(model.weight_bytes), *figures, verdict(model)])
    return rows


def steps_by_number(model: ModelReport) -> dict[int, list[StepFigures]]:
    grouped: dict[int, list[StepFigures]] = {}
    for step in (step for prompt in model.prompts for canvas in prompt.canvases for step in canvas.steps):
        grouped.setdefault(step.step, []).append(step)
    return grouped


def per_step(model: ModelReport) -> Table:
    """Over the canvases that have such a step: the largest logit difference, and the means of the rest."""
    rows = [["Step", "Canvases", *_FIGURES]]
    for index, steps in steps_by_number(model).items():
        means = (fmean(getattr(step, name) for step in steps) for name in ("kl", "top1_agreement", "accepted_overlap"))
        rows.append([str(index), str(len(steps)), *_cells(max(step.logit_difference for step in steps), *means)])
    return rows


def every_step(model: ModelReport) -> Table:
    rows = [["Prompt", "Canvas", "Step", *_FIGURES, "Accepted", "By the reference"]]
    for prompt in model.prompts:
        for canvas in prompt.canvases:
            for step in canvas.steps:
                figures = _cells(step.logit_difference, step.kl, step.top1_agreement, step.accepted_overlap)
                counts = [str(step.accepted), str(step.reference_accepted)]
                rows.append([prompt.name, str(canvas.canvas), str(step.step), *figures, *counts])
    return rows


def free_runs(report: Report) -> Table:
    def row(label: str, runs: Sequence[FreeRun]) -> list[str]:
        same, alike = sum(run.same for run in runs), fmean(run.similarity for run in runs)
        return [label, f"{same} of {len(runs)}", f"{alike:.1%}", str(sum(run.steps for run in runs))]

    return [
        ["Running freely", "Same text", "Similarity", "Steps"],
        ["reference", "", "", str(sum(run.steps for run in report.reference_runs))],
        row("reference, another seed", [run.other_seed for run in report.reference_runs]),
        *(row(model.label, [prompt.free_run for prompt in model.prompts]) for model in report.models),
    ]


def as_text(report: Report) -> str:
    blocks = [f"Reference: {describe(report.reference, describe_speed(report))}"]
    for model in report.models:
        heading = one_line(f"Model: {model.label}") if model.mode == "fast" else f"Model: {describe(model.setup)}"
        lines = [heading, layout(per_step(model))]
        if model.mode != "fast":
            lines.append(describe_thresholds(model))
            lines.append(one_line(f"First layer that diverges: {model.summary.first_divergent_layer or 'none'}"))
            lines += [one_line(f"Differs at {finding}.") for finding in model.findings]
        blocks.append("\n".join(lines))
    return "\n\n".join([*blocks, layout(free_runs(report)), layout(fidelity(report)), "\n".join(report.notes)])


def _cells(logit_difference: float, kl: float, top1: float, accepted: float) -> list[str]:
    return [number(logit_difference), number(kl), f"{top1:.1%}", f"{accepted:.1%}"]
