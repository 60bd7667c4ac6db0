"""CSV, TSV and JSONL files as people save them, read a row at a time. A pipe will do, since nothing is read twice."""

import codecs
import csv
import io
import json
import unicodedata
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from .records import Entry, split_json

MAX_ROW_CHARACTERS = 8_000_000
MAX_ARRAY_CHARACTERS = 256_000_000  # one JSON array is read whole
HEADER_LINES = 50  # the header is among the first so many
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv")
_DELIMITERS = (",", ";", "\t", "|")
_NO_DELIMITER = "\x1f"  # for a table of one column, whose commas are text


class SheetRow(NamedTuple):
    line: int  # on which it starts
    place: str
    values: list[Any]  # of the wanted columns: a cell's text or a JSON value, and None where that is blank
    content: list[str] | dict[str, Any]  # a cell for each of the header's columns, or the JSON object
    json_text: str = ""  # that object as it was written


class Spreadsheet(NamedTuple):
    header: list[str] | None  # None for JSON
    delimiter: str
    has_bom: bool
    rows: Iterator[SheetRow]  # without the empty ones
    line_end: str = "\n"


class _HeaderRow(NamedTuple):
    cells: list[str]
    delimiter: str
    last_line: int
    is_spaced: bool  # whether a space follows the delimiter


