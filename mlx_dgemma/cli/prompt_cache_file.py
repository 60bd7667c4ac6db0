"""`--prompt-cache-file`: a prompt cache that outlasts the command."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from .measuring import OUTPUT_FILE, check_outputs

if TYPE_CHECKING:
    from ..model.transformer import Model
    from ..prompt_cache import PromptCache


def _checked(_context: click.Context, _option: click.Parameter, path: Path | None) -> Path | None:
    """Before the load, so that a long prefill is not lost for want of a folder."""
    path = path and path.expanduser()
    try:
        check_outputs({"--prompt-cache-file": path}, [])
    except OSError as error:
        raise click.UsageError(str(error)) from None
    return path


prompt_cache_file_option = click.option(
    "--prompt-cache-file",
    type=OUTPUT_FILE,
    callback=_checked,
    help="Read the prompt cache from this file if it exists, and write it there at the end.",
)


class PromptCacheFile:
    """Without a path, the cache starts empty and nothing is written."""

    def __init__(self, path: Path | None, model: Model, max_bytes: int | None = None) -> None:
        from ..prompt_cache import DEFAULT_MAX_BYTES, PromptCache

        max_bytes = DEFAULT_MAX_BYTES if max_bytes is None else max_bytes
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
