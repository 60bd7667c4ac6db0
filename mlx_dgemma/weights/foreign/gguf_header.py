"""A GGUF file's header, from any stream.

`gguf.GGUFReader` needs the whole file on disk, takes half a minute and 1.5 GB over a vocabulary of this size, and
follows a false count without end.
"""

import math
import struct
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from ..checkpoint import Tensor
from .gguf_files import MAGIC

# The published files' headers take about 16 MB, and their longest list has half a million merges.
MAX_HEADER_BYTES = 1 << 27
MAX_ITEMS = 1 << 22

_VERSIONS = (2, 3)
_MAX_DIMENSIONS = 4
_SCALARS = {
    GGUFValueType[name]: np.dtype(name.lower())
    for name in ("UINT8", "INT8", "UINT16", "INT16", "UINT32", "INT32", "UINT64", "INT64", "FLOAT32", "FLOAT64", "BOOL")
}


class GgufHeader(NamedTuple):
    metadata: dict[str, Any]
    tensors: list[Tensor]  # with their dimensions in numpy's order, and ggml's names as types


def read_header(file: BinaryIO, path: Path, size: int, architectures: tuple[str, ...]) -> GgufHeader:
    """`size` is the file's. Later parts of a split model name no architecture; any but `architectures` is refused."""
    reader = _HeaderParser(file, path, size)
    if size < len(MAGIC) or reader.take(len(MAGIC)) != MAGIC:
        raise ValueError(f"{path} is not a GGUF file: it does not start with {MAGIC.decode()}. Fetch it again.")
    if (version := reader.number("<I")) not in _VERSIONS:
        raise ValueError(f"{path} has GGUF version {version}, or is big-endian. Use a little-endian file of version 3.")
    tensor_count, key_count = reader.count(), reader.count()
    metadata = {reader.text(): reader.value(reader.number("<I")) for _ in range(key_count)}
    if (architecture := metadata.get("general.architecture", architectures[0])) not in architectures:
        raise ValueError(
            f"{path} has the architecture {architecture!r:.60}, and only DiffusionGemma ({architectures[0]!r}) runs "
            "here. Give the DiffusionGemma model's own file; for other architectures use llama.cpp or mlx-lm."
        )
    tensors = [reader.tensor() for _ in range(tensor_count)]
    alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1:
        raise reader.damage(f"its alignment is {alignment!r:.60}")
    start = end = -(-reader.position // alignment) * alignment
    tensors = sorted((each._replace(offset=start + each.offset) for each in tensors), key=lambda each: each.offset)
    for tensor in tensors:
        if tensor.offset < end:
            raise reader.damage(f"{tensor.stored_name} overlaps another tensor")
        if (end := tensor.offset + tensor.nbytes) > size:
            raise reader.damage(f"{tensor.stored_name} would end at byte {end:,} of {size:,}")
    return GgufHeader(metadata, tensors)


class _HeaderParser:
    def __init__(self, file: BinaryIO, path: Path, size: int) -> None:
        self._file, self._path, self._size = file, path, size
        self.position = 0

    def damage(self, cause: str) -> ValueError:
        return ValueError(f"{self._path} is cut off or damaged ({cause}). Delete it and fetch it again.")

    def take(self, count: int) -> bytes:
        self.position += count
        if MAX_HEADER_BYTES < self.position <= self._size:
            raise self.damage(f"its header claims more than {MAX_HEADER_BYTES >> 20} MiB")
        if self.position > self._size or len(data := self._file.read(count)) < count:
            raise self.damage("its header claims more than the file holds")
        return data

    def number(self, layout: str) -> int:
        return struct.unpack(layout, self.take(struct.calcsize(layout)))[0]

    def count(self) -> int:
        if (count := self.number("<Q")) > min(MAX_ITEMS, self._size):
            raise self.damage(f"its header claims a list of {count:,} items, more than the file holds or a model has")
        return count

    def text(self) -> str:
        try:
            return self.take(self.number("<Q")).decode()
        except UnicodeDecodeError:
            raise self.damage("its header holds text that is not UTF-8") from None

    def value(self, kind: int) -> Any:
        if kind == GGUFValueType.ARRAY:
            return self._values(self.number("<I"), self.count())
        (value,) = self._values(kind, 1)
        # The shortest decimal that gives this float32, so that 1e-6 is 1e-6 again.
        return float(str(np.float32(value))) if kind == GGUFValueType.FLOAT32 else value

    def _values(self, kind: Any, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return [self.text() for _ in range(count)]
        if kind not in _SCALARS:
            raise self.damage(f"its header holds a value of the unknown type {kind}")
        return np.frombuffer(self.take(count * _SCALARS[kind].itemsize), _SCALARS[kind]).tolist()

    def tensor(self) -> Tensor:
        name, dimensions = self.text(), self.number("<I")
        if not 1 <= dimensions <= _MAX_DIMENSIONS:
            raise self.damage(f"{name:.80} has {dimensions} dimensions")
        shape = tuple(reversed([self.number("<Q") for _ in range(dimensions)]))
        number, offset = self.number("<I"), self.number("<Q")
        if number not in GGML_QUANT_SIZES:
            raise unknown_block_type(name, self._path, str(number))
        kind = GGMLQuantizationType(number)
        block, block_bytes = GGML_QUANT_SIZES[kind]
        if shape[-1] % block:
            raise self.damage(f"the rows of {name:.80} are no whole number of {kind.name} blocks")
        return Tensor(self._path, name, kind.name, shape, offset, math.prod(shape) // block * block_bytes)


def unknown_block_type(name: str, path: Path, kind: str) -> ValueError:
    return ValueError(
        f"{name:.80} in {path} has the unknown block type {kind}, which the gguf package cannot decode. Upgrade gguf, "
        "or use a Q4_K_M, Q5_K_M, Q6_K, Q8_0 or BF16 file."
    )
