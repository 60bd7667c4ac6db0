"""A table of states with their right answers, for calibrating and for training."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..config.checks import format_count
from .questions import TypedQuestion
from .records import naming
from .spreadsheets import fold, open_spreadsheet

MAX_LABELLED_ROWS = 1_000_000
_TRUTHS = {"true": 0, "yes": 0, "y": 0, "1": 0, "false": 1, "no": 1, "n": 1, "0": 1}


class LabelledRow(NamedTuple):
    place: str
    state: Any
    labels: dict[str, int]  # the right option's number, for each question whose cell is not blank


class LabelledTable(NamedTuple):
    """Where a table has what."""

    questions: Mapping[str, TypedQuestion]
    column: str
    label_columns: Mapping[str, str]  # by question

    def read(self, path: Path, say: Callable[[str], None]) -> list[LabelledRow]:
        """Without the rows that lack the state or every label."""
        rows, skipped = [], 0
        with open_spreadsheet(path, [self.column, *self.label_columns.values()]) as sheet:
            for row in sheet.rows:
                state, *cells = row.values
                given = {name: cell for name, cell in zip(self.label_columns, cells, strict=True) if cell is not None}
                if state is None or not given:
                    skipped += 1
                    continue
                with naming(row.place):
                    labels = {name: find_option(self.questions[name], cell) for name, cell in given.items()}
                rows.append(LabelledRow(row.place, as_state(state), labels))
                if len(rows) > MAX_LABELLED_ROWS:
                    raise ValueError(f"{path} has over {MAX_LABELLED_ROWS:,} labelled rows. Use a sample of them.")
        if not rows:
            raise ValueError(f"{path} has no row with both a text and a label. Fill in those columns.")
        if skipped:
            say(f"{path}: left out {format_count(skipped, 'row')} with no text or no label.")
        return rows


def as_state(cell: Any) -> Any:
    """A number in JSONL is the text that it would be in a CSV."""
    return cell if isinstance(cell, str | dict | list) else json.dumps(cell)


def find_option(question: TypedQuestion, cell: Any) -> int:
    """By its name or, for a score, its level's text. Levels that are numbers go only by their text."""
    label = cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)
    spellings = [question.names]
    if question.kind == "score":
        has_numbers = any(_plain(each).lstrip("-").isdecimal() for each in question.descriptions)
        spellings = [question.descriptions] if has_numbers else [question.descriptions, question.names]
    if question.kind == "noul" and _plain(label) in _TRUTHS:
        return _TRUTHS[_plain(label)]
    for names in spellings:
        for form in (str, _plain):
            if len(found := [number for number, name in enumerate(names) if form(name) == form(label)]) == 1:
                return found[0]
    listed = ", ".join(repr(name[:40]) for names in spellings for name in names[:20])
    raise ValueError(f"the label {label[:40]!r} is not one of the options ({listed}). Correct it, or leave it blank.")


def _plain(label: str) -> str:
    """A table's export writes 2 as 2.0 in a column that has a blank."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", fold(label))
