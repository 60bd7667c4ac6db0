"""A server as a process on a free loopback port, and a client for it."""

import http.client
import json
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

_TIMEOUT_SECONDS = 3600


class Server(NamedTuple):
    port: int
    pid: int

    def health(self) -> dict[str, Any]:
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, _TIMEOUT_SECONDS)) as connection:
            connection.request("GET", "/health")
            return json.load(connection.getresponse())

    @contextmanager
    def post(self, path: str, body: Mapping[str, Any]) -> Iterator[http.client.HTTPConnection]:
        """Leaving the block hangs up."""
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, _TIMEOUT_SECONDS)) as connection:
            connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
            yield connection


def response_of(connection: http.client.HTTPConnection) -> http.client.HTTPResponse:
    response = connection.getresponse()
    if response.status != 200:
        raise OSError(f"The server answered {response.status}: {response.read().decode()}")
    return response


def chunks(connection: http.client.HTTPConnection) -> Iterator[dict[str, Any]]:
    for line in response_of(connection):
        if line.startswith((b"data: {", b"{")):  # server-sent events, or lines of JSON
            if "error" in (chunk := json.loads(line.removeprefix(b"data: "))):
                raise OSError(f"The stream failed: {chunk['error']}")
            yield chunk


def text_of(chunk: Mapping[str, Any]) -> str:
    return "".join(choice["delta"].get("content") or "" for choice in chunk["choices"])


@contextmanager
def running(command: Sequence[str]) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryFile("w+") as log:
        arguments = [*command, "--host", "127.0.0.1", "--port", str(port)]
        process = subprocess.Popen(arguments, stdout=log, stderr=log)
        try:
            server = Server(port, process.pid)
            while not _is_up(server):
                if process.poll() is not None:
                    log.seek(0)
                    raise OSError(f"The server did not start:\n{log.read()}")
                time.sleep(0.5)
            yield server
        finally:
            process.kill()
            process.wait()


def _is_up(server: Server) -> bool:
    try:
        return bool(server.health())
    except ConnectionError:
        return False
