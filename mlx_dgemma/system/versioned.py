"""Dataclasses as versioned JSON: results, reports, what `tune` stores, and the description inside a trace."""

import json
import math
import reprlib
from dataclasses import asdict, dataclass, fields, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from .files import replacing

T = TypeVar("T")


@dataclass(frozen=True)
class Format:
    name: str
    version: int
    remedy: str  # for a file that cannot be read

    def dump(self, record: Any, indent: int | None = None) -> str:
        content = {"format": self.name, "format_version": self.version} | asdict(record)
        return json.dumps(content, indent=indent, allow_nan=False)

    def write(self, record: Any, path: Path) -> None:
        with replacing(path) as partial:
            partial.write_text(self.dump(record, indent=2) + "\n", encoding="utf-8")

    def load(self, kind: type[T], text: str, path: Path) -> T:
        """Unknown keys are ignored and absent ones read as None, so that a format can gain fields within a version."""
        try:
            content = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise self.damaged(path, f"it is not valid JSON: {error}") from None
        if not isinstance(content, dict) or content.get("format") != self.name:
            raise ValueError(f"{path} is not an {self.name}. {self.remedy}")
        version = content.get("format_version")
        if isinstance(version, int) and version > self.version:
            raise ValueError(f"{path} has format version {version}, from a newer mlx-dgemma. Upgrade mlx-dgemma.")
        try:
            _convert(int, version, "format_version")
            return _convert(kind, content, "")
        except (ValueError, TypeError, OverflowError) as error:
            raise self.damaged(path, str(error).rstrip(".")) from None

    def damaged(self, path: Path, cause: str) -> ValueError:
        return ValueError(f"{path} is cut off or damaged ({cause}). {self.remedy}")


def _convert(kind: Any, value: Any, where: str) -> Any:
    """Builds the annotated type `kind` from parsed JSON. `where` is the value's path, for errors."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is UnionType:  # only ever X | None
        return None if value is None else _convert(arguments[0], value, where)
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(value, dict):
        hints, prefix = get_type_hints(kind), f"{where}." if where else ""
        return kind(**{f.name: _convert(hints[f.name], value.get(f.name), prefix + f.name) for f in fields(kind)})
    if origin is list and isinstance(value, list):
        return [_convert(arguments[0], item, f"{where}[{index}]") for index, item in enumerate(value)]
    if origin is dict and isinstance(value, dict):
        return {key: _convert(arguments[1], item, f"{where}.{key}") for key, item in value.items()}
    if kind is float and type(value) in (int, float) and math.isfinite(value):
        return value
    if kind is not float and type(value) is kind:
        return value
    raise ValueError(f"{where} is missing" if value is None else f"{where} cannot be {reprlib.repr(value)}")
