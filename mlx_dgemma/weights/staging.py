"""A folder that appears whole or not at all."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..system.files import locked


@contextmanager
def staged_folder(destination: Path, check_destination: Callable[[], None]) -> Iterator[Path]:
    """Yield an empty folder, which takes the place of `destination` if the block ends well.

    The work happens in a hidden, locked sibling. The system drops the lock when its holder dies, so a rerun can tell
    leftovers, which it clears, from a second writer, which it refuses. `check_destination` raises if what is at
    `destination` may not be replaced; it runs before the work and again after it.
    """
    workspace = destination.with_name(f".{destination.name}.mlx-dgemma-partial")
    new, old = workspace / "new", workspace / "old"
    new_parents = [parent for parent in destination.parents if not parent.exists()]

    def clear() -> None:
        if old.exists() and not destination.exists():  # the process ended between the two renames
            old.rename(destination)
        for leftover in (new, old):
            if leftover.exists():
                shutil.rmtree(leftover)

    try:
        workspace.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OSError(f"Cannot write in {workspace.parent}: {error.strerror}. Choose another output folder.") from None
    with locked(
        workspace / "lock", f"Another conversion is writing {destination}. Wait for it, or choose another folder."
    ):
        try:
            clear()
            check_destination()
            new.mkdir()
            yield new
            for path in new.iterdir():
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            check_destination()
            if destination.exists():
                destination.rename(old)
            new.rename(destination)
        finally:
            clear()
            shutil.rmtree(workspace)
            with suppress(OSError):  # remove the parents that we created, if they are empty
                for parent in new_parents:
                    parent.rmdir()
