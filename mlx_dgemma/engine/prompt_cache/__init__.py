"""The prompt cache as callers see it. `snapshots.py` finds and bounds what it holds, and `storage.py` has its file."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from ...config.checks import require_int

if TYPE_CHECKING:
    from ..engine import Engine
    from .snapshots import Snapshots

# A little more than the real model's whole context takes.
DEFAULT_MAX_BYTES = 6_000_000_000


class PromptCache:
    """Remembers prompts, so that a later one prefills only what follows the part that they share.

    Always pass the whole conversation. One instance may serve several models and threads.
    """

    def __init__(self, max_bytes: int = DEFAULT_MAX_BYTES) -> None:
        from .snapshots import Snapshots  # here, so that checking options imports no MLX

        self.snapshots: Snapshots = Snapshots(require_int("max_bytes", max_bytes, 0))

    @property
    def max_bytes(self) -> int:
        return self.snapshots.max_bytes

    @property
    def nbytes(self) -> int:
        """The memory held. A block that snapshots share counts once."""
        return self.snapshots.nbytes

    def clear(self) -> None:
        (self.snapshots.clear_on_all_ranks or self.snapshots.clear)()

    def save(self, path: str | os.PathLike[str], model: Engine) -> None:
        """Write the snapshots of `model` to one file, for its owner alone: it holds the prompts' tokens too."""
        file = _checked_path(path, model)
        model.save_prompt_cache(self, file)

    @classmethod
    def load(cls, path: str | os.PathLike[str], model: Engine, *, max_bytes: int = DEFAULT_MAX_BYTES) -> PromptCache:
        """The latest snapshots that fit. A file from other weights, another adapter or another type is refused."""
        loaded, file = cls(max_bytes), _checked_path(path, model)
        model.load_prompt_cache(loaded, file)
        return loaded


def _checked_path(path: str | os.PathLike[str], model: Engine) -> Path:
    if not isinstance(path, str | os.PathLike) or not hasattr(model, "save_prompt_cache"):
        raise TypeError("Give a file's path, and then the model that load() returned.")
    return Path(path)
