"""An NVFP4 matrix: two E2M1 codes a byte, low nibble first, an E4M3 scale per 16, and one global scale.

Codes and block scales are MLX's nvfp4 byte for byte. ModelOpt multiplies by its global scale, `weight_scale_2`, and
compressed-tensors divides by its own, `weight_global_scale`.
"""

import math
from collections.abc import Iterator, Mapping

import mlx.core as mx

from ..checkpoint import FLOAT_TYPES, Tensor
from ..quantization import SCALED_NVFP4
from ..source import Slab, check_byte_scales, packed_slabs, read_rows, require_scales
from .matrix import Matrix, take


class Nvfp4Matrix(Matrix):
    form = "NVFP4"
    scheme = SCALED_NVFP4

    def __init__(self, tensors: dict[str, Tensor], path: str, shape: tuple[int, ...]) -> None:
        self._divides = f"{path}.weight_packed" in tensors or f"{path}.weight_global_scale" in tensors
        codes, factor = ("weight_packed", "weight_global_scale") if self._divides else ("weight", "weight_scale_2")
        *rows, width = shape
        self._parts = {
            "weight": take(tensors, f"{path}.{codes}", ["U8"], (*rows, width // 2)),
            "scales": take(tensors, f"{path}.weight_scale", ["F8_E4M3"], (*rows, width // SCALED_NVFP4.group_size)),
        }
        self._factor = take(tensors, f"{path}.{factor}", FLOAT_TYPES, (1,), ())

    @staticmethod
    def holds(tensors: Mapping[str, Tensor], path: str) -> bool:
        weight = tensors.get(f"{path}.weight")
        names = (f"{path}.{part}" for part in ("weight_packed", "weight_global_scale", "weight_scale_2"))
        return any(name in tensors for name in names) or (weight is not None and weight.dtype == "U8")

    def slabs(self) -> Iterator[Slab]:
        return packed_slabs(SCALED_NVFP4, self._parts, mx.array(self.global_scale()))

    def global_scale(self) -> float:
        stored = float(read_rows(self._factor).item())  # type: ignore[arg-type]
        require_scales(self._factor, 0 <= stored < math.inf and (stored > 0 or not self._divides))
        return 1 / stored if self._divides else stored

    def check_scales(self) -> None:
        self.global_scale()
        check_byte_scales(self._parts["scales"], 0x7F)
