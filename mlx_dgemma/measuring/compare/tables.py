"""A report as tables, for the terminal and for the page."""

from collections.abc import Sequence
from statistics import fmean

from ...config.checks import format_size
from ...text.tables import layout, number, one_line
from ..shared.results import describe
from .checks import CHECKS, STEP_CHECKS, fails, is_lower_bound, limit_of, sampler_findings, worst
from .metrics import FreeRun, StepMetrics
from .report import ModelReport, Report

Table = list[list[str]]
FAILS = "FAILS"
_COLUMNS = {
    "median_logit_difference": "Median logit diff.",
    "logit_difference": "Largest logit diff.",
    "kl": "KL",
    "top1_agreement": "Top-1",
    "accepted_overlap": "Accepted set",
    "conditioning_error": "Self-cond. error",
}


def describe_speed(report: Report) -> str:
    speed = report.reference_speed
    return f"{number(speed.ms_per_step)} ms per step, {number(speed.steps_per_canvas)} steps per canvas"


def verdict(model: ModelReport) -> str:
    return "agrees" if model.agrees else "differs"


def fidelity(report: Report) -> Table:
    """Means over all steps, for choosing a quantization. The checks use the worst step instead."""
    rows = [["Size against fidelity", "Weights", "Size", "Mean KL", "Mean top-1", "Mean accepted set"]]
    for model in report.models:
        setup, summary = model.setup, model.summary
        weights = setup.quantization.partition(" + ")[0] if setup.quantization else setup.dtype
        figures = [_format(name, getattr(summary, name)) for name in ("kl", "top1_agreement", "accepted_overlap")]
        rows.append([model.label, weights, format_size(model.weight_bytes), *figures])
    return rows


def check_results(model: ModelReport) -> Table:
    """The worst value of each check, beside its limit."""
    rows = [["Check", "Worst", "Limit", "Result"]]
    for each in model.checks:
        name = CHECKS[each.check].label
        figures = [_format(each.check, each.worst), _limit(each.check, model)]
        rows.append([name[0].upper() + name[1:], *figures, _result(each.failures, each.places)])
    steps = [step for steps in steps_by_number(model).values() for step in steps]
    rows.append(["The sampler", "", "", _result(sum(any(sampler_findings(step)) for step in steps), len(steps))])
    differs = any(finding.check == "configuration" for finding in model.findings)
    return [*rows, ["The configuration", "", "", FAILS if differs else "passes"]]


def steps_by_number(model: ModelReport) -> dict[int, list[StepMetrics]]:
    grouped: dict[int, list[StepMetrics]] = {}
    for step in (step for prompt in model.prompts for canvas in prompt.canvases for step in canvas.steps):
        grouped.setdefault(step.step, []).append(step)
    return grouped


def per_step(model: ModelReport) -> Table:
    """A row for each step number, with the worst value over the canvases."""
    rows = [([str(index), str(len(steps))], steps) for index, steps in steps_by_number(model).items()]
    return _steps_table(model, ["Step", "Canvases"], rows)


def every_step(model: ModelReport) -> Table:
    rows = [
        ([f"{prompt.name}, canvas {canvas.canvas}, step {step.step}"], [step])
        for prompt in model.prompts
        for canvas in prompt.canvases
        for step in canvas.steps
    ]
    counts = [["Accepted", "By the reference"]]
    if not model.is_fast:
        counts.append(["", ""])  # the row of limits
    counts += [[str(step.accepted), str(step.reference_accepted)] for _, (step,) in rows]
    return [row + more for row, more in zip(_steps_table(model, ["Step"], rows), counts, strict=True)]


def _steps_table(model: ModelReport, heads: list[str], rows: Sequence[tuple[list[str], list[StepMetrics]]]) -> Table:
    judged = not model.is_fast
    checks = [check for check in STEP_CHECKS if limit_of(check, model.thresholds) is not None]

    def cell(check: str, steps: Sequence[StepMetrics]) -> str:
        values = [value for step in steps if (value := getattr(step, check)) is not None]
        if not values:
            return "-"
        value = worst(check, values)
        figure = _format(check, value)
        return f"{FAILS} {figure}" if judged and fails(check, value, model.thresholds) else figure

    table = [[*heads, *(_COLUMNS[check] for check in checks)]]
    if judged:
        table[0].append("Sampler")
        table.append(["Limit", *[""] * len(heads[1:]), *(_limit(check, model) for check in checks), ""])
    for labels, steps in rows:
        row = [*labels, *(cell(check, steps) for check in checks)]
        if judged:
            row.append(FAILS if any(any(sampler_findings(step)) for step in steps) else "passes")
        table.append(row)
    return table


def free_runs(report: Report) -> Table:
    def row(label: str, runs: Sequence[FreeRun]) -> list[str]:
        same, similarity = sum(run.same for run in runs), fmean(run.similarity for run in runs)
        return [label, f"{same} of {len(runs)}", f"{similarity:.1%}", str(sum(run.steps for run in runs))]

    return [
        ["Running freely", "Same text", "Similarity", "Steps"],
        ["reference", "", "", str(sum(run.steps for run in report.reference_runs))],
        row("reference, another seed", [run.other_seed for run in report.reference_runs]),
        *(row(model.label, [prompt.free_run for prompt in model.prompts]) for model in report.models),
    ]


def as_text(report: Report) -> str:
    """The verdict comes last, so that it stays on the screen."""
    blocks = [f"Reference: {describe(report.reference, describe_speed(report))}"]
    for model in report.models:
        heading = one_line(f"Model: {model.label}") if model.is_fast else f"Model: {describe(model.setup)}"
        blocks.append(f"{heading}\n{layout(per_step(model))}")
    blocks += [layout(free_runs(report)), layout(fidelity(report)), "\n".join(report.notes)]
    for model in sorted(report.models, key=lambda model: not model.agrees):  # those that differ end beside the verdict
        if not model.is_fast:
            lines = [f"First layer that diverges: {model.summary.first_divergent_layer or 'none'}"]
            lines += [f"Differs at {finding}." for finding in model.findings]
            heading = one_line(f"{model.label} {verdict(model)}, by the limits for {model.thresholds_for}")
            blocks.append("\n".join([heading, layout(check_results(model)), *map(one_line, lines)]))
    return "\n\n".join([*blocks, f"{report.headline}. {report.caveat or ''}".strip()])


def _format(check: str, value: float) -> str:
    return f"{value:.1%}" if is_lower_bound(check) else number(value)


def _limit(check: str, model: ModelReport) -> str:
    limit = limit_of(check, model.thresholds)
    assert limit is not None
    return f">= {100 * limit:g}%" if is_lower_bound(check) else f"<= {limit:g}"


def _result(failures: int, places: int) -> str:
    return f"{FAILS} {failures} of {places}" if failures else "passes"
