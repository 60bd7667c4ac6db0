"""The geometry of the page's line plots. The template draws them as SVG."""

import math
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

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


def make_plots(report: Report) -> list[Plot]:
    def by_step(name: str, combine: Callable[[list[float]], float]) -> list[Series]:
        return [
            {index: combine([getattr(step, name) for step in steps]) for index, steps in steps_by_number(model).items()}
            for model in report.models
        ]

    def by_layer(name: str) -> list[Series]:
        return [_worst_by_layer(model, name) for model in report.models]

    return [
        _plot("Largest difference among the top logits", "step", by_step("logit_difference", max), logarithmic=True),
        _plot("KL divergence over the top logits, nats", "step", by_step("kl", fmean), logarithmic=True),
        _plot("Top-1 agreement", "step", by_step("top1_agreement", fmean), logarithmic=False),
        _plot("Overlap of the accepted sets", "step", by_step("accepted_overlap", fmean), logarithmic=False),
        _plot("Relative error, causal pass", "layer", by_layer("causal_layer_errors"), logarithmic=True),
        _plot("Relative error, canvas pass", "layer", by_layer("canvas_layer_errors"), logarithmic=True),
    ]


def _worst_by_layer(model: ModelReport, name: str) -> Series:
    """The stack's input is at -1."""
    rows = [getattr(canvas, name) for prompt in model.prompts for canvas in prompt.canvases]
    return dict(enumerate(map(max, zip(*filter(None, rows), strict=True)), -1))


def _plot(title: str, x_label: str, series: Sequence[Series], *, logarithmic: bool) -> Plot:
    xs = sorted({x for line in series for x in line})
    values = [y for line in series for y in line.values()]
    if logarithmic:
        positive = [math.log10(max(value, _SMALLEST)) for value in values if value > 0] or [math.log10(_SMALLEST)]
        low, high = math.floor(min(positive)), math.floor(max(positive)) + 1
        ticks = [(power, f"{10.0**power:g}") for power in range(high, low - 1, -math.ceil((high - low) / 6))]
    else:
        low, high = min(90, math.floor(min(values) * 10) * 10), 100
        ticks = [(percent, f"{percent}%") for percent in range(high, low - 1, -(high - low) // 5)]

    def across(x: int) -> float:
        return round(LEFT + 8 + (RIGHT - LEFT - 16) * (x - xs[0]) / max(1, xs[-1] - xs[0]), 1)

    def down(level: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (max(level, low) - low) / (high - low), 1)

    def level(value: float) -> float:
        return math.log10(max(value, _SMALLEST)) if logarithmic else 100 * value

    return Plot(
        title,
        x_label,
        x_ticks=[(across(x), "input" if x < 0 else str(x)) for x in xs[:: math.ceil(len(xs) / 8) or 1]],
        y_ticks=[(down(at), label) for at, label in ticks],
        lines=[[(across(x), down(level(y))) for x, y in line.items()] for line in series],
    )
