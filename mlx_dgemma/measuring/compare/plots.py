"""The geometry of the page's line plots. The template draws them as SVG."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from .checks import is_lower_bound, limit_of, worst
from .report import ModelReport, Report
from .tables import steps_by_number

LEFT, RIGHT, TOP, BOTTOM = 52, 408, 10, 190
_SMALLEST = 1e-16  # zero has no place on a logarithmic axis

Series = Mapping[int, float]


class Plot(NamedTuple):
    title: str
    x_label: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: list[list[tuple[float, float]]]  # one for each model
    limits: list[float | None]  # the y of each model's threshold


def make_plots(report: Report) -> list[Plot]:
    def plot(title: str, x_label: str, check: str, series: Callable[[ModelReport], Series]) -> Plot:
        limits = [None if model.is_fast else limit_of(check, model.thresholds) for model in report.models]
        return _plot(title, x_label, list(map(series, report.models)), limits, logarithmic=not is_lower_bound(check))

    plots = [
        plot("Median logit difference", "step", "median_logit_difference", _by_step("median_logit_difference")),
        plot("KL divergence, nats", "step", "kl", _by_step("kl")),
        plot("Top-1 agreement", "step", "top1_agreement", _by_step("top1_agreement")),
    ]
    if report.models[0].own_layer_errors:
        plots.append(plot("Error of a layer alone", "layer", "own_layer_error", _own_errors))
    for kind in ("causal", "canvas"):
        series = partial(_worst_by_layer, name=f"{kind}_layer_errors")
        plots.append(plot(f"Error up to a layer, {kind} pass", "layer", "layer_error", series))
    return plots


def _by_step(check: str) -> Callable[[ModelReport], Series]:
    return lambda model: {
        index: worst(check, [getattr(step, check) for step in steps]) for index, steps in steps_by_number(model).items()
    }


def _own_errors(model: ModelReport) -> Series:
    """The worse of the two passes, without the final norm."""
    assert model.own_layer_errors is not None
    return dict(enumerate(map(max, model.own_layer_errors.causal[:-1], model.own_layer_errors.canvas)))


def _worst_by_layer(model: ModelReport, name: str) -> Series:
    """The stack's input is at -1."""
    rows = [getattr(canvas, name) for prompt in model.prompts for canvas in prompt.canvases]
    return dict(enumerate(map(max, zip(*filter(None, rows), strict=True)), -1))


def _plot(
    title: str, x_label: str, series: Sequence[Series], limits: Sequence[float | None], *, logarithmic: bool
) -> Plot:
    xs = sorted({x for line in series for x in line})
    values = [y for line in series for y in line.values()] + [limit for limit in limits if limit is not None]
    if logarithmic:
        positive = [math.log10(max(value, _SMALLEST)) for value in values if value > 0] or [math.log10(_SMALLEST)]
        low, high = math.floor(min(positive)), math.floor(max(positive)) + 1
        ticks = [(power, f"{10.0**power:g}") for power in range(high, low - 1, -math.ceil((high - low) / 6))]
    else:
        low, high = min(90, math.floor(min(values) * 10) * 10), 100
        ticks = [(percent, f"{percent}%") for percent in range(high, low - 1, -(high - low) // 5)]

    def to_x(x: int) -> float:
        return round(LEFT + 8 + (RIGHT - LEFT - 16) * (x - xs[0]) / max(1, xs[-1] - xs[0]), 1)

    def to_y(y: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (max(y, low) - low) / (high - low), 1)

    def scaled(value: float) -> float:
        return math.log10(max(value, _SMALLEST)) if logarithmic else 100 * value

    return Plot(
        title,
        x_label,
        x_ticks=[(to_x(x), "input" if x < 0 else str(x)) for x in xs[:: math.ceil(len(xs) / 8) or 1]],
        y_ticks=[(to_y(at), label) for at, label in ticks],
        lines=[[(to_x(x), to_y(scaled(y))) for x, y in line.items()] for line in series],
        limits=[None if limit is None else to_y(scaled(limit)) for limit in limits],
    )
