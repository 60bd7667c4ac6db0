"""Handles a POST in any protocol: receives the body, builds its prompts, submits them, and sends the reply."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response, StreamingResponse

from ..engine.prompt_cache import PromptCache
from ..text.prompt import PromptTooLongError
from .api_request import ApiRequest, Json
from .engine_requests import count_prompt_tokens, make_engine_requests, read_image_part
from .errors import CONTEXT_LENGTH_EXCEEDED, ApiError, json_response
from .jobs import Job, Jobs
from .protocols import Protocol
from .settings import Served
from .upload import Upload
from .worker import Worker
from .writer import Writer

T = TypeVar("T")

IGNORED_HEADER = "X-Ignored-Parameters"
KEEP_ALIVE_SECONDS = 5.0
_KEEP_ALIVE = ": keep-alive\n\n"
# Clients choose the names of ignored fields, so the header and the log cap their number and length.
_MAX_NAMES, _MAX_NAME_LENGTH, _MAX_LOGGED = 40, 64, 1000
_LARGE_BODY_MEMORY = 500_000  # about 600 short messages, or a photo

log = logging.getLogger(__name__)


class Handler:
    def __init__(self, served: Served, prompt_cache: PromptCache) -> None:
        self.served, self.prompt_cache = served, prompt_cache
        self.jobs = Jobs(served.settings)
        self.worker = Worker(served.model, served.settings.batch_size)
        # Large requests have a pool of their own, so that a small one never waits for them.
        self._small_pool, self._large_pool = ThreadPoolExecutor(8), ThreadPoolExecutor(2)
        self._image_pool = ThreadPoolExecutor(1)  # one decoded picture at a time
        self._logged: set[str] = set()
        self._watchers: set[asyncio.Task[None]] = set()  # the event loop holds tasks only weakly

    async def generate(self, protocol: Protocol, http: HttpRequest) -> Response:
        async with self._receiving(http) as (job, upload):
            request, writer = await self._in_thread(job, upload, self._read, protocol, upload)
            self.jobs.admit(job, request.num_engine_requests)  # before the prompt is built, so that a refusal is quick
            await self._read_images(job, upload, request)
            progress = partial(self.worker.tell_progress, job)
            build = partial(make_engine_requests, request, self.served, self.prompt_cache, progress)
            requests = await self._in_thread(job, upload, build)
        headers = self._report_ignored(request.ignored, requests[0].prompt.notices)
        self.worker.submit(job, requests, tell_waiting=request.drafts)
        opening = writer.start(len(requests[0].prompt.tokens))
        if request.stream:
            headers |= {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(_stream(job, writer, opening), headers=headers, media_type="text/event-stream")
        while update := await job.next():
            writer.add(*update)
        return json_response(writer.full_response(), headers=headers)

    async def count_tokens(self, protocol: Protocol, http: HttpRequest) -> int:
        async with self._receiving(http) as (job, upload):
            request, _ = await self._in_thread(job, upload, self._read, protocol, upload)
            await self._read_images(job, upload, request)
            return await self._in_thread(job, upload, count_prompt_tokens, request, self.served)

    async def stop(self) -> None:
        """Answers every client at once, and then waits for the pass that is running."""
        self.jobs.stop()
        await self.worker.stop()

    @asynccontextmanager
    async def _receiving(self, http: HttpRequest) -> AsyncIterator[tuple[Job, Upload]]:
        upload, job = Upload(http.headers), self.jobs.open()
        try:
            await job.unless_failed(self._receive(job, upload, http))
        except BaseException:
            self._close(job)
            raise
        self._watchers.add(watcher := asyncio.create_task(self._close_with_connection(job, http)))
        watcher.add_done_callback(self._watchers.discard)
        try:
            yield job, upload
        except PromptTooLongError as error:
            raise ApiError(400, str(error), code=CONTEXT_LENGTH_EXCEEDED) from None
        except (ValueError, TypeError) as error:
            raise ApiError(400, str(error)) from None

    async def _receive(self, job: Job, upload: Upload, http: HttpRequest) -> None:
        try:
            async for chunk in http.stream():
                upload.add(chunk)
                self._reserve_memory(job, upload.memory)
        except ClientDisconnect:
            raise ApiError(499, "The client left.") from None

    async def _close_with_connection(self, job: Job, http: HttpRequest) -> None:
        """ASGI sends `http.disconnect` when the client hangs up, and also after the response is complete."""
        try:
            while (await http.receive())["type"] != "http.disconnect":
                pass
        finally:
            self._close(job)

    def _close(self, job: Job) -> None:
        self.jobs.close(job)
        self.worker.drop(job)
        self.worker.reserve(self.jobs.held_bytes)

    def _reserve_memory(self, job: Job, size: int) -> None:
        self.jobs.reserve_memory(job, size)
        self.worker.reserve(self.jobs.held_bytes)

    async def _in_thread(self, job: Job, upload: Upload, work: Callable[..., T], *arguments: Any) -> T:
        """If the job fails while `work` is still queued, the work is cancelled."""
        threads = self._large_pool if upload.memory > _LARGE_BODY_MEMORY else self._small_pool
        return await job.unless_failed(asyncio.wrap_future(threads.submit(work, *arguments)))

    def _read(self, protocol: Protocol, upload: Upload) -> tuple[ApiRequest, Writer]:
        body = upload.parse(protocol.body)
        request = protocol.read(body, self.served)
        return request, protocol.writer(body, request, self.served)

    async def _read_images(self, job: Job, upload: Upload, request: ApiRequest) -> None:
        """One by one, so that the work ends when the client leaves. A small file can take long to decode."""
        held = upload.parsed_memory
        for part in request.images:
            decoding = self._image_pool.submit(read_image_part, part, request, self.served)
            await job.unless_failed(asyncio.wrap_future(decoding))
            held += part["image"].levels.nbytes
            self._reserve_memory(job, held)
        self._reserve_memory(job, held)

    def _report_ignored(self, ignored: Sequence[str], notices: Sequence[str]) -> dict[str, str]:
        """The header that names the ignored fields. Each is also logged, once."""
        ignored = [*ignored, *["tools.parameters"] * bool(notices)]
        names = [quote(name, "", errors="replace")[:_MAX_NAME_LENGTH] for name in ignored[:_MAX_NAMES] if name]
        if new := self._not_yet_logged(names):
            hint = " In diffusion only a temperature of 0 applies: see t_max and t_min." * ("temperature" in new)
            log.warning("Accepted without effect, here and from now on: %s.%s", ", ".join(new), hint)
        for notice in self._not_yet_logged([notice[:300] for notice in notices[:_MAX_NAMES]]):
            log.warning("%s", notice)
        return {IGNORED_HEADER: ", ".join(names)} if names else {}

    def _not_yet_logged(self, lines: Sequence[str]) -> list[str]:
        new = [line for line in lines if line not in self._logged] if len(self._logged) < _MAX_LOGGED else []
        self._logged.update(new)
        return new


async def _stream(job: Job, writer: Writer, opening: list[Json]) -> AsyncIterator[str]:
    def encoded(events: list[Json]) -> str:
        """With no events, as after a canvas of padding, a comment keeps the stream alive."""
        return "".join(map(writer.encode, events)) or _KEEP_ALIVE

    yield encoded(opening)
    while True:
        try:
            async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                update = await job.next()
        except TimeoutError:
            yield encoded(writer.keep_alive())
            continue
        except ApiError as error:
            yield encoded(writer.fail(error))
            return
        if update is None:
            yield encoded(writer.finish())
            return
        yield encoded(writer.add(*update))
