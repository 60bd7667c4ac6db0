"""Signal handlers that last for one block."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def handling(number: signal.Signals, handler: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


@contextmanager
def deferred_interrupt() -> Iterator[Callable[[], None]]:
    """Delays KeyboardInterrupt until the yielded function is called, so it never cuts into an import or a redraw."""
    pressed: list[int] = []

    def check() -> None:
        if pressed:
            raise KeyboardInterrupt

    with handling(signal.SIGINT, lambda number, _: pressed.append(number)):
        yield check
