"""A prompt cache that outlasts a command."""

from pathlib import Path

from ...model.transformer import Network
from . import DEFAULT_MAX_BYTES, PromptCache


class PromptCacheFile:
    """Without a path, the cache starts empty and nothing is written."""

    def __init__(self, path: Path | None, model: Network, max_bytes: int = DEFAULT_MAX_BYTES) -> None:
        self._path, self._model = path, model
        self.cache = (
            PromptCache.load(path, model, max_bytes=max_bytes) if path and path.exists() else PromptCache(max_bytes)
        )
        self._saved = set(self.cache._snapshots)

    def __enter__(self) -> PromptCache:
        return self.cache

    def __exit__(self, *_: object) -> None:
        self.save()

    def save(self) -> None:
        """Only with something new in it, since the file may take gigabytes."""
        if self._path and (held := set(self.cache._snapshots)) - self._saved:
            self.cache.save(self._path, self._model)
            self._saved = held
