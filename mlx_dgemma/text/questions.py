"""The questions of a decision, checked, and the state that they are about."""

import json
import re
import reprlib
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..config.checks import require_choice
from .messages import require_text

MAX_QUESTIONS = 256
MAX_OPTIONS = 255
MAX_LEVELS = 10
KINDS = ("noul", "choice", "score")
_FIELDS = ("type", "instructions", "criteria")
_TRUTHS = ("true", "false")


@dataclass(frozen=True, order=True)
class TypedQuestion:
    """Without its id, which never reaches the model. What was given as JSON is text here."""

    kind: str
    instructions: str
    names: tuple[str, ...]  # of its options: "true" and "false", a choice's own, or "0" and up
    descriptions: tuple[str, ...]  # one for each name, and empty where there is none

    def as_json(self) -> dict[str, Any]:
        """As `read_questions` takes it."""
        criteria = list(self.descriptions) if self.kind == "score" else dict(self.options)
        return {"type": self.kind, "instructions": self.instructions, "criteria": criteria}

    @property
    def options(self) -> list[tuple[str, str]]:
        return list(zip(self.names, self.descriptions, strict=True))


class QuestionError(ValueError):
    """`location` is the path to the fault among the questions."""

    def __init__(self, reason: str, *location: str) -> None:
        super().__init__("questions" + "".join(f"[{reprlib.repr(key)}]" for key in location) + f": {reason}")
        self.reason, self.location = reason, location


def read_questions(questions: object) -> dict[str, TypedQuestion]:
    if not isinstance(questions, Mapping) or not questions:
        raise QuestionError('give at least one question by its id, as in {"spam": {"type": "noul", ...}}.')
    if len(questions) > MAX_QUESTIONS:
        raise QuestionError(f"there are {len(questions):,}, and at most {MAX_QUESTIONS} are answered. Split them.")
    read = {}
    for name, question in questions.items():
        if not isinstance(name, str) or not name:
            raise QuestionError(f"an id must be a string that is not empty, unlike {reprlib.repr(name)}.")
        try:
            read[name] = _read_question(question)
        except (ValueError, TypeError) as error:
            raise QuestionError(str(error), name) from None
    return read


def read_state(state: object) -> str:
    if not isinstance(state, str | Mapping | list | tuple):
        raise TypeError(f"The state must be text, or an object or array of JSON, not {type(state).__name__}.")
    return _as_text("The state", state)


def _read_question(question: object) -> TypedQuestion:
    if not isinstance(question, Mapping):
        raise TypeError('it must be an object, such as {"type": "noul", "instructions": "Is it spam?"}.')
    for key in question:
        if key not in _FIELDS:
            raise ValueError(f"{reprlib.repr(key)} is no field of a question. Use type, instructions and criteria.")
    kind = str(require_choice("type", question.get("type"), KINDS))
    read_options = {"noul": _read_truths, "choice": _read_choices, "score": _read_levels}[kind]
    options = read_options(question.get("criteria"))
    descriptions = tuple(_as_text("A description", each).strip() for each in options.values())
    instructions = _as_text("instructions", question.get("instructions")).strip()
    return TypedQuestion(kind, instructions, tuple(options), descriptions)


def _read_truths(criteria: object) -> Mapping[str, object]:
    criteria = {} if criteria is None else criteria
    if not isinstance(criteria, Mapping) or not criteria.keys() <= set(_TRUTHS):
        raise ValueError('the criteria of a noul are descriptions under the strings "true" and "false", or absent.')
    return {name: criteria.get(name) for name in _TRUTHS}


def _read_choices(criteria: object) -> Mapping[str, object]:
    if not isinstance(criteria, Mapping):
        raise TypeError('the criteria of a choice are descriptions by name, such as {"spam": "Ads", "ham": null}.')
    if not 2 <= len(criteria) <= MAX_OPTIONS:
        raise ValueError(f"a choice needs from 2 to {MAX_OPTIONS} options, not {len(criteria):,}.")
    if not all(require_text("An option's name", name).strip() for name in criteria):
        raise ValueError("an option's name is blank. Name it, or remove it.")
    return criteria


def _read_levels(criteria: object) -> Mapping[str, object]:
    if not isinstance(criteria, list | tuple) or any(level is None for level in criteria):
        raise TypeError('the criteria of a score are its levels from low to high, such as ["calm", "angry"].')
    if not 2 <= len(criteria) <= MAX_LEVELS:
        raise ValueError(f"a score needs from 2 to {MAX_LEVELS} levels, not {len(criteria):,}.")
    return {str(number): level for number, level in enumerate(criteria)}


def _as_text(name: str, value: object) -> str:
    """The same however its line ends and its accents are encoded."""
    if value is not None and not isinstance(value, str):
        try:
            value = json.dumps(value, ensure_ascii=False, allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"{name} must be text or JSON ({error}).") from None
    return re.sub(r"\r\n?", "\n", unicodedata.normalize("NFC", require_text(name, value or "")))
