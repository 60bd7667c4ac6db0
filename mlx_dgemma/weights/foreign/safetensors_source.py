"""A checkpoint from compressed-tensors or ModelOpt. Each matrix's format is told from its own tensors."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import mlx.core as mx

from ...config.checks import read_json_object
from ..checkpoint import FLOAT_TYPES, Tensor
from ..layout import check_names, plain_shapes, read_config_for
from ..quantization import Scheme
from ..source import Slab, WeightSource, commonest_dtype, read_side_files
from .fp8 import Fp8Matrix
from .matrix import Matrix, MissingTensorError
from .nvfp4 import Nvfp4Matrix

# Calibration for quantized activations and caches. Here both keep their precision.
DROPPED = (".input_scale", ".input_global_scale", ".k_scale", ".v_scale")


class SafetensorsSource(WeightSource):
    def __init__(self, folder: Path, tensors: dict[str, Tensor]) -> None:
        self._folder = folder
        self.config = read_config_for(folder, tensors)
        self.raw_config = read_json_object(folder / "config.json")
        self._shapes = plain_shapes(self.config)
        left = {name: tensor for name, tensor in tensors.items() if not name.endswith(DROPPED)}
        self._matrices: dict[str, list[Matrix]] = {}
        missing = []
        for name, shape in self._shapes.items():
            self._matrices[name] = []
            for piece, piece_shape in _pieces(left, name, shape):
                try:
                    self._matrices[name].append(_take_matrix(left, piece, piece_shape))
                except MissingTensorError as error:
                    missing.append(str(error))
        check_names(folder, missing, left)

        self.schemes, self.inexact = self._sort_out()
        everything = list(chain.from_iterable(self._matrices.values()))
        self.dtype = commonest_dtype(matrix.tensor for matrix in everything if matrix.form is None)
        self.description = " and ".join(sorted({each.form for each in everything if each.form})) or "separate experts"

    def _sort_out(self) -> tuple[dict[str, Scheme], dict[str, str]]:
        schemes, inexact = {}, {}
        for name, matrices in self._matrices.items():
            path, scheme = name.removesuffix(".weight"), matrices[0].scheme
            # Global scales are applied to products, and an embedding is looked up.
            if scheme and all(each.scheme == scheme for each in matrices) and not path.endswith(".embed_tokens"):
                schemes[path] = scheme
            elif forms := sorted({each.form for each in matrices if each.form}):
                inexact[path] = " and ".join(forms)
        return schemes, inexact

    def slabs(self, name: str) -> Iterator[Slab]:
        return chain.from_iterable(matrix.slabs() for matrix in self._matrices[name])

    def side_files(self) -> dict[str, bytes]:
        return read_side_files(self._folder)

    def check_scales(self) -> None:
        for matrix in chain.from_iterable(self._matrices.values()):
            matrix.check_scales()

    def global_scales(self, path: str) -> mx.array:
        name = f"{path}.weight"
        factors = mx.array([matrix.global_scale() for matrix in self._matrices[name]])
        return factors.reshape(*self._shapes[name][:-2], -1)


def _pieces(tensors: dict[str, Tensor], name: str, shape: tuple[int, ...]) -> list[tuple[str, tuple[int, ...]]]:
    """The names and shapes of the stored matrices that make up the model's tensor, from its first rows on."""
    prefix, is_experts, projection = name.removesuffix(".weight").partition(".experts.")
    if not is_experts or (name in tensors and tensors[name].dtype in FLOAT_TYPES):
        return [(name, shape)]
    (experts, rows, width), parts = shape, ("gate_proj", "up_proj") if projection == "gate_up_proj" else (projection,)
    return [
        (f"{prefix}.experts.{expert}.{part}.weight", (rows // len(parts), width))
        for expert in range(experts)
        for part in parts
    ]


def _take_matrix(tensors: dict[str, Tensor], name: str, shape: tuple[int, ...]) -> Matrix:
    path = name.removesuffix(".weight")
    if path != name and len(shape) == 2:
        for kind in (Nvfp4Matrix, Fp8Matrix):
            if kind.holds(tensors, path):
                return kind(tensors, path, shape)
    return Matrix(tensors, name, shape)
