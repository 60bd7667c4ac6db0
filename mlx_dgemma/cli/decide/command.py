"""`mlx-dgemma decide`."""

import json
import sys
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import click

from ...config.checks import require_int
from ...engine.calibration import MAX_READS, read_calibration
from ...engine.responses import LOW_COVERAGE, Answer
from ...text.documents import read_document
from ...text.tables import layout, one_line
from ..loading.model import reach_model, server_options
from ..shared.common import Command, inform, model_options, quiet_option, shard_option
from ..shared.flags import INPUT_FILE, OUTPUT_FILE, refuse
from ..shared.question_flags import Questions, column_option, question_options, reads_option, require_questions

_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".xlsx")
_BAR_WIDTH, _MAX_SHOWN = 20, 10


@click.command(cls=Command)
@click.argument("source", metavar="[TEXT | TABLE]", required=False)
@question_options
@column_option
@click.option("-o", "--output", type=OUTPUT_FILE, help="For the rows and their answers. A stopped run goes on.")
@click.option("--prefix", default="", help="Put this before the name of each column that is added.")
@click.option("--image", "images", type=INPUT_FILE, multiple=True, help="An image to decide about, with or as TEXT.")
@click.option("--json/--no-json", "as_json", help="Print the decision about TEXT as one JSON object.")
@click.option("--calibration", type=INPUT_FILE, help="A file from mlx-dgemma calibrate. It brings its questions.")
@reads_option
@click.option("--seed", type=int, default=0, show_default=True, help="Decides the noise.")
@quiet_option
@model_options
@shard_option
@server_options
def decide(
    source: str | None,
    questions: Questions | None,
    column: str | None,
    output: Path | None,
    prefix: str,
    images: tuple[Path, ...],
    as_json: bool,
    calibration: Path | None,
    reads: int | None,
    seed: int,
    quiet: bool,
    **model_flags: Any,
) -> None:
    """Answer questions about a text, with probabilities, or about each row of a CSV, TSV or JSONL file.

    Without TEXT, it is read from stdin. A TABLE needs --column.
    """
    from ...engine.decisions import Decider

    if calibration:
        fitted = read_calibration(calibration)
        questions = questions or fitted.asked
        fitted.require_questions(questions, reads, calibration)
    questions = require_questions(questions)
    require_int("--seed", seed, 0)
    require_int("--reads", 1 if reads is None else reads, 1, MAX_READS)
    make_decider = partial(Decider, questions=questions, reads=reads, seed=seed, calibration=calibration)
    load = partial(reach_model, **model_flags)
    if column is not None:
        from .table import decide_table

        refuse(("images", "as_json"), "it is for one text, and --column is for a table.")
        if source is None and sys.stdin.isatty():
            raise click.UsageError("Give the table that has this --column.")
        table = Path("/dev/stdin" if source in (None, "-") else str(source)).expanduser()
        output = None if output == Path("-") else output
        decide_table(table, column, output, prefix, questions, calibration, load, make_decider)
        return
    state = _read_state(source, bool(images))
    refuse(("output", "prefix"), "it is for a table, which needs --column.")
    model, tokenizer = load()
    (decision,) = model.stream(model.prepare(make_decider(model, tokenizer).request(state, images)))
    click.echo(json.dumps(asdict(decision)) if as_json else _describe(questions, decision.answers))
    if any(answer.coverage < LOW_COVERAGE for answer in decision.answers.values()):
        inform(f"With a coverage under {LOW_COVERAGE}, the model wanted none of the options. Reword that question.")


def _read_state(source: str | None, has_images: bool) -> str:
    if source is None and has_images:
        return ""
    if source is None and sys.stdin.isatty():
        raise click.UsageError("Give a text to decide about, or a table and its --column.")
    if source is None or source == "-":
        return read_document(sys.stdin.buffer, "stdin")
    if _names_a_file(source):
        raise click.UsageError(
            f"{source} names a file. For a table, add --column with the name of the column that holds the text. "
            "For one text, send the file to stdin."
        )
    return source


def _names_a_file(source: str) -> bool:
    if source.lower().endswith(_TABLE_SUFFIXES) and " " not in source:
        return True
    try:
        return Path(source).is_file()
    except OSError:  # too long for a name
        return False


def _describe(questions: Questions, answers: Mapping[str, Answer]) -> str:
    blocks = []
    for name, answer in answers.items():
        question = questions[name]
        shown = {each: f"{each} {text[:40]}" if question.kind == "score" else each for each, text in question.options}
        figures = f"confidence {answer.confidence:.2f}, coverage {answer.coverage:.2f}, spread {answer.spread:.2f}"
        if answer.score is not None:
            figures = f"score {answer.score:.2f}, {figures}"
        verdict = "abstains" if answer.abstained else shown[answer.choice]
        options = list(answer.probabilities.items())
        if len(options) > _MAX_SHOWN:
            options = sorted(options, key=lambda option: -option[1])[:_MAX_SHOWN]
        lines = layout([[shown[option], f"{share:.3f}"] for option, share in options]).split("\n")
        bars = ("#" * round(share * _BAR_WIDTH) for _, share in options)
        rows = (f"  {line}  {bar}".rstrip() for line, bar in zip(lines, bars, strict=True))
        blocks.append("\n".join([one_line(f"{name}: {verdict} ({figures})"), *rows]))
    return "\n\n".join(blocks)
