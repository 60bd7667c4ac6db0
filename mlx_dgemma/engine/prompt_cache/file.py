"""A prompt cache that outlasts a command."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Self

from ...system.files import locked, remove_abandoned_parts
from . import DEFAULT_MAX_BYTES, PromptCache

if TYPE_CHECKING:
    from ..base import BaseEngine


class PromptCacheFile:
    """It is the file's only writer until it is closed. Make it before the model loads, so that a refusal is quick.

    Without a path, the cache starts empty and is not written.
    """

    def __init__(self, path: Path | None) -> None:
        self._path = path and path.expanduser().resolve()
        self._closing = ExitStack()
        if self._path:
            refusal = f"Another command is using {self._path}. Wait for it to end, or name another file."
            self._closing.enter_context(locked(self._path.with_name(f".{self._path.name}.lock"), refusal))
            remove_abandoned_parts(self._path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def read(self, model: BaseEngine, max_bytes: int = DEFAULT_MAX_BYTES) -> PromptCache:
        """The cache, which `close` writes back."""
        if (path := self._path) is None:
            return model.new_prompt_cache(max_bytes)
        from ..engine import Engine

        assert isinstance(model, Engine)  # a command that names a file uses no server
        if path.exists():
            cache = PromptCache.load(path, model, max_bytes=max_bytes)
            path.chmod(0o600)
        else:
            cache = PromptCache(max_bytes)
        saved = set(cache.snapshots.copy())

        @self._closing.callback
        def save_if_new() -> None:  # the file may take gigabytes
            if set(cache.snapshots.copy()) - saved:
                cache.save(path, model)

        return cache

    def close(self) -> None:
        self._closing.close()
