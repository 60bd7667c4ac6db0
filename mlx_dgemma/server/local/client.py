"""Stand-ins for the engine, the tokenizer and the prompt cache of a server. They import no MLX or transformers."""

import selectors
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ...config.model import read_config
from ...engine import wire
from ...engine.base import BaseEngine
from ...engine.prompt_cache import DEFAULT_MAX_BYTES, PromptCache
from ...engine.requests import ReplyRequest, Request
from ...engine.responses import Progress
from ...text.messages import Conversation
from ...text.template import Template
from ...text.tokenizer import Tokenizer
from ...weights.identity import join_fingerprints
from .messages import LENGTH, ServerStatus, framed, rebuild_error
from .records import ListedServer

# A server that takes longer to say a word is suspended or stuck.
GREETING_SECONDS = 5.0
# A request in the queue reports its progress this often, which is when a chat looks for Ctrl-C.
_QUEUED_REPORT_SECONDS = 0.2


class ServerGoneError(ConnectionError):
    """Never a BrokenPipeError, which commands take for the end of their own output."""


class _Call:
    def __init__(self, server: ListedServer, *message: object, timeout: float | None = None) -> None:
        self._pid = server.record.pid
        frame = framed(*message)
        with self._naming_the_server():
            self.socket = server.connect(timeout)
            try:
                self.socket.sendall(frame)
            except BaseException:
                self.close()
                raise

    def receive(self) -> tuple[str, Any]:
        (size,) = LENGTH.unpack(self._read(LENGTH.size))
        kind, content = wire.decode(self._read(size).decode())
        return kind, rebuild_error(*content) if kind == "error" else content

    def result(self) -> Any:
        kind, content = self.receive()
        if kind == "error":
            raise content
        return content

    def close(self) -> None:
        self.socket.close()

    def _read(self, size: int) -> bytearray:
        """No byte more, so that a selector sees what is left."""
        data = bytearray()
        with self._naming_the_server():
            while len(data) < size:
                if not (part := self.socket.recv(size - len(data))):
                    raise ConnectionResetError
                data += part
        return data

    @contextmanager
    def _naming_the_server(self) -> Iterator[None]:
        try:
            yield
        except (ConnectionError, FileNotFoundError):
            raise ServerGoneError(f"The server (process {self._pid}) has stopped. Start the command again.") from None


def ask(server: ListedServer, *message: object, timeout: float | None = None) -> Any:
    with closing(_Call(server, *message, timeout=timeout)) as call:
        return call.result()


def read_status(server: ListedServer) -> ServerStatus:
    return ServerStatus(**ask(server, "status", timeout=GREETING_SECONDS))


class RemoteTask(NamedTuple):
    request: Request
    uses_cache: bool


class RemoteEngine(BaseEngine[RemoteTask]):
    """The server stays loaded until this is closed. `folder` has the same model's files, for what runs here."""

    def __init__(self, server: ListedServer, folder: Path, keep_alive: float | None = None) -> None:
        self.server, self.config = server, read_config(folder)
        self.tokenizer = _RemoteTokenizer(folder, self.config.text.vocab_size, server)
        self._attachment = _Call(server, "attach", keep_alive, timeout=GREETING_SECONDS)
        try:
            self.batch_size = ServerStatus(**self._attachment.result()).batch_size
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._attachment.close()

    @property
    def fingerprint(self) -> str:
        held = self.server.record.fingerprints
        assert held is not None  # a server is chosen by them
        return join_fingerprints(held.weights, held.adapter)

    def prepare(self, request: Request, prompt_cache: PromptCache | None = None) -> RemoteTask:
        """A cached prefix changes the rounding, so only a reply that is random anyway gets the cache unasked."""
        ask(self.server, "check", request)
        is_random = (
            isinstance(request, ReplyRequest) and request.sampling.seed is None and request.sampling.temperature != 0
        )
        return RemoteTask(request, prompt_cache is not None or is_random)

    def run(self, tasks: Iterable[RemoteTask], batch_size: int) -> Generator[tuple[int, Any], None, None]:
        """It sends no more than the server runs at once, which leaves the queue to others."""
        coming, batch_size = enumerate(tasks), min(batch_size, self.batch_size)
        calls: dict[int, _Call] = {}
        queued: dict[int, Progress] = {}
        selector = selectors.DefaultSelector()
        try:
            while True:
                for index, task in islice(coming, batch_size - len(calls)):
                    calls[index] = _Call(self.server, "run", task.request, task.uses_cache)
                    selector.register(calls[index].socket, selectors.EVENT_READ, index)
                    queued[index] = Progress(0, len(task.request.prompt.tokens))
                if not calls:
                    return
                ready = [key.data for key, _ in selector.select(_QUEUED_REPORT_SECONDS)]
                if not ready:
                    yield from queued.items()
                for index in ready:
                    queued.pop(index, None)
                    kind, content = calls[index].receive()
                    if kind != "output":
                        selector.unregister(calls[index].socket)
                        calls.pop(index).close()
                    if kind != "end":
                        yield index, content
        finally:
            selector.close()
            for call in calls.values():
                call.close()

    def free_buffers(self) -> None:
        """The server sees to its own."""

    def new_prompt_cache(self, max_bytes: int = DEFAULT_MAX_BYTES) -> PromptCache:
        return _RemotePromptCache(self.server)


class _RemotePromptCache(PromptCache):
    """The server's one cache, under the server's limit."""

    def __init__(self, server: ListedServer) -> None:
        self._server = server

    @property
    def nbytes(self) -> int:
        return read_status(self._server).prompt_cache_bytes

    def clear(self) -> None:
        """It holds other clients' prompts too, and the server drops the oldest by itself."""


class _RemoteTokenizer(Tokenizer):
    """The vocabulary is read here, since a live canvas decodes many runs of tokens in each step."""

    def __init__(self, folder: Path, vocab_size: int, server: ListedServer) -> None:
        super().__init__(folder, vocab_size)
        self._server = server

    @property
    def template(self) -> Template:
        return _RemoteTemplate(self._server)


class _RemoteTemplate(Template):
    """A template runs in transformers' sandbox, which the server has imported already."""

    def __init__(self, server: ListedServer) -> None:
        self._server = server

    def render(self, conversation: Conversation, enable_thinking: bool, add_generation_prompt: bool) -> str:
        without_images = vars(replace(conversation, images=[]))
        return ask(self._server, "render", without_images, enable_thinking, add_generation_prompt)
