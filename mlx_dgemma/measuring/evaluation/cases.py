"""Rows of a data set as questions: each one's last reply is held back, and is the answer."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ...text import markers
from ...text.datasets.rows import Row, each_checked, find_split, read_rows
from ...text.datasets.shapes import read_row
from ...text.datasets.turns import find_turns
from ...text.history import normalize
from ...text.labelled import LabelledTable
from ...text.messages import Conversation, unescape
from ...text.questions import TypedQuestion, read_state
from ...text.spreadsheets import TABLE_SUFFIXES
from ..shared import scoring

MAX_ROWS = 100_000
_TEXT_SCORERS = {"text": scoring.same_text, "number": scoring.same_number, "json": scoring.same_json}

T = TypeVar("T")


class Chat(NamedTuple):
    conversation: Conversation  # normalized, and without the answer
    tools: list[dict[str, Any]]  # for the parser and the constraints, as a caller would give them
    thinking: bool


class Choosing(NamedTuple):
    """A decision. It is right if every question that has a label is."""

    state: str
    questions: Mapping[str, TypedQuestion]
    labelled: list[str]

    def as_text(self, choices: Mapping[str, str]) -> str:
        if len(self.questions) == 1:
            return choices[self.labelled[0]]
        return "\n".join(f"{name}: {choices[name]}" for name in self.labelled)


@dataclass(frozen=True, kw_only=True)
class Case:
    place: str  # in its file, whose path it leaves out
    kind: str  # by which the report groups it
    asked: Chat | Choosing | str  # a string is plain text to go on with
    match: str
    answer: str
    calls: Sequence[scoring.Call] = ()

    def is_right(self, text: str, calls: Sequence[scoring.Call]) -> bool:
        if self.match == "calls":
            return scoring.same_calls(calls, self.calls) and bool(calls or text.strip())
        if self.match == "choice":
            return text == self.answer
        return not calls and _TEXT_SCORERS[self.match](text, self.answer)

    @property
    def question(self) -> str:
        """The last of the prompt, for a reader."""
        if isinstance(self.asked, str):
            return self.asked
        if isinstance(self.asked, Choosing):
            return self.asked.state
        content = self.asked.conversation.messages[-1]["content"]
        if not isinstance(content, str):  # a tool's result
            return json.dumps(_unescaped(content), ensure_ascii=False)
        return unescape(content.replace(markers.IMAGE, "[image] "))


class CaseSet(NamedTuple):
    cases: list[Case]
    file_name: str | None  # None for the built-in set
    available_rows: int


def find_test_file(data: Path) -> Path:
    if not data.is_dir():
        return data
    if (found := find_split(data, "test") or find_split(data, "valid")) is None:
        raise FileNotFoundError(f"{data} has no test.jsonl or valid.jsonl. Add one, or give --data the file itself.")
    return found


def read_cases(path: Path, match: str | None, limit: int | None) -> CaseSet:
    """The first `limit` rows."""
    if path.suffix.lower() in TABLE_SUFFIXES:
        raise ValueError(f"{path} is a table. To score decisions on it, add --column, --label-column and --choices.")
    rows = read_rows(path)

    def read(row: Row) -> Case:
        return make_case(row.read(), path.parent, row.place.removeprefix(f"{path}, "), match)

    cases = each_checked(_first(rows, limit, path), read, "Nothing was run. Repair or remove these rows:")
    return CaseSet(cases, path.name, len(rows))


def read_decisions(path: Path, table: LabelledTable, limit: int | None, say: Callable[[str], None]) -> CaseSet:
    rows = table.read(path, say)
    cases = [
        make_decision(read_state(row.state), table.questions, row.labels, row.place.removeprefix(f"{path}, "))
        for row in _first(rows, limit, path)
    ]
    return CaseSet(cases, path.name, len(rows))


def make_decision(state: str, questions: Mapping[str, TypedQuestion], labels: Mapping[str, int], place: str) -> Case:
    """A label is the right option's number."""
    asked = Choosing(state, questions, list(labels))
    answer = asked.as_text({name: questions[name].names[label] for name, label in labels.items()})
    return Case(place=place, kind="decision", asked=asked, match="choice", answer=answer)


def make_case(row: object, folder: Path, place: str, match: str | None = None) -> Case:
    """`folder` is where the paths of images start. An answer with tool calls is matched by those, whatever `match`."""
    body = read_row(row, folder).body
    asked, answer, calls = _hold_back_end(body) if isinstance(body, str) else _hold_back_reply(body)
    match = "calls" if calls else match or scoring.suggest_match(answer)
    if match == "number" and scoring.last_number(answer) is None:
        raise ValueError("its answer has no number, which --match number needs.")
    if match == "json" and not scoring.is_json(answer):
        raise ValueError("its answer is not JSON, which --match json needs.")
    if match == "calls" and (isinstance(asked, str) or not asked.tools):
        raise ValueError("it has neither tools nor calls, so --match calls would find any reply right.")
    return Case(place=place, kind=match, asked=asked, match=match, answer=answer, calls=calls)


def identify_cases(cases: Sequence[Case]) -> str:
    """Equal for the same questions and answers, however their file was saved. Images count by their place alone."""
    digest = hashlib.sha256()
    for case in cases:
        asked: object = case.asked
        if isinstance(asked, Chat):
            asked = [asked.conversation.messages, asked.tools, asked.thinking]
        digest.update(json.dumps([asked, case.match, case.answer, case.calls], sort_keys=True, default=vars).encode())
    return digest.hexdigest()[:8]


def _first(rows: list[T], limit: int | None, path: Path) -> list[T]:
    if len(chosen := rows[:limit]) > MAX_ROWS:
        raise ValueError(f"{path} has {len(rows):,} rows, and at most {MAX_ROWS:,} are run. Take a part with --rows.")
    return chosen


def _hold_back_reply(given: Conversation) -> tuple[Chat | str, str, list[scoring.Call]]:
    """The prompt is the one on which `finetune` trains that reply."""
    whole = normalize(given)
    if not (turns := list(find_turns(whole.messages))):
        raise ValueError("it has no answer: an assistant's message after another message, without 'weight': 0.")
    last = turns[-1]
    reply = whole.messages[last.start : last.stop]
    calls = [_unescaped(call["function"]) for message in reply for call in message.get("tool_calls", ())]
    text = "".join(message["content"].strip() for message in reply)
    if markers.IMAGE in text:
        raise ValueError("its answer has an image, and the model writes only text. Move it to a user's message.")
    if not text and not calls:
        raise ValueError("its answer is empty.")
    before = replace(whole, messages=whole.messages[: last.start])
    # A row may train calls of tools that it does not declare. The parser finds calls only where it is given tools.
    tools = _unescaped(given.tools) or [{"type": "function", "function": {"name": call["name"]}} for call in calls]
    return Chat(before, tools, last.thinking), unescape(text), calls


def _hold_back_end(text: str) -> tuple[Chat | str, str, list[scoring.Call]]:
    """Plain text has no reply, so its last line stands for one, or the last word of its only line."""
    text = text.rstrip()
    cut = text.rfind("\n") + 1
    if not text[:cut].strip():
        cut = len(text.removesuffix(text.split()[-1]).rstrip())
    return text[:cut], text[cut:].strip(), []


def _unescaped(value: Any) -> Any:
    """As it was before it was prepared for the template."""
    if isinstance(value, dict):
        return {unescape(key.replace(markers.QUOTE, "")): _unescaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_unescaped, value))
    return unescape(value) if isinstance(value, str) else value
