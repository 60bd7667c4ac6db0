"""A server's socket on a thread of this process, so that a test can look into its engine."""

import asyncio
import threading
from concurrent.futures import Future
from contextlib import closing, contextmanager
from typing import NamedTuple

import mlx_dgemma
from mlx_dgemma.server.jobs import JobQueue
from mlx_dgemma.server.local.finding import WantedModel
from mlx_dgemma.server.local.hosting import Hosting
from mlx_dgemma.server.local.listener import SocketListener
from mlx_dgemma.server.local.records import running_servers
from mlx_dgemma.server.worker import Worker

from .runners import Watching


class Held(NamedTuple):
    engine: object
    worker: object
    listed: object

    @property
    def passes(self):
        return len(self.engine.runner.turns)


@contextmanager
def holding(model, adapter=None, dtype=None, *, settings=None, batch_size=8, max_queue=8, before_loading=None):
    wanted = WantedModel(str(model), adapter and str(adapter), None, dtype, settings or {})
    started = Future()

    async def serve(engine, hosting):
        worker, ended = Worker(engine, batch_size, JobQueue(batch_size + max_queue, 10**9)), asyncio.Event()
        worker.start()
        try:
            await hosting.open(engine, SocketListener(engine, mlx_dgemma.PromptCache(), worker))
            started.set_result((worker, asyncio.get_running_loop(), ended))
            await ended.wait()
        finally:
            hosting.stop()
            await worker.stop()

    others = {each.folder for each in running_servers()}
    with closing(Hosting(wanted, "http://127.0.0.1:1")) as hosting:
        if before_loading:
            before_loading()
        engine, _ = mlx_dgemma.load(model, adapter_path=adapter, dtype=dtype)
        engine.runner = Watching()
        thread = threading.Thread(target=asyncio.run, args=[serve(engine, hosting)], daemon=True)
        thread.start()
        worker, loop, ended = started.result(60)
        try:
            yield Held(engine, worker, next(each for each in running_servers() if each.folder not in others))
        finally:
            loop.call_soon_threadsafe(ended.set)
            thread.join()
