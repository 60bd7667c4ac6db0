"""Decides which requests are in the next pass. One reply, a batch and the server all run through it."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from ..config.sampler import DEFAULT_BATCH_SIZE
from ..model.memory import PREFILL_TOKENS
from ..model.transformer import Network
from ..sampling.causal import MAX_CAUSAL_ROWS, CausalStep
from ..sampling.passes import AnyStep, run_pass
from .base import BaseRequest
from .prefill import chunk_size

# No more rows than a prefill chunk has, so a batch needs no more workspace and holds the others up no longer.
MAX_PASS_ROWS = PREFILL_TOKENS


# A request, and one of its outputs or the exception that ended it.
Event = tuple[BaseRequest, Any]


class Scheduler:
    """Requests join and leave between any two calls of `advance`. It is for one thread at a time."""

    def __init__(self, model: Network, batch_size: int = DEFAULT_BATCH_SIZE) -> None:
        self.waiting: deque[BaseRequest] = deque()
        self.running: list[BaseRequest] = []  # the longest without a step first
        self.steps = self.passes = 0
        self.reserved_bytes = 0  # of the same memory, held by whoever feeds the scheduler
        self._model, self._batch_size = model, batch_size

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running)

    def add(self, request: BaseRequest) -> None:
        self.waiting.append(request)

    def remove(self, request: BaseRequest) -> None:
        for held in (self.running, self.waiting):
            if request in held:
                held.remove(request)
        request.release()

    def advance(self) -> list[Event]:
        """About one chunk of prefill and commits, then one pass. A request's failure is an event, and ends only it."""
        self._admit()
        events = self._extend()
        batch, failures = self._choose_steps()
        events += failures + (self._run_pass(batch) if batch else [])
        for request, outcome in events:
            if isinstance(outcome, Exception) or request.finished:
                self.remove(request)
        return events

    def _admit(self) -> None:
        """In order of arrival, so that small requests cannot keep a large one out for ever."""
        while self.waiting and len(self.running) < self._batch_size:
            together = [*self.running, self.waiting[0]]
            needed = self.reserved_bytes + sum(each.memory for each in together)
            if self.running and needed > min(each.context.cache_budget for each in together):
                break
            self.running.append(self.waiting.popleft())
        for request in self.running:
            request.others = [each for each in self.running if each is not request]

    def _extend(self) -> list[Event]:
        """The least work first, so that commits and short prompts pass a long prefill."""
        failures: list[Event] = []
        chunks = 0.0  # a chunk has fewer tokens late in a long prompt, and takes as long
        for request in sorted(self.running, key=lambda each: each.pending_tokens):
            try:
                while request.pending_tokens and chunks < 1:
                    size = chunk_size(self._model.variants.prefill_chunk, request.context.cache.length)
                    chunks += request.extend([each.context for each in request.others]) / size
            except Exception as error:
                failures.append((request, error))
                self.remove(request)
        return failures

    def _choose_steps(self) -> tuple[dict[BaseRequest, AnyStep], list[Event]]:
        batch: dict[BaseRequest, AnyStep] = {}
        failures: list[Event] = []
        rows = causal_rows = 0
        for request in (each for each in self.running if each.rows):
            try:
                step = request.next_step()
            except Exception as error:
                failures.append((request, error))
                continue
            read = step.read_rows if isinstance(step, CausalStep) else 0
            if not batch or (rows + step.rows <= MAX_PASS_ROWS and causal_rows + read <= MAX_CAUSAL_ROWS):
                batch[request] = step
                rows, causal_rows = rows + step.rows, causal_rows + read
        self.running.sort(key=batch.__contains__)
        return batch, failures

    def _run_pass(self, batch: dict[BaseRequest, AnyStep]) -> list[Event]:
        try:
            with self._model.lock:
                began = time.perf_counter()
                results = run_pass(self._model, list(batch.values()))
                seconds = time.perf_counter() - began
        except Exception as error:
            if len(batch) == 1:
                return [(next(iter(batch)), error)]
        else:
            self.passes += 1
            self.steps += len(batch)
            events: list[Event] = []
            for request, result in zip(batch, results, strict=True):
                try:
                    events += [(request, output) for output in request.finish_step(result, seconds)]
                except Exception as error:
                    events.append((request, error))
            return events
        # Alone, to find whose fault it was. The failed pass's arrays are freed by now.
        return [event for request, step in batch.items() for event in self._run_pass({request: step})]


def open_scheduler(model: Network, batch_size: int) -> Scheduler:
    return model.leader.scheduler(batch_size) if model.leader else Scheduler(model, batch_size)


def run(model: Network, requests: Iterable[BaseRequest], batch_size: int = DEFAULT_BATCH_SIZE) -> Iterator[Event]:
    """Every request to its end. Each is taken from `requests` only when there is a place for it."""
    scheduler, coming = open_scheduler(model, batch_size), iter(requests)
    try:
        while True:
            while len(scheduler) < batch_size and (request := next(coming, None)):
                scheduler.add(request)
            if not scheduler:
                return
            yield from scheduler.advance()
    finally:
        for unfinished in list(scheduler.running):
            unfinished.release()


def run_alone(model: Network, request: BaseRequest) -> Iterator[Any]:
    """Its outputs. A failure is raised."""
    for _, outcome in run(model, [request]):
        if isinstance(outcome, Exception):
            raise outcome
        yield outcome
