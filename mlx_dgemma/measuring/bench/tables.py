"""Results as plain tables."""

from collections.abc import Callable, Sequence

from ...text.tables import layout, number
from ..shared.modes import label_of
from ..shared.results import BenchAnswer, BenchRun, ExpertReads, describe, summarize

_FIGURES = {
    "prefill_tokens_per_second": "Prefill, tokens/s",
    "ms_per_step": "ms per step",
    "steps_per_canvas": "Steps per canvas",
    "tokens_per_second": "Tokens/s",
    "first_text_seconds": "First text, s",
}
_READS: dict[str, Callable[[ExpertReads], str]] = {
    "- hits": lambda reads: f"{reads.hit_rate:.0%}",
    "- MB for a token": lambda reads: number(reads.mb_per_token),
    "- waiting": lambda reads: f"{number(reads.waiting_seconds)} s, {reads.waiting_share:.0%}",
}


def side_by_side(runs: Sequence[BenchRun]) -> str:
    marks = [f"[{index}]" for index in range(1, len(runs) + 1)]
    rows = [
        ["", *(f"{mark} {run.setup.runner}" for mark, run in zip(marks, runs, strict=True))],
        ["", *(label_of(run.mode) for run in runs)],
        *([label, *(number(getattr(run.figures, name)) for run in runs)] for name, label in _FIGURES.items()),
        ["Passes", *(str(sum(reply.passes for reply in run.replies)) for run in runs)],
        ["Peak memory, GB", *(number(run.peak_memory_gb) for run in runs)],
    ]
    if any(run.reads for run in runs):
        rows.append(["Experts from disk:", *[""] * len(runs)])
        rows += [[label, *(cell(run.reads) if run.reads else "-" for run in runs)] for label, cell in _READS.items()]
    if parts := dict.fromkeys(part for run in runs for part in run.ms_per_step_by_part):
        rows.append(["A step by part, ms:", *[""] * len(runs)])
        rows += [[f"- {part}", *(number(run.ms_per_step_by_part.get(part)) for run in runs)] for part in parts]
    rows += _answer_rows([run.answers or [] for run in runs])

    legends: dict[str, list[str]] = {}
    for mark, run in zip(marks, runs, strict=True):
        legends.setdefault(describe(run.setup, run.workload), []).append(mark)
    lines = [layout(rows), "", *(f"{' '.join(run_marks)} {legend}" for legend, run_marks in legends.items())]
    if parts:
        lines.append("Parts are timed apart, waiting for the device after each, so they add up to more than a step.")
    if any(run.mode == "fast" for run in runs):
        lines.append("fast changes the algorithm. To see what that costs: mlx-dgemma compare --fast")
    if any(run.answers for run in runs):
        lines.append("So few questions show a way of decoding that is broken, and not a small loss of quality.")
    if len({run.workload for run in runs}) > 1:
        lines.append("These runs were given different work, so compare ms per step, and not tokens per second.")
    return "\n".join(lines)


def _answer_rows(by_run: Sequence[Sequence[BenchAnswer]]) -> list[list[str]]:
    def row(label: str, cell: Callable[[list[BenchAnswer]], str], kind: str | None = None) -> list[str]:
        chosen = [[each for each in answers if kind in (None, each.measurement.name)] for answers in by_run]
        return [label, *(cell(answers) if answers else "-" for answers in chosen)]

    def figure(name: str) -> Callable[[list[BenchAnswer]], str]:
        return lambda answers: number(getattr(summarize([each.measurement for each in answers]), name))

    def right(answers: list[BenchAnswer]) -> str:
        return f"{sum(each.right for each in answers)} of {len(answers)}"

    def right_and_seconds(answers: list[BenchAnswer]) -> str:
        seconds = sum(each.measurement.prefill_seconds + each.measurement.generation_seconds for each in answers)
        return f"{right(answers)}, {number(seconds)} s"

    kinds = dict.fromkeys(each.measurement.name for answers in by_run for each in answers)
    rows = [
        ["Checked questions:", *[""] * len(by_run)],
        row("- first text, s", figure("first_text_seconds")),
        row("- tokens/s", figure("tokens_per_second")),
        row("- passes", lambda answers: str(sum(each.measurement.passes for each in answers))),
        row("- right answers", right),
        *(row(f"-- {kind}", right_and_seconds, kind) for kind in kinds),
    ]
    return rows if kinds else []
