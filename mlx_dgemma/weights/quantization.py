"""How each matrix is quantized: as a checkpoint says, or as the converter's recipe chooses."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from ..config.checks import require_choice, require_int
from .checkpoint import is_of_experts

_AFFINE_BITS = (2, 3, 4, 5, 6, 8)
_AFFINE_GROUPS = (128, 64, 32)
_FIXED_MODES = {"mxfp4": (32, 4), "nvfp4": (16, 4), "mxfp8": (32, 8)}  # group size and bits
MODES = ("affine", *_FIXED_MODES)
# nvfp4, times a float32 factor for each expert and projection. MLX knows no mode of this name, so a runner that would
# leave the factors out fails instead.
SCALED_MODE = "nvfp4_scaled"
GLOBAL_SCALES = "global_scales"


class Scheme(NamedTuple):
    group_size: int
    bits: int
    mode: str

    def __str__(self) -> str:
        return f"{self.bits}-bit {self.mode} in groups of {self.group_size}"

    @property
    def has_global_scales(self) -> bool:
        return self.mode == SCALED_MODE

    @property
    def mlx_mode(self) -> str:
        return "nvfp4" if self.has_global_scales else self.mode

    @property
    def parts(self) -> tuple[str, ...]:
        """The suffixes of a quantized module's tensor names."""
        if self.mode == "affine":
            return "weight", "scales", "biases"
        return ("weight", "scales", GLOBAL_SCALES) if self.has_global_scales else ("weight", "scales")


EIGHT_BITS = Scheme(64, 8, "affine")
SCALED_NVFP4 = Scheme(*_FIXED_MODES["nvfp4"], SCALED_MODE)


def global_scales_shape(path: str, weight_shape: tuple[int, ...]) -> tuple[int, ...]:
    """[experts, parts], or [1] for a lone matrix. Gate and up are the two parts of their fused matrix."""
    return (*weight_shape[:-2], 2 if path.endswith(".gate_up_proj") else 1)


def make_scheme(mode: Any, bits: Any, group_size: Any, prefix: str = "") -> Scheme:
    """None takes the mode's default. `prefix` is for the names in errors."""
    mode = require_choice(f"{prefix}mode", "affine" if mode is None else mode, MODES)
    default_group, default_bits = _FIXED_MODES.get(mode, (64, 4))
    groups, widths = (_AFFINE_GROUPS, _AFFINE_BITS) if mode == "affine" else ([default_group], [default_bits])
    bits = require_int(f"{prefix}bits", default_bits if bits is None else bits)
    group_size = require_int(f"{prefix}group_size", default_group if group_size is None else group_size)
    return Scheme(
        require_choice(f"In {mode} mode, {prefix}group_size", group_size, groups),
        require_choice(f"In {mode} mode, {prefix}bits", bits, widths),
        mode,
    )


def stored_schemes(settings: Mapping[str, Any], names: Collection[str]) -> dict[str, Scheme]:
    """By module path, for the modules that have scales."""
    schemes = {}
    for path in (name.removesuffix(".scales") for name in names if name.endswith(".scales")):
        if not settings:
            raise ValueError(f"{path} is quantized, but config.json has no 'quantization'. Fetch config.json again.")
        own = settings[path] if isinstance(settings.get(path), dict) else settings
        # mlx-community's overrides carry no mode, and only affine modules have biases.
        mode = "affine" if f"{path}.biases" in names else own.get("mode", settings.get("mode"))
        try:
            scheme = make_scheme("nvfp4" if mode == SCALED_MODE else mode, own.get("bits"), own.get("group_size"))
            schemes[path] = scheme._replace(mode=mode or scheme.mode)
        except (ValueError, TypeError) as error:
            raise ValueError(f"The quantization of {path} in config.json is not valid: {error}") from None
    return schemes


def wanted_scheme(path: str, experts: Scheme) -> Scheme | None:
    """8 bits outside the experts: with fewer, a canvas is reported to take up to 2.6 times the steps."""
    if ".vision_tower." in path:
        return None
    if is_of_experts(path):
        return experts
    return experts._replace(bits=8) if experts.mode == "affine" else EIGHT_BITS


def fit_scheme(wanted: Scheme, width: int) -> Scheme | None:
    """`wanted`, or the same with the next smaller group that divides the rows."""
    groups = (
        [size for size in _AFFINE_GROUPS if size <= wanted.group_size]
        if wanted.mode == "affine"
        else [wanted.group_size]
    )
    return next((wanted._replace(group_size=size) for size in groups if width % size == 0), None)


def as_settings(default: Scheme, schemes: Mapping[str, Scheme]) -> dict[str, Any]:
    """The `quantization` entry of config.json, as mlx-lm and mlx-vlm read it."""
    return default._asdict() | {path: scheme._asdict() for path, scheme in schemes.items() if scheme != default}
