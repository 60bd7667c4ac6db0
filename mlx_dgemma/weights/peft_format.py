"""LoRA adapters as the `peft` library saves them for the model in `transformers`.

There the causal pass (the encoder) and the canvas pass (the decoder) are two trees of modules that share their weights,
and each tree has updates of its own. NVIDIA's NeMo writes the same files for its own model, whose one stack of layers
serves both passes.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import safetensors

from ..config.checks import require_bool, require_choice, require_int, require_number
from ..config.model import FORMAT_KEY, ModelConfig
from ..system.versioned import Format
from .adapter_files import CONFIG_FILE, PEFT_FILE, AdapterFiles
from .checkpoint import VISION_PREFIXES, read_shard_header
from .factors import SHAPES_REMEDY, Update, check_factor, projection_sizes, read_factors

EXPORT = Format("mlx-dgemma PEFT export", 1, "Export it again.")

_PREFIX = "base_model.model."
# A state dict that is saved as it stands has the adapter's name in it, and the wrappers of compiling and checkpointing.
_FACTOR = re.compile(rf"(?:{re.escape(_PREFIX)})?(.+)\.lora_([AB])(?:\.\w+)?\.weight")
_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_CAUSAL, _CANVAS = "model.encoder.language_model.layers.", "model.decoder.layers."
# Any other option is refused if it is set, so that one from a later `peft` is never passed over.
_KNOWN_OPTIONS = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "bias", "init_lora_weights"),
    # The tensors show what these chose.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "ensure_weight_tying"),
    # These change nothing in a trained adapter's output.
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
    *("lora_dropout", "fan_in_fan_out", "megatron_core", "qalora_group_size", "runtime_config"),
    *("eva_config", "corda_config", "loftq_config", "lora_ga_config", "astra_config"),
}
# The others, such as PiSSA, also change the base model's weights.
_PLAIN_STARTS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")


class _PeftSettings(NamedTuple):
    rank: int
    alpha: float
    use_rslora: bool
    ranks: dict[re.Pattern[str], int]
    alphas: dict[re.Pattern[str], float]

    def rank_and_scale(self, path: str) -> tuple[int, float]:
        rank = next((value for pattern, value in self.ranks.items() if pattern.match(path)), self.rank)
        alpha = next((value for pattern, value in self.alphas.items() if pattern.match(path)), self.alpha)
        return rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)


def read_peft(files: AdapterFiles, config: ModelConfig) -> dict[str, Update]:
    """By the paths of our tree."""
    settings, file, sizes = _read_settings(files), files.weights, projection_sizes(config)
    names: dict[str, dict[str, str]] = defaultdict(dict)
    for tensor in read_shard_header(file):
        found = _FACTOR.fullmatch(_WRAPPERS.sub("", tensor.stored_name))
        module, factor = found.groups() if found else ("", "")
        path = _paths_of(module)[0]
        if path.startswith(VISION_PREFIXES) and config.vision is None:
            continue  # a text-only model is never shown an image
        if (size := sizes.get(path.replace(_CAUSAL, _CANVAS))) is None:
            raise ValueError(
                f"{file} holds {tensor.stored_name}, which is no LoRA factor of this model's attention, dense MLP, "
                f"router, self-conditioning or vision tower. Only those can be adapted. {SHAPES_REMEDY}"
            )
        rank, _ = settings.rank_and_scale(module)
        check_factor(tensor, (rank, size[0]) if factor == "A" else (size[1], rank), rank)
        if names[module].setdefault(factor, tensor.stored_name) != tensor.stored_name:
            raise _two_updates(file, path)
    if lone := next((module for module in sorted(names) if len(names[module]) < 2), None):
        raise ValueError(f"{file} has only one of the two factors of {lone}. Fetch or train the adapter again.")

    arrays = read_factors(file, [name for pair in names.values() for name in pair.values()])
    theirs: dict[str, Update] = {}
    for module, pair in names.items():
        update = Update(arrays[pair["A"]].T, arrays[pair["B"]].T, settings.rank_and_scale(module)[1])
        if not (update.a.any() and update.b.any()):
            continue  # it was never trained, as the tower's are by text
        for path in _paths_of(module):
            if theirs.setdefault(path, update) is not update:
                raise _two_updates(file, path)
    updates = {}
    for path in sorted({path.replace(_CAUSAL, _CANVAS) for path in theirs}):
        passes = theirs.get(path.replace(_CANVAS, _CAUSAL)), theirs.get(path)
        updates[path] = Update.for_each_pass(*passes) if path.startswith(_CANVAS) else theirs[path]
    mx.eval([update[:2] for update in updates.values()])  # lazy arrays cannot cross threads
    return updates


def _paths_of(module: str) -> list[str]:
    """What a module stands for in the model of `transformers`, from which the head may be left out."""
    inner = module.removeprefix("model.")
    if inner.startswith("layers."):
        in_stack = inner.removeprefix("layers.").replace(".moe.gate.", ".router.")
        return [_CAUSAL + in_stack, _CANVAS + in_stack]
    return [f"model.decoder.{inner}" if inner.startswith("self_conditioning.") else f"model.{inner}"]


def _two_updates(file: Path, path: str) -> ValueError:
    return ValueError(f"{file} holds two updates of {path}. Save one adapter to a folder.")


def write_peft(updates: Mapping[str, Update], folder: Path) -> None:
    """For an adapter of one rank and scale, which serves both passes."""
    ((rank, scale),) = {(len(update.b), update.scale) for update in updates.values()}
    theirs = {name: update for path, update in updates.items() for name in (path, path.replace(_CANVAS, _CAUSAL))}
    arrays = {
        f"{_PREFIX}{path}.lora_{letter}.weight": mx.contiguous(factor.T)
        for path, update in theirs.items()
        for letter, factor in zip("AB", update[:2], strict=True)
    }
    config = {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": scale * rank,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
        "target_modules": sorted(theirs),
    }
    (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n")
    # The version is kept here, since `peft` warns of keys in the config that it does not know.
    metadata = {"format": "pt", FORMAT_KEY: json.dumps(EXPORT.stamp)}
    try:
        mx.save_safetensors(str(folder / PEFT_FILE), arrays, metadata)
        read_shard_header(folder / PEFT_FILE)
    except (RuntimeError, ValueError):  # MLX passes on no error number
        raise OSError(f"Cannot write {PEFT_FILE}, as on a full disk. Free some space, then try again.") from None


def is_export(folder: Path) -> bool:
    """Whether `write_peft` wrote the adapter in it."""
    try:
        with safetensors.safe_open(folder / PEFT_FILE, framework="numpy") as file:
            return FORMAT_KEY in (file.metadata() or {})
    except (safetensors.SafetensorError, OSError):
        return False


def read_largest_rank_and_scale(files: AdapterFiles) -> tuple[int, float]:
    settings = _read_settings(files)
    return max([settings.rank, *settings.ranks.values()]), settings.rank_and_scale("")[1]


def _read_settings(files: AdapterFiles) -> _PeftSettings:
    config = files.config
    try:
        require_choice("peft_type", config.get("peft_type"), ["LORA"])
        unknown = [key for key, value in config.items() if key not in _KNOWN_OPTIONS and value]
        if config.get("bias") not in (None, "none"):
            unknown.append("bias")
        if str(config.get("init_lora_weights")).lower() not in _PLAIN_STARTS:
            unknown.append("init_lora_weights")
        if unknown:
            options = ", ".join(f"{key}={json.dumps(config[key])[:80]}" for key in unknown)
            raise ValueError(f"mlx-dgemma does not compute PEFT's {options}. Train a plain LoRA adapter, without that.")
        return _PeftSettings(
            require_int("r", config.get("r")),
            require_number("lora_alpha", config.get("lora_alpha"), allow_zero=True),
            require_bool("use_rslora", config.get("use_rslora") or False),
            {key: require_int("rank_pattern", rank) for key, rank in _patterns(config, "rank_pattern")},
            {
                key: require_number("alpha_pattern", alpha, allow_zero=True)
                for key, alpha in _patterns(config, "alpha_pattern")
            },
        )
    except (ValueError, TypeError) as error:
        raise ValueError(f"Cannot use {files.config_path}: {error}") from None


def _patterns(config: Mapping[str, Any], name: str) -> list[tuple[re.Pattern[str], object]]:
    """A key is a regex for the end of a module's path, from a dot on."""
    if not isinstance(given := config.get(name) or {}, dict):
        raise TypeError(f"{name} must be a JSON object.")
    try:
        return [(re.compile(rf"(.*\.)?({key})$"), value) for key, value in given.items()]
    except re.error as error:
        raise ValueError(f"a key of {name} is not a regular expression ({error.msg}).") from None
