"""A data file's rows, each with the line on which it starts."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

MAX_FILE_BYTES = 2_000_000_000

_SPACE = re.compile(r"[ \t\r\n]*")


class Row(NamedTuple):
    path: Path
    line: int
    text: str

    @property
    def place(self) -> str:
        return f"{self.path}, line {self.line}"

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
    found = {path.name.lower(): path for path in data.iterdir()}
    train, beside = (found.get(f"{name}.jsonl") or found.get(f"{name}.json") for name in ("train", "valid"))
    if train is None:
        raise FileNotFoundError(f"{data} has no train.jsonl. Add one, or give --data the file itself.")
    return train, valid or beside


def read_rows(path: Path) -> list[Row]:
    """From JSON Lines, or from one JSON array."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}. Give a JSONL file, or a folder with train.jsonl.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"{path} is larger than {MAX_FILE_BYTES // 10**9} GB. Train on a part of it.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from None
    if text.lstrip().startswith("["):
        rows = list(_array_rows(path, text))
    else:  # not `splitlines`, which also breaks at separators that JSON strings may hold
        rows = [Row(path, number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not rows:
        raise ValueError(f"{path} has no rows. Write one JSON object a line.")
    return rows


def _array_rows(path: Path, text: str) -> Iterator[Row]:
    try:
        count = len(json.loads(text))
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{path}, line {error.lineno}: the file starts as one JSON array, but is not one ({error.msg}). "
            "Repair it, or write one object a line."
        ) from None
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply. Write one object a line.") from None
    decoder, line, counted, separator = json.JSONDecoder(), 1, 0, text.index("[")
    for _ in range(count):
        start = _after_space(text, separator + 1)
        _, end = decoder.raw_decode(text, start)
        line, counted = line + text.count("\n", counted, start), start
        yield Row(path, line, text[start:end])
        separator = _after_space(text, end)


def _after_space(text: str, start: int) -> int:
    space = _SPACE.match(text, start)
    assert space is not None
    return space.end()


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    content = dict(pairs)
    if len(content) < len(pairs):
        raise ValueError("an object has the same key twice, so one of the values would be lost.")
    return content
