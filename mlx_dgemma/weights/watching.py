"""Files that a model reads after it was loaded, when they may be gone, cut off or another model's."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

from .checkpoint import Tensor
from .identity import identify_weights


class WatchedFiles:
    """A file is opened for each read, so none stays open, and one that comes back unchanged works again."""

    def __init__(self, tensors: Mapping[str, Tensor], contents: str, most_sampled: int | None = None) -> None:
        """`contents` is for messages. A file is known again by samples of its first `most_sampled` tensors, or all."""
        by_file: dict[Path, list[tuple[str, Tensor]]] = {}
        for name, tensor in tensors.items():
            by_file.setdefault(tensor.file, []).append((name, tensor._replace(file=tensor.file.absolute())))
        self._files = {path: _WatchedFile(path.absolute(), dict(own[:most_sampled])) for path, own in by_file.items()}
        self._contents = contents

    def read(self, path: Path, fill: Callable[[int], bool]) -> None:
        """`fill` is given the open file's descriptor, and says whether the file held all that it wanted."""
        watched = self._files[path]
        try:
            with watched.path.open("rb", buffering=0) as file:
                is_whole = fill(file.fileno())
                is_same = is_whole and watched.is_same(os.fstat(file.fileno()))  # after it, as a write may cross it
        except OSError as error:
            raise OSError(
                f"The model cannot read {self._contents} from {watched.path} ({error.strerror or error}). Put the "
                "file back, or connect its disk, and try again."
            ) from None
        if not is_same:
            raise OSError(
                f"{watched.path} was {'changed' if is_whole else 'cut off'} after the model was loaded, and the model "
                f"reads {self._contents} from it as it runs. Load the model again."
            )

    def require_unchanged(self) -> None:
        for path in self._files:
            self.read(path, lambda _: True)


class _WatchedFile:
    def __init__(self, path: Path, sampled: Mapping[str, Tensor]) -> None:
        self.path, self._sampled = path, sampled
        self._status = path.stat()
        self._sample = identify_weights(sampled)

    def is_same(self, now: os.stat_result) -> bool:
        """A move, a new link or a disk's return changes the second pair, as does a copy that keeps the file's time."""
        before = self._status
        if (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
            return False
        if (now.st_ino, now.st_ctime_ns) != (before.st_ino, before.st_ctime_ns):
            if identify_weights(self._sampled) != self._sample:
                return False
            self._status = now
        return True
