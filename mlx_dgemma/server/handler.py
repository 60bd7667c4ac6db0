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
from .api_request import ApiRequest
from .engine_requests import count_prompt_tokens, make_tasks
from .errors import CONTEXT_LENGTH_EXCEEDED, ApiError, json_response
from .fields import Json
from .jobs import ClientJob, JobQueue
from .routes import Lookup, Protocol, TokenCount
from .settings import Served
from .upload import Upload
from .worker import Worker
from .writer import StreamWriter, Writer

T = TypeVar("T")

IGNORED_HEADER = "X-Ignored-Parameters"
KEEP_ALIVE_SECONDS = 4.0
# An upload holds memory that others need, so it is cut off if it takes longer than this for its next few bytes.
UPLOAD_IDLE_SECONDS = 10.0
_UPLOAD_PROGRESS_BYTES = 10_000
# Clients choose the names of ignored fields, so the header and the log cap their number and length.
_MAX_NAMES, _MAX_NAME_LENGTH, _MAX_LOGGED = 40, 64, 1000
_LARGE_BODY_MEMORY = 500_000  # about 600 short messages, or a photo

log = logging.getLogger(__name__)


class Handler:
    def __init__(self, served: Served, prompt_cache: PromptCache) -> None:
        self.served, self.prompt_cache = served, prompt_cache
        settings = served.settings
        self.jobs = JobQueue(settings.batch_size + settings.max_queue, settings.max_queue_bytes)
        self.worker = Worker(served.model, settings.batch_size, self.jobs)
        # Large requests have a pool of their own, so that a small one never waits for them.
        self._small_pool, self._large_pool = ThreadPoolExecutor(8), ThreadPoolExecutor(2)
        self._image_pool = ThreadPoolExecutor(1)  # one decoded picture at a time
        self._logged: set[str] = set()
        self._watchers: set[asyncio.Task[None]] = set()  # the event loop holds tasks only weakly

    async def generate(self, protocol: Protocol, http: HttpRequest) -> Response:
        async with self._receiving(protocol, http) as (job, upload):
            read = await self._in_thread(job, upload, self._read, protocol, upload)
            if isinstance(read, dict):
                return json_response(read)
            request, writer = read
            self.jobs.admit(job, request.num_engine_requests)  # before the prompt is built, so that a refusal is quick
            await self._read_images(job, upload, request)
            build = partial(make_tasks, request, self.served, self.prompt_cache)
            tasks = await self._build(job, upload, request, build)
        headers = self._report_ignored(request.all_ignored, tasks[0].request.prompt.notices)
        self.worker.submit(job, tasks, tell_progress=request.drafts)
        opening = writer.start([task.request.prompt for task in tasks])
        if request.stream and isinstance(writer, StreamWriter):
            headers |= {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(_stream(job, writer, opening), headers=headers, media_type=writer.MEDIA_TYPE)
        while update := await job.next():
            writer.add(*update)
        return json_response(writer.full_response(), headers=headers)

    async def count_tokens(self, route: TokenCount, http: HttpRequest) -> Response:
        async with self._receiving(route.protocol, http) as (job, upload):
            read = await self._in_thread(job, upload, self._read, route.protocol, upload)
            if isinstance(read, dict):
                return json_response(read)
            request, _ = read
            await self._read_images(job, upload, request)
            count = await self._build(job, upload, request, partial(count_prompt_tokens, request, self.served))
        headers = self._report_ignored(request.all_ignored, ())
        return json_response({"input_tokens": count, **route.other_fields}, headers=headers)

    async def look_up(self, route: Lookup, http: HttpRequest) -> Response:
        return json_response(route.answer(self.served))

    @asynccontextmanager
    async def _receiving(self, protocol: Protocol, http: HttpRequest) -> AsyncIterator[tuple[ClientJob, Upload]]:
        upload, job = Upload(http.headers, protocol.needs_content_type, protocol.max_body_bytes), self.jobs.open()
        try:
            await job.unless_failed(self._receive(job, upload, http))
        except BaseException:
            self.worker.close(job)
            raise
        self._watchers.add(watcher := asyncio.create_task(self._close_with_connection(job, http)))
        watcher.add_done_callback(self._watchers.discard)
        try:
            yield job, upload
        except (ValueError, TypeError) as error:
            raise ApiError(400, str(error)) from None

    async def _receive(self, job: ClientJob, upload: Upload, http: HttpRequest) -> None:
        loop, counted = asyncio.get_running_loop(), 0
        try:
            async with asyncio.timeout(UPLOAD_IDLE_SECONDS) as idle:
                async for chunk in http.stream():
                    upload.add(chunk)
                    self.worker.reserve_memory(job, upload.memory)
                    if upload.size >= counted + _UPLOAD_PROGRESS_BYTES:
                        counted = upload.size
                        idle.reschedule(loop.time() + UPLOAD_IDLE_SECONDS)
        except TimeoutError:
            message = f"The body stopped arriving after {upload.size:,} bytes. Send the request again."
            raise ApiError(408, message, headers={"Connection": "close"}) from None
        except ClientDisconnect:
            raise ApiError(499, "The client left.") from None

    async def _close_with_connection(self, job: ClientJob, http: HttpRequest) -> None:
        """ASGI sends `http.disconnect` when the client hangs up, and also after the response is complete."""
        try:
            while (await http.receive())["type"] != "http.disconnect":
                pass
        finally:
            self.worker.close(job)

    async def _in_thread(self, job: ClientJob, upload: Upload, work: Callable[..., T], *arguments: Any) -> T:
        """If the job fails while `work` is still queued, the work is cancelled."""
        threads = self._large_pool if upload.memory > _LARGE_BODY_MEMORY else self._small_pool
        return await job.unless_failed(asyncio.wrap_future(threads.submit(work, *arguments)))

    async def _build(self, job: ClientJob, upload: Upload, request: ApiRequest, work: Callable[[], T]) -> T:
        """For work that builds the request's prompts, and so checks its options."""
        try:
            return await self._in_thread(job, upload, work)
        except PromptTooLongError as error:
            raise ApiError(400, str(error), code=CONTEXT_LENGTH_EXCEEDED) from None
        except (ValueError, TypeError) as error:
            raise request.refusal(error) from None

    def _read(self, protocol: Protocol, upload: Upload) -> tuple[ApiRequest, Writer] | Json:
        body = upload.parse(protocol.body)
        request = protocol.read(body, self.served)
        return request if isinstance(request, dict) else (request, protocol.writer(body, request, self.served))

    async def _read_images(self, job: ClientJob, upload: Upload, request: ApiRequest) -> None:
        """One by one, so that the work ends when the client leaves. A small file can take long to decode."""
        held = upload.parsed_memory
        for picture in request.pictures:
            decoding = self._image_pool.submit(
                picture.decode, self.served.model.config, request.options["image_tokens"]
            )
            held += await job.unless_failed(asyncio.wrap_future(decoding))
            self.worker.reserve_memory(job, held)
        self.worker.reserve_memory(job, held)

    def _report_ignored(self, ignored: Sequence[str], notices: Sequence[str]) -> dict[str, str]:
        """The header that names the ignored fields. Each is also logged, once."""
        ignored = list(dict.fromkeys([*ignored, "tools.parameters"] if notices else ignored))
        names = [quote(name, "", errors="replace")[:_MAX_NAME_LENGTH] for name in ignored[:_MAX_NAMES] if name]
        if new := self._not_yet_logged(names):
            hint = ""
            if any(name.endswith("temperature") for name in new):
                hint = " In diffusion only a temperature of 0 applies: see t_max and t_min."
            log.warning("Accepted without effect, here and from now on: %s.%s", ", ".join(new), hint)
        for notice in self._not_yet_logged([notice[:300] for notice in notices[:_MAX_NAMES]]):
            log.warning("%s", notice)
        return {IGNORED_HEADER: ", ".join(names)} if names else {}

    def _not_yet_logged(self, lines: Sequence[str]) -> list[str]:
        new = [line for line in lines if line not in self._logged] if len(self._logged) < _MAX_LOGGED else []
        self._logged.update(new)
        return new


async def _stream(job: ClientJob, writer: StreamWriter, opening: list[Json]) -> AsyncIterator[str]:
    """Updates that give no event, as during a long tool call, do not put off the keep-alive."""
    loop = asyncio.get_running_loop()
    events, deadline, is_over = opening, loop.time() + KEEP_ALIVE_SECONDS, False
    while True:
        if events:
            yield "".join(map(writer.encode, events))
            deadline = loop.time() + KEEP_ALIVE_SECONDS
        if is_over:
            return
        try:
            async with asyncio.timeout_at(deadline):
                update = await job.next()
        except TimeoutError:
            events = writer.keep_alive()
        except ApiError as error:
            events, is_over = writer.fail(error), True
        else:
            events, is_over = (writer.finish(), True) if update is None else (writer.add(*update), False)
