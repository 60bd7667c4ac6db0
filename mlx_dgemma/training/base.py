"""The model that a run starts from, and the files that its result needs."""

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import mlx.core as mx

from ..config.checks import read_json_object
from ..config.model import FORMAT_KEY, FORMAT_VERSION, ModelConfig, read_config, with_hub_spelling
from ..config.tuning import Variants
from ..model.transformer import Network
from ..system.device import choose_dtype, configure_memory, dtype_name
from ..weights import adapters
from ..weights.adapter_files import CONFIG_FILE, WEIGHTS_FILE, AdapterBase
from ..weights.attaching import attach_updates
from ..weights.checkpoint import SIDE_FILES, VISION_PREFIXES, files_in, listed_shards
from ..weights.hub import HubLocation, find, locate, pinned_name
from ..weights.identity import identify_weights
from ..weights.layout import Checkpoint, open_checkpoint, parameters_of
from ..weights.loading import read_network
from .folder import write_bytes, write_tensors
from .gradients import Arrays, set_weights, trainable
from .initial import random_weights, zero_update
from .recipe import Recipe
from .starting import require_trainable, with_adapter

_SAMPLED_BYTES = 1 << 16


@dataclass(frozen=True)
class Base:
    folder: Path
    config: ModelConfig
    checkpoint: Checkpoint | None  # None where training starts from the config alone
    dtype: mx.Dtype
    recipe: Recipe
    record: AdapterBase | None = None  # what an adapter says of this model
    start: adapters.Adapter | None = None
    memory_gb: float | None = None

    def build(self) -> Network:
        """With its weights in memory, and only those to train unfrozen."""
        if self.checkpoint is None:
            configure_memory()
            network = Network(self.config)
            set_weights(network, random_weights(trainable(network), self.config.text, self.recipe.seed))
        else:
            network = read_network(self.checkpoint, self.dtype, self.memory_gb)
            if self.recipe.is_lora:
                network.freeze()
                factors = zero_update(adapters.adaptable(self.checkpoint), self.recipe.lora_rank, self.recipe.seed)
                if self.start:
                    factors = with_adapter(factors, self.start, self.recipe.lora_scale)
                attach_updates(network, adapters.as_updates(factors, self.recipe.lora_scale))
        network.variants = Variants().without_kernels()
        # Buffers in the reference. The causal pass's scalars belong to no module but the root, so they go by full name.
        network.freeze(keys=["layer_scalar", *(name for name in trainable(network) if name.endswith(".layer_scalar"))])
        return network

    def fingerprint(self) -> str:
        """Of the architecture, and of samples of the weights. Stored runs hold it, so it must not change."""
        digest = hashlib.sha256(json.dumps(read_json_object(self.folder / "config.json"), sort_keys=True).encode())
        for name in listed_shards(self.folder, files_in(self.folder)) if self.checkpoint else ():
            path = self.folder / name
            with path.open("rb") as file:
                for part in range(64):
                    file.seek(path.stat().st_size * part // 64)
                    digest.update(file.read(_SAMPLED_BYTES))
        return digest.hexdigest()

    def export(self, network: Network, folder: Path) -> None:
        """An adapter, or a whole model. The config comes last, so the folder is never taken for whole too early."""
        if self.recipe.is_lora:
            assert self.checkpoint is not None
            write_tensors(folder / WEIGHTS_FILE, trainable(network))
            config = adapters.adapter_config(
                self.checkpoint, self.recipe.lora_rank, self.recipe.lora_scale, self.record
            )
            write_bytes(folder / CONFIG_FILE, _as_json(config))
            return
        write_tensors(folder / "model.safetensors", parameters_of(network) | self._tower())
        for name in SIDE_FILES:
            if (self.folder / name).is_file() and not (folder / name).exists():
                write_bytes(folder / name, (self.folder / name).read_bytes())
        write_bytes(folder / "config.json", _as_json(self._exported_config()))

    def _tower(self) -> Arrays:
        if self.checkpoint is None:
            return {}
        return {
            name: self.checkpoint.read(name) for name in self.checkpoint.tensors if name.startswith(VISION_PREFIXES)
        }

    def _exported_config(self) -> dict[str, Any]:
        config = with_hub_spelling(read_json_object(self.folder / "config.json"), self.config.text)
        dropped = {"quantization", "quantization_config", "torch_dtype", "optiq_vision"}
        if self.config.vision is None:
            dropped.add("vision_config")
        kept = {key: value for key, value in config.items() if key not in dropped}
        return kept | {"dtype": dtype_name(self.dtype), FORMAT_KEY: {"format_version": FORMAT_VERSION}}


def open_base(source: str, revision: str | None, dtype: str | None, recipe: Recipe, start: Path | None = None) -> Base:
    """Reads no weights, but those of the adapter at `start`."""
    chosen = _choose_dtype(dtype, recipe)
    if recipe.from_scratch:
        folder = _config_folder(source, revision)
        return Base(folder, replace(read_config(folder), vision=None), None, chosen, recipe)
    checkpoint = open_checkpoint(locate(source, revision))
    if checkpoint.schemes and not recipe.is_lora:
        raise ValueError(
            f"{source} is quantized, so its weights cannot be trained. Use LoRA, or an unquantized checkpoint."
        )
    record = AdapterBase(*pinned_name(source, checkpoint.folder), identify_weights(checkpoint.tensors))
    adapter = None if start is None else adapters.read_adapter(start, checkpoint)
    if adapter:
        require_trainable(adapter, adapters.adaptable(checkpoint), recipe)
    return Base(checkpoint.folder, checkpoint.config, checkpoint, chosen, recipe, record, adapter)


def open_without_weights(source: str, revision: str | None, recipe: Recipe) -> tuple[Path, ModelConfig]:
    """The folder with the tokenizer, and the config. The weights need not be there, and are not downloaded."""
    if recipe.from_scratch:
        base = open_base(source, revision, None, recipe)
        return base.folder, base.config
    location = find(source, revision)
    location.refuse_if_foreign()
    if isinstance(location, HubLocation):
        location.fetch([name for name in location.wanted if name in SIDE_FILES])
    return location.folder, read_config(location.folder)


def _config_folder(source: str, revision: str | None) -> Path:
    path = Path(source).expanduser()
    if path.name == "config.json" and path.is_file():
        path = path.parent
    elif source != "demo" and not path.is_dir():
        raise FileNotFoundError(
            f"--from-scratch needs a local folder with config.json and a tokenizer as --model, and {source} is none."
        )
    return locate(source if source == "demo" else path, revision)


def _choose_dtype(name: str | None, recipe: Recipe) -> mx.Dtype:
    if not recipe.is_lora:
        if name not in (None, "float32"):
            raise ValueError(f"Full training needs float32: in {name}, small updates are lost. Leave out --dtype.")
        return mx.float32
    if name == "float16":
        raise ValueError("Gradients underflow in float16. Train with --dtype bfloat16; the adapter runs in any type.")
    chosen = choose_dtype(name)
    return mx.bfloat16 if chosen == mx.float16 else chosen


def _as_json(content: dict[str, Any]) -> bytes:
    return (json.dumps(content, indent=2, sort_keys=True) + "\n").encode()
