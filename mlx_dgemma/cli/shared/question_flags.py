"""The flags that ask questions and name a table's columns, for `decide`, `calibrate` and `finetune`."""

import csv
import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from ...text.documents import read_text_file
from ...text.labelled import LabelledTable
from ...text.questions import QuestionError, TypedQuestion, read_questions
from ...text.spreadsheets import fold
from .common import Callback
from .flags import INPUT_FILE

Questions = Mapping[str, TypedQuestion]
_ONLY_ID = "answer"

column_option = click.option("--column", help="The table's column, or JSONL's key, that holds the text.")
label_column_option = click.option(
    "--label-column",
    "label_columns",
    multiple=True,
    help="The column of right answers. With several questions, ID=COLUMN for each. [default: each question's id]",
)
reads_option = click.option(
    "--reads", type=int, help="Draws of noise to average. [default: one, and three more where it is unsure]"
)


def question_options(function: Callback) -> Callback:
    """The command receives them as one argument, `questions`, which is None if none was given."""

    @click.option("--instructions", help="The question. Alone, its answer is true or false.")
    @click.option("--choices", help="The answers to choose from, comma-separated.")
    @click.option("--levels", help="The levels of a score, from low to high, comma-separated.")
    @click.option("--questions", type=INPUT_FILE, help="A JSON file of questions by id, in place of those three.")
    @functools.wraps(function)
    def with_questions(
        instructions: str | None, choices: str | None, levels: str | None, questions: Path | None, **others: Any
    ) -> Any:
        if sum(each is not None for each in (choices, levels, questions)) > 1 or (questions and instructions):
            raise click.UsageError("Give --questions alone, or else one of --choices and --levels.")
        asked = _read_file(questions) if questions else _from_flags(instructions, choices, levels)
        return function(questions=asked, **others)

    return with_questions


def questions_file() -> Path | None:
    """The running command's, which none of its outputs may replace."""
    return click.get_current_context().params.get("questions")


def require_questions(questions: Questions | None) -> Questions:
    if questions is None:
        raise click.UsageError("There is no question. Give --choices, --levels, --instructions or --questions.")
    return questions


def describe_table(questions: Questions | None, column: str | None, label_columns: Sequence[str]) -> LabelledTable:
    questions = require_questions(questions)
    if len(set(questions.values())) < len(questions):
        raise ValueError("Two of the questions are the same but for their ids, so they get one answer. Remove one.")
    if column is None:
        raise click.UsageError("Name the column that holds the text, as in --column text.")
    columns = _read_label_columns(questions, label_columns)
    if fold(column) in map(fold, columns.values()):
        raise click.UsageError(f"{column!r} would be both the text and its right answer. Correct --label-column.")
    return LabelledTable(questions, column, columns)


def _read_label_columns(questions: Questions, given: Sequence[str]) -> dict[str, str]:
    columns = {name: name for name in questions}
    if list(questions) == [_ONLY_ID] and not given:
        raise click.UsageError("Name the column that holds the right answers, as in --label-column gold.")
    for each in given:
        if name := next((name for name in questions if each.startswith(f"{name}=")), None):
            columns[name] = each.removeprefix(f"{name}=")
        elif len(questions) == len(given) == 1:
            return dict.fromkeys(questions, each)
        else:
            raise click.UsageError(f"--label-column takes ID=COLUMN here, not {each!r}. The ids are {list(questions)}.")
    return columns


def _from_flags(instructions: str | None, choices: str | None, levels: str | None) -> Questions | None:
    question: dict[str, Any] = {"type": "noul", "instructions": instructions}
    if choices is not None:
        question |= {"type": "choice", "criteria": dict.fromkeys(_split("--choices", choices))}
    elif levels is not None:
        question |= {"type": "score", "criteria": _split("--levels", levels)}
    elif not (instructions or "").strip():
        return None
    try:
        return read_questions({_ONLY_ID: question})
    except QuestionError as error:
        raise click.UsageError(f"The question cannot be asked: {error.reason}") from None


def _split(flag: str, text: str) -> list[str]:
    """As a line of CSV, so quotes keep a comma in a name."""
    names = [name.strip() for row in csv.reader(text.splitlines(), skipinitialspace=True) for name in row]
    names = list(filter(None, names))
    if len(set(names)) < len(names):
        raise click.UsageError(f"{flag} has the same name twice. Give each once.")
    return names


def _read_file(path: Path) -> Questions:
    text = read_text_file(path)
    try:
        content = json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} cannot be read as JSON: {error}. Repair it.") from None
    if isinstance(content, dict) and isinstance(inner := content.get("questions"), dict) and "type" not in inner:
        content = inner  # a whole request, as the chat page copies it
    try:
        return read_questions(content)
    except QuestionError as error:
        raise ValueError(f"{path}: {error}") from None


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    content: dict[str, object] = {}
    for key, value in pairs:
        if key in content:
            raise ValueError(f"the key {key!r} stands twice in one object, so one of its values would be lost")
        content[key] = value
    return content
