"""The requests in flight, and the limits on their number and memory. Only the event loop touches them."""

import asyncio
from collections.abc import Awaitable, Sequence
from typing import Any, TypeVar

from ..engine.responses import Decision, GenerationResponse, Infill, Progress, Score
from ..engine.tasks.base import Task
from .errors import ApiError

T = TypeVar("T")

# A client that is this far behind is sent no more drafts until it catches up.
_MAX_UNREAD = 256


# In place of a task's progress, while it is in the queue.
WAITING = Progress(0, 0)


Update = GenerationResponse | Progress | Score | Infill | Decision


class ClientJob:
    """One request over HTTP or the socket, from its first byte to its last."""

    def __init__(self) -> None:
        self.unfinished = 0  # how many of its tasks
        self.held_bytes = 0  # its body and its images
        self.tasks: Sequence[Task] = ()
        self._updates: asyncio.Queue[tuple[int, Update] | ApiError | None] = asyncio.Queue()
        self._failure: asyncio.Future[ApiError] = asyncio.get_running_loop().create_future()

    async def unless_failed(self, work: Awaitable[T]) -> T:
        """Gives up `work` as soon as the client leaves or the server stops."""
        task = asyncio.ensure_future(work)
        either: list[asyncio.Future[Any]] = [task, self._failure]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if self._failure.done():
            if not task.cancel():
                task.exception()  # or asyncio would log it
            raise self._failure.result()
        return task.result()

    async def next(self) -> tuple[int, Update] | None:
        """A task's index and its next update, or None after the last."""
        update = await self._updates.get()
        if isinstance(update, ApiError):
            raise update
        return update

    def put(self, index: int, update: Update) -> None:
        is_draft = isinstance(update, GenerationResponse) and update.draft
        if not self.unfinished or (is_draft and self._updates.qsize() > _MAX_UNREAD):
            return
        self._updates.put_nowait((index, update))
        if _is_last(update):
            self.unfinished -= 1
        if not self.unfinished:
            self._updates.put_nowait(None)

    def fail(self, error: ApiError) -> None:
        if not self._failure.done():
            self.unfinished = 0
            self._failure.set_result(error)
            self._updates.put_nowait(error)


class JobQueue:
    def __init__(self, max_requests: int, max_bytes: int) -> None:
        self._max_requests, self._max_bytes = max_requests, max_bytes
        self._open: set[ClientJob] = set()
        self._stopping = False

    @property
    def held_bytes(self) -> int:
        return sum(job.held_bytes for job in self._open)

    @property
    def preparing(self) -> int:
        return sum(not job.tasks for job in self._open)

    def open(self) -> ClientJob:
        if self._stopping:
            raise _shutting_down()
        self._open.add(job := ClientJob())
        return job

    def reserve_memory(self, job: ClientJob, size: int) -> None:
        """Sets the job's memory, or raises a 429. A job that is alone may exceed the limit."""
        others = self.held_bytes - job.held_bytes
        if others and size > job.held_bytes and others + size > self._max_bytes:
            raise _full("The requests under way fill the memory that is kept for them", "--max-queue-gb")
        job.held_bytes = size

    def admit(self, job: ClientJob, count: int) -> None:
        """Counts its tasks against the queue, or refuses them."""
        if count > self._max_requests:
            raise ApiError(400, f"This server makes at most {self._max_requests} choices at once. Lower n.", param="n")
        if count + sum(each.unfinished for each in self._open) > self._max_requests:
            raise _full(f"The queue is full, at {self._max_requests} replies", "--max-queue")
        job.unfinished = count

    def close(self, job: ClientJob) -> None:
        self._open.discard(job)
        job.fail(ApiError(499, "The client left."))

    def stop(self) -> None:
        self._stopping = True
        for job in self._open:
            job.fail(_shutting_down())


def describe_progress(progress: Progress) -> dict[str, Any]:
    return {"state": "waiting"} if progress == WAITING else {"state": "reading", **progress._asdict()}


def _is_last(update: Update) -> bool:
    return bool(update.finish_reason) if isinstance(update, GenerationResponse) else not isinstance(update, Progress)


def _full(cause: str, flag: str) -> ApiError:
    return ApiError(429, f"{cause}. Try again soon, or raise {flag}.", code="queue_full", headers={"Retry-After": "1"})


def _shutting_down() -> ApiError:
    return ApiError(503, "The server is shutting down. Send the request again once it is back.", code="shutting_down")
