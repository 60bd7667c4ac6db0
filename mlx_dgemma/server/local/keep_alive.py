"""A server with a socket and no port, which ends once it has been idle. It needs none of the `server` extra."""

import asyncio
import signal
from collections.abc import Callable

from ...engine.engine import Engine
from ...engine.prompt_cache import PromptCache
from ..jobs import JobQueue
from ..settings import DEFAULT_MAX_QUEUE, DEFAULT_MAX_QUEUE_GB
from ..worker import Worker
from .hosting import Hosting
from .idle import IdleTimer
from .listener import SocketListener

# Each command keeps to its own --batch-size. A reply takes a file descriptor, and macOS allows a process 256.
MAX_RUNNING = 64


async def serve_until_idle(engine: Engine, hosting: Hosting, seconds: float, on_ready: Callable[[], None]) -> None:
    ended = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, ended.set)
    worker = Worker(engine, MAX_RUNNING, JobQueue(MAX_RUNNING + DEFAULT_MAX_QUEUE, int(DEFAULT_MAX_QUEUE_GB * 1e9)))
    idle_timer = IdleTimer(seconds, engine.free_buffers, ended.set)
    worker.start()
    try:
        await hosting.open(engine, SocketListener(engine, PromptCache(), worker, idle_timer))
        on_ready()
        await ended.wait()
    finally:
        hosting.stop()
        await worker.stop()
