"""An FP8 matrix: E4M3 values, times a scale for each row or one for all."""

from collections.abc import Iterator, Mapping
from functools import partial

import mlx.core as mx

from ..checkpoint import FLOAT_TYPES, Tensor
from ..source import Slab, read_rows, require_scales, row_ranges
from .matrix import Matrix, take


class Fp8Matrix(Matrix):
    form = "FP8"

    def __init__(self, tensors: dict[str, Tensor], path: str, shape: tuple[int, ...]) -> None:
        self._values = take(tensors, f"{path}.weight", ["F8_E4M3"], shape)
        self._scales = take(tensors, f"{path}.weight_scale", FLOAT_TYPES, (*shape[:-1], 1), shape[:-1], (1,), ())

    @staticmethod
    def holds(tensors: Mapping[str, Tensor], path: str) -> bool:
        weight = tensors.get(f"{path}.weight")
        return f"{path}.weight_scale" in tensors or (weight is not None and weight.dtype.startswith("F8"))

    def slabs(self) -> Iterator[Slab]:
        scales = read_rows(self._scales).astype(mx.float32).reshape(-1, 1)

        def values(rows: range) -> mx.array:
            own = scales if scales.size == 1 else scales[rows.start : rows.stop]
            return mx.from_fp8(read_rows(self._values, rows), mx.float32) * own

        return (Slab(partial(values, rows)) for rows in row_ranges(self._values))

    def check_scales(self) -> None:
        require_scales(self._scales, mx.isfinite(read_rows(self._scales)).all().item())
