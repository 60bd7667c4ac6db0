"""`mlx-dgemma calibrate`."""

from __future__ import annotations

import shlex
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..config.checks import require_int, require_number
from ..system.files import check_outputs, replacing
from ..system.progress import progress_bar
from .loading.model import reach_model, server_options
from .shared.common import Command, inform, is_quiet, model_options, quiet_option, shard_option
from .shared.flags import INPUT_FILE, OUTPUT_FILE
from .shared.question_flags import (
    Questions,
    column_option,
    describe_table,
    label_column_option,
    question_options,
    questions_file,
    reads_option,
)

if TYPE_CHECKING:
    from ..batch.answer_columns import Answers
    from ..batch.decisions import TableDecider
    from ..text.labelled import LabelledRow


@click.command(cls=Command)
@click.argument("table", type=INPUT_FILE)
@question_options
@column_option
@label_column_option
@click.option(
    "--max-error",
    type=click.FloatRange(1e-6, 1, max_open=True),
    help="The share of wrong answers to stay under, with 95% confidence, by abstaining where unsure.",
)
@click.option("-o", "--output", type=OUTPUT_FILE, required=True, help="The calibration file to write, as JSON.")
@click.option("--plot", type=OUTPUT_FILE, help="The reliability plot, as SVG. [default: OUTPUT's name.reliability.svg]")
@reads_option
@quiet_option
@model_options
@shard_option
@server_options
def calibrate(
    table: Path,
    questions: Questions | None,
    column: str | None,
    label_columns: tuple[str, ...],
    max_error: float | None,
    output: Path,
    plot: Path | None,
    reads: int | None,
    quiet: bool,
    **model_flags: Any,
) -> None:
    """Fit the probabilities of decide to a few hundred labelled rows of a CSV, TSV or JSONL file."""
    from ..batch.decisions import TableDecider
    from ..batch.saved_answers import open_saved_answers
    from ..engine.calibration import CALIBRATION, MAX_READS, CalibratedQuestion, Calibration
    from ..engine.decisions import Decider
    from ..measuring.calibrate import report
    from ..text.forms import FORM_VERSION

    layout, plot = describe_table(questions, column, label_columns), plot or output.with_suffix(".reliability.svg")
    questions = layout.questions
    if max_error is not None:
        require_number("--max-error", max_error)
    require_int("--reads", 1 if reads is None else reads, 1, MAX_READS)
    check_outputs({"--output": output, "--plot": plot}, [table, questions_file()])
    if plot.suffix.lower() != ".svg":
        raise click.UsageError("The plot is drawn as SVG. End --plot with .svg.")
    rows = layout.read(table, inform)
    _require_enough(rows, questions, max_error, table)
    model, tokenizer = reach_model(**model_flags)
    decider = Decider(model, tokenizer, questions, reads)
    with open_saved_answers(output.expanduser().resolve()) as saved:
        answers = _answer(TableDecider(model, decider, saved), rows)
        reports = {name: report.evaluate(name, rows, answers, max_error) for name in questions}
        fitted = {name: CalibratedQuestion.of(questions[name], each.rows, each.fit) for name, each in reports.items()}
        calibration = Calibration(_name(model_flags), model.fingerprint, FORM_VERSION, reads, max_error, fitted)
        for path, text in ((output, CALIBRATION.dump(calibration, indent=2) + "\n"), (plot, report.draw(reports))):
            with replacing(path, private=True) as partial:
                partial.write_text(text, encoding="utf-8")
    click.echo(report.describe(reports, max_error))
    inform(f"Wrote {output} and {plot}. Give decide or serve: --calibration {shlex.quote(str(output))}")


def _require_enough(rows: list[LabelledRow], questions: Questions, max_error: float | None, table: Path) -> None:
    from ..measuring.calibrate.fitting import rows_needed

    for name in questions:
        if (count := sum(name in row.labels for row in rows)) < (needed := rows_needed(max_error)):
            whose = f" for {name!r}" if len(questions) > 1 else ""
            goal = "a temperature" if max_error is None else f"an error of at most {max_error:g}"
            raise ValueError(
                f"{table} has too few labelled rows{whose}: {count:,}, where {goal} needs at least {needed:,}. "
                "Label more; a few hundred are better."
            )


def _answer(table: TableDecider, rows: list[LabelledRow]) -> list[Answers]:
    answers = []
    with progress_bar(total=len(rows), unit=" rows", disable=is_quiet()) as bar:
        table.on_row = bar.update
        for row, outcome in table.run(rows, attrgetter("state")):
            if outcome is None or isinstance(outcome, Exception):
                raise ValueError(f"{row.place}: {outcome} The other answers are saved for the next run.")
            answers.append(outcome)
    return answers


def _name(model_flags: dict[str, Any]) -> str:
    """Without the folders above them, which would tell the user's name to whoever gets the file."""
    paths = (model_flags["model_path"], model_flags["adapter_path"])
    return " with ".join(Path(path).expanduser().resolve().name for path in paths if path)
