"""From questions and states to requests, and from their outputs to decisions. It imports no MLX."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any

from ..config.checks import require_int
from ..text.forms import Form
from ..text.prompt import build_prompt
from ..text.questions import TypedQuestion, read_state
from ..text.tokenizer import Tokenizer
from .base import BaseEngine, Prepared
from .calibration import MAX_READS, Calibration, QuestionFit, read_calibration
from .requests import DecideRequest
from .responses import Decision, Progress

# Enough short states to fill a pass. The engine admits fewer where memory is short.
DECISIONS_AT_ONCE = 32


class Decider:
    """One set of questions, to be asked about any number of states."""

    def __init__(
        self,
        model: BaseEngine[Any],
        tokenizer: Tokenizer,
        questions: Mapping[str, TypedQuestion],
        reads: int | None = None,
        seed: int = 0,
        calibration: object = None,
    ) -> None:
        self.questions, self.seed = dict(questions), require_int("seed", seed, 0)
        self.reads = None if reads is None else require_int("reads", reads, 1, MAX_READS)
        self.fits: dict[str, QuestionFit] = {}
        self._config, self._tokenizer, self._form = model.config, tokenizer, Form(tokenizer, questions.values())
        if calibration is not None:
            read = read_calibration(calibration)
            read.require_weights(model.fingerprint, calibration)
            self.calibrate(read, calibration)

    def request(self, state: object, images: Sequence[object] = ()) -> DecideRequest:
        messages = self._form.messages(read_state(state), len(images))
        prompt = build_prompt(self._config, self._tokenizer, messages, images=images)
        return DecideRequest(prompt, self.questions, self.reads, self.seed, self.fits)

    def calibrate(self, calibration: Calibration, path: object) -> None:
        self.fits, self.reads = calibration.require_questions(self.questions, self.reads, path), calibration.reads


def run_decisions(
    model: BaseEngine[Any], tasks: Iterable[Prepared]
) -> Generator[tuple[int, Decision | Exception], None, None]:
    """Each task's index with its decision or its failure, as they finish."""
    with closing(model.run(tasks, DECISIONS_AT_ONCE)) as outputs:
        for index, output in outputs:
            if not isinstance(output, Progress):
                yield index, output
