"""Running the app under uvicorn until a signal ends it."""

import asyncio
import socket
from collections.abc import Callable

import uvicorn

from ..api import stream_generate
from ..engine.prompt_cache import PromptCache
from .app import make_app
from .handler import Handler
from .local.hosting import Hosting
from .local.listener import SocketListener
from .settings import Served

# For a client that has stopped sending or reading. All others are answered at once.
_HANG_UP_SECONDS = 3


class _Server(uvicorn.Server):
    def __init__(
        self,
        config: uvicorn.Config,
        handler: Handler,
        hosting: Hosting | None,
        on_ready: Callable[[], None],
        on_stopped: Callable[[], None],
    ) -> None:
        super().__init__(config)
        self._handler, self._hosting, self._on_ready, self._on_stopped = handler, hosting, on_ready, on_stopped

    async def main_loop(self) -> None:
        engine, worker = self._handler.served.model, self._handler.worker
        worker.start()
        try:
            if self._hosting:
                # Not that of HTTP, where any client could tell from its cached tokens what the owner has asked.
                own_cache = PromptCache(self._handler.prompt_cache.max_bytes)
                await self._hosting.open(engine, SocketListener(engine, own_cache, worker))
            self._on_ready()
            await super().main_loop()
        finally:
            if self._hosting:
                self._hosting.stop()
            await worker.stop()  # before uvicorn waits for the replies to end
        asyncio.get_running_loop().call_later(_HANG_UP_SECONDS, self._hang_up)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await super().shutdown(sockets)
        self._on_stopped()

    def _hang_up(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def serve(
    served: Served,
    prompt_cache: PromptCache,
    listener: socket.socket,
    on_ready: Callable[[], None],
    on_stopped: Callable[[], None],
    hosting: Hosting | None,
) -> None:
    """`on_stopped` is called once every client is answered. After a signal this function may never return."""
    model, tokenizer, settings = served
    # Defaults that no request could run with are an error now, not a 400 for every client.
    probe = "Hello" if settings.think else [0]
    stream_generate(model, tokenizer, probe, sampler=settings.sampler, enable_thinking=settings.think)

    handler = Handler(served, prompt_cache)
    config = uvicorn.Config(
        make_app(handler),
        http="h11",
        ws="none",
        lifespan="off",
        log_config=None,
        proxy_headers=False,
    )
    _Server(config, handler, hosting, on_ready, on_stopped).run([listener])
