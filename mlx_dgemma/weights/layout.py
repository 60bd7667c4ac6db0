"""A checkpoint checked against the model's tree: every tensor is accounted for before any is read."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from ..config.model import ModelConfig, read_config
from .checkpoint import FLOAT_TYPES, VISION_PREFIXES, Tensor, check_quantization_config, read_headers
from .quantization import Scheme, stored_schemes

_CODE_TYPES = {mx.uint32: "U32", mx.uint8: "U8"}


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: ModelConfig  # without `vision` if the folder has no tower
    tensors: dict[str, Tensor]
    schemes: dict[str, Scheme]
    # Each thread's lazy arrays from the files that it has opened. They cannot cross threads.
    _unread: threading.local = field(default_factory=threading.local, repr=False, compare=False)

    def read(self, name: str) -> mx.array:
        """Lazily. The checkpoint keeps no reference, so the tensor is freed once it has been used."""
        tensor, unread = self.tensors[name], vars(self._unread)
        if tensor.stored_name not in unread:
            try:
                unread.update(mx.load(str(tensor.file)))  # type: ignore[arg-type]
            except RuntimeError as error:
                raise OSError(f"Cannot read {tensor.file} ({error}). Check that it is still there and whole.") from None
        return unread.pop(tensor.stored_name)

    def read_matrix(self, path: str, dtype: mx.Dtype | None = None) -> mx.array:
        """A module's weight, decoded if it is quantized. `dtype` is the type to decode in."""
        weight, scheme = self.read(f"{path}.weight"), self.schemes.get(path)
        if scheme is None:
            return weight if dtype is None else weight.astype(dtype)
        scales = self.read(f"{path}.scales")
        biases = self.read(f"{path}.biases") if scheme.mode == "affine" else None
        if dtype is not None and biases is not None:
            scales, biases = scales.astype(dtype), biases.astype(dtype)
        return mx.dequantize(weight, scales, biases, scheme.group_size, scheme.bits, scheme.mode, dtype=dtype)


def open_checkpoint(folder: Path) -> Checkpoint:
    config = read_config(folder)
    settings = check_quantization_config(folder)
    tensors = read_headers(folder)
    if not any(name.startswith(VISION_PREFIXES) for name in tensors):
        config = replace(config, vision=None)
    checkpoint = Checkpoint(folder, config, tensors, stored_schemes(settings, tensors))
    _check_tensors(checkpoint, parameters_of(*build_trees(config, checkpoint.schemes)))
    return checkpoint


def build_trees(config: ModelConfig, schemes: Mapping[str, Scheme]) -> list[nn.Module]:
    """The text model and, if there is one, the tower. Their weights are lazy and stand in for shapes only."""
    from ..model.transformer import Model  # imports mlx-lm, which a bad folder should not wait for
    from ..model.vision import Vision

    trees = [Model(config), *([Vision(config.vision, config.text.hidden_size)] if config.vision else [])]
    for tree in trees:
        quantize_tree(tree, schemes)
    return trees


def quantize_tree(tree: nn.Module, schemes: Mapping[str, Scheme]) -> None:
    def settings_for(path: str, module: nn.Module) -> dict[str, object] | bool:
        if path not in schemes or not hasattr(module, "to_quantized"):
            return False
        if module.weight.shape[-1] % schemes[path].group_size:
            raise ValueError(f"{path} cannot be {schemes[path]}, as config.json says. Fetch config.json again.")
        return schemes[path]._asdict()

    nn.quantize(tree, class_predicate=settings_for)


def parameters_of(*trees: nn.Module) -> dict[str, mx.array]:
    return {name: array for tree in trees for name, array in tree_flatten(tree.parameters())}


def cast(array: mx.array, dtype: mx.Dtype) -> mx.array:
    """Quantized codes stay as they are. Scales are cast too, or products would be promoted to float32."""
    return array.astype(dtype) if mx.issubdtype(array.dtype, mx.floating) else array


def _check_tensors(checkpoint: Checkpoint, expected: Mapping[str, mx.array]) -> None:
    folder, tensors = checkpoint.folder, checkpoint.tensors
    remedy = "Download or convert the model again."
    if any(name.endswith(".weight_scale") for name in tensors):
        raise ValueError(f"{folder} is in another library's FP8 or NVFP4 format. Use Google's or mlx-community's.")
    if missing := sorted(expected.keys() - tensors.keys()):
        raise ValueError(
            f"{folder} lacks {len(missing)} tensor(s) that its config calls for: {_some(missing)}. {remedy}"
        )
    if extra := sorted(tensors.keys() - expected.keys()):
        raise ValueError(
            f"{folder} has {len(extra)} tensor(s) that its config has no place for: {_some(extra)}. {remedy}"
        )
    for name, array in expected.items():
        tensor = tensors[name]
        if tensor.shape != array.shape:
            raise ValueError(f"{name} in {tensor.file} has the shape {tensor.shape}, not {array.shape}. {remedy}")
        types = [_CODE_TYPES[array.dtype]] if array.dtype in _CODE_TYPES else list(FLOAT_TYPES)
        if tensor.dtype not in types:
            raise ValueError(f"{name} in {tensor.file} has the type {tensor.dtype}, not {' or '.join(types)}. {remedy}")


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
