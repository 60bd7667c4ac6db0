"""LoRA adapters as the `peft` library saves them for the model in `transformers`.

There the causal pass (the encoder) and the canvas pass (the decoder) are two trees of modules that share their weights,
and each tree has updates of its own.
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

from ..config.checks import read_json_object, require_bool, require_choice, require_int, require_number
from ..config.model import FORMAT_KEY, ModelConfig
from .adapter_files import CONFIG_FILE, PEFT_FILE
from .checkpoint import VISION_PREFIXES, read_shard_header
from .factors import SHAPES_REMEDY, Update, check_factor, projection_sizes, read_factors

EXPORT_VERSION = 1

_PREFIX = "base_model.model."
_FACTOR = re.compile(rf"(?:{re.escape(_PREFIX)})?(.+)\.lora_([AB])\.weight")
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
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


class _Settings(NamedTuple):
    rank: int
    alpha: float
    use_rslora: bool
    ranks: dict[re.Pattern[str], int]
    alphas: dict[re.Pattern[str], float]

    def rank_and_scale(self, path: str) -> tuple[int, float]:
        rank = next((value for pattern, value in self.ranks.items() if pattern.match(path)), self.rank)
        alpha = next((value for pattern, value in self.alphas.items() if pattern.match(path)), self.alpha)
        return rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)


def read_peft(file: Path, config: ModelConfig) -> dict[str, Update]:
    """By the paths of our tree."""
    settings, sizes = _read_settings(file.with_name(CONFIG_FILE)), projection_sizes(config)
    names: dict[str, dict[str, str]] = defaultdict(dict)
    for tensor in read_shard_header(file):
        found = _FACTOR.fullmatch(tensor.stored_name)
        path, factor = found.groups() if found else ("", "")
        if path.startswith(VISION_PREFIXES) and config.vision is None:
            continue  # a text-only model is never shown an image
        if (size := sizes.get(path.replace(_CAUSAL, _CANVAS))) is None:
            raise ValueError(
                f"{file} holds {tensor.stored_name}, which is no LoRA factor of this model's attention, dense MLP, "
                f"router, self-conditioning or vision tower. Only those can be adapted. {SHAPES_REMEDY}"
            )
        rank, _ = settings.rank_and_scale(path)
        check_factor(tensor, (rank, size[0]) if factor == "A" else (size[1], rank), rank)
        names[path][factor] = tensor.stored_name
    if lone := next((path for path in sorted(names) if len(names[path]) < 2), None):
        raise ValueError(f"{file} has only one of the two factors of {lone}. Fetch or train the adapter again.")

    arrays = read_factors(file, [name for pair in names.values() for name in pair.values()])
    theirs = {
        path: Update(arrays[pair["A"]].T, arrays[pair["B"]].T, settings.rank_and_scale(path)[1])
        for path, pair in names.items()
        if arrays[pair["B"]].any()  # else it was never trained, as the tower's are by text
    }
    updates = {}
    for path in sorted({path.replace(_CAUSAL, _CANVAS) for path in theirs}):
        passes = theirs.get(path.replace(_CANVAS, _CAUSAL)), theirs.get(path)
        updates[path] = Update.for_each_pass(*passes) if path.startswith(_CANVAS) else theirs[path]
    mx.eval([update[:2] for update in updates.values()])  # lazy arrays cannot cross threads
    return updates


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
    metadata = {"format": "pt", FORMAT_KEY: json.dumps({"format_version": EXPORT_VERSION})}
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


def _read_settings(path: Path) -> _Settings:
    config = read_json_object(path)
    try:
        require_choice("peft_type", config.get("peft_type"), ["LORA"])
        unknown = [key for key, value in config.items() if key not in _KNOWN_OPTIONS and value]
        unknown += ["bias"] * (config.get("bias", "none") != "none")
        unknown += ["init_lora_weights"] * (config.get("init_lora_weights", True) not in _PLAIN_STARTS)
        if unknown:
            options = ", ".join(f"{key}={json.dumps(config[key])[:80]}" for key in unknown)
            raise ValueError(f"mlx-dgemma does not compute PEFT's {options}. Train a plain LoRA adapter, without that.")
        return _Settings(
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
        raise ValueError(f"Cannot use {path}: {error}") from None


def _patterns(config: Mapping[str, Any], name: str) -> list[tuple[re.Pattern[str], object]]:
    """A key is a regex for the end of a module's path, from a dot on."""
    if not isinstance(given := config.get(name) or {}, dict):
        raise TypeError(f"{name} must be a JSON object.")
    try:
        return [(re.compile(rf"(.*\.)?({key})$"), value) for key, value in given.items()]
    except re.error as error:
        raise ValueError(f"a key of {name} is not a regular expression ({error.msg}).") from None
