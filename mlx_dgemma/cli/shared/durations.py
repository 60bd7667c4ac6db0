"""Lengths of time as people type and read them."""

import math
import re
from typing import Any

import click

_UNITS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
_NUMBER = r"([0-9]{1,9}(?:\.[0-9]{1,9})?)"
_DURATION = re.compile("".join(f"(?:{_NUMBER} ?{unit} ?)?" for unit in _UNITS))


class Duration(click.ParamType):
    """In seconds. As in Ollama, a bare number is seconds too, and -1 has no end."""

    name = "duration"

    def convert(self, value: Any, param: click.Parameter | None, context: click.Context | None) -> float:
        text = str(value).strip().lower()
        if text in ("-1", "forever"):
            return math.inf
        match = _DURATION.fullmatch(f"{text}s" if re.fullmatch(_NUMBER, text) else text)
        if not text or not match:
            self.fail(f"{value!r} is no length of time. Write it as 30s, 10m, 1h30m or forever.", param, context)
        return sum(float(count or 0) * unit for count, unit in zip(match.groups(), _UNITS.values(), strict=True))


def format_duration(seconds: float) -> str:
    parts, left = [], math.ceil(seconds)
    for name, unit in _UNITS.items():
        count, left = divmod(left, unit)
        if count:
            parts.append(f"{count}{name}")
    return "".join(parts) or "0s"
