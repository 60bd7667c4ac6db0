"""What a conversion will write, worked out from the source's headers alone."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import mlx.core as mx

from ..config.model import ModelConfig
from .checkpoint import is_of_experts
from .layout import build_trees, cast, parameters_of, plain_shapes
from .quantization import EIGHT_BITS, Scheme, fit_scheme, wanted_scheme
from .source import WeightSource


@dataclass(frozen=True, kw_only=True)
class Wishes:
    """The user's options. None leaves the choice to the source."""

    experts: Scheme | None = None  # with -q
    mode: str | None = None
    group_size: int | None = None
    dtype: mx.Dtype | None = None
    dequantize: bool = False

    def accepts(self, path: str, stored: Scheme) -> bool:
        """Whether repacked codes may stay under -q."""
        assert self.experts is not None
        suits_mode = self.mode in (None, stored.mlx_mode)
        if is_of_experts(path):
            return suits_mode and stored.bits == self.experts.bits and self.group_size in (None, stored.group_size)
        # Rounding them to 8 bits gains nothing, but for a folder without global scales, which other runners load.
        return suits_mode or not stored.has_global_scales


@dataclass(frozen=True, kw_only=True)
class Plan:
    dtype: mx.Dtype
    schemes: Mapping[str, Scheme]  # by module path
    shapes: Mapping[str, tuple[int, ...]]  # by tensor, as if nothing were quantized
    sizes: Mapping[str, int]  # bytes, by the same names: a matrix's scales count with it
    for_transformers: bool
    notes: list[str]  # where the result differs from the source, or from what was asked


def make_plan(source: WeightSource, wishes: Wishes, fused: Collection[str] = ()) -> Plan:
    """`fused` are the modules that an adapter changes."""
    config, shapes = source.config, plain_shapes(source.config)
    dtype = wishes.dtype or (mx.bfloat16 if wishes.dequantize else source.dtype)
    schemes, notes = ({}, []) if wishes.dequantize else _choose_schemes(source, wishes, fused, shapes)
    if wishes.dequantize and config.vision is None:
        notes.append("The source is text-only. transformers will report a missing vision tower; give it no images.")
    sizes = dict.fromkeys(sorted(shapes), 0)
    for name, array in parameters_of(*build_trees(config, schemes)).items():
        sizes[name if name in shapes else f"{name.rpartition('.')[0]}.weight"] += cast(name, array, dtype).nbytes
    return Plan(
        dtype=dtype, schemes=schemes, shapes=shapes, sizes=sizes, for_transformers=wishes.dequantize, notes=notes
    )


def recipe_schemes(config: ModelConfig, experts: Scheme) -> dict[str, Scheme]:
    """What -q makes of unquantized weights."""
    return _fit(_recipe(config, experts), plain_shapes(config))[0]


def _recipe(config: ModelConfig, experts: Scheme) -> dict[str, Scheme]:
    modules = {path: module for tree in build_trees(config, {}) for path, module in tree.named_modules()}
    paths = (path for path in modules if hasattr(modules[path], "to_quantized"))
    return {path: scheme for path in paths if (scheme := wanted_scheme(path, experts))}


def _choose_schemes(
    source: WeightSource, wishes: Wishes, fused: Collection[str], shapes: Mapping[str, tuple[int, ...]]
) -> tuple[dict[str, Scheme], list[str]]:
    stored = source.schemes
    if wishes.experts is None:
        wanted = dict.fromkeys(source.inexact, EIGHT_BITS) | dict(stored)
    else:
        wanted = _recipe(source.config, wishes.experts)
        wanted |= {path: each for path, each in stored.items() if source.repacks and wishes.accepts(path, each)}
    # A coarser grid would drown the adapter's small update.
    wanted |= {path: EIGHT_BITS for path in fused if path in wanted and wanted[path].bits < 8}
    schemes, notes = _fit(wanted, shapes)

    if again := sum(schemes.get(path) != scheme for path, scheme in stored.items() if path not in fused):
        notes.append(f"{again} matrices were quantized already and are rounded again. Unquantized weights lose less.")
    for form, count in sorted(Counter(form for path, form in source.inexact.items() if path in schemes).items()):
        outcome = "as -q asks" if wishes.experts else "to 8 bits"
        notes.append(
            f"MLX has no form for {form}, so what is in it ({count} of the matrices) is rounded again, {outcome}."
        )
    if again := len(stored.keys() & fused):
        notes.append(f"Fusing the adapter rounds {again} quantized matrices again, to 8 bits.")
    return schemes, notes


def _fit(wanted: Mapping[str, Scheme], shapes: Mapping[str, tuple[int, ...]]) -> tuple[dict[str, Scheme], list[str]]:
    schemes, notes = {}, []
    for path in sorted(wanted):
        width = shapes[f"{path}.weight"][-1]
        if scheme := fit_scheme(wanted[path], width):
            schemes[path] = scheme
        if scheme != wanted[path]:
            outcome = f"Quantized in groups of {scheme.group_size}" if scheme else "Not quantized"
            notes.append(f"{outcome}: {path}, whose width {width} does not divide by {wanted[path].group_size}")
    return schemes, notes
