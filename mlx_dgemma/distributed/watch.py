"""The life of a command's ranks: rank 0 runs the command, the others follow it, and all end if one is lost."""

import os
import signal
import sys
import termios
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from ..config.checks import require_number
from .engine import ShardedEngine
from .ranks import Ranks, RanksLostError

_TIMEOUT = "MLX_DGEMMA_SHARD_TIMEOUT"
# For the server to tell its clients, before the process ends.
_GRACE_SECONDS = 1.0

Say = Callable[[str], None]


def read_timeout() -> float:
    try:
        return require_number(_TIMEOUT, float(os.environ.get(_TIMEOUT, 60)))
    except ValueError:
        raise ValueError(f"{_TIMEOUT} must be a positive number of seconds, not {os.environ[_TIMEOUT]!r}.") from None


def follow(engine: ShardedEngine, say: Say) -> None:
    """Until rank 0's command has ended."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the leader takes Ctrl-C, and may need this rank to save its cache
    watcher = _watch(engine.ranks, say, lambda: None)
    try:
        engine.follow()
    except RanksLostError:
        watcher.join()


@contextmanager
def leading(engine: ShardedEngine, say: Say) -> Iterator[None]:
    # The chat's editor may have the terminal when the process has to end.
    terminal = termios.tcgetattr(sys.stdin) if sys.stdin and sys.stdin.isatty() else None

    def before_exit() -> None:
        time.sleep(_GRACE_SECONDS)
        if terminal:
            termios.tcsetattr(sys.stdin, termios.TCSANOW, terminal)

    leader, watcher = engine.lead(), _watch(engine.ranks, say, before_exit)
    say(f"The model is divided among {engine.ranks.count} ranks.")
    try:
        yield
    finally:
        leader.stop()
        if engine.ranks.lost.is_set():
            watcher.join()


def _watch(ranks: Ranks, say: Say, before_exit: Callable[[], None]) -> threading.Thread:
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
            say(f"Error: {ranks.why_lost}")
            before_exit()
        os._exit(1)

    (thread := threading.Thread(target=watch, name="watcher", daemon=True)).start()
    return thread
