"""Files of prompts and of training data: one record a line, or one JSON array."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from .messages import require_text

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_BETWEEN_ITEMS = re.compile(r"[ \t\r\n,]*")


class Entry(NamedTuple):
    """A record's text, and where it stands."""

    file_name: str
    line: int  # on which it starts
    text: str
    item: int | None = None  # in an array, from 1

    @property
    def place(self) -> str:
        return f"{self.file_name}, line {self.line}" + (f", item {self.item}" if self.item else "")


class Record(NamedTuple):
    number: int  # of its line, or of its item in an array
    place: str
    content: dict[str, Any]  # has either `prompt` or `messages`, and its keys are in lower case


def split_json(text: str, file_name: str) -> list[Entry]:
    """JSON Lines, or one JSON array."""
    return list(_array_items(text, file_name)) if text.lstrip().startswith("[") else _lines(text, file_name)


def read_prompts(text: str, file_name: str, limit: int) -> list[Record]:
    """JSON where the file's name says so, and else plain text."""
    is_json = file_name.lower().endswith(_JSON_SUFFIXES)
    entries = split_json(text, file_name) if is_json else _lines(text, file_name)
    if not entries:
        raise ValueError(f"{file_name} has no prompts. Write one on each line.")
    if len(entries) > limit:
        unit = "items" if entries[0].item else "lines"
        raise ValueError(f"{file_name} has {len(entries):,} {unit}, and at most {limit:,} prompts are run. Cut it.")
    records = []
    for entry in entries:
        with naming(entry.place):
            content = _read_record(entry.text.strip()) if is_json else {"prompt": entry.text.strip()}
        records.append(Record(entry.item or entry.line, entry.place, content))
    return records


def _lines(text: str, file_name: str) -> list[Entry]:
    # Not `splitlines`, which also breaks at separators that JSON strings may hold.
    return [Entry(file_name, number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]


def _array_items(text: str, file_name: str) -> Iterator[Entry]:
    try:
        count = len(json.loads(text))
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{file_name}, line {error.lineno}: the file starts as one JSON array, but is not one ({error.msg}). "
            "Repair it, or write one object a line."
        ) from None
    except RecursionError:
        raise ValueError(f"{file_name} is nested too deeply. Write one object a line.") from None
    decoder, line, counted, end = json.JSONDecoder(), 1, 0, text.index("[") + 1
    for item in range(1, count + 1):
        between = _BETWEEN_ITEMS.match(text, end)
        assert between is not None
        start = between.end()
        _, end = decoder.raw_decode(text, start)
        line, counted = line + text.count("\n", counted, start), start
        yield Entry(file_name, line, text[start:end], item)


@contextmanager
def naming(place: str) -> Iterator[None]:
    """Says which of many inputs is the bad one."""
    try:
        yield
    except (ValueError, TypeError, OSError) as error:
        raise ValueError(f"{place}: {error}") from None


def _read_record(line: str) -> dict[str, Any]:
    remedy = 'Write one {"prompt": "..."} or {"messages": [...]} on each line.'
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"this is not JSON ({error}). {remedy}") from None
    record = {"prompt": record} if isinstance(record, str) else record
    record = {key.lower(): value for key, value in record.items()} if isinstance(record, dict) else {}
    # A table's export has every column in every row.
    record = {key: value for key, value in record.items() if value is not None or key not in ("prompt", "messages")}
    if ("prompt" in record) == ("messages" in record):
        raise ValueError(f"it needs either a prompt or messages. {remedy}")
    if "prompt" in record and not require_text("prompt", record["prompt"]).strip():
        raise ValueError("the prompt is empty. Remove the line.")
    return record
