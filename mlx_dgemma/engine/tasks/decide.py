"""Typed questions about a state, answered from narrow canvases that follow the prompt in its own pass."""

import numpy as np

from ...text.forms import Form
from ...text.prompt import PromptTooLongError
from ...text.questions import TypedQuestion
from ..context import Context
from ..prompt_cache.snapshots import Snapshots
from ..requests import DecideRequest
from ..responses import Answer, Decision
from ..runtime import Runtime
from .base import Steps, Task
from .reads import BlankCanvas, MeanReading, noise_key, read_blanks


class DecideTask(Task):
    """Its one output is a `Decision`."""

    request: DecideRequest

    def __init__(self, runtime: Runtime, request: DecideRequest, store: Snapshots | None) -> None:
        config, tokens = runtime.config, request.prompt.tokens
        form = Form(runtime.tokenizer, request.questions.values())
        self._canvases = form.canvases(int(tokens[-1]), config.pad_token or 0)
        width = max(len(canvas.tokens) for canvas in self._canvases)
        if len(tokens) + width > (limit := config.text.max_position_embeddings):
            raise PromptTooLongError(
                f"The questions, the state and the answers take {len(tokens) + width:,} tokens, and the model's "
                f"context holds {limit:,}. Shorten the state."
            )
        super().__init__(runtime, request, Context(runtime, request.prompt, store, width))
        self.context.store_only_first_turn()  # the questions come again, and a state does not
        self.context.expect(0)

    def _run(self) -> Steps:
        request, canvases = self.request, []
        for tokens, blanks in self._canvases:
            noisy = [row for blank in blanks.values() for row in blank.rows]
            canvases.append(BlankCanvas(np.array(tokens, np.int32), np.array(noisy), list(blanks.values())))
        read = yield from read_blanks(self._runtime, canvases, noise_key(request.seed, request.prompt), request.reads)
        by_question = {
            question: reading
            for canvas, readings in zip(self._canvases, read, strict=True)
            for question, reading in zip(canvas.blanks, readings, strict=True)
        }
        answers = {name: self._answer(name, each, by_question[each]) for name, each in request.questions.items()}
        self.outputs.append(
            Decision(
                answers=answers,
                passes=self.passes,
                prompt_tokens=len(request.prompt.tokens),
                cached_tokens=self.context.cached_tokens,
            )
        )

    def _answer(self, name: str, question: TypedQuestion, reading: MeanReading) -> Answer:
        probabilities, abstained = reading.probabilities, False
        if fitted := self.request.calibrations.get(name):
            probabilities = fitted.apply(probabilities)
            abstained = not fitted.answers(probabilities)
        is_score, numbers = question.kind == "score", np.arange(len(probabilities))
        return Answer(
            probabilities=dict(zip(question.names, probabilities.tolist(), strict=True)),
            choice=question.names[probabilities.argmax()],
            confidence=_score_confidence(probabilities) if is_score else _choice_confidence(probabilities),
            coverage=reading.coverage,
            spread=reading.spread,
            abstained=abstained,
            score=float(probabilities @ numbers) if is_score else None,
        )


def _choice_confidence(probabilities: np.ndarray) -> float:
    """From 0 where all options are as likely, to 1."""
    even = 1 / len(probabilities)
    return float(np.clip((probabilities.max() - even) / (1 - even), 0, 1))


def _score_confidence(probabilities: np.ndarray) -> float:
    """One less the mean distance from the likeliest level, in units of the levels' mean distance from the middle."""
    levels = np.arange(len(probabilities))
    distance = probabilities @ abs(levels - probabilities.argmax())
    return float(max(0, 1 - distance / abs(levels - levels.mean()).mean()))
