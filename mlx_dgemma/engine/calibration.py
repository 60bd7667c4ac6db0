"""What `mlx-dgemma calibrate` fits, and its file."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from ..system.versioned import Format
from ..text.documents import read_text_file
from ..text.forms import FORM_VERSION
from ..text.questions import TypedQuestion, read_questions

CALIBRATION = Format("mlx-dgemma calibration", 1, "Make one with mlx-dgemma calibrate.")
MAX_READS = 64
_AGAIN = "Run mlx-dgemma calibrate again."


@dataclass(frozen=True)
class QuestionFit:
    temperature: float
    threshold: float | None = 0.0  # an answer abstains if its top probability is less, and always if this is None

    def __post_init__(self) -> None:
        if not self.temperature > 0:
            raise ValueError(f"a temperature must be above 0, not {self.temperature}")

    def apply(self, probabilities: np.ndarray) -> np.ndarray:
        """Along the last axis."""
        logs = np.log(np.maximum(probabilities, 1e-300))
        weights = np.exp((logs - logs.max(axis=-1, keepdims=True)) / self.temperature)
        return weights / weights.sum(axis=-1, keepdims=True)

    def answers(self, calibrated: np.ndarray) -> np.ndarray:
        return calibrated.max(axis=-1) >= (np.inf if self.threshold is None else self.threshold)


@dataclass(frozen=True)
class CalibratedQuestion:
    type: str
    instructions: str
    options: list[list[str]]  # each a name and a description; a list, since their order counts
    rows: int  # that had a label for it
    fit: QuestionFit

    def __post_init__(self) -> None:
        self.question  # noqa: B018 (a file's fault should show as it is read)

    @classmethod
    def of(cls, question: TypedQuestion, rows: int, fit: QuestionFit) -> "CalibratedQuestion":
        return cls(question.kind, question.instructions, list(map(list, question.options)), rows, fit)

    @property
    def question(self) -> TypedQuestion:
        options = dict(self.options)
        stored = TypedQuestion(self.type, self.instructions, tuple(options), tuple(options.values()))
        return read_questions({"stored": stored.as_json()})["stored"]


@dataclass(frozen=True)
class Calibration:
    model: str  # for messages
    weights: str  # `Engine.fingerprint`
    form_version: int
    reads: int | None
    max_error: float | None
    questions: dict[str, CalibratedQuestion]

    def __post_init__(self) -> None:
        if not self.questions or not (self.reads is None or 1 <= self.reads <= MAX_READS):
            raise ValueError(f"it needs questions, and from 1 to {MAX_READS} reads")

    @cached_property
    def asked(self) -> dict[str, TypedQuestion]:
        return {name: each.question for name, each in self.questions.items()}

    def fits_for(self, questions: Mapping[str, TypedQuestion]) -> dict[str, QuestionFit] | None:
        """By the given ids, or None for other questions. All must be the same, since they share a prompt."""
        fits = {question: self.questions[name].fit for name, question in self.asked.items()}
        if fits.keys() != set(questions.values()):
            return None
        return {name: fits[question] for name, question in questions.items()}

    def require_questions(
        self, questions: Mapping[str, TypedQuestion], reads: int | None, path: object
    ) -> dict[str, QuestionFit]:
        if (fits := self.fits_for(questions)) is None:
            raise ValueError(
                f"{path} was fitted to other questions, which it lists. Ask the same ones, with their options in the "
                "same order, or calibrate these."
            )
        if reads not in (None, self.reads):
            raise ValueError(f"{path} was fitted with another number of reads. Leave reads out, and its own is used.")
        return fits

    def require_weights(self, fingerprint: str, path: object) -> None:
        if fingerprint != self.weights:
            raise ValueError(f"{path} was fitted to other weights or another adapter, those of {self.model}. {_AGAIN}")


def read_calibration(given: object) -> Calibration:
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"calibration must be the path of a file from mlx-dgemma calibrate, not {given!r}.")
    path = Path(given).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}. {CALIBRATION.remedy}")
    calibration = CALIBRATION.load(Calibration, read_text_file(path), path)
    if calibration.form_version != FORM_VERSION:
        raise ValueError(f"{path} was fitted to the prompt of another release. {_AGAIN}")
    return calibration


def read_calibrations(paths: Sequence[Path]) -> tuple[Calibration, ...]:
    """For a server, which chooses among them by a request's questions."""
    calibrations = tuple(map(read_calibration, paths))
    first: dict[frozenset[TypedQuestion], int] = {}
    for index, calibration in enumerate(calibrations):
        other = first.setdefault(frozenset(calibration.asked.values()), index)
        if other != index:
            raise ValueError(f"{paths[other]} and {paths[index]} are for the same questions. Give one of them.")
    return calibrations
