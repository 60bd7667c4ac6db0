"""Checks of single values, with errors that name the setting."""

import json
import math
from collections.abc import Collection
from numbers import Integral, Real
from pathlib import Path
from typing import Any, TypeVar

DTYPE_NAMES = ("float32", "bfloat16", "float16")

T = TypeVar("T")


def require_int(name: str, value: object, minimum: int = 1, maximum: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if not minimum <= int(value) <= maximum:
        allowed = f"at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
        raise ValueError(f"{name} must be {allowed}, not {value}.")
    return int(value)


def require_number(name: str, value: object, *, allow_zero: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    number = float(value)
    if not math.isfinite(number) or number < 0 or (number == 0 and not allow_zero):
        raise ValueError(f"{name} must be a finite number {'of at least' if allow_zero else 'above'} 0, not {value}.")
    return number


def require_bool(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return value


def require_choice(name: str, value: T, choices: Collection[object]) -> T:
    if not any(value == choice for choice in choices):
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}.")
    return value


def require_known_version(subject: object, version: int, newest: int) -> None:
    """For `system.versioned`, and for a model's config, which is read below that."""
    if version > newest:
        raise ValueError(f"{subject} has format version {version}, from a newer mlx-dgemma. Upgrade mlx-dgemma.")


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON ({error}). Repair it, or fetch it again.") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object. Repair it, or fetch it again.")
    return content


def format_size(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def format_count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"
