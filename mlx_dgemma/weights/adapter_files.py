"""An adapter's files. Commands read them before they import MLX."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from ..config.checks import read_json_object

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapters.safetensors"
PEFT_FILE = "adapter_model.safetensors"


class AdapterFiles(NamedTuple):
    weights: Path
    config: dict[str, Any]

    @property
    def config_path(self) -> Path:
        return self.weights.with_name(CONFIG_FILE)

    @property
    def is_peft(self) -> bool:
        return self.weights.name == PEFT_FILE or ("peft_type" in self.config and self.weights.name != WEIGHTS_FILE)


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
