"""Answers commands on the socket. Their requests share the queue, the limits and the worker of those over HTTP."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import mlx.core as mx

from ...engine import wire
from ...engine.engine import Engine
from ...engine.prompt_cache import PromptCache
from ...engine.requests import Request
from ...engine.responses import GenerationResponse
from ...text.messages import Conversation
from ..errors import ApiError
from ..jobs import WAITING, ClientJob
from ..worker import Worker
from .idle import IdleTimer
from .messages import LENGTH, ServerStatus, describe_error, framed, require_size

T = TypeVar("T")

_RETRY_SECONDS = 0.1
# A call holds memory that others need, so one that stalls on its way in is cut off.
_RECEIVE_SECONDS = 30
# Smaller calls are not counted, so that `ps` is answered even when the queue is full.
_COUNTED_BYTES = 4096
# While a call is decoded, its bytes, its text and its values exist together.
_DECODING_COPIES = 3
# A command that is this far behind is sent no more drafts until it catches up.
_MAX_UNSENT_BYTES = 1 << 20


class SocketListener:
    def __init__(
        self, engine: Engine, prompt_cache: PromptCache, worker: Worker, idle_timer: IdleTimer | None = None
    ) -> None:
        self._engine, self._prompt_cache, self._worker, self._idle_timer = engine, prompt_cache, worker, idle_timer
        self._attached: set[asyncio.StreamWriter] = set()

    async def start(self, listener: socket.socket) -> None:
        self._server = await asyncio.start_unix_server(self._serve, sock=listener)

    def stop(self) -> None:
        """Calls that are under way end when the worker's jobs are stopped."""
        self._server.close()
        for writer in self._attached:
            writer.close()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            await self._answer(reader, writer)
            _send(writer, "end", None)
        except ApiError as error:
            if error.__cause__:  # else the command has left or the server is stopping, which hanging up tells
                _send(writer, "error", describe_error(error.__cause__))
        except Exception as error:
            _send(writer, "error", describe_error(error))
        finally:
            writer.close()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        job, hung_up = self._worker.jobs.open(), None
        try:
            call = await job.unless_failed(self._receive(job, reader))
            hung_up = asyncio.create_task(self._close_with_connection(job, reader))
            match call:
                case ("status",):
                    _send(writer, "output", self._status())
                case ("attach", None | int() | float() as keep_alive):
                    self._worker.close(job)  # it lasts as long as the command, and is no request
                    await self._attach(writer, keep_alive, hung_up)
                case ("render", dict(conversation), bool(thinking), bool(for_generation)):
                    _send(writer, "output", await _in_thread(job, self._render, conversation, thinking, for_generation))
                case ("check", Request() as request):
                    await _in_thread(job, self._engine.prepare, request)
                case ("run", Request() as request, bool(uses_cache)):
                    await self._run(job, writer, request, self._prompt_cache if uses_cache else None)
                case _:
                    raise ValueError("The call is not one of this version of mlx-dgemma.")
        finally:
            self._worker.close(job)
            if hung_up:
                hung_up.cancel()

    async def _receive(self, job: ClientJob, reader: asyncio.StreamReader) -> Any:
        async with asyncio.timeout(_RECEIVE_SECONDS):
            size = require_size(*LENGTH.unpack(await reader.readexactly(LENGTH.size)))
        if size > _COUNTED_BYTES:
            await _when_there_is_room(partial(self._worker.reserve_memory, job, _DECODING_COPIES * size))
        async with asyncio.timeout(_RECEIVE_SECONDS):
            body = await reader.readexactly(size)
        return await asyncio.to_thread(lambda: wire.decode(body.decode()))

    async def _close_with_connection(self, job: ClientJob, reader: asyncio.StreamReader) -> None:
        with suppress(OSError):
            await reader.read(1)  # nothing follows a call
        self._worker.close(job)

    async def _attach(
        self, writer: asyncio.StreamWriter, keep_alive: float | None, hung_up: asyncio.Task[None]
    ) -> None:
        self._attached.add(writer)
        if self._idle_timer:
            self._idle_timer.hold(keep_alive)
        try:
            _send(writer, "output", self._status())
            await hung_up
        finally:
            self._attached.remove(writer)
            if self._idle_timer and not self._attached:
                self._idle_timer.start()

    async def _run(
        self, job: ClientJob, writer: asyncio.StreamWriter, request: Request, cache: PromptCache | None
    ) -> None:
        """It never waits for the command to read, so one that is suspended keeps no place in the queue."""
        await job.unless_failed(_when_there_is_room(partial(self._worker.jobs.admit, job, 1)))
        task = await _in_thread(job, self._engine.prepare, request, cache)
        self._worker.submit(job, [task], tell_progress=True)
        while update := await job.next():
            _, output = update
            is_draft = isinstance(output, GenerationResponse) and output.draft is not None
            is_behind = writer.transport.get_write_buffer_size() > _MAX_UNSENT_BYTES
            if output is not WAITING and not (is_draft and is_behind):
                _send(writer, "output", output)

    def _render(self, conversation: dict[str, Any], thinking: bool, for_generation: bool) -> str:
        return self._engine.tokenizer.template.render(Conversation(**conversation), thinking, for_generation)

    def _status(self) -> dict[str, Any]:
        counts = self._worker.counts()
        return ServerStatus(
            batch_size=self._worker.batch_size,
            commands=len(self._attached),
            replies=counts["running"] + counts["waiting"],
            memory_bytes=mx.get_active_memory(),
            prompt_cache_bytes=self._prompt_cache.nbytes,
            seconds_left=self._idle_timer.seconds_left if self._idle_timer else None,
        )._asdict()


def _send(writer: asyncio.StreamWriter, kind: str, content: object) -> None:
    if not writer.is_closing():
        writer.write(framed(kind, content))


async def _in_thread(job: ClientJob, work: Callable[..., T], *arguments: Any) -> T:
    return await job.unless_failed(asyncio.to_thread(work, *arguments))


async def _when_there_is_room(claim: Callable[[], None]) -> None:
    """Where an HTTP client is told to try again, a command waits."""
    while True:
        try:
            return claim()
        except ApiError as error:
            if error.status != 429:
                raise
        await asyncio.sleep(_RETRY_SECONDS)
