"""The one thread that runs the model, and how the event loop reaches it."""

import asyncio
import logging
import queue
import threading
from collections.abc import Callable, Sequence
from functools import partial

from ..distributed.ranks import RanksLostError
from ..engine.base import BaseRequest
from ..engine.engine import Engine
from ..engine.scheduler import Event, open_scheduler
from ..system.threads import clean_up_at_thread_exit
from .errors import ApiError
from .jobs import Job, Progress

log = logging.getLogger(__name__)


class Worker:
    def __init__(self, model: Engine, batch_size: int) -> None:
        self._stopping = False
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="model")
        # The thread's.
        self._scheduler = open_scheduler(model, batch_size)
        self._owners: dict[BaseRequest, tuple[Job, int]] = {}
        self._to_tell: list[BaseRequest] = []  # if they have to wait

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    async def stop(self) -> None:
        """Waits for the pass that is running."""
        self._stopping = True
        self._inbox.put(lambda: None)
        await asyncio.to_thread(self._thread.join)

    def submit(self, job: Job, requests: Sequence[BaseRequest], tell_waiting: bool) -> None:
        job.requests = requests
        self._inbox.put(partial(self._add, job, tell_waiting))

    def drop(self, job: Job) -> None:
        self._inbox.put(partial(self._remove, job))

    def reserve(self, size: int) -> None:
        """Memory that replies cannot have."""
        self._scheduler.reserved_bytes = size

    def counts(self) -> dict[str, int]:
        scheduler = self._scheduler
        now = {"running": len(scheduler.running), "waiting": len(scheduler.waiting)}
        return now | {"steps": scheduler.steps, "passes": scheduler.passes}

    # The rest runs on the thread.

    def tell_progress(self, job: Job, index: int, done: int = 0, total: int = 0) -> None:
        self._loop.call_soon_threadsafe(job.put, index, Progress(done, total))

    def _run(self) -> None:
        clean_up_at_thread_exit()
        while not self._stopping:
            if self._scheduler and self._inbox.empty():
                self._advance()
            else:
                self._inbox.get()()

    def _add(self, job: Job, tell_waiting: bool) -> None:
        for index, request in enumerate(job.requests):
            self._owners[request] = job, index
            self._scheduler.add(request)
        if tell_waiting:
            self._to_tell += job.requests

    def _remove(self, job: Job) -> None:
        for request in job.requests:
            self._owners.pop(request, None)
            self._scheduler.remove(request)
        self._to_tell = [request for request in self._to_tell if request in self._owners]

    def _advance(self) -> None:
        events: Sequence[Event]
        try:
            events = self._scheduler.advance()
        except Exception as error:  # no one request's fault; without this thread every later client would hang
            events = [(request, error) for request in self._owners]
        while self._to_tell:
            if (request := self._to_tell.pop()) in self._scheduler.waiting:
                self.tell_progress(*self._owners[request])
        for request, outcome in events:
            if request not in self._owners:  # another choice of its job has failed
                continue
            job, index = self._owners[request]
            if isinstance(outcome, Exception):
                if not (is_lost := isinstance(outcome, RanksLostError)):  # that ends the server, with its own message
                    log.error("A request failed.", exc_info=outcome)
                self._remove(job)
                self._loop.call_soon_threadsafe(
                    job.fail, ApiError(503 if is_lost else 500, f"Generation failed: {outcome}")
                )
            else:
                self._loop.call_soon_threadsafe(job.put, index, outcome)
