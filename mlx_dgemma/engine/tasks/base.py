"""What the scheduler runs: a request under way, which asks for one step after another."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Generator, Sequence
from typing import Any

from ...sampling.causal import CausalStep
from ..context import Context
from ..requests import Request
from ..responses import Progress
from ..runtime import Runtime
from ..work import Outcome, Step, Work

# A task yields a step and is sent its result, or yields a list of canvas steps for one pass and is sent a list.
Steps = Generator[Step | list[Step], Any, None]


class Task(ABC):
    """Making one checks its request, on the caller's thread. Between two passes any thread may take it further."""

    def __init__(self, runtime: Runtime, request: Request, context: Context) -> None:
        self.request, self.context, self._runtime = request, context, runtime
        self.number = -1  # its place among all that were submitted
        self.outputs: deque[Any] = deque()  # what its reader has yet to take. An exception is the last
        self.finished = self.cancelled = False
        self.passes = 0  # those that it was in
        self.streamed_bytes = 0  # what those read from disk, for it and for whatever shared them
        self.others_rows = 0  # of the steps that run beside it, which the scheduler keeps up to date
        self._prefill_seconds = self._step_seconds = 0.0
        self._steps: Steps | None = None
        self._next: Step | list[Step] = []

    @abstractmethod
    def _run(self) -> Steps:
        """Appends to `outputs` what the caller gets."""

    @property
    def next_steps(self) -> Sequence[Step]:
        return self._next if isinstance(self._next, list) else [self._next]

    @property
    def next_rows(self) -> int:
        """Rows in its next step, with the tokens that must go before it."""
        return self.context.pending_tokens + sum(step.rows for step in self.next_steps)

    @property
    def next_read_rows(self) -> int:
        """Rows in its next step that get logits."""
        return sum(step.read_rows if isinstance(step, CausalStep) else step.rows for step in self.next_steps)

    def start(self) -> None:
        self._runtime.network.group.require_agreement(*self.request.signature())
        self.context.look_up()
        self._report_progress()
        self._steps = self._run()
        self._resume(None)

    def look_up(self) -> None:
        """Before each chunk of a prefill, since another task may have stored what they share."""
        self.context.look_up()
        if not self.context.is_prefilling:
            self._report_progress()

    def accept(self, work: Work, outcome: Outcome, seconds: float) -> None:
        """A pass that ends the prefill and takes a step is charged to each by its rows."""
        self.passes += 1
        prompt_rows = min(len(work.tokens), max(0, self.context.prefill_length - work.cache.length))
        self._prefill_seconds += seconds * prompt_rows / work.rows
        self._step_seconds += seconds * (work.rows - prompt_rows) / work.rows
        self.context.accept(work, outcome)
        if prompt_rows:
            self._report_progress()
        if work.steps:
            self._resume(list(outcome.results) if isinstance(self._next, list) else outcome.results[0])

    def fail(self, error: Exception) -> None:
        self.outputs.append(error)
        self.finished = True

    def release(self) -> None:
        """Free its arrays, whoever still holds the task."""
        if self._steps:
            self._steps.close()
        self._next = []
        self.context.release()

    def _resume(self, result: Any) -> None:
        assert self._steps is not None
        try:
            self._next = self._steps.send(result)
        except StopIteration:
            self.finished = True

    def _report_progress(self) -> None:
        total = len(self.context.prompt.tokens)
        self.outputs.append(Progress(self.context.cache.length if self.context.is_prefilling else total, total))
