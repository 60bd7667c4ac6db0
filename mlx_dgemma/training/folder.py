"""A run's folder: its result, its log, and the checkpoint from which it resumes."""

import fcntl
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import safetensors

from ..config.model import FORMAT_KEY
from ..system.files import replacing
from ..system.versioned import Format
from ..weights.adapter_files import WEIGHTS_FILE
from ..weights.checkpoint import read_shard_header
from .gradients import Arrays
from .log import LogEntry, as_lines, as_svg

CHECKPOINT_FILE = "checkpoint.safetensors"
LOG_FILE = "log.jsonl"
PLOT_FILE = "loss.svg"
CHECKPOINT = Format("mlx-dgemma training checkpoint", 1, "Train into another folder.")

# What `replacing` leaves behind when its process is killed.
_LEFTOVER = re.compile(r"\.[0-9a-f]{8}\.[\w.-]+\.(safetensors|json|jsonl|jinja|model|svg)")


class SavedRun(NamedTuple):
    identity: dict[str, Any]  # all that decides the weights, by the name under which users know it
    step: int
    log: list[LogEntry]


@contextmanager
def claimed(folder: Path, resume: bool) -> Iterator[SavedRun | None]:
    """Lock the folder, and yield how far its run has come. The system drops the lock if the process dies."""
    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"{folder} is a file. Choose another folder with --output.")
    is_new = not folder.exists()
    if resume:
        _require_folder(folder)
    folder.mkdir(parents=True, exist_ok=True)
    handle = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            is_new = False
            raise FileExistsError(f"Another run is writing {folder}. Wait for it, or choose another folder.") from None
        yield inspect_run(folder, resume)
    finally:
        if is_new:
            with suppress(OSError):  # it stays unless it is empty
                folder.rmdir()
        os.close(handle)


def require_same_run(folder: Path, earlier: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """It may have been given more steps."""
    if isinstance(steps := earlier.get("--iters"), int) and steps < now["--iters"]:
        earlier = {**earlier, "--iters": now["--iters"]}
    changes = [
        f"{name} differs" if name.startswith("the ") else f"{name} was {earlier.get(name)} and is now {value}"
        for name, value in now.items()
        if earlier.get(name) != value
    ]
    if changes:
        raise ValueError(
            f"The run in {folder} cannot be resumed: {'; '.join(changes)}. Repeat its command with --resume added, "
            "and a larger --iters to train on. Or choose another folder with --output, and start from this run's "
            "result with --resume-adapter-file, or with --model after full training."
        )


def clear_leftovers(folder: Path) -> None:
    for path in folder.iterdir():
        if _LEFTOVER.fullmatch(path.name):
            path.unlink()


def read_checkpoint(folder: Path, like: Arrays) -> Arrays:
    arrays: Any = mx.load(str(folder / CHECKPOINT_FILE))
    if {name: array.shape for name, array in arrays.items()} != {name: array.shape for name, array in like.items()}:
        raise ValueError(f"{folder / CHECKPOINT_FILE} does not hold this run's tensors. Train into another folder.")
    mx.eval(arrays)
    return arrays


def write_checkpoint(folder: Path, arrays: Arrays, progress: SavedRun) -> None:
    """One file, so that the weights, the optimizer and the log always belong to the same step."""
    record = json.dumps(CHECKPOINT.stamp | progress._asdict())
    write_tensors(folder / CHECKPOINT_FILE, arrays, {FORMAT_KEY: record})


def write_tensors(path: Path, arrays: Arrays, metadata: Mapping[str, str] | None = None) -> None:
    with replacing(path) as partial:
        try:
            mx.save_safetensors(str(partial), arrays, {"format": "mlx", **(metadata or {})})
            read_shard_header(partial)
        except (RuntimeError, ValueError):  # MLX passes on no error number
            raise OSError(f"Cannot write {path}, as on a full disk. Free some space, then use --resume.") from None


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def write_log(folder: Path, log: Sequence[LogEntry], steps: int) -> None:
    write_bytes(folder / LOG_FILE, as_lines(log).encode())
    write_bytes(folder / PLOT_FILE, as_svg(log, steps).encode())


def inspect_run(folder: Path, resume: bool) -> SavedRun | None:
    """How far the folder's run has come, if it has one."""
    _require_folder(folder)
    names = {path.name for path in folder.iterdir() if not _LEFTOVER.fullmatch(path.name)} - {".DS_Store"}
    if not names:  # with --resume too: the run was killed before its first checkpoint
        return None
    if CHECKPOINT_FILE not in names:
        start = f", and start from its adapter with --resume-adapter-file {folder}" if WEIGHTS_FILE in names else ""
        raise FileExistsError(
            f"{folder} is not empty, and holds no run to resume. Choose another folder with --output{start}."
        )
    if not resume:
        raise FileExistsError(
            f"{folder} already holds a run. Go on with it by adding --resume, or choose another folder with --output."
        )
    return _read_progress(folder / CHECKPOINT_FILE)


def _require_folder(folder: Path) -> None:
    if not folder.is_dir():
        raise FileNotFoundError(f"There is no run in {folder} to resume. Leave out --resume, or correct --output.")


def _read_progress(path: Path) -> SavedRun:
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            record = json.loads(file.metadata()[FORMAT_KEY])
    except (safetensors.SafetensorError, ValueError, TypeError, KeyError):
        raise CHECKPOINT.damaged(path, "it has no record of a run") from None
    CHECKPOINT.check_version(record, path)
    try:
        return SavedRun(dict(record["identity"]), int(record["step"]), [LogEntry(*entry) for entry in record["log"]])
    except (ValueError, TypeError, KeyError):
        raise CHECKPOINT.damaged(path, "its record of the run is malformed") from None
