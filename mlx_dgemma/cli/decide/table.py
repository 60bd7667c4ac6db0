"""`mlx-dgemma decide` on a table."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import click
from tqdm import tqdm

from ...batch.answer_columns import AnswerColumns, RowWriter, require_same_format
from ...batch.decisions import TableDecider
from ...batch.saved_answers import open_saved_answers
from ...config.checks import format_count
from ...engine.base import BaseEngine
from ...engine.decisions import Decider
from ...engine.responses import LOW_COVERAGE
from ...system.files import check_outputs, replacing
from ...system.progress import progress_bar
from ...text.labelled import as_state
from ...text.spreadsheets import SheetRow, Spreadsheet, open_spreadsheet
from ...text.terminal import printable
from ...text.tokenizer import Tokenizer
from ..shared.common import describe, inform, is_quiet
from ..shared.question_flags import Questions, questions_file


def decide_table(
    path: Path,
    column: str,
    output: Path | None,
    prefix: str,
    questions: Questions,
    calibration: Path | None,
    load: Callable[[], tuple[BaseEngine[Any], Tokenizer]],
    make_decider: Callable[[BaseEngine[Any], Tokenizer], Decider],
) -> None:
    if not path.exists() or path.is_dir():
        raise FileNotFoundError(f"There is no file {path}. With --column, give a CSV, TSV or JSONL file.")
    check_outputs({"--output": output}, [path, calibration, questions_file()])
    output = output and output.expanduser().resolve()
    columns = AnswerColumns(questions, prefix, can_abstain=calibration is not None)
    is_reread = path.is_file() and not str(path).startswith("/dev/")
    total = _check_rows(path, column, columns) if is_reread else None
    with ExitStack() as stack:
        sheet = stack.enter_context(open_spreadsheet(path, [column]))
        columns.require_free(sheet.header or (), str(path))
        require_same_format(sheet, output)
        model, tokenizer = load()
        decider = make_decider(model, tokenizer)
        saved = stack.enter_context(open_saved_answers(output)) if output else None
        with _writing(output) as write, progress_bar(total=total, unit=" rows", disable=is_quiet()) as bar:
            table = TableDecider(model, decider, saved, bar.update)
            writer = RowWriter(write, sheet, columns, output.suffix.lower() if output else "")
            counts = _run(table, sheet, writer, bar)
        _summarize(counts, table.resumed, output)
        if counts["failed"]:  # inside the block, so that the other rows' answers stay saved
            raise click.ClickException(f"{format_count(counts['failed'], 'row')} got no answer, for the reasons above.")


def _check_rows(path: Path, column: str, columns: AnswerColumns) -> int:
    """Before the load, so that a bad line near the end costs no wait. Returns their number."""
    count = 0
    with open_spreadsheet(path, [column]) as sheet:
        for row in sheet.rows:
            count += 1
            if sheet.header is None:
                columns.require_free(row.content, row.place)
    if not count:
        raise ValueError(f"{path} has no rows under its header. Save the table again.")
    return count


def _run(table: TableDecider, sheet: Spreadsheet, writer: RowWriter, bar: tqdm) -> Counter[str]:
    def state_of(row: SheetRow) -> Any:
        return None if row.values[0] is None else as_state(row.values[0])

    counts = Counter[str]()
    for row, outcome in table.run(sheet.rows, state_of):
        counts["rows"] += 1
        if isinstance(outcome, Exception):
            counts["failed"] += 1
            bar.write(f"{printable(row.place)}: {describe(outcome)}", sys.stderr)
            outcome = None
        elif outcome is None:
            counts["blank"] += 1
        else:
            counts["abstained"] += any(answer.abstained for answer in outcome.values())
            counts["uncovered"] += any(answer.coverage < LOW_COVERAGE for answer in outcome.values())
        writer.add(row, outcome)
    return counts


@contextmanager
def _writing(output: Path | None) -> Iterator[Callable[[str], object]]:
    """Half a character, which JSON can hold, is written as JSON's escape for it."""
    if output:
        with (
            replacing(output, private=True) as partial,
            partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
        ):
            yield file.write
    elif sys.stdout.isatty():
        yield lambda text: tqdm.write(printable(text), end="")
    else:
        yield lambda text: sys.stdout.buffer.write(text.encode(errors="backslashreplace"))


def _summarize(counts: Counter[str], resumed: int, output: Path | None) -> None:
    inform(f"Wrote {format_count(counts['rows'], 'row')}" + (f" to {output}." if output else "."))
    for count, words in (
        (resumed, "answered already, by an earlier run or as an equal row"),
        (counts["blank"], "with no text, and so no answer"),
        (counts["abstained"], "with an answer that abstains"),
        (counts["uncovered"], f"with a coverage under {LOW_COVERAGE}: the model wanted none of the options"),
    ):
        if count:
            inform(f"  {count:,} {words}")
