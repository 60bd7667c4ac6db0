"""Reading one expert from a checkpoint's own files into given memory, from any thread and without MLX."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import mlx.core as mx
import numpy as np

from .checkpoint import FLOAT_TYPES, Tensor
from .identity import identify_weights
from .layout import Checkpoint, held_type

# A tensor of another type is converted in pieces of this many values, which stay in the processor's cache.
_PIECE = 1 << 16

Convert = Callable[[np.ndarray, np.ndarray], object]  # from stored bytes into held ones


def is_of_experts(name: str) -> bool:
    return ".experts." in name


class ExpertFiles:
    """A file is opened for each read, so none stays open, and one that comes back unchanged works again."""

    def __init__(self, checkpoint: Checkpoint, dtype: mx.Dtype) -> None:
        self._tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if is_of_experts(name)}
        by_file: dict[Path, dict[str, Tensor]] = {}
        for name, tensor in self._tensors.items():
            by_file.setdefault(tensor.file, {})[name] = tensor
        self._files = {path: _WatchedFile(path, tensors) for path, tensors in by_file.items()}
        types = {
            name: (getattr(mx, FLOAT_TYPES[tensor.dtype]), held_type(name, dtype))
            for name, tensor in self._tensors.items()
            if tensor.dtype in FLOAT_TYPES
        }
        converters = {
            (stored, held): _converter(stored, held) for stored, held in set(types.values()) if stored != held
        }
        self._converters = {name: converters[pair] for name, pair in types.items() if pair in converters}

    def read(self, layer: int, expert: int, projection: str, parts: Mapping[str, np.ndarray]) -> int:
        """Into the bytes of each of the projection's parts. Returns how many it read."""
        total = 0
        for part, into in parts.items():
            name = f"model.decoder.layers.{layer}.experts.{projection}.{part}"
            tensor = self._tensors[name]
            size = tensor.nbytes // tensor.shape[0]
            self._files[tensor.file].read(tensor.offset + expert * size, size, into, self._converters.get(name))
            total += size
        return total

    def require_unchanged(self) -> None:
        for file in self._files.values():
            file.read(0, 0, np.empty(0, np.uint8), None)


class _WatchedFile:
    def __init__(self, path: Path, tensors: Mapping[str, Tensor]) -> None:
        self._path, self._tensors = (
            path.absolute(),
            {name: each._replace(file=path.absolute()) for name, each in tensors.items()},
        )
        self._status = path.stat()
        self._sample = identify_weights(tensors)

    def read(self, offset: int, size: int, into: np.ndarray, convert: Convert | None) -> None:
        try:
            with self._path.open("rb", buffering=0) as file:
                fill = partial(_fill, file.fileno())
                is_whole = _fill_converted(fill, offset, size, into, convert) if convert else fill(offset, into)
                is_same = is_whole and self._is_same(os.fstat(file.fileno()))  # after the read, which a write may cross
        except OSError as error:
            raise OSError(
                f"The model cannot read experts from {self._path} ({error.strerror or error}). Put the file back, "
                "or connect its disk, and try again."
            ) from None
        if not is_same:
            raise OSError(
                f"{self._path} was {'changed' if is_whole else 'cut off'} after the model was loaded, and the model "
                "reads experts from it as it runs. Load the model again."
            )

    def _is_same(self, now: os.stat_result) -> bool:
        """A move, a new link or a disk's return changes the second pair, as does a copy that keeps the file's time."""
        before = self._status
        if (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
            return False
        if (now.st_ino, now.st_ctime_ns) != (before.st_ino, before.st_ctime_ns):
            if identify_weights(self._tensors) != self._sample:
                return False
            self._status = now
        return True


def _fill(descriptor: int, offset: int, into: np.ndarray) -> bool:
    """False if the file ends first."""
    done = 0
    while done < len(into):
        if not (count := os.preadv(descriptor, [into[done:].data], offset + done)):
            return False
        done += count
    return True


def _fill_converted(
    fill: Callable[[int, np.ndarray], bool], offset: int, size: int, into: np.ndarray, convert: Convert
) -> bool:
    stored = np.empty(min(size, 4 * _PIECE), np.uint8)
    for start in range(0, size, len(stored)):
        piece = stored[: size - start]
        if not fill(offset + start, piece):
            return False
        convert(piece, into[start * len(into) // size : (start + len(piece)) * len(into) // size])
    return True


def _converter(stored: mx.Dtype, held: mx.Dtype) -> Convert:
    """It rounds as MLX does when it casts resident weights."""
    if stored.size == 2:
        every_value = mx.array(np.arange(1 << 16, dtype=np.uint16)).view(stored)
        table = np.array(every_value.astype(held).view(mx.uint16 if held.size == 2 else mx.uint32))
        return lambda source, into: table.take(source.view(np.uint16), out=into.view(table.dtype), mode="clip")
    return _to_float16 if held == mx.float16 else _to_bfloat16


def _to_float16(source: np.ndarray, into: np.ndarray) -> None:
    with np.errstate(over="ignore"):
        into.view(np.float16)[:] = source.view(np.float32)


def _to_bfloat16(source: np.ndarray, into: np.ndarray) -> None:
    """To the nearest, and to the even one in a tie."""
    bits = source.view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    into.view(np.uint16)[:] = np.where(np.isnan(source.view(np.float32)), 0x7FC0, rounded)
