"""Where files are kept, writing one whole or not at all, and one writer at a time."""

import fcntl
import glob
import os
import secrets
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path


def state_folder() -> Path:
    """For what is kept between runs without the user naming a file. It may not exist yet."""
    return _own_folder("XDG_STATE_HOME", ".local/state")


def config_folder() -> Path:
    return _own_folder("XDG_CONFIG_HOME", ".config")


def _own_folder(variable: str, under_home: str) -> Path:
    home = os.path.expanduser("~")  # noqa: PTH111 (pathlib raises for a user with no home)
    return Path(os.environ.get(variable) or Path(home, under_home)) / "mlx-dgemma"


def check_outputs(outputs: Mapping[str, Path | None], inputs: Collection[Path | None]) -> None:
    """Before the work, which can take an hour."""
    taken = {path.expanduser().resolve() for path in inputs if path}
    for flag, given in outputs.items():
        if given is None:
            continue
        named = given.expanduser()
        path = named.resolve()
        if path in taken:
            raise ValueError(f"{flag} would overwrite {given}, which this command also uses. Choose another name.")
        if named.exists() and not named.is_file():  # /dev/stdout resolves to no path if it is a pipe
            raise FileExistsError(f"{flag} needs the name of an ordinary file, and {given} is none.")
        if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
            raise OSError(f"{flag} cannot write in {path.parent}. Create that folder, or choose another path.")
        taken.add(path)


@contextmanager
def replacing(path: Path, private: bool = False) -> Iterator[Path]:
    """Yield a hidden sibling to write, which takes the place of `path` if the block ends well.

    A `private` file is for its owner alone from its first byte. Any other keeps the mode of the one that it replaces.
    """
    path = path.expanduser().resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {path.parent}. Create it, or choose another path.")
    if path.exists() and not path.is_file():
        raise FileExistsError(f"{path} is not an ordinary file. Give a file's name.")
    remove_abandoned_parts(path)
    partial = path.with_name(f".{secrets.token_hex(4)}.{path.name}")  # MLX goes by the suffix
    partial.touch(0o600 if private or path.exists() else 0o666, exist_ok=False)
    try:
        with partial.open("rb") as held:
            fcntl.flock(held, fcntl.LOCK_EX)  # so that no other writer takes it for abandoned
            yield partial
            with partial.open("rb") as file:
                os.fsync(file.fileno())
            if private:
                partial.chmod(0o600)
            elif path.exists():
                partial.chmod(path.stat().st_mode)
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_abandoned_parts(path: Path) -> None:
    """Those that `replacing` left when its process was killed."""
    for partial in path.parent.glob(f".{'[0-9a-f]' * 8}.{glob.escape(path.name)}"):
        with suppress(OSError), partial.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            partial.unlink()


@contextmanager
def locked(lock: Path, refusal: str) -> Iterator[None]:
    """Holds the file `lock`, and deletes it afterwards. The system drops the lock when its holder dies."""
    with lock.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError(refusal) from None
        if not os.fstat(file.fileno()).st_nlink:  # a writer that finished just now has deleted it
            raise FileExistsError(refusal)
        try:
            yield
        finally:
            if os.fstat(file.fileno()).st_nlink:  # else a file of that name is the next writer's
                lock.unlink(missing_ok=True)


def writing_alone(output: Path) -> AbstractContextManager[None]:
    """For a run that goes on in `output` after a kill."""
    return locked(output.with_name(f".{output.name}.lock"), f"Another run is writing {output}. Wait for it.")
