"""The one thread that takes the engine's turns, and how the event loop reaches it."""

import asyncio
import logging
import queue
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from ..distributed.ranks import RanksLostError
from ..engine.engine import Engine
from ..engine.responses import Progress
from ..engine.tasks.base import Task
from ..system.threads import clean_up_at_thread_exit
from .errors import ApiError
from .jobs import WAITING, ClientJob, JobQueue, Update

log = logging.getLogger(__name__)


class Worker:
    def __init__(self, engine: Engine, batch_size: int, jobs: JobQueue) -> None:
        self._engine, self.batch_size, self.jobs = engine, batch_size, jobs
        engine.max_running, engine.can_overlap = batch_size, True
        self._stopping = False
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="model")
        # The thread's.
        self._jobs: dict[ClientJob, bool] = {}  # each with whether it wants to hear of progress
        self._new: list[ClientJob] = []  # those that have not had a turn yet

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    async def stop(self) -> None:
        """Answers every client at once, and then waits for the pass that is running."""
        self.jobs.stop()
        self._stopping = True
        self._inbox.put(lambda: None)
        await asyncio.to_thread(self._thread.join)

    def submit(self, job: ClientJob, tasks: Sequence[Task], tell_progress: bool) -> None:
        job.tasks = tasks
        self._inbox.put(partial(self._add, job, tell_progress))

    def close(self, job: ClientJob) -> None:
        """Cancels what is left of it."""
        self.jobs.close(job)
        self._inbox.put(partial(self._remove, job))
        self._engine.reserved_bytes = self.jobs.held_bytes

    def reserve_memory(self, job: ClientJob, size: int) -> None:
        """Memory that replies cannot have."""
        self.jobs.reserve_memory(job, size)
        self._engine.reserved_bytes = self.jobs.held_bytes

    def counts(self) -> dict[str, int]:
        scheduler = self._engine.scheduler
        now = {"running": len(scheduler.running), "waiting": len(scheduler.waiting)}
        return now | {"steps": scheduler.steps, "passes": scheduler.passes}

    # The rest runs on the thread.

    def _run(self) -> None:
        clean_up_at_thread_exit()
        while not self._stopping:
            try:
                if self._jobs and self._inbox.empty():
                    self._advance()
                else:
                    self._inbox.get()()
            except Exception as error:  # no one request's fault; without this thread every later client would hang
                for job in list(self._jobs):
                    self._fail(job, error)

    def _add(self, job: ClientJob, tell_progress: bool) -> None:
        self._jobs[job] = tell_progress
        self._new.append(job)
        for task in job.tasks:
            self._engine.submit(task)

    def _remove(self, job: ClientJob) -> None:
        if job in self._jobs:
            del self._jobs[job]
            self._engine.cancel(job.tasks)

    def _advance(self) -> None:
        self._engine.advance()
        while self._new:
            job = self._new.pop()
            for index, task in enumerate(job.tasks if self._jobs.get(job) else ()):
                if task in self._engine.scheduler.waiting:
                    self._tell(job, index, WAITING)
        for job in list(self._jobs):
            self._pass_on(job)

    def _pass_on(self, job: ClientJob) -> None:
        for index, task in enumerate(job.tasks):
            while task.outputs:
                output = task.outputs.popleft()
                if isinstance(output, Exception):
                    self._fail(job, output)
                    return
                if self._jobs[job] or not isinstance(output, Progress):
                    self._tell(job, index, output)
        if all(task.finished for task in job.tasks):
            del self._jobs[job]

    def _tell(self, job: ClientJob, index: int, update: Update) -> None:
        self._loop.call_soon_threadsafe(job.put, index, update)

    def _fail(self, job: ClientJob, error: Exception) -> None:
        is_lost = isinstance(error, RanksLostError)
        if not is_lost:  # that ends the server, with its own message
            log.error("A request failed.", exc_info=error)
        failure = ApiError(503 if is_lost else 500, f"Generation failed: {error}")
        failure.__cause__ = error  # a command gets the error itself
        self._loop.call_soon_threadsafe(job.fail, failure)
        with suppress(RanksLostError):
            self._remove(job)
