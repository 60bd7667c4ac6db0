"""A checkpoint checked against the model's tree: every tensor is accounted for before any is read."""

import threading
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from ..config.checks import format_count
from ..config.model import ModelConfig, read_config
from ..system.device import choose_dtype
from .checkpoint import FLOAT_TYPES, VISION_PREFIXES, Tensor, check_quantization_config, read_headers
from .quantization import GLOBAL_SCALES, Scheme, global_scales_shape, stored_schemes

_CODE_TYPES = {mx.uint32: "U32", mx.uint8: "U8"}
_REMEDY = "Download or convert the model again."


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: ModelConfig  # without `vision` if the folder has no tower
    tensors: dict[str, Tensor]
    schemes: dict[str, Scheme]
    # Each thread's lazy arrays from the files that it has opened. They cannot cross threads.
    _unread: threading.local = field(default_factory=threading.local, repr=False, compare=False)

    def default_dtype(self, tuned: str | None = None) -> mx.Dtype:
        """The tuned type, or the device's. But bfloat16 would round what is stored in float16, like a GGUF's scales."""
        chosen = choose_dtype(tuned)
        stored = {tensor.dtype for name, tensor in self.tensors.items() if not name.startswith(VISION_PREFIXES)}
        return mx.float16 if chosen == mx.bfloat16 and "F16" in stored and "BF16" not in stored else chosen

    def read(self, name: str) -> mx.array:
        """Evaluated: Metal kills a command buffer that waits 5 s for a slow disk. The checkpoint keeps no reference."""
        tensor, unread = self.tensors[name], vars(self._unread)
        try:
            if tensor.stored_name not in unread:
                unread.update(mx.load(str(tensor.file)))  # type: ignore[arg-type]
            mx.eval(array := unread.pop(tensor.stored_name))
        except RuntimeError as error:
            raise OSError(f"Cannot read {tensor.file} ({error}). Check that it is still there and whole.") from None
        return array


def open_checkpoint(folder: Path, tensors: dict[str, Tensor] | None = None) -> Checkpoint:
    """`tensors` are the headers, if they have been read already."""
    if tensors is None:
        read_config(folder)  # its faults explain more than those of the shards
        tensors = read_headers(folder)
    config = read_config_for(folder, tensors)
    checkpoint = Checkpoint(folder, config, tensors, stored_schemes(check_quantization_config(folder), tensors))
    expected = parameters_of(*build_trees(config, checkpoint.schemes))
    check_names(folder, expected.keys() - tensors.keys(), tensors.keys() - expected.keys())
    for name, array in expected.items():
        check_tensor(
            tensors[name], array.shape, [_CODE_TYPES[array.dtype]] if array.dtype in _CODE_TYPES else FLOAT_TYPES
        )
    return checkpoint


def read_config_for(folder: Path, names: Collection[str]) -> ModelConfig:
    """Without `vision` if the tensors have no tower."""
    config = read_config(folder)
    return config if any(name.startswith(VISION_PREFIXES) for name in names) else replace(config, vision=None)


def build_trees(config: ModelConfig, schemes: Mapping[str, Scheme]) -> list[nn.Module]:
    """The text model and, if there is one, the tower. Their weights are lazy and stand in for shapes only."""
    from ..model.transformer import Network  # imports mlx-lm, which a bad folder should not wait for
    from ..model.vision import Vision

    trees = [Network(config), *([Vision(config.vision, config.text.hidden_size)] if config.vision else [])]
    for tree in trees:
        quantize_tree(tree, schemes)
    return trees


def quantize_tree(tree: nn.Module, schemes: Mapping[str, Scheme]) -> None:
    def settings_for(path: str, module: nn.Module) -> dict[str, object] | bool:
        if path not in schemes or not hasattr(module, "to_quantized"):
            return False
        if module.weight.shape[-1] % schemes[path].group_size:
            raise ValueError(f"{path} cannot be {schemes[path]}, as config.json says. Fetch config.json again.")
        if schemes[path].has_global_scales and isinstance(module, nn.Embedding):
            raise ValueError(f"{path} cannot have global scales, as config.json says. Fetch config.json again.")
        return schemes[path]._asdict() | {"mode": schemes[path].mlx_mode}

    nn.quantize(tree, class_predicate=settings_for)
    for path, module in tree.named_modules():
        if path in schemes and schemes[path].has_global_scales and "scales" in module:
            module[GLOBAL_SCALES] = mx.ones(global_scales_shape(path, module.weight.shape))


def parameters_of(*trees: nn.Module) -> dict[str, mx.array]:
    return {name: array for tree in trees for name, array in tree_flatten(tree.parameters())}


def plain_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """Of every tensor, as if nothing were quantized."""
    return {name: array.shape for name, array in parameters_of(*build_trees(config, {})).items()}


def cast(name: str, array: mx.array, dtype: mx.Dtype) -> mx.array:
    """Quantized codes stay as they are. Scales are cast too, or products would be promoted to float32."""
    return array.astype(held_type(name, dtype)) if mx.issubdtype(array.dtype, mx.floating) else array


def held_type(name: str, dtype: mx.Dtype) -> mx.Dtype:
    """Of a floating tensor. Global scales, near 1e-5, would be subnormal in float16."""
    return mx.float32 if name.endswith(GLOBAL_SCALES) else dtype


def check_names(place: Path, missing: Collection[str], extra: Collection[str]) -> None:
    if missing:
        raise ValueError(
            f"{place} lacks {format_count(len(missing), 'tensor')} that its config calls for: "
            f"{_some(missing)}. {_REMEDY}"
        )
    if extra:
        raise ValueError(
            f"{place} has {format_count(len(extra), 'tensor')} that its config has no place for: "
            f"{_some(extra)}. {_REMEDY}"
        )


def check_tensor(tensor: Tensor, shape: tuple[int, ...], types: Collection[str], remedy: str = _REMEDY) -> None:
    subject = f"{tensor.stored_name} in {tensor.file}"
    if tensor.dtype not in types:
        raise ValueError(f"{subject} has the type {tensor.dtype}, not {' or '.join(types)}. {remedy}")
    if tensor.shape != shape:
        raise ValueError(f"{subject} has the shape {tensor.shape}, not {shape}. {remedy}")


def _some(names: Collection[str]) -> str:
    return ", ".join(name[:200] for name in sorted(names)[:3]) + (", ..." if len(names) > 3 else "")
