"""Temporary monkeypatching, so that `bench`, `compare` and `tune` can observe the real generation code."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def shadowed(owner: object, name: str, replacement: object) -> Iterator[None]:
    """Like `mock.patch.object`, but through `__dict__`: `setattr` on an MLX or torch module changes its children."""
    namespace = vars(owner)
    original = {name: namespace[name]} if name in namespace else {}
    namespace[name] = replacement
    try:
        yield
    finally:
        del namespace[name]
        namespace.update(original)
