"""An evaluation as text. It quotes no row and no reply, so it can be pasted into a bug report."""

from collections import defaultdict
from collections.abc import Callable, Mapping

from ...config.checks import format_count
from ...config.sampler import SamplerConfig
from ...text.tables import layout, number, one_line
from ..shared.modes import Mode
from ..shared.results import describe
from .results import Evaluation, SettingResult
from .statistics import Difference

WORSE, BETTER = "worse", "better"


def as_figures(evaluation: Evaluation) -> str:
    return f"{describe_data(evaluation)}\n\n{layout(figures(evaluation))}"


def as_text(evaluation: Evaluation) -> str:
    advice = evaluation.advice
    parts = [as_figures(evaluation), "\n".join(legends(evaluation))]
    parts.append("\n".join(map(one_line, [*notes(evaluation), *advice.sentences])))
    if advice.config:
        parts.append("\n    ".join(["In config.toml:", *map(one_line, advice.config)]))
    return "\n\n".join(filter(None, parts))


def describe_data(evaluation: Evaluation) -> str:
    data, rows = evaluation.data, evaluation.results[0].rows
    if data.file_name is None:
        source = format_count(rows, "built-in row")
    elif rows < data.available_rows:
        source = f"The first {rows:,} of {data.available_rows:,} rows of {data.file_name}"
    else:
        source = f"{format_count(rows, 'row')} of {data.file_name}"
    return one_line(f"{source} ({data.fingerprint}), seed {evaluation.seed}, {evaluation.batch_size} at a time")


def figures(evaluation: Evaluation) -> list[list[str]]:
    """A column for each setting."""
    results = evaluation.results

    def row(label: str, cell: Callable[[SettingResult], str]) -> list[str]:
        return [label, *map(cell, results)]

    def compared(label: str, cell: Callable[[Difference], str]) -> list[str]:
        return row(label, lambda each: cell(each.difference) if each.difference else "")

    rows = [["", *(f"[{index}] {_mode_of(each).label}" for index, each in enumerate(results, 1))]]
    if len({each.model for each in results}) > 1:
        rows.append(row("Model", lambda each: each.model.rpartition("/")[2]))
    if any(each.adapter for each in results):
        rows.append(row("Adapter", lambda each: each.adapter or "none"))
    rows.append(row("Right", lambda each: f"{each.right:,} of {each.rows:,}"))
    for kind, count in evaluation.data.rows_by_kind.items():
        rows.append([f"- {kind}", *(f"{each.right_by_kind.get(kind, 0):,} of {count:,}" for each in results)])
    rows.append(row("Share right", lambda each: f"{each.share:.1%}"))
    rows.append(row("- 95% interval", lambda each: f"{each.interval.low:.0%} to {each.interval.high:.0%}"))
    if len(results) > 1:
        rows += [
            compared("Points against [1]", lambda each: _points(each.share, 1)),
            compared("- 95% interval", lambda each: f"{_points(each.interval.low)} to {_points(each.interval.high)}"),
            compared("- rows gained, lost", lambda each: f"{each.gained:,}, {each.lost:,}"),
            compared("- p", lambda each: f"{each.p_value:.3f}" if each.p_value >= 0.001 else "< 0.001"),
            compared("- verdict", verdict),
        ]
    rows.append(row("Passes", lambda each: f"{each.passes:,}"))
    rows.append(row("Seconds", lambda each: number(each.seconds)))
    rows.append(row("Not converged", lambda each: f"{each.not_converged:,}"))
    rows.append(row("Cut off", lambda each: f"{each.cut_off:,}"))
    if any(each.failed for each in results):
        rows.append(row("Failed", lambda each: f"{each.failed:,}"))
    return rows


def verdict(difference: Difference) -> str:
    if not difference.gained and not difference.lost:
        return "the same"
    if difference.could_be_chance:
        return "may be chance"
    return BETTER if difference.share > 0 else WORSE


def legends(evaluation: Evaluation) -> list[str]:
    """What ran and on what. Settings that have the same share a legend."""
    marks = defaultdict(list)
    for index, result in enumerate(evaluation.results, 1):
        marks[describe(result.setup, _describe_kernels(result.kernels))].append(f"[{index}]")
    return [f"{' '.join(own)} {legend}" for legend, own in marks.items()]


def notes(evaluation: Evaluation) -> list[str]:
    data, results, lines = evaluation.data, evaluation.results, []
    if data.left_out:
        lines.append(f"Left out, since a model cannot take them: {', '.join(data.left_out)}.")
    if any(each.cut_off for each in results):
        lines.append("A reply that was cut off counts as wrong. --max-tokens gives more room.")
    if data.file_name is None and results[0].share < 0.5:
        lines.append(
            "These rows are meant to be easy for DiffusionGemma. If that is the model, something is wrong here: run "
            "again with MLX_DGEMMA_KERNELS=0, and report both tables."
        )
    return lines


def _mode_of(result: SettingResult) -> Mode:
    return Mode(result.decoding, SamplerConfig(fast=result.fast))


def _describe_kernels(checks: Mapping[str, str]) -> str:
    names = defaultdict(list)
    for name, check in checks.items():
        names[check].append(name)
    return "; ".join(f"kernels {check}: {', '.join(own)}" for check, own in names.items())


def _points(share: float, digits: int = 0) -> str:
    return f"{100 * share:+.{digits}f}" if share else "0"
