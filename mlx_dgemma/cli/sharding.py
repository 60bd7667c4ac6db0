"""`--shard`: rank 0 runs the command, and every other rank only follows it."""

from __future__ import annotations

import os
import signal
import sys
import termios
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

import click

from ..config.checks import require_number
from ..text.terminal import printable

if TYPE_CHECKING:
    from ..distributed.ranks import Ranks
    from ..engine.engine import Engine
    from ..text.tokenizer import Tokenizer

_TIMEOUT = "MLX_DGEMMA_SHARD_TIMEOUT"
# For the server to tell its clients, before the process ends.
_GRACE_SECONDS = 1.0

shard_option = click.option("--shard", is_flag=True, help="Divide the model among the machines of mlx.launch.")


def read_timeout() -> float:
    try:
        return require_number(_TIMEOUT, float(os.environ.get(_TIMEOUT, 60)))
    except ValueError:
        raise ValueError(f"{_TIMEOUT} must be a positive number of seconds, not {os.environ[_TIMEOUT]!r}.") from None


def follow(model: Engine, tokenizer: Tokenizer) -> None:
    from ..distributed.ranks import RanksLostError
    from ..distributed.replica import Replica

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the leader takes Ctrl-C, and may need this rank to save its cache
    watcher = _watch(model.ranks, lambda: None)
    try:
        Replica(model, tokenizer).follow()
    except RanksLostError:
        watcher.join()


def lead(model: Engine, tokenizer: Tokenizer) -> None:
    """Until the command ends."""
    from ..distributed.leader import Leader

    # The chat's editor may have the terminal when the process has to end.
    terminal = termios.tcgetattr(sys.stdin) if sys.stdin and sys.stdin.isatty() else None

    def before_exit() -> None:
        time.sleep(_GRACE_SECONDS)
        if terminal:
            termios.tcsetattr(sys.stdin, termios.TCSANOW, terminal)

    model.leader, watcher = Leader(model, tokenizer), _watch(model.ranks, before_exit)

    @click.get_current_context().call_on_close
    def stop() -> None:
        model.leader.stop()
        if model.ranks.lost.is_set():
            watcher.join()

    click.echo(f"The model is divided among {model.ranks.count} ranks.", err=True)


def _watch(ranks: Ranks, before_exit: Callable[[], None]) -> threading.Thread:
    """Ends the process once a rank is lost, since nothing interrupts a thread that is stuck in an exchange."""
    timeout = read_timeout()

    def watch() -> NoReturn:
        while not ranks.lost.wait(1):
            if time.monotonic() - ranks.last_heard > timeout:
                ranks.note_loss(
                    f"Rank {ranks.index} has heard nothing from the others for {timeout:g} s. Check their cables and "
                    f"that none is asleep, and start all again. On very slow machines, raise {_TIMEOUT}."
                )
        with suppress(OSError, termios.error):
            click.echo(f"Error: {printable(ranks.why_lost)}", err=True)
            before_exit()
        os._exit(1)

    (thread := threading.Thread(target=watch, name="watcher", daemon=True)).start()
    return thread
