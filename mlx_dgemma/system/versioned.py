"""The format versions of what is stored, and dataclasses as versioned JSON."""

import json
import math
import reprlib
from dataclasses import asdict, dataclass, fields, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from ..config.checks import require_known_version
from .files import replacing

T = TypeVar("T")


@dataclass(frozen=True)
class Format:
    name: str
    version: int
    remedy: str  # for a file that cannot be read
    version_key: str = "format_version"

    @property
    def stamp(self) -> dict[str, int]:
        """What a file that is not written by `dump` must hold."""
        return {self.version_key: self.version}

    def dump(self, record: Any, indent: int | None = None) -> str:
        content = {"format": self.name} | self.stamp | asdict(record)
        return json.dumps(content, indent=indent, allow_nan=False)

    def write(self, record: Any, path: Path) -> None:
        """For its owner alone, since results and reports quote prompts and replies."""
        with replacing(path, private=True) as partial:
            partial.write_text(self.dump(record, indent=2) + "\n", encoding="utf-8")

    def load(self, kind: type[T], text: str, path: Path) -> T:
        try:
            content = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise self.damaged(path, f"it is not valid JSON: {error}") from None
        if not isinstance(content, dict) or content.get("format") != self.name:
            raise ValueError(f"{path} is not an {self.name}. {self.remedy}")
        return self.convert(kind, content, path)

    def check_version(self, content: object, path: Path) -> None:
        """Of parsed JSON. Every earlier version is accepted."""
        version = content.get(self.version_key) if isinstance(content, dict) else None
        if type(version) is not int:
            raise self.damaged(path, _complaint(self.version_key, version))
        require_known_version(path, version, self.version)

    def convert(self, kind: type[T], content: object, path: Path) -> T:
        """Unknown keys are ignored and absent ones read as None, so that a format can gain fields within a version."""
        self.check_version(content, path)
        try:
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
    raise ValueError(_complaint(where, value))


def _complaint(where: str, value: object) -> str:
    return f"{where} is missing" if value is None else f"{where} cannot be {reprlib.repr(value)}"
