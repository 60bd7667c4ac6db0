"""An evaluation as a page: accuracy against time, the table, and the wrong replies."""

import math
from pathlib import Path
from typing import NamedTuple

from ..shared.page import write_page
from . import tables
from .results import Evaluation

LEFT, RIGHT, TOP, BOTTOM = 48, 440, 14, 220
MAX_SHOWN_ROWS = 200


class Dot(NamedTuple):
    x: float
    y: float
    low: float  # the y of each end of its interval
    high: float
    label_y: float


class Scatter(NamedTuple):
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    dots: list[Dot]


def write_evaluation_page(evaluation: Evaluation, path: Path) -> None:
    write_page(
        "evaluation/page.html",
        path,
        evaluation=evaluation,
        tables=tables,
        plot=_scatter(evaluation),
        frame={"left": LEFT, "right": RIGHT, "bottom": BOTTOM},
        shown=evaluation.missed[:MAX_SHOWN_ROWS],
        split_at_difference=_split_at_difference,
        is_failing=lambda cell: cell == tables.WORSE,
    )


def _scatter(evaluation: Evaluation) -> Scatter:
    results = evaluation.results
    longest = max(each.seconds for each in results) * 1.08 or 1.0  # with room for a label
    decade = 10 ** math.floor(math.log10(longest / 5))
    step = next(factor * decade for factor in (1, 2, 5, 10) if longest <= 6 * factor * decade)
    steps = math.ceil(longest / step)
    lowest = min(90, max(0, math.floor(10 * min(each.interval.low for each in results)) * 10))

    def to_x(seconds: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * seconds / (steps * step), 1)

    def to_y(share: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (100 * share - lowest) / (100 - lowest), 1)

    dots: list[Dot] = []
    for each in results:
        x, y = to_x(each.seconds), to_y(each.share)
        label_y, away = y, 14 if y < (TOP + BOTTOM) / 2 else -14
        while any(abs(x - other.x) < 26 and abs(label_y - other.label_y) < 13 for other in dots):
            label_y += away
        dots.append(Dot(x, y, to_y(each.interval.low), to_y(each.interval.high), label_y))
    return Scatter(
        x_ticks=[(to_x(index * step), f"{index * step:,g}") for index in range(steps + 1)],
        y_ticks=[(to_y(at / 100), f"{at}%") for at in range(100, lowest - 1, -(100 - lowest) // 5)],
        dots=dots,
    )


def _split_at_difference(reply: str, answer: str) -> tuple[str, str, str]:
    """The start and the end that the reply shares with the answer, and what lies between them."""
    start = _shared_length(reply, answer)
    stop = len(reply) - _shared_length(reply[start:][::-1], answer[start:][::-1])
    return reply[:start], reply[start:stop], reply[stop:]


def _shared_length(one: str, other: str) -> int:
    shorter = min(len(one), len(other))
    return next((index for index in range(shorter) if one[index] != other[index]), shorter)
