"""Reading one expert from a checkpoint's own files into given memory, from any thread and without MLX."""

import os
from collections.abc import Callable, Mapping
from functools import partial

import mlx.core as mx
import numpy as np

from .checkpoint import FLOAT_TYPES, is_of_experts
from .layout import Checkpoint, held_type
from .watching import WatchedFiles

# A tensor of another type is converted in pieces of this many values, which stay in the processor's cache.
_PIECE = 1 << 16

Convert = Callable[[np.ndarray, np.ndarray], object]  # from stored bytes into held ones


class ExpertFiles:
    def __init__(self, checkpoint: Checkpoint, dtype: mx.Dtype) -> None:
        self._tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if is_of_experts(name)}
        self.watched = WatchedFiles(self._tensors, "experts")
        types = {
            name: (getattr(mx, FLOAT_TYPES[tensor.dtype]), held_type(name, dtype))
            for name, tensor in self._tensors.items()
            if tensor.dtype in FLOAT_TYPES
        }
        converters = {
            (stored, held): _converter(stored, held) for stored, held in set(types.values()) if stored != held
        }
        self._converters = {name: converters[pair] for name, pair in types.items() if pair in converters}

    @property
    def names(self) -> list[str]:
        return list(self._tensors)

    def read(self, layer: int, expert: int, projection: str, parts: Mapping[str, np.ndarray]) -> int:
        """Into the bytes of each of the projection's parts. Returns how many it read."""
        total = 0
        for part, into in parts.items():
            name = f"model.decoder.layers.{layer}.experts.{projection}.{part}"
            tensor = self._tensors[name]
            size = tensor.nbytes // tensor.shape[0]
            start, convert = tensor.offset + expert * size, self._converters.get(name)
            fill = partial(_fill_converted, size, convert) if convert else _fill
            self.watched.read(tensor.file, partial(fill, offset=start, into=into))
            total += size
        return total


def _fill(descriptor: int, offset: int, into: np.ndarray) -> bool:
    """False if the file ends first."""
    done = 0
    while done < len(into):
        if not (count := os.preadv(descriptor, [into[done:].data], offset + done)):
            return False
        done += count
    return True


def _fill_converted(size: int, convert: Convert, descriptor: int, offset: int, into: np.ndarray) -> bool:
    stored = np.empty(min(size, 4 * _PIECE), np.uint8)
    for start in range(0, size, len(stored)):
        piece = stored[: size - start]
        if not _fill(descriptor, offset + start, piece):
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
