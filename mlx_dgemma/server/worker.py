"""The one thread that runs the model, and the jobs through which the event loop reaches it."""

import asyncio
import logging
import queue
import threading
from collections.abc import Callable, Sequence
from functools import partial

import mlx.core as mx

from ..generation.request import Request
from ..generation.response import GenerationResponse
from ..generation.scheduler import Event, Scheduler
from ..model.transformer import Model
from .errors import ApiError

# A client that is this far behind is sent no more drafts until it catches up.
_MAX_UNREAD = 256

log = logging.getLogger(__name__)


class Job:
    """The choices of one HTTP request. Only the event loop calls its methods."""

    def __init__(self, choices: int) -> None:
        self.unfinished = choices
        self.requests: Sequence[Request] = ()
        self._events: asyncio.Queue[tuple[int, GenerationResponse] | ApiError | None] = asyncio.Queue()

    async def next(self) -> tuple[int, GenerationResponse] | None:
        """A choice's index and its next response, or None after the last."""
        event = await self._events.get()
        if isinstance(event, ApiError):
            raise event
        return event

    def put(self, index: int, response: GenerationResponse) -> None:
        if not self.unfinished or (response.draft and self._events.qsize() > _MAX_UNREAD):
            return
        self._events.put_nowait((index, response))
        self.unfinished -= bool(response.finish_reason)
        if not self.unfinished:
            self._events.put_nowait(None)

    def fail(self, error: ApiError) -> None:
        if self.unfinished:
            self.unfinished = 0
            self._events.put_nowait(error)


class Worker:
    def __init__(self, model: Model, batch_size: int, max_queue: int) -> None:
        self._capacity = batch_size + max_queue
        self._stopping = False
        self._jobs: set[Job] = set()  # the event loop's
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="model")
        # The thread's.
        self._scheduler = Scheduler(model, batch_size)
        self._owners: dict[Request, tuple[Job, int]] = {}

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    async def stop(self) -> None:
        """Answers every client at once, and then waits for the pass that is running."""
        self._stopping = True
        for job in self._jobs:
            job.fail(_shutting_down())
        self._inbox.put(lambda: None)
        await asyncio.to_thread(self._thread.join)

    def open(self, choices: int) -> Job:
        """Takes places before the prompt is read, so that a refusal is quick."""
        if self._stopping:
            raise _shutting_down()
        if choices > self._capacity:
            raise ApiError(400, f"This server makes at most {self._capacity} choices at once. Lower n.", param="n")
        if choices + sum(job.unfinished for job in self._jobs) > self._capacity:
            message = f"The queue is full, at {self._capacity} replies. Try again soon, or raise --max-queue."
            raise ApiError(429, message, code="queue_full", headers={"Retry-After": "1"})
        self._jobs.add(job := Job(choices))
        return job

    def submit(self, job: Job, requests: Sequence[Request]) -> None:
        if job.unfinished:  # else the client left while its prompt was read
            job.requests = requests
            self._inbox.put(partial(self._add, job))

    def close(self, job: Job) -> None:
        self._jobs.discard(job)
        job.fail(ApiError(499, "The client left."))
        self._inbox.put(partial(self._remove, job))

    def counts(self) -> dict[str, int]:
        scheduler = self._scheduler
        now = {"running": len(scheduler.running), "waiting": len(scheduler.waiting)}
        return now | {"steps": scheduler.steps, "passes": scheduler.passes}

    # The rest runs on the thread.

    def _run(self) -> None:
        while not self._stopping:
            if self._scheduler and self._inbox.empty():
                self._advance()
            else:
                self._inbox.get()()
        mx.clear_streams()  # MLX's state for this thread, which would otherwise be freed after Python has ended

    def _add(self, job: Job) -> None:
        for index, request in enumerate(job.requests):
            self._owners[request] = job, index
            self._scheduler.add(request)

    def _remove(self, job: Job) -> None:
        for request in job.requests:
            self._owners.pop(request, None)
            self._scheduler.remove(request)

    def _advance(self) -> None:
        events: Sequence[Event]
        try:
            events = self._scheduler.advance()
        except Exception as error:  # no one request's fault; without this thread every later client would hang
            events = [(request, error) for request in self._owners]
        for request, outcome in events:
            if request not in self._owners:  # another choice of its job has failed
                continue
            job, index = self._owners[request]
            if isinstance(outcome, Exception):
                log.error("A request failed.", exc_info=outcome)
                self._remove(job)
                self._loop.call_soon_threadsafe(job.fail, ApiError(500, f"Generation failed: {outcome}"))
            else:
                self._loop.call_soon_threadsafe(job.put, index, outcome)


def _shutting_down() -> ApiError:
    return ApiError(503, "The server is shutting down. Send the request again once it is back.", code="shutting_down")