def fold(name: str) -> str:
    """What is left of a name when letter case, outer spaces and the way of encoding an accent do not count."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


@contextmanager
def open_spreadsheet(path: Path, columns: Sequence[str]) -> Iterator[Spreadsheet]:
    """The header is the first row that names all of `columns`, so a title may stand above it."""
    with path.open("rb") as binary:
        yield read_spreadsheet(binary, str(path), columns)


def read_spreadsheet(binary: io.BufferedReader, name: str, columns: Sequence[str]) -> Spreadsheet:
    suffix = Path(name).suffix.lower()
    has_bom = binary.peek(3).startswith(codecs.BOM_UTF8)
    lines = _lines(io.TextIOWrapper(binary, encoding="utf-8-sig", newline=""), name)
    head = list(islice(lines, HEADER_LINES))
    start = "".join(head).lstrip()[:1]
    if not start:
        raise ValueError(f"{name} is empty. Save the table again.")
    if suffix in JSON_SUFFIXES or (start in "{[" and suffix not in TABLE_SUFFIXES):
        return Spreadsheet(None, ",", has_bom, _json_rows(chain(head, lines), name, columns, start == "["))
    header = _find_header(head, name, columns)
    rows = _delimited_rows(chain(head[header.last_line :], lines), name, columns, header)
    has_one_column = header.delimiter == _NO_DELIMITER
    delimiter = ("\t" if suffix == ".tsv" else ",") if has_one_column else header.delimiter
    return Spreadsheet(header.cells, delimiter, has_bom, rows, "\r\n" if head[0].endswith("\r\n") else "\n")


def _lines(file: io.TextIOWrapper, name: str) -> Iterator[str]:
    try:
        while line := file.readline(MAX_ARRAY_CHARACTERS + 1):
            if len(line) > MAX_ARRAY_CHARACTERS:
                raise ValueError(
                    f"{name} has a line of over {MAX_ARRAY_CHARACTERS:,} characters. Write one row a line."
                )
            yield line
    except UnicodeDecodeError:
        raise ValueError(f'{name} is not UTF-8 text. From a spreadsheet, save it as "CSV UTF-8".') from None


def _find_header(head: list[str], name: str, columns: Sequence[str]) -> _HeaderRow:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    seen = sorted((row for each in _DELIMITERS for row in _possible_headers(head, each)), key=lambda row: row.last_line)
    wanted = set(map(fold, columns))
    naming_all = [row for row in seen if wanted <= set(map(fold, row.cells))]
    if not naming_all:
        rows = [row.cells for row in seen[: 3 * len(_DELIMITERS)]]
        likeliest = max(rows, key=lambda cells: (len(wanted & set(map(fold, cells))), _filled(cells)), default=[])
        missing = next(column for column in columns if fold(column) not in map(fold, likeliest))
        raise ValueError(f"{name} has no column {missing!r}. Its header seems to be: {_listed(likeliest)}.")
    first = naming_all[0]
    if _filled(first.cells) == 1:  # it may be a title that is also a column's name
        next_line = min((row.last_line for row in seen if row.last_line > first.last_line), default=0)
        first = next((row for row in naming_all if row.last_line == next_line and _filled(row.cells) > 1), first)
    return first._replace(delimiter=_NO_DELIMITER) if len(first.cells) == 1 else first


def _possible_headers(head: list[str], delimiter: str) -> Iterator[_HeaderRow]:
    reader = csv.reader(head, delimiter=delimiter, skipinitialspace=True)
    with suppress(csv.Error):  # it is reported when the rows are read
        for cells in reader:
            if _filled(cells):
                outside_quotes = "".join(head[reader.line_num - 1].split('"')[::2])
                yield _HeaderRow(cells, delimiter, reader.line_num, delimiter + " " in outside_quotes)


def _delimited_rows(lines: Iterable[str], name: str, columns: Sequence[str], header: _HeaderRow) -> Iterator[SheetRow]:
    width = len(header.cells)
    indices = [header.cells.index(_find_column(header.cells, column, name) or column) for column in columns]
    for line, cells in _split(lines, name, header):
        place = f"{name}, line {line}"
        if _filled(cells[width:]):
            raise ValueError(
                f"{place} has {len(cells)} cells, and the header has {width}. Put quotes around a text that holds "
                f"{header.delimiter!r}, or name every column."
            )
        if _filled(cells):
            cells = cells[:width] + [""] * (width - len(cells))
            yield SheetRow(line, place, [_unless_blank(cells[index]) for index in indices], cells)


def _split(lines: Iterable[str], name: str, header: _HeaderRow) -> Iterator[tuple[int, list[str]]]:
    """Strictly, since a stray quote would otherwise swallow the rows after it."""
    coming, line, again = iter(lines), header.last_line + 1, deque[str]()
    taken: list[str] = []  # the lines of the row that is being read

    def take() -> str:
        if text := again.popleft() if again else next(coming, ""):
            taken.append(text)
        return text

    while first := take():
        own = chain([first], iter(take, ""))
        try:
            cells = next(csv.reader(own, delimiter=header.delimiter, skipinitialspace=header.is_spaced, strict=True))
        except csv.Error as error:
            may_be_unquoted = header.delimiter in ("\t", _NO_DELIMITER) and len(first) <= MAX_ROW_CHARACTERS
            if not (may_be_unquoted and (len(taken) == 1 or _are_rows_of_tsv(taken[:2], header))):
                raise ValueError(
                    f"{name}, line {line}, cannot be read ({error}). Close each quoted cell, write a quote inside it "
                    f'as "", and keep it under {MAX_ROW_CHARACTERS:,} characters.'
                ) from None
            cells = first.rstrip("\r\n").split(header.delimiter)  # many programs write TSV without quoting
            again.extendleft(reversed(taken[1:]))
            del taken[1:]
        if len(taken) > 2 and _are_rows_of_tsv(taken, header):  # two such lines may be chance
            raise ValueError(
                f"{name}, lines {line} to {line + len(taken) - 1}, may be one row with a quoted cell, or a row each. "
                "Remove the quote that opens the cell, or save the table as CSV."
            )
        yield line, cells
        line += len(taken)
        taken.clear()


def _are_rows_of_tsv(lines: Iterable[str], header: _HeaderRow) -> bool:
    """Whether each has a cell for every column, if quotes are text."""
    return header.delimiter == "\t" and all(line.count("\t") == len(header.cells) - 1 for line in lines)


def _json_rows(lines: Iterable[str], name: str, columns: Sequence[str], is_array: bool) -> Iterator[SheetRow]:
    """An object may leave out what is blank, so only a key that none has is an error."""
    unseen: dict[str, str] | None = None  # each with its message
    for entry in _entries(lines, name, is_array):
        try:
            record = json.loads(entry.text)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{entry.place} is not JSON ({error}). Write one object on each line.") from None
        if not isinstance(record, dict):
            raise ValueError(f"{entry.place} is not a JSON object. Write one object on each line.")
        keys = [_find_column(list(record), column, entry.place) for column in columns]
        absent = [column for column, key in zip(columns, keys, strict=True) if key is None]
        if unseen is None:
            unseen = {column: f"{entry.place} has no key {column!r}. It has: {_listed(record)}." for column in absent}
        unseen = {column: message for column, message in unseen.items() if column in absent}
        values = [None if key is None else _unless_blank(record[key]) for key in keys]
        yield SheetRow(entry.line, entry.place, values, record, entry.text)
    if unseen:
        raise ValueError(next(iter(unseen.values())))


def _entries(lines: Iterable[str], name: str, is_array: bool) -> Iterable[Entry]:
    if not is_array:
        return (Entry(name, number, line) for number, line in enumerate(lines, 1) if line.strip())
    whole = io.StringIO()
    for line in lines:
        if whole.write(line) and whole.tell() > MAX_ARRAY_CHARACTERS:
            raise ValueError(f"{name} is one array of over {MAX_ARRAY_CHARACTERS:,} characters. Write one row a line.")
    return split_json(whole.getvalue(), name)


def _find_column(names: Sequence[str], wanted: str, place: str) -> str | None:
    found = [name for name in names if name == wanted] or [name for name in names if fold(name) == fold(wanted)]
    if len(found) > 1:
        raise ValueError(f"{place} has {len(found)} columns named {wanted!r}. Rename all but one.")
    return found[0] if found else None


def _unless_blank(value: Any) -> Any:
    return None if isinstance(value, str) and not value.strip() else value


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:40]) for name in islice(names, 20))
