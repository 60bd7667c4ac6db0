"""The `Setup` of our own engine. This is the only module in `shared` that imports MLX."""

from collections.abc import Mapping

from ...config.tuning import Variants, estimated_latencies
from ...engine.engine import Engine
from ...system import cpu
from ...system.device import chip_name, dtype_name
from ...weights.hub import locate
from .results import Setup
from .system import describe_quantization, processor_name, read_schemes, versions


def describe_loaded(model: Engine, path: str, revision: str | None, adapter_path: str | None) -> Setup:
    """From the arguments that `load` was given."""
    settings = {"adapter": adapter_path} if adapter_path else {}
    if model.network.group.count > 1:
        settings["ranks"] = str(model.network.group.count)
    return describe_engine(model, path, describe_quantization(read_schemes(locate(path, revision))), settings)


def describe_engine(model: Engine, name: str, quantization: str | None, settings: Mapping[str, str]) -> Setup:
    return Setup(
        runner="mlx-dgemma",
        model=name,
        device=device_name(),
        dtype=dtype_name(model.network.dtype),
        quantization=quantization,
        settings={**settings, **_describe_code_path(model)},
        versions=versions("mlx", "mlx-lm"),
    )


def _describe_code_path(model: Engine) -> dict[str, str]:
    """The CPU shortcut, whether a tuning is stored, and the variants that differ from the defaults."""
    path = {"OpenBLAS": "on" if cpu.takes_shortcut() else "off"} if cpu.is_in_use() else {}
    path["tuning"] = (
        "none" if model.latencies == model.weights.expect_reads(estimated_latencies(chip_name())) else "stored"
    )
    if model.weights.resident_share < 1:
        path["resident experts"] = f"{model.weights.resident_share:.0%}"
    defaults = vars(Variants())
    return path | {name: str(value) for name, value in vars(model.network.variants).items() if value != defaults[name]}


def device_name() -> str:
    return f"{processor_name()} (CPU)" if cpu.is_in_use() else chip_name()
