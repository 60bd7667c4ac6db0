"""`mlx-dgemma stop`."""

import click

from ..server.local.records import STOP_SECONDS, ListedServer, full_name, running_servers
from .shared.common import Command, say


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
    stuck = []
    for server in chosen:
        if server.stop():
            say(f"Stopped {server.record.model} (process {server.record.pid}).")
        else:
            stuck.append(str(server.record.pid))
    if stuck:
        raise TimeoutError(f"After {STOP_SECONDS} s, not all have ended. To force it, run: kill -9 {' '.join(stuck)}")


def _is_named(server: ListedServer, name: str) -> bool:
    return name == str(server.record.pid) or server.record.model in (name, full_name(name))
