"""A data file's rows, each with the line on which it starts."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Protocol, TypeVar

from ..records import Entry, split_json

MAX_FILE_BYTES = 2_000_000_000
_MAX_PROBLEMS = 10


class _Placed(Protocol):
    @property
    def place(self) -> str: ...


P = TypeVar("P", bound=_Placed)
R = TypeVar("R")


class Row(Entry):
    def read(self) -> object:
        try:
            return json.loads(self.text, object_pairs_hook=_without_repeats)
        except json.JSONDecodeError as error:
            raise ValueError(f"not valid JSON ({error.msg}, column {error.colno}). Write one object a line.") from None
        except RecursionError:
            raise ValueError("it is nested too deeply.") from None


def find_files(data: Path, valid: Path | None) -> tuple[Path, Path | None]:
    """A folder is laid out as for mlx-lm: train.jsonl, and valid.jsonl if there is one."""
    if not data.is_dir():
        return data, valid
    if (train := find_split(data, "train")) is None:
        raise FileNotFoundError(f"{data} has no train.jsonl. Add one, or give --data the file itself.")
    return train, valid or find_split(data, "valid")


def find_split(folder: Path, name: str) -> Path | None:
    """Such as test.jsonl for "test", in any letter case."""
    found = {path.name.lower(): path for path in folder.iterdir()} if folder.is_dir() else {}
    return found.get(f"{name}.jsonl") or found.get(f"{name}.json")


def read_rows(path: Path) -> list[Row]:
    """From JSON Lines, or from one JSON array."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}. Give a JSONL file, or a folder that has one.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"{path} is larger than {MAX_FILE_BYTES // 10**9} GB. Use a part of it.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from None
    rows = [Row(*entry) for entry in split_json(text, str(path))]
    if not rows:
        raise ValueError(f"{path} has no rows. Write one JSON object a line.")
    return rows


def each_checked(rows: Iterable[P], convert: Callable[[P], R], refusal: str) -> list[R]:
    """All of them, or an error that opens with `refusal` and names the bad ones."""
    converted, problems = [], []
    for row in rows:
        try:
            converted.append(convert(row))
        except (ValueError, TypeError, OSError) as error:
            problems.append(f"{row.place}: {error}")
        if len(problems) == _MAX_PROBLEMS:
            problems.append("Later rows were not checked.")
            break
    if problems:
        raise ValueError("\n".join([refusal, *problems]))
    return converted


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    content = dict(pairs)
    if len(content) < len(pairs):
        raise ValueError("an object has the same key twice, so one of the values would be lost.")
    return content
