"""The file that `mlx-dgemma tune` writes and `load` reads. docs/tune.md specifies it."""

import hashlib
import json
import logging
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx

from ..config.checks import DTYPE_NAMES, require_choice, require_number
from ..config.model import TextConfig
from ..config.tuning import CHOICES, Latencies, Variants, estimated_latencies
from . import cpu
from .device import chip_name
from .files import state_folder
from .versioned import Format

TUNING = Format("mlx-dgemma tuning", 1, "Run mlx-dgemma tune again, or delete the file.")
# Until `tune` has measured it: an assumption, for the SSD of a small Mac.
DISK_GBPS = 3.0
log = logging.getLogger(__name__)


class Tuning(NamedTuple):
    dtype: str | None  # None for the device's default
    variants: Variants
    latencies: Latencies
    disk_gbps: float = DISK_GBPS  # how fast experts are read, in GB/s


@dataclass(frozen=True)
class _Key:
    chip: str
    mlx: str
    shape: str


@dataclass(frozen=True)
class _StoredLatencies:
    rows: list[int]
    ms: list[float]
    host_ms: float | None  # a file without it has the host's share in `ms`

    def read(self) -> Latencies:
        return Latencies(self.rows, self.ms, self.host_ms or 0.0)


@dataclass(frozen=True)
class _Stored:
    key: _Key
    dtype: str
    variants: dict[str, str]
    prices: _StoredLatencies  # as version 1 of the file names them
    disk_gbps: float | None

    def __post_init__(self) -> None:
        require_choice("dtype", self.dtype, DTYPE_NAMES)
        self.prices.read()
        if self.disk_gbps is not None:
            require_number("disk_gbps", self.disk_gbps)


def read_tuning(config: TextConfig) -> Tuning:
    """The stored tuning, or else the defaults. A file that cannot be used is reported, and never stops a load."""
    try:
        return _read(config)
    except (FileNotFoundError, NotADirectoryError):
        pass
    except (ValueError, OSError) as error:
        log.warning("The stored tuning is not used: %s", error)
    return Tuning(None, Variants(), estimated_latencies(chip_name()))


def write_tuning(config: TextConfig, tuning: Tuning) -> Path:
    assert tuning.dtype is not None
    path = tuning_path(config)
    path.parent.mkdir(parents=True, exist_ok=True)
    variants = {name: str(getattr(tuning.variants, name)) for name in CHOICES}
    latencies = _StoredLatencies(**asdict(tuning.latencies))
    TUNING.write(_Stored(_key(config), tuning.dtype, variants, latencies, tuning.disk_gbps), path)
    return path


def tuning_path(config: TextConfig) -> Path:
    """MLX's version is not in the name, so that an upgrade finds the file and reports it as stale."""
    key = _key(config)
    chip = "-".join(re.findall(r"[a-z0-9]+", key.chip.lower()))
    return state_folder() / "tuning" / f"{chip}-{key.shape}.json"


def _read(config: TextConfig) -> Tuning:
    path = tuning_path(config)
    stored = TUNING.load(_Stored, path.read_text(encoding="utf-8-sig", errors="replace"), path)
    for name, current in vars(_key(config)).items():
        if (saved := getattr(stored.key, name)) != current:
            raise ValueError(f"{path} is stale: its {name} is {saved!r}, and here it is {current!r}. {TUNING.remedy}")
    chosen = {}
    for name, text in stored.variants.items():
        options = {str(option): option for option in CHOICES[name].options} if name in CHOICES else {}
        if text not in options:
            raise ValueError(f"{path} is stale: this release has no {name!r} of {text!r}. {TUNING.remedy}")
        chosen[name] = options[text]
    return Tuning(stored.dtype, Variants(**chosen), stored.prices.read(), stored.disk_gbps or DISK_GBPS)


def _key(config: TextConfig) -> _Key:
    widths = [config.vocab_size, config.hidden_size, config.intermediate_size, config.moe_intermediate_size]
    counts = [config.num_attention_heads, config.num_experts, config.top_k_experts]
    layers = [[layer.window, layer.head_dim, layer.kv_heads] for layer in config.layers]
    shape = hashlib.sha256(json.dumps([widths, counts, layers]).encode()).hexdigest()[:12]
    chip = f"{chip_name()} (CPU)" if cpu.is_in_use() else chip_name()
    return _Key(chip, mx.__version__, shape)  # type: ignore[attr-defined]
