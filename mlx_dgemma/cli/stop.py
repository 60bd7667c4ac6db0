"""`mlx-dgemma stop`."""

import os
import signal
import time
from contextlib import suppress

import click

from ..server.local.records import ListedServer, full_name, running_servers
from .common import Command, say

# A server finishes its pass first, and `serve` may have gigabytes of prompt cache to write.
WAIT_SECONDS = 60


@click.command(cls=Command)
@click.argument("which", nargs=-1, metavar="[MODEL|PID]...")
def stop(which: tuple[str, ...]) -> None:
    """End the servers that ps lists: those that are named, or else all of them."""
    servers = running_servers()
    for name in which:
        if not any(_is_named(server, name) for server in servers):
            raise ValueError(f"{name} is not loaded. mlx-dgemma ps lists the models and their process ids.")
    if not servers:
        say("No model is loaded.")
    chosen = [server for server in servers if not which or any(_is_named(server, name) for name in which)]
    if stuck := [str(server.record.pid) for server in chosen if not _end(server)]:
        raise TimeoutError(f"After {WAIT_SECONDS} s, not all have ended. To force it, run: kill -9 {' '.join(stuck)}")


def _is_named(server: ListedServer, name: str) -> bool:
    return name == str(server.record.pid) or server.record.model in (name, full_name(name))


def _end(server: ListedServer) -> bool:
    """Waits, so that its memory is free for the next command."""
    deadline = time.monotonic() + WAIT_SECONDS
    with suppress(FileNotFoundError, ProcessLookupError), server.watching() as is_running:  # it may just have ended
        if is_running():
            os.kill(server.record.pid, signal.SIGTERM)
            os.kill(server.record.pid, signal.SIGCONT)  # in case of Ctrl-Z
        while is_running():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
    say(f"Stopped {server.record.model} (process {server.record.pid}).")
    return True
