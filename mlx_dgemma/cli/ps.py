"""`mlx-dgemma ps`."""

import math

import click

from ..config.checks import format_size
from ..server.local.records import ListedServer, running_servers
from ..text.terminal import printable
from .shared.common import Command, say
from .shared.durations import format_duration

_HEADER = ("PID", "MODEL", "ADAPTER", "TYPE", "MEMORY", "STATE", "UNTIL")


@click.command(cls=Command)
def ps() -> None:
    """List the models that serve and --keep-alive hold in memory."""
    servers = running_servers()
    if not servers:
        say("No model is loaded.")
        return
    rows = [_HEADER, *map(_row, servers)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def _row(server: ListedServer) -> tuple[str, ...]:
    record = server.record
    memory, state, seconds_left = _ask(server)
    if record.url:
        until = f"stopped (serving {record.url})"
    elif seconds_left is None:
        until = "-"
    elif seconds_left == math.inf:
        until = "stopped"
    else:
        until = f"{format_duration(seconds_left)} {'from now' if state == 'idle' else 'after its last use'}"
    cells = (str(record.pid), record.model, record.adapter_path or "-", record.dtype or "-", memory, state, until)
    return tuple(" ".join(printable(cell).splitlines()) for cell in cells)


def _ask(server: ListedServer) -> tuple[str, str, float | None]:
    """Its memory, its state, and the seconds that it has left."""
    from ..server.local.client import read_status
    from ..server.local.messages import RELEASE

    if server.record.release != RELEASE:
        return "-", "another version", None
    if not server.record.is_ready:
        return "-", "loading", None
    try:
        status = read_status(server)
    except OSError:
        return "-", "not answering", None
    return format_size(status.memory_bytes), "idle" if status.is_idle else "in use", status.seconds_left
