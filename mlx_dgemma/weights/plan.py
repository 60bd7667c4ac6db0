"""What a conversion will write, worked out from the config alone."""

from collections.abc import Mapping
from dataclasses import dataclass

import mlx.core as mx

from ..config.model import ModelConfig
from .layout import build_trees, cast, parameters_of
from .quantization import Scheme, fit_scheme, wanted_scheme


@dataclass(frozen=True)
class Plan:
    dtype: mx.Dtype
    schemes: Mapping[str, Scheme]  # by module path
    sizes: Mapping[str, int]  # bytes, by tensor
    notes: list[str]  # where the result differs from what was asked


def make_plan(config: ModelConfig, stored: Mapping[str, Scheme], experts: Scheme | None, dtype: mx.Dtype) -> Plan:
    """With no scheme for the `experts`, the `stored` quantization is kept."""
    schemes, notes = _apply_recipe(config, experts) if experts else (stored, [])
    if again := sum(schemes.get(path) != scheme for path, scheme in stored.items()):
        notes.append(f"{again} matrices were quantized already and are rounded again. Unquantized weights lose less.")
    tensors = parameters_of(*build_trees(config, schemes))
    return Plan(dtype, schemes, {name: cast(tensors[name], dtype).nbytes for name in sorted(tensors)}, notes)


def _apply_recipe(config: ModelConfig, experts: Scheme) -> tuple[Mapping[str, Scheme], list[str]]:
    modules = {path: module for tree in build_trees(config, {}) for path, module in tree.named_modules()}
    schemes, notes = {}, []
    for path in sorted(path for path in modules if hasattr(modules[path], "to_quantized")):
        if (wanted := wanted_scheme(path, experts)) is None:
            continue
        width = modules[path].weight.shape[-1]
        if scheme := fit_scheme(wanted, width):
            schemes[path] = scheme
        if scheme != wanted:
            outcome = f"Quantized in groups of {scheme.group_size}" if scheme else "Not quantized"
            notes.append(f"{outcome}: {path}, whose width {width} does not divide by {wanted.group_size}")
    return schemes, notes
