"""What a conversion reads: a checkpoint in any format, as the model's own tensors, a slab of rows at a time."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from ..config.checks import read_json_object
from ..config.model import ModelConfig
from ..system.device import choose_dtype
from .checkpoint import FLOAT_TYPES, SIDE_FILES, Tensor
from .codes import decode
from .layout import Checkpoint
from .quantization import GLOBAL_SCALES, Scheme

# Converting a slab takes several times its size in float32 temporaries.
SLAB_ELEMENTS = 1 << 22

_ARRAY_TYPES = {"U8": "uint8", "F8_E4M3": "uint8", "U32": "uint32", **FLOAT_TYPES}


class Slab(NamedTuple):
    """Some rows of a tensor. A stack of experts counts as one tall matrix, and a vector as one row."""

    values: Callable[[], mx.array]  # as the source means them, in float32
    packed: Callable[[], dict[str, mx.array]] = dict  # in the source's scheme, by last name, without global scales


class WeightSource(ABC):
    """Making one reads headers only, and checks every tensor's name, shape and type."""

    description: str
    raw_config: dict[str, Any]
    config: ModelConfig
    dtype: mx.Dtype  # of what is not quantized, unless the user chooses
    schemes: Mapping[str, Scheme]  # the modules whose codes MLX can hold as they are
    inexact: Mapping[str, str]  # the modules quantized in a form that MLX lacks, with that form's name
    repacks: bool = True  # whether `-q` leaves alone the codes that suit it

    @abstractmethod
    def slabs(self, name: str) -> Iterator[Slab]: ...

    @abstractmethod
    def side_files(self) -> dict[str, bytes]: ...

    @abstractmethod
    def check_scales(self) -> None:
        """Refuse bad scales in seconds, and not when their turn comes, minutes into the conversion."""

    def global_scales(self, path: str) -> mx.array:
        raise NotImplementedError(f"{self.description} has no global scales.")


class NativeSource(WeightSource):
    """A checkpoint that `load` opens too."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self.raw_config = read_json_object(checkpoint.folder / "config.json")
        self.config, self.schemes, self.inexact = checkpoint.config, checkpoint.schemes, {}
        self.dtype = commonest_dtype(each for name, each in checkpoint.tensors.items() if GLOBAL_SCALES not in name)
        self.description = "quantized MLX weights" if self.schemes else "unquantized weights"
        self.repacks = any(scheme.has_global_scales for scheme in self.schemes.values())

    def slabs(self, name: str) -> Iterator[Slab]:
        tensors, path = self._checkpoint.tensors, name.removesuffix(".weight")
        if (scheme := self.schemes.get(path)) is None:
            return plain_slabs(tensors[name])
        parts = {part: tensors[f"{path}.{part}"] for part in scheme.parts if part != GLOBAL_SCALES}
        factors = self.global_scales(path) if scheme.has_global_scales else None
        return packed_slabs(scheme, parts, factors)

    def side_files(self) -> dict[str, bytes]:
        return read_side_files(self._checkpoint.folder)

    def check_scales(self) -> None:
        for path, scheme in self.schemes.items():
            for tensor in (self._checkpoint.tensors[f"{path}.{part}"] for part in scheme.parts[1:]):
                if tensor.dtype in FLOAT_TYPES:
                    require_scales(tensor, mx.isfinite(read_rows(tensor)).all().item())
                else:  # NaN in E4M3 and in E8M0
                    check_byte_scales(tensor, 0x7F if scheme.mlx_mode == "nvfp4" else 0xFF)

    def global_scales(self, path: str) -> mx.array:
        tensor = self._checkpoint.tensors[f"{path}.{GLOBAL_SCALES}"]
        return read_rows(tensor).astype(mx.float32).reshape(tensor.shape)


def commonest_dtype(tensors: Iterable[Tensor]) -> mx.Dtype:
    counts = Counter(tensor.dtype for tensor in tensors if tensor.dtype in FLOAT_TYPES)
    return choose_dtype(FLOAT_TYPES[counts.most_common(1)[0][0]])


def read_side_files(folder: Path) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in SIDE_FILES if (folder / name).is_file()}


def plain_slabs(tensor: Tensor) -> Iterator[Slab]:
    def values(rows: range) -> mx.array:
        return read_rows(tensor, rows).astype(mx.float32)

    return (Slab(partial(values, rows)) for rows in row_ranges(tensor))


def packed_slabs(scheme: Scheme, parts: Mapping[str, Tensor], factors: mx.array | None) -> Iterator[Slab]:
    """From tensors whose bytes are already in MLX's order. `factors` share the rows equally."""

    def packed(rows: range) -> dict[str, mx.array]:
        arrays = {part: read_rows(tensor, rows) for part, tensor in parts.items()}
        return arrays | {"weight": arrays["weight"].view(mx.uint32)}

    def values(rows: range) -> mx.array:
        arrays = packed(rows)
        if factors is not None:
            rows_each = math.prod(parts["weight"].shape[:-1]) // factors.size
            arrays[GLOBAL_SCALES] = factors.flatten()[mx.arange(rows.start, rows.stop) // rows_each]
        return decode(arrays, scheme)

    width = parts["scales"].shape[-1] * scheme.group_size
    return (Slab(partial(values, rows), partial(packed, rows)) for rows in row_ranges(parts["weight"], width))


def row_ranges(tensor: Tensor, width: int | None = None) -> Iterator[range]:
    count, step = math.prod(tensor.shape[:-1]), max(1, SLAB_ELEMENTS // (width or tensor.shape[-1]))
    return (range(start, min(start + step, count)) for start in range(0, count, step))


def read_bytes(tensor: Tensor, rows: range | None = None) -> np.ndarray:
    """[rows, bytes]. Read and not mapped, since mapped pages would stay resident."""
    count = math.prod(tensor.shape[:-1])
    rows, size = rows or range(count), tensor.nbytes // count
    data = np.fromfile(tensor.file, np.uint8, len(rows) * size, offset=tensor.offset + rows.start * size)
    if data.size < len(rows) * size:
        raise OSError(f"{tensor.file} was cut off while it was being read. Fetch it again.")
    return data.reshape(len(rows), size)


def read_rows(tensor: Tensor, rows: range | None = None) -> mx.array:
    """Of a safetensors tensor, in its own type. FP8 comes as bytes."""
    return mx.array(read_bytes(tensor, rows)).view(getattr(mx, _ARRAY_TYPES[tensor.dtype]))


def check_byte_scales(tensor: Tensor, nan_bits: int) -> None:
    require_scales(tensor, not ((read_bytes(tensor) & nan_bits) == nan_bits).any())


def require_scales(tensor: Tensor, are_sound: object) -> None:
    if not are_sound:
        raise ValueError(
            f"{tensor.stored_name} in {tensor.file} holds scales that are NaN, infinite or otherwise impossible. "
            "The file is damaged or was badly quantized: fetch it again, or use another build."
        )
