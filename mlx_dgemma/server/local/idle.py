"""When a server that `--keep-alive` started has been idle for long enough."""

import asyncio
import math
from collections.abc import Callable

# However short the time to keep it, the command that started it must be able to attach.
_FIRST_COMMAND_SECONDS = 30


class IdleTimer:
    def __init__(self, seconds: float, on_idle: Callable[[], None], on_expiry: Callable[[], None]) -> None:
        self._seconds, self._on_idle, self._on_expiry = seconds, on_idle, on_expiry
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._count_down(max(seconds, _FIRST_COMMAND_SECONDS))

    @property
    def seconds_left(self) -> float:
        """If no command comes, and those that are attached leave now."""
        return max(0, self._timer.when() - self._loop.time()) if self._timer else self._seconds

    def hold(self, seconds: float | None) -> None:
        """While a command is attached. The time that it asks for replaces the earlier one."""
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if seconds is not None:
            self._seconds = seconds

    def start(self) -> None:
        self._on_idle()
        self._count_down(self._seconds)

    def _count_down(self, seconds: float) -> None:
        if seconds != math.inf:
            self._timer = self._loop.call_later(seconds, self._on_expiry)
