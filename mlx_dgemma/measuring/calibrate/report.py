"""How well a calibration does on rows that it was not fitted to, as a table and as a reliability plot."""

from collections.abc import Iterator, Mapping, Sequence
from html import escape
from typing import NamedTuple

import numpy as np

from ...engine.calibration import QuestionFit
from ...engine.responses import LOW_COVERAGE, Answer
from ...text.labelled import LabelledRow
from ...text.tables import layout, one_line
from .fitting import Labelled, cross_validate, fit

BINS = 10
_PANEL_WIDTH, _PANEL_HEIGHT, _LEFT, _TOP, _SIDE, _COLUMNS = 360, 390, 56, 66, 280, 3


class ReliabilityBin(NamedTuple):
    rows: int
    probability: float  # the mean of the answers' top probabilities
    accuracy: float


class QuestionReport(NamedTuple):
    fit: QuestionFit  # to all the rows
    rows: int
    accuracy: float
    coverage: float
    before: list[ReliabilityBin]
    after: list[ReliabilityBin]
    answered: int
    answered_wrongly: int


def evaluate(
    name: str, table: Sequence[LabelledRow], answers: Sequence[Mapping[str, Answer]], max_error: float | None
) -> QuestionReport:
    """For one question, on the rows that have a label for it."""
    own = [(each[name], row.labels[name]) for row, each in zip(table, answers, strict=True) if name in row.labels]
    probabilities = np.array([list(answer.probabilities.values()) for answer, _ in own])
    rows = Labelled(probabilities, np.array([label for _, label in own]))
    calibrated, is_answered = cross_validate(rows, max_error)
    return QuestionReport(
        fit=fit(rows, max_error),
        rows=len(rows.labels),
        accuracy=float(rows.is_right.mean()),
        coverage=float(np.mean([answer.coverage for answer, _ in own])),
        before=reliability(rows),
        after=reliability(Labelled(calibrated, rows.labels)),
        answered=int(is_answered.sum()),
        answered_wrongly=int((is_answered & ~rows.is_right).sum()),
    )


def reliability(rows: Labelled) -> list[ReliabilityBin]:
    """The bins of equal width that are not empty."""
    top = rows.probabilities.max(axis=1)
    numbers = np.minimum((top * BINS).astype(int), BINS - 1)
    members = (numbers == number for number in np.unique(numbers))
    return [ReliabilityBin(int(own.sum()), float(top[own].mean()), float(rows.is_right[own].mean())) for own in members]


def calibration_error(bins: list[ReliabilityBin]) -> float:
    return sum(each.rows * abs(each.probability - each.accuracy) for each in bins) / sum(each.rows for each in bins)


def describe(reports: Mapping[str, QuestionReport], max_error: float | None) -> str:
    columns = [_figures(report, max_error) for report in reports.values()]
    table = [["", *reports], *([name, *(column[name] for column in columns)] for name in columns[0])]
    notes = ["Each row was scored by a fit to other rows (five folds). The file holds the fit to all of them."]
    for name, report in reports.items():
        if report.fit.threshold is None:
            notes.append(
                f"{name!r}: these rows show no threshold that keeps the error at {max_error:.1%}, so every answer "
                "abstains. Label more rows, allow more error, or fine-tune."
            )
        if report.coverage < LOW_COVERAGE:
            notes.append(f"{name!r}: the model mostly wanted to write none of the labels. Reword the question.")
    return "\n".join([layout(table), "", *map(one_line, notes)])


def _figures(report: QuestionReport, max_error: float | None) -> dict[str, str]:
    figures = {
        "Labelled rows": f"{report.rows:,}",
        "Accuracy": f"{report.accuracy:.1%}",
        "Mean coverage": f"{report.coverage:.2f}",
        "Temperature": f"{report.fit.temperature:.2f}",
        "Calibration error before": f"{calibration_error(report.before):.3f}",
        "Calibration error after": f"{calibration_error(report.after):.3f}",
    }
    if max_error is not None:
        figures["Threshold"] = "none" if report.fit.threshold is None else f"{report.fit.threshold:.3f}"
    figures["Share answered"] = f"{report.answered / report.rows:.1%}"
    figures["Error where answered"] = f"{report.answered_wrongly / report.answered:.1%}" if report.answered else "-"
    return figures


def draw(reports: Mapping[str, QuestionReport]) -> str:
    """SVG, with a panel for each question."""
    width, height = _PANEL_WIDTH * min(len(reports), _COLUMNS), _PANEL_HEIGHT * -(-len(reports) // _COLUMNS)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" '
        'font-size="12"><rect width="100%" height="100%" fill="white"/>'
    ]
    for number, (name, report) in enumerate(reports.items()):
        row, column = divmod(number, _COLUMNS)
        corner = f"{column * _PANEL_WIDTH + _LEFT} {row * _PANEL_HEIGHT + _TOP}"
        parts += [f'<g transform="translate({corner})">', *_axes(name), *_curves(report), "</g>"]
    return "\n".join([*parts, "</svg>\n"])


def _axes(name: str) -> Iterator[str]:
    title = "".join(filter(str.isprintable, name))[:36]
    yield f'<text y="-46" font-size="14" font-weight="bold">{escape(title)}</text>'
    for share in np.linspace(0, 1, 6):
        at = round(share * _SIDE)
        yield f'<path d="M{at} 0V{_SIDE}M0 {at}H{_SIDE}" stroke="#e4e4e4"/>'
        yield f'<text x="{at}" y="{_SIDE + 16}" text-anchor="middle">{share:.1f}</text>'
        yield f'<text x="-6" y="{_SIDE - at + 4}" text-anchor="end">{share:.1f}</text>'
    yield f'<path d="M0 {_SIDE}L{_SIDE} 0" stroke="#888" stroke-dasharray="4"/>'
    yield f'<text x="{_SIDE / 2}" y="{_SIDE + 34}" text-anchor="middle">Probability of the answer given</text>'
    yield f'<text transform="translate(-38 {_SIDE / 2}) rotate(-90)" text-anchor="middle">Share that was right</text>'


def _curves(report: QuestionReport) -> Iterator[str]:
    """A point's area is its bin's share of the rows."""
    for label, bins, colour, top in (
        ("Before", report.before, "#c2570c", -28),
        ("After", report.after, "#1d5fd1", -13),
    ):
        points = [(round(each.probability * _SIDE, 1), round((1 - each.accuracy) * _SIDE, 1)) for each in bins]
        yield f'<text y="{top}" fill="{colour}">{label}: calibration error {calibration_error(bins):.3f}</text>'
        yield f'<polyline points="{" ".join(f"{x},{y}" for x, y in points)}" fill="none" stroke="{colour}"/>'
        for (x, y), each in zip(points, bins, strict=True):
            radius = max(1.5, 12 * (each.rows / report.rows) ** 0.5)
            yield f'<circle cx="{x}" cy="{y}" r="{radius:.1f}" fill="{colour}" fill-opacity="0.7"/>'
