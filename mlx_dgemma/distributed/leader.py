"""Rank 0 has the terminal or the port. It sends each message to the other ranks, and then all act on it."""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

from ..system.threads import clean_up_at_thread_exit
from .ranks import Ranks, RanksLostError

# A rank that waits in an exchange spins. So an idle leader sends an empty message this often, and all sleep in between.
IDLE_SECONDS = 0.05
_STOP = "stop"


class Leader:
    """One thread sends every message and acts on it. Ctrl-C reaches only the caller, so it never cuts a pass short."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._outbox: queue.SimpleQueue[tuple[str, Callable[[], None], Future[None]]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="leader", daemon=True)
        self._thread.start()

    @property
    def is_own_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def lead(self, message: str, action: Callable[[], None]) -> None:
        """Does `action`, while the other ranks do the same from `message`."""
        self._outbox.put((message, action, done := Future[Any]()))
        while not wait([done], timeout=0.1).done:
            if self._ranks.lost.is_set():  # the thread may never come back from its exchange
                raise RanksLostError(self._ranks.why_lost)
        done.result()

    def stop(self) -> None:
        """Lets the other ranks go, after all earlier messages."""
        self._outbox.put((_STOP, lambda: None, Future()))
        while self._thread.is_alive() and not self._ranks.lost.is_set():
            self._thread.join(0.1)

    def _run(self) -> None:
        clean_up_at_thread_exit()
        with suppress(RanksLostError):
            while self._send_next():
                pass

    def _send_next(self) -> bool:
        try:
            message, action, done = self._outbox.get(timeout=IDLE_SECONDS)
        except queue.Empty:
            self._ranks.broadcast("")
            return True
        if self._ranks.broadcast(message) == _STOP:
            return False
        try:
            action()
        except Exception as error:
            done.set_exception(error)
        else:
            done.set_result(None)
        return True


def follow(ranks: Ranks, obey: Callable[[str], None]) -> None:
    """On every other rank, until the leader stops."""
    while (message := ranks.broadcast()) != _STOP:
        if not message:
            time.sleep(IDLE_SECONDS)
            continue
        try:
            obey(message)
        except (ValueError, OSError):  # the leader has the same failure, and reports it
            if ranks.lost.is_set():
                raise
