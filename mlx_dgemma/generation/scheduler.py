"""Decides which requests are in the next pass. One reply, a batch and the server all run through it."""

import time
from collections import deque
from collections.abc import Iterable, Iterator

from ..config.sampler import DEFAULT_BATCH_SIZE
from ..model.memory import PREFILL_TOKENS
from ..model.transformer import Model
from ..sampling.step import Step, denoise
from .request import Request
from .response import GenerationResponse

# No more rows than a prefill chunk has, so a batch needs no more workspace and holds the others up no longer.
MAX_PASS_ROWS = PREFILL_TOKENS

Event = tuple[Request, GenerationResponse | Exception]


class Scheduler:
    """Requests join and leave between any two calls of `advance`. It is for one thread at a time."""

    def __init__(self, model: Model, batch_size: int = DEFAULT_BATCH_SIZE) -> None:
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # the longest without a step first
        self.steps = self.passes = 0
        self._model, self._batch_size = model, batch_size

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running)

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def remove(self, request: Request) -> None:
        for held in (self.running, self.waiting):
            if request in held:
                held.remove(request)
        request.release()

    def advance(self) -> list[Event]:
        """About one chunk of prefill and commits, then one step. A request's failure is an event, and ends only it."""
        self._admit()
        events = self._extend()
        if chosen := self._choose_canvases():
            events += self._denoise([(request, request.next_step()) for request in chosen])
        for request, outcome in events:
            if isinstance(outcome, Exception) or outcome.finish_reason:
                self.remove(request)
        return events

    def _admit(self) -> None:
        """In order of arrival, so that small requests cannot keep a large one out for ever."""
        while self.waiting and len(self.running) < self._batch_size:
            together = [*self.running, self.waiting[0]]
            if self.running and sum(each.memory for each in together) > min(each.context.room for each in together):
                return
            self.running.append(self.waiting.popleft())

    def _extend(self) -> list[Event]:
        """The least work first, so that commits and short prompts pass a long prefill."""
        failures: list[Event] = []
        budget = PREFILL_TOKENS
        for request in sorted(self.running, key=lambda each: each.pending_tokens):
            others = [each.context for each in self.running if each is not request]
            try:
                while request.pending_tokens and budget > 0:
                    budget -= request.extend(others)
            except Exception as error:
                failures.append((request, error))
                self.remove(request)
        return failures

    def _choose_canvases(self) -> list[Request]:
        chosen: list[Request] = []
        rows = 0
        for request in self.running:
            if not request.pending_tokens and (not chosen or rows + request.canvas_length <= MAX_PASS_ROWS):
                chosen.append(request)
                rows += request.canvas_length
        self.running.sort(key=chosen.__contains__)
        return chosen

    def _denoise(self, batch: list[tuple[Request, Step]]) -> list[Event]:
        try:
            with self._model.lock:
                began = time.perf_counter()
                states = denoise(self._model, [step for _, step in batch])
                seconds = time.perf_counter() - began
        except Exception as error:
            if len(batch) == 1:
                return [(batch[0][0], error)]
        else:
            self.passes += 1
            self.steps += len(batch)
            events: list[Event] = []
            for (request, _), state in zip(batch, states, strict=True):
                try:
                    events += [(request, response) for response in request.finish_step(state, seconds)]
                except Exception as error:
                    events.append((request, error))
            return events
        # Alone, to find whose fault it was. The failed pass's arrays are freed by now.
        return [event for member in batch for event in self._denoise([member])]


def run(model: Model, requests: Iterable[Request], batch_size: int = DEFAULT_BATCH_SIZE) -> Iterator[Event]:
    """Every request to its end. Each is taken from `requests` only when there is a place for it."""
    scheduler, coming = Scheduler(model, batch_size), iter(requests)
    while True:
        while len(scheduler) < batch_size and (request := next(coming, None)):
            scheduler.add(request)
        if not scheduler:
            return
        yield from scheduler.advance()
