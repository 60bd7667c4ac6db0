"""A run's losses, as JSON lines and as a plot."""

import json
import math
from collections.abc import Sequence
from typing import NamedTuple

_WIDTH, _HEIGHT = 720, 400
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 696, 48, 352
_COLOURS = {"canvas_loss": "#0b6bcb", "next_token_loss": "#c2570c"}
_LOWEST = 1e-6  # the axis is logarithmic


class LogEntry(NamedTuple):
    step: int
    split: str  # "train": the mean since the entry before; "valid" and "test": on those rows
    next_token_loss: float
    canvas_loss: float

    @property
    def loss(self) -> float:
        return self.next_token_loss + self.canvas_loss


def as_lines(entries: Sequence[LogEntry]) -> str:
    return "".join(json.dumps(entry._asdict() | {"loss": entry.loss}) + "\n" for entry in entries)


def as_svg(entries: Sequence[LogEntry], steps: int) -> str:
    def power(loss: float) -> float:
        return math.log10(max(loss, _LOWEST))

    powers = [power(getattr(entry, name)) for entry in entries for name in _COLOURS] or [0.0]
    low, high = math.floor(min(powers)), math.floor(max(powers)) + 1

    def x(step: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * step / steps, 1)

    def y(loss: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (power(loss) - low) / (high - low), 1)

    parts = [f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>']
    factors = (1, 2, 5) if high - low < 5 else (1,)
    for tick in (*(factor * 10.0**decade for decade in range(low, high) for factor in factors), 10.0**high):
        parts.append(f'<path d="M{_LEFT} {y(tick)}H{_RIGHT}" stroke="#ddd"/>')
        parts.append(_text(_LEFT - 8, y(tick) + 4, f"{tick:g}", "end"))
    parts += [_text(x(step), _BOTTOM + 18, f"{step:,}") for step in sorted({steps * i // 4 for i in range(5)})]
    parts.append(_text(x(steps / 2), _BOTTOM + 38, "step"))
    parts.append(_text(_RIGHT, 28, "lines: training, dots: validation", "end"))
    for index, (name, colour) in enumerate(_COLOURS.items()):
        parts.append(_text(_LEFT + 110 * index, 28, name.replace("_", " "), "start", colour))
        points = [(entry.split, x(entry.step), y(getattr(entry, name))) for entry in entries]
        line = " ".join(f"{across},{down}" for split, across, down in points if split == "train")
        parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-opacity="0.6"/>')
        parts += [f'<circle cx="{a}" cy="{b}" r="3" fill="{colour}"/>' for split, a, b in points if split == "valid"]
    size = f'width="{_WIDTH}" height="{_HEIGHT}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])


def _text(x: float, y: float, content: str, anchor: str = "middle", colour: str = "#444") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{content}</text>'
