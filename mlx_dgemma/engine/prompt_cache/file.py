"""A prompt cache that outlasts a command."""

from contextlib import ExitStack
from pathlib import Path

from ...system.files import locked, remove_abandoned_parts
from ..engine import Engine
from . import DEFAULT_MAX_BYTES, PromptCache


class PromptCacheFile:
    """It is the file's only writer until it is closed. Without a path, the cache starts empty and is not written."""

    def __init__(self, path: Path | None, model: Engine, max_bytes: int = DEFAULT_MAX_BYTES) -> None:
        self._path, self._model = path and path.expanduser().resolve(), model
        self.cache = PromptCache(max_bytes)
        with ExitStack() as held:
            if self._path:
                refusal = f"Another command is using {self._path}. Wait for it to end, or name another file."
                held.enter_context(locked(self._path.with_name(f".{self._path.name}.lock"), refusal))
                remove_abandoned_parts(self._path)
                if self._path.exists():
                    self.cache = PromptCache.load(self._path, model, max_bytes=max_bytes)
                    self._path.chmod(0o600)
            self._lock = held.pop_all()
        self._saved = set(self.cache.snapshots.copy())

    def __enter__(self) -> PromptCache:
        return self.cache

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """It saves only with something new, since the file may take gigabytes."""
        with self._lock:
            if self._path and set(self.cache.snapshots.copy()) - self._saved:
                self.cache.save(self._path, self._model)
