"""A table's rows, written back with their answers beside them."""

import csv
import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ..engine.responses import Answer
from ..text.questions import TypedQuestion
from ..text.spreadsheets import TABLE_SUFFIXES, SheetRow, Spreadsheet, fold

# Also after a delimiter, since a spreadsheet may split the line at another one than the file's.
_FORMULA_START = re.compile(r"""(^|[,;|\t\r\n])(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])""")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")
_DIGITS = 6

Answers = Mapping[str, Answer]


class AnswerColumns:
    """With several questions, each one's columns start with its id."""

    def __init__(self, questions: Mapping[str, TypedQuestion], prefix: str, can_abstain: bool) -> None:
        self._columns: dict[str, tuple[str, str, str | None]] = {}  # a question's id, a field, and an option
        for name, question in questions.items():
            own = {field: (name, field, None) for field in _fields(question, can_abstain)}
            options = {f"p_{option}": (name, "probabilities", option) for option in question.names}
            start = f"{prefix}{name}_" if len(questions) > 1 else prefix
            for column, source in [*own.items(), *options.items()]:
                if self._columns.setdefault(start + column, source) != source:
                    raise ValueError(f"Two questions would both write the column {start + column!r}. Change an id.")
        self._folded = set(map(fold, self._columns))

    @property
    def names(self) -> list[str]:
        return list(self._columns)

    def require_free(self, taken: Any, place: str) -> None:
        for name in taken:
            if fold(name) in self._folded:
                raise ValueError(f"{place} has a column {name!r} already. Add --prefix new_ for the answers' columns.")

    def values(self, answers: Answers | None) -> list[Any]:
        """None for a row that has no answers, and for the choice of one that abstains."""
        if answers is None:
            return [None] * len(self._columns)
        return [_value(answers[name], field, option) for name, field, option in self._columns.values()]


class RowWriter:
    """In the input's format. A name such as .tsv only changes the delimiter."""

    def __init__(self, write: Callable[[str], object], sheet: Spreadsheet, columns: AnswerColumns, suffix: str) -> None:
        self._write, self._columns, self._line_end = write, columns, sheet.line_end
        delimiter = "\t" if suffix == ".tsv" else sheet.delimiter
        self._csv = csv.writer(self, delimiter="," if (suffix, delimiter) == (".csv", "\t") else delimiter)
        if sheet.header is not None:
            if sheet.has_bom and suffix:  # Excel needs it, and a pipe does not
                write("\ufeff")
            self._csv.writerow([*sheet.header, *map(_as_cell, columns.names)])

    def write(self, row: str) -> None:
        """For the CSV writer, which must keep its own line end to quote a cell that holds either kind."""
        self._write(row.removesuffix("\r\n") + self._line_end)

    def add(self, row: SheetRow, answers: Answers | None) -> None:
        values = self._columns.values(answers)
        if isinstance(row.content, list):
            self._csv.writerow([*row.content, *map(_as_cell, values)])
            return
        self._columns.require_free(row.content, row.place)
        # Its own part is not written anew, which would round numbers. No string in it holds a raw line break.
        own = re.sub(r"[\r\n][ \t\r\n]*", " ", row.json_text.strip().removesuffix("}")).rstrip()
        added = json.dumps(dict(zip(self._columns.names, values, strict=True)), ensure_ascii=False).removeprefix("{")
        self._write(f"{own}{', ' if row.content else ''}{added}\n")


def require_same_format(sheet: Spreadsheet, output: Path | None) -> None:
    own, others = (".jsonl", TABLE_SUFFIXES) if sheet.header is None else (".csv", (".jsonl", ".ndjson"))
    if output and output.suffix.lower() in (*others, ".json", ".xlsx"):
        raise ValueError(f"These rows are written as {own[1:].upper()}. End --output with {own}.")


def _fields(question: TypedQuestion, can_abstain: bool) -> list[str]:
    fields = ["choice", "confidence", "coverage"]
    if question.kind == "score":
        fields.append("score")
    if can_abstain:
        fields.append("abstained")
    return fields


def _value(answer: Answer, field: str, option: str | None) -> Any:
    if field == "choice" and answer.abstained:
        return None
    value = getattr(answer, field) if option is None else answer.probabilities[option]
    return round(value, _DIGITS) if isinstance(value, float) else value


def _as_cell(value: Any) -> str:
    if isinstance(value, str):
        return value if _NUMBER.fullmatch(value) else _FORMULA_START.sub(r"\1'", value)
    if isinstance(value, float):
        return f"{value:.{_DIGITS}f}"
    return "" if value is None else json.dumps(value)
