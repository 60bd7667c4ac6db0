"""Decisions about each row of a table, in its order, going on from the answers that an earlier run saved."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

from ..engine.base import BaseEngine
from ..engine.decisions import Decider, run_decisions
from ..text.forms import FORM_VERSION
from .answer_columns import Answers
from .saved_answers import SavedAnswers

# So many rows are held at a time. Only the last passes of each such group are less than full.
GROUP_ROWS = 512

T = TypeVar("T")


@dataclass
class TableDecider:
    model: BaseEngine[Any]
    decider: Decider
    saved: SavedAnswers | None = None
    on_row: Callable[[], object] = lambda: None  # as each is done, in any order
    resumed: int = 0  # rows whose answers were saved already, by an earlier run or for an equal row

    def __post_init__(self) -> None:
        self._cache, decider = self.model.new_prompt_cache(), self.decider
        asked = [FORM_VERSION, self.model.fingerprint, decider.questions, decider.reads, decider.seed, decider.fits]
        self._settings = json.dumps(asked, default=vars).encode()

    def run(self, rows: Iterable[T], state_of: Callable[[T], Any]) -> Iterator[tuple[T, Answers | Exception | None]]:
        """Each row with its answers, with what kept it from having any, or with None if its state is None."""
        coming = iter(rows)
        while group := list(islice(coming, GROUP_ROWS)):
            yield from zip(group, self._decide(list(map(state_of, group))), strict=True)

    def _decide(self, states: list[Any]) -> list[Answers | Exception | None]:
        outcomes: list[Answers | Exception | None] = [None] * len(states)
        submitted: list[int] = []

        def tasks() -> Iterator[Any]:
            for index, state in enumerate(states):
                if state is None:
                    self.on_row()
                elif self.saved and (found := self.saved.get(self._key(state))):
                    self.resumed += 1
                    finish(index, found)
                else:
                    try:
                        task = self.model.prepare(self.decider.request(state), self._cache)
                    except (ValueError, TypeError) as error:
                        finish(index, error)
                    else:
                        submitted.append(index)
                        yield task

        def finish(index: int, outcome: Answers | Exception) -> None:
            outcomes[index] = outcome
            self.on_row()

        for number, outcome in run_decisions(self.model, tasks()):
            index = submitted[number]
            if self.saved and not isinstance(outcome, Exception):
                self.saved.add(self._key(states[index]), outcome.answers)
            finish(index, outcome if isinstance(outcome, Exception) else outcome.answers)
        return outcomes

    def _key(self, state: Any) -> bytes:
        """Of all that decides an answer, so that no answer of other weights or questions is ever taken up."""
        return hashlib.sha256(self._settings + json.dumps(state).encode()).digest()[:16]
