"""Watching a call from outside, so that what is timed or compared is the code that generates."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def shadowed(owner: object, name: str, stand_in: object) -> Iterator[None]:
    """Goes past `setattr`, with which the modules of MLX and torch would change their own trees."""
    namespace = vars(owner)
    hidden = {name: namespace[name]} if name in namespace else {}
    namespace[name] = stand_in
    try:
        yield
    finally:
        del namespace[name]
        namespace.update(hidden)
