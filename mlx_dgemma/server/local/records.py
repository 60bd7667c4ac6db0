"""The list of a user's running servers. Each has a folder for its owner alone, with its record and its socket.

A server locks its folder for as long as it lives. The system drops the lock however the process ends, so a record in an
unlocked folder is stale, and its process id is never used.
"""

import fcntl
import os
import shutil
import signal
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from ...system.files import state_folder
from ...system.versioned import Format

RECORD = Format("mlx-dgemma server record", 1, "Stop that server.")
_RECORD_FILE, _SOCKET_FILE = "record.json", "socket"
_MAX_ADDRESS_BYTES = 103  # on macOS, which also counts the closing zero
# A server finishes its pass first, and `serve` may have gigabytes of prompt cache to write.
STOP_SECONDS = 60


@dataclass(frozen=True)
class Fingerprints:
    weights: str
    adapter: str | None


@dataclass(frozen=True, kw_only=True)
class ServerRecord:
    pid: int
    release: str  # the version, and a digest of what it sends
    model: str  # from `full_name`
    adapter_path: str | None
    fingerprints: Fingerprints | None  # None until the model is downloaded
    settings: dict[str, str]  # the flags and variables that it was loaded under, by their names
    url: str | None  # None for one that `--keep-alive` started
    dtype: str | None = None  # None while it loads
    has_default_dtype: bool = False
    weight_bytes: int | None = None  # in memory, once it is loaded

    @property
    def is_ready(self) -> bool:
        return self.dtype is not None


class ListedServer(NamedTuple):
    folder: Path
    record: ServerRecord

    def connect(self, timeout: float | None = None) -> socket.socket:
        with ExitStack() as held, _socket_address(self.folder) as address:
            connection = held.enter_context(socket.socket(socket.AF_UNIX))
            connection.settimeout(timeout)
            connection.connect(address)
            held.pop_all()
        return connection

    @contextmanager
    def watching(self) -> Iterator[Callable[[], bool]]:
        """Yields a test of whether its process still runs, which works even after the folder is deleted."""
        with _opened(self.folder) as descriptor:
            yield lambda: _is_locked(descriptor)

    def stop(self) -> bool:
        """Waits, so that its memory is free for the next command. False if it has not ended in time."""
        deadline = time.monotonic() + STOP_SECONDS
        with suppress(FileNotFoundError, ProcessLookupError), self.watching() as is_running:  # it may just have ended
            if is_running():
                os.kill(self.record.pid, signal.SIGTERM)
                os.kill(self.record.pid, signal.SIGCONT)  # in case of Ctrl-Z
            while is_running():
                if time.monotonic() > deadline:
                    return False
                time.sleep(0.05)
        return True


class Listing:
    """This process's own entry."""

    def __init__(self, record: ServerRecord) -> None:
        self.record = record
        self.folder = Path(tempfile.mkdtemp(prefix="", dir=_made_list_folder()))
        self._descriptor = os.open(self.folder, os.O_RDONLY)
        fcntl.flock(self._descriptor, fcntl.LOCK_EX)
        self.update()

    def update(self, **changes: Any) -> None:
        self.record = replace(self.record, **changes)
        RECORD.write(self.record, self.folder / _RECORD_FILE)

    def listen(self) -> socket.socket:
        with _socket_address(self.folder) as address:
            listener = socket.create_server(address, family=socket.AF_UNIX)
        (self.folder / _SOCKET_FILE).chmod(0o600)
        return listener

    def withdraw(self) -> None:
        """The lock stays, since `stop` waits on it for the process to end."""
        shutil.rmtree(self.folder, ignore_errors=True)

    def close(self) -> None:
        self.withdraw()
        os.close(self._descriptor)


def running_servers() -> list[ListedServer]:
    """Stale entries are deleted on the way, and those that this release cannot read are passed over."""
    servers = []
    with suppress(OSError):
        for path in sorted(_list_folder().glob(f"*/{_RECORD_FILE}")):
            with suppress(OSError, ValueError), _opened(path.parent) as descriptor:
                status = os.fstat(descriptor)
                if status.st_uid != os.getuid() or status.st_mode & 0o077:
                    continue  # someone else could have put that socket there
                if _is_locked(descriptor):
                    servers.append(ListedServer(path.parent, RECORD.load(ServerRecord, path.read_text(), path)))
                else:
                    shutil.rmtree(path.parent)
    return servers


@contextmanager
def starting_alone(on_wait: Callable[[], None]) -> Iterator[None]:
    """One command at a time starts a server, so that the next can use that one."""
    with _opened(_made_list_folder()) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            on_wait()
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def full_name(name: str) -> str:
    """A folder's path from any directory, or a Hub id as it is."""
    path = Path(name).expanduser()
    return str(path.resolve()) if path.exists() else name


def _list_folder() -> Path:
    return state_folder().absolute() / "servers"


def _made_list_folder() -> Path:
    folder = _list_folder()
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise OSError(f"Cannot create {folder}: {error.strerror}. Set XDG_STATE_HOME to a folder of yours.") from None
    return folder


@contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _is_locked(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


@contextmanager
def _socket_address(folder: Path) -> Iterator[str]:
    """A path that is too long for a socket's address is reached through a link, which lasts for the block."""
    if len(os.fsencode(folder / _SOCKET_FILE)) <= _MAX_ADDRESS_BYTES:
        yield str(folder / _SOCKET_FILE)
        return
    with tempfile.TemporaryDirectory(dir="/tmp") as private:  # TMPDIR may be too long as well
        (link := Path(private, "server")).symlink_to(folder)
        yield str(link / _SOCKET_FILE)
