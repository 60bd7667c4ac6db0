"""Files of prompts and of training data: one record a line, or one JSON array."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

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


def split_json(text: str, file_name: str) -> list[Entry]:
    """JSON Lines, or one JSON array."""
    return list(_array_items(text, file_name)) if text.lstrip().startswith("[") else split_lines(text, file_name)


def split_lines(text: str, file_name: str) -> list[Entry]:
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
