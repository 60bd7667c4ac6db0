"""An adapter's files. Commands read them before they import MLX."""

import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from ..config.checks import read_json_object, require_choice, require_int, require_number
from ..config.model import FORMAT_KEY
from ..system.versioned import Format

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapters.safetensors"
PEFT_FILE = "adapter_model.safetensors"
ADAPTER = Format("mlx-dgemma adapter", 1, "Fetch or train the adapter again.")


@dataclass(frozen=True)
class AdapterBase:
    """The model that an adapter was trained on."""

    model: str  # a Hub id, an absolute path, or "demo". The file has ~ for the home folder
    revision: str | None  # the commit, on the Hub
    weights: str  # from `identify_weights`


@dataclass(frozen=True)
class AdapterRecord:
    """Our part of the config. Other libraries' adapters lack it, and earlier ones of ours lack `base`."""

    base_layers: int | None
    base: AdapterBase | None

    def as_config(self) -> dict[str, Any]:
        """Without the user's name, since adapters are shared."""
        return {FORMAT_KEY: ADAPTER.stamp | asdict(self.with_base_moved(_home(), "~/"))}

    def with_base_moved(self, old: str, new: str) -> "AdapterRecord":
        if self.base is None or not self.base.model.startswith(old):
            return self
        return replace(self, base=replace(self.base, model=new + self.base.model.removeprefix(old)))


def _home() -> str:
    return os.path.realpath(os.path.expanduser("~")).removesuffix("/") + "/"  # noqa: PTH111 (pathlib raises if none)


class AdapterFiles(NamedTuple):
    weights: Path
    config: dict[str, Any]

    @property
    def config_path(self) -> Path:
        return self.weights.with_name(CONFIG_FILE)

    @property
    def is_peft(self) -> bool:
        return self.weights.name == PEFT_FILE or ("peft_type" in self.config and self.weights.name != WEIGHTS_FILE)

    def read_record(self) -> AdapterRecord:
        stored = self.config.get(FORMAT_KEY, {})
        record = ADAPTER.convert(
            AdapterRecord, ADAPTER.stamp | stored if isinstance(stored, dict) else stored, self.config_path
        )
        return record.with_base_moved("~/", _home())

    def read_rank_and_scale(self) -> tuple[int, float]:
        """Of an adapter in mlx-lm's format."""
        try:
            require_choice("fine_tune_type", self.config.get("fine_tune_type", "lora"), ["lora"])
            lora = self.config.get("lora_parameters", {})
            rank = require_int("lora_parameters.rank", lora.get("rank"))
            return rank, require_number("lora_parameters.scale", lora.get("scale"), allow_zero=True)
        except (ValueError, TypeError) as error:
            raise ValueError(f"Cannot use {self.config_path}: {error}") from None
        except AttributeError:
            raise ValueError(f"{self.config_path} is malformed. {ADAPTER.remedy}") from None


def find_adapter(path: str | os.PathLike[str]) -> AdapterFiles:
    """From its folder, or from a safetensors file in it."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"adapter_path must be a folder, not {type(path).__name__}.")
    folder = Path(path).expanduser().absolute()
    if folder.suffix == ".safetensors" and folder.is_file():
        folder, files = folder.parent, [folder]
    elif path and folder.is_dir():
        files = [folder / name for name in (WEIGHTS_FILE, PEFT_FILE) if (folder / name).is_file()]
    else:
        raise FileNotFoundError(f"There is no adapter folder {str(path)!r}. Give the folder that holds {CONFIG_FILE}.")
    if files and (folder / CONFIG_FILE).is_file():
        config = read_json_object(folder / CONFIG_FILE)
        return AdapterFiles(files[-1] if "peft_type" in config else files[0], config)
    if (folder / "adapter_model.bin").is_file() and not files:
        raise ValueError(
            f"{folder} has a pickled adapter (adapter_model.bin), which is never opened, since it can run code. Save "
            "it again with safe_serialization=True."
        )
    if (folder / "config.json").is_file() and not files:
        raise ValueError(f"{folder} is a whole model, not an adapter. Give it as the model (--model).")
    raise FileNotFoundError(f"{folder} needs both {CONFIG_FILE} and {WEIGHTS_FILE}, or PEFT's {PEFT_FILE}.")
