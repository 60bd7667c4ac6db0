"""The sampler's settings: what a caller may override, and what a request runs with."""

from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from .checks import require_bool, require_choice, require_int, require_number

DECODINGS = ("diffusion", "causal", "auto")
MAX_CANVAS_LENGTH = 2048
# How many requests run at once.
DEFAULT_BATCH_SIZE = 8
# The mean entropy at which fast mode stops. Published results on the real weights show no loss of quality with it.
FAST_CONFIDENCE_THRESHOLD = 0.05
# The sampler's fields that are top-level keys of generation_config.json.
GENERATION_CONFIG_KEYS = ("max_denoising_steps", "t_max", "t_min", "confidence_threshold", "stability_threshold")


@dataclass(frozen=True, kw_only=True)
class SamplerConfig:
    """Overrides of the checkpoint's sampler. A field left unset takes the checkpoint's value.

    `fast` changes the algorithm: a step computes only the unsettled rows, and a canvas stops sooner.
    """

    max_denoising_steps: int | None = None
    entropy_bound: float | None = None
    t_max: float | None = None
    t_min: float | None = None
    confidence_threshold: float | None = None
    stability_threshold: int | None = None
    canvas_length: int | None = None
    fast: bool = False

    def __post_init__(self) -> None:
        if self.max_denoising_steps is not None:
            require_int("max_denoising_steps", self.max_denoising_steps)
        if self.stability_threshold is not None:
            require_int("stability_threshold", self.stability_threshold, 0)
        if self.canvas_length is not None:
            require_int("canvas_length", self.canvas_length, 1, MAX_CANVAS_LENGTH)
        for name in ("entropy_bound", "t_max", "t_min", "confidence_threshold"):
            if (value := getattr(self, name)) is not None:
                require_number(name, value, allow_zero=name == "t_min")
        require_bool("fast", self.fast)
        if self.t_min is not None and self.t_max is not None and self.t_min > self.t_max:
            raise ValueError(f"t_min ({self.t_min}) is above t_max ({self.t_max}). Lower t_min, or raise t_max.")


SAMPLER_FIELDS = tuple(field.name for field in fields(SamplerConfig))


@dataclass(frozen=True, kw_only=True)
class SamplerSettings:
    """Every field resolved. The defaults are those of the reference."""

    max_denoising_steps: int = 48
    entropy_bound: float = 0.1
    t_max: float = 0.8
    t_min: float = 0.4
    confidence_threshold: float = 0.005
    stability_threshold: int = 1
    canvas_length: int = 256
    fast: bool = False

    def __post_init__(self) -> None:
        SamplerConfig(**asdict(self))

    def overridden(self, overrides: SamplerConfig | None) -> "SamplerSettings":
        given = {name: value for name, value in (asdict(overrides) if overrides else {}).items() if value is not None}
        if given.get("fast"):
            given.setdefault("confidence_threshold", max(self.confidence_threshold, FAST_CONFIDENCE_THRESHOLD))
        return replace(self, **given)

    def temperature(self, steps_done: int) -> float:
        """Falls linearly from `t_max`, and would reach `t_min` one step after the cap."""
        return self.t_max - (self.t_max - self.t_min) * steps_done / self.max_denoising_steps


def read_sampler_settings(generation: dict[str, Any], canvas_length: int | None) -> SamplerSettings:
    """From the content of `generation_config.json`."""
    sampler = generation.get("sampler_config") or {}
    known = "EntropyBoundSamplerConfig"
    require_choice("sampler_config._cls_name", sampler.get("_cls_name", known), [known])
    given: dict[str, Any] = {name: generation.get(name) for name in GENERATION_CONFIG_KEYS}
    overrides = SamplerConfig(canvas_length=canvas_length, entropy_bound=sampler.get("entropy_bound"), **given)
    return SamplerSettings().overridden(overrides)
