"""A file of prompts: JSON, a table, or one plain prompt a line. A pipe has no telling name, so the content counts."""

import csv
import io
import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from .messages import is_indented_block, require_text
from .records import naming, split_json, split_lines
from .spreadsheets import JSON_SUFFIXES, TABLE_SUFFIXES, fold, read_spreadsheet

_JSON_START = re.compile(r'\s*(\{\s*"|\[\s*[{"])')
_DELIMITERS = ",;\t"
_SAMPLED_ROWS, _MAX_WORDS_IN_A_NAME = 10, 4


class FilePrompt(NamedTuple):
    number: int  # of its line, or of its item in an array
    place: str
    content: dict[str, Any]  # has either `prompt` or `messages`, and its keys are in lower case
    cells: dict[str, str] | None = None  # a table's row, by its header


def read_prompts(text: str, file_name: str, limit: int, column: str | None = None) -> list[FilePrompt]:
    """`column` names the table's column, or the objects' key, that holds the prompt."""
    name = file_name.lower()
    if not text.strip():
        records: Iterator[FilePrompt] = iter(())
    elif name.endswith(JSON_SUFFIXES) or (not name.endswith(TABLE_SUFFIXES) and _is_json(text, name)):
        records = _from_json(text, file_name, column)
    elif name.endswith(TABLE_SUFFIXES) or column is not None or _has_header(text):
        records = _from_table(text, file_name, column)
    elif not name.endswith(".txt") and (columns := _columns(text)):
        raise ValueError(
            f"{file_name} seems to be a table, with the columns {', '.join(map(repr, columns[:20]))}. Rename the "
            "prompts' column to 'prompt', or name it with generate's --column. If each line is a prompt, save the "
            "file as .txt."
        )
    else:
        lines = split_lines(text, file_name)
        records = (FilePrompt(each.line, each.place, {"prompt": each.text.strip()}) for each in lines)
    if not (read := list(islice(records, limit + 1))):
        raise ValueError(f"{file_name} has no prompts. Write one on each line.")
    if len(read) > limit:
        raise ValueError(f"{file_name} has more than {limit:,} prompts, the most that are run. Cut it.")
    return read


def ends_in_reply(messages: object) -> bool:
    """As the rows of training data do."""
    last = messages[-1] if isinstance(messages, list) and messages else None
    return isinstance(last, dict) and last.get("role") == "assistant"


def _is_json(text: str, name: str) -> bool:
    """In a `.txt` file, other JSON than ours is a prompt like any other."""
    if name.endswith(".txt"):
        first = _parsed(_first_line(text))
        return isinstance(first, dict) and any(key.lower() in ("prompt", "messages") for key in first)
    if _JSON_START.match(text):
        return True
    return all(isinstance(_parsed(line), str) for line in text.split("\n") if line.strip())


def _has_header(text: str) -> bool:
    names = [fold(cell).strip('"') for cell in re.split(f"[{_DELIMITERS}]", _first_line(text))]
    return "prompt" in names and all(len(name.split()) <= 2 for name in names)


def _columns(text: str) -> list[str]:
    """The header, if it is short names and the first rows are as wide. In prose, a space follows a comma."""
    for delimiter in _DELIMITERS:
        try:
            header, *rows = islice(filter(None, csv.reader(io.StringIO(text), delimiter=delimiter)), _SAMPLED_ROWS)
        except csv.Error:
            continue
        has_names = all(len(name.split()) <= _MAX_WORDS_IN_A_NAME and not name.startswith(" ") for name in header)
        if len(header) > 1 and has_names and rows and all(len(row) == len(header) for row in rows):
            return header
    return []


def _first_line(text: str) -> str:
    return text.lstrip().partition("\n")[0]


def _parsed(line: str) -> object:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _from_json(text: str, file_name: str, column: str | None) -> Iterator[FilePrompt]:
    for entry in split_json(text, file_name):
        with naming(entry.place):
            content = _read_object(entry.text.strip(), column)
        yield FilePrompt(entry.item or entry.line, entry.place, content)


def _read_object(line: str, column: str | None) -> dict[str, Any]:
    remedy = 'Write one {"prompt": "..."} or {"messages": [...]} on each line.'
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"this is not JSON ({error}). {remedy}") from None
    record = {"prompt": record} if isinstance(record, str) else record
    record = {key.lower(): value for key, value in record.items()} if isinstance(record, dict) else {}
    # A table's export has every column in every row.
    record = {key: value for key, value in record.items() if value is not None or key not in ("prompt", "messages")}
    if column is not None:
        if (key := column.lower()) not in record:
            raise ValueError(f"it has no key {column!r}, only {', '.join(map(repr, islice(record, 20))) or 'none'}.")
        if key != "prompt" and record.keys() & {"prompt", "messages"}:
            raise ValueError(f"it has a prompt or messages beside {column!r}. Remove that key, or leave --column out.")
        record["prompt"] = record[key]
    if ("prompt" in record) == ("messages" in record):
        raise ValueError(f"it needs either a prompt or messages. {remedy}")
    if "prompt" in record and not require_text("prompt", record["prompt"]).strip():
        raise ValueError("the prompt is empty. Remove the line.")
    return record


def _from_table(text: str, file_name: str, column: str | None) -> Iterator[FilePrompt]:
    try:
        sheet = read_spreadsheet(io.BufferedReader(io.BytesIO(text.encode())), file_name, [column or "prompt"])
    except ValueError as error:
        if column is not None:
            raise
        raise ValueError(f"{error} Rename the prompts' column, or name it with generate's --column.") from None
    for row in sheet.rows:
        if row.values[0] is None:
            raise ValueError(f"{row.place}: the prompt is empty. Remove the row.")
        prompt = require_text(f"{row.place}: the prompt", row.values[0])
        content = {"prompt": prompt.rstrip() if is_indented_block(prompt) else prompt.strip()}
        yield FilePrompt(row.line, row.place, content, _by_header(sheet.header or [], list(row.content)))


def _by_header(header: list[str], cells: list[str]) -> dict[str, str]:
    """A filled cell whose column has no name of its own goes by the column's number."""
    named: dict[str, str] = {}
    for number, (name, cell) in enumerate(zip(header, cells, strict=False), 1):
        if name.strip() and name.strip() not in named:
            named[name.strip()] = cell
        elif cell.strip():
            named[f"column {number}"] = cell
    return named
