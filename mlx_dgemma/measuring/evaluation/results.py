"""An evaluation as it is stored. Tables and the page are made from this alone, and it holds no path."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...system.versioned import Format
from ...text.documents import read_text_file
from ..shared.results import Setup
from ..shared.scoring import Call
from .statistics import Difference, Interval

EVALUATION = Format("mlx-dgemma evaluation", 1, "Give a file that mlx-dgemma eval --json wrote. Rows go to --data.")
_MAX_FILE_BYTES = 2_000_000_000
_KEPT_CHARACTERS = 4000


@dataclass(frozen=True, kw_only=True)
class SettingResult:
    name: str  # what sets it apart from the others
    model: str
    adapter: str | None
    decoding: str
    fast: bool
    rows: int
    right: int
    interval: Interval  # of the share that is right
    difference: Difference | None  # from the first setting
    right_by_kind: dict[str, int]
    passes: int
    seconds: float
    not_converged: int
    cut_off: int
    failed: int
    setup: Setup
    kernels: dict[str, str]  # each one's check

    @property
    def share(self) -> float:
        return self.right / self.rows


@dataclass(frozen=True)
class WrongReply:
    text: str  # with a line for each call
    finish_reason: str
    converged: bool


@dataclass(frozen=True, kw_only=True)
class MissedRow:
    """A row that some setting has wrong."""

    place: str
    kind: str
    match: str
    question: str
    answer: str
    replies: list[WrongReply | None]  # one for each setting, and None where it was right


@dataclass(frozen=True, kw_only=True)
class RowSource:
    file_name: str | None  # None for the built-in set
    fingerprint: str
    available_rows: int  # before --rows, and before kinds were left out
    rows_by_kind: dict[str, int]
    left_out: list[str]  # built-in kinds that a model cannot take


@dataclass(frozen=True, kw_only=True)
class Advice:
    setting: int | None  # its index in the results
    sentences: list[str]
    config: list[str]  # the lines for config.toml


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    data: RowSource
    seed: int
    batch_size: int
    margin: float
    results: list[SettingResult]
    advice: Advice
    missed: list[MissedRow]


def as_shown(text: str, calls: Sequence[Call] = ()) -> str:
    """Without the middle of a long text."""
    lines = [f"{call['name']}({json.dumps(call['arguments'], ensure_ascii=False)})" for call in calls]
    whole = "\n".join([text, *lines] if text else lines)
    hidden, half = len(whole) - _KEPT_CHARACTERS, _KEPT_CHARACTERS // 2
    return whole if hidden <= 0 else f"{whole[:half]}\n[{hidden:,} characters]\n{whole[-half:]}"


def read_evaluation(path: Path) -> Evaluation:
    text = read_text_file(path, _MAX_FILE_BYTES)
    evaluation = EVALUATION.load(Evaluation, text, path)
    results = evaluation.results
    if not results or not all(0 <= each.right <= each.rows > 0 and each.seconds >= 0 for each in results):
        raise EVALUATION.damaged(path, "its counts are impossible")
    if any(len(row.replies) != len(results) for row in evaluation.missed):
        raise EVALUATION.damaged(path, "a row's replies do not match its settings")
    return evaluation
