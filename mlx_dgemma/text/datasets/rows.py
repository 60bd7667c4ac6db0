"""A data file's rows, each with the line on which it starts."""

import json
from pathlib import Path

from ..records import Entry, split_json

MAX_FILE_BYTES = 2_000_000_000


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
    found = {path.name.lower(): path for path in data.iterdir()}
    train, beside = (found.get(f"{name}.jsonl") or found.get(f"{name}.json") for name in ("train", "valid"))
    if train is None:
        raise FileNotFoundError(f"{data} has no train.jsonl. Add one, or give --data the file itself.")
    return train, valid or beside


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


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    content = dict(pairs)
    if len(content) < len(pairs):
        raise ValueError("an object has the same key twice, so one of the values would be lost.")
    return content
