"""A checkpoint's architecture, read from its JSON files. Absent keys take the defaults of `transformers`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .checks import read_json_object, require_choice, require_int, require_known_version, require_number
from .sampler import SamplerSettings, read_sampler_settings

MODEL_TYPE = "diffusion_gemma"
# Converted folders carry {FORMAT_KEY: {"format_version": N}} in config.json.
FORMAT_KEY = "mlx_dgemma"
FORMAT_VERSION = 1
# Written only for folders with global scales, so that earlier releases can still open all the others.
GLOBAL_SCALES_VERSION = 2
MAX_LAYERS = 1024

_SLIDING, _GLOBAL = "sliding_attention", "full_attention"
_DEFAULT_ROPE = {
    _SLIDING: {"rope_type": "default", "rope_theta": 10_000.0},
    _GLOBAL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1_000_000.0},
}


@dataclass(frozen=True, kw_only=True)
class LayerConfig:
    window: int | None  # None in a global layer
    head_dim: int
    kv_heads: int
    rope_theta: float
    rope_factor: float
    rotated_dims: int


@dataclass(frozen=True, kw_only=True)
class TextConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    moe_intermediate_size: int
    num_attention_heads: int
    num_experts: int
    top_k_experts: int
    max_position_embeddings: int
    rms_norm_eps: float
    softcap: float
    layers: tuple[LayerConfig, ...]


@dataclass(frozen=True, kw_only=True)
class VisionConfig:
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    patch_size: int
    pooling_kernel_size: int
    position_embedding_size: int
    rms_norm_eps: float
    rope_theta: float
    standardize: bool
    max_soft_tokens: int
    bidirectional: bool  # whether the text model's attention sees both ways inside an image
    begin_token: int
    image_token: int
    end_token: int


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    text: TextConfig
    vision: VisionConfig | None
    sampler: SamplerSettings
    end_tokens: tuple[int, ...]  # empty where the checkpoint has no generation config
    pad_token: int | None


def read_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    if not path.is_file():
        raise FileNotFoundError(f"{folder} has no config.json. Give the folder of a DiffusionGemma checkpoint.")
    generation, processor = (
        read_json_object(folder / name) if (folder / name).is_file() else None
        for name in ("generation_config.json", "processor_config.json")
    )
    raw = read_json_object(path)
    try:
        return parse_config(raw, generation, processor)
    except (ValueError, TypeError) as error:
        raise ValueError(f"Cannot use the configuration in {folder}: {error}") from None
    except (AttributeError, LookupError) as error:
        raise ValueError(f"The configuration in {folder} is malformed ({error!r}). Fetch it again.") from None


def parse_config(
    raw: dict[str, Any], generation: dict[str, Any] | None = None, processor: dict[str, Any] | None = None
) -> ModelConfig:
    if raw.get("model_type") != MODEL_TYPE:
        raise ValueError(
            f"its model_type is {raw.get('model_type')!r}, and only DiffusionGemma ({MODEL_TYPE!r}) runs here. "
            "For other architectures use mlx-lm or mlx-vlm."
        )
    version = require_int("format_version", raw.get(FORMAT_KEY, {}).get("format_version", FORMAT_VERSION))
    require_known_version("it", version, GLOBAL_SCALES_VERSION)
    require_choice("tie_word_embeddings", raw.get("tie_word_embeddings", True), [True])
    generation = generation or raw.get("generation_config") or {}
    text = raw["text_config"]
    ends = generation.get("eos_token_id")
    ends = [] if ends is None else ends if isinstance(ends, list) else [ends]
    pad = generation.get("pad_token_id", text.get("pad_token_id", 0))
    return ModelConfig(
        text=_parse_text(text),
        vision=_parse_vision(raw, processor or {}) if raw.get("vision_config") else None,
        sampler=read_sampler_settings(generation, raw.get("canvas_length")),
        end_tokens=tuple(require_int("eos_token_id", token, 0) for token in ends),
        pad_token=None if pad is None else require_int("pad_token_id", pad, 0),
    )


def with_hub_spelling(raw: dict[str, Any], config: TextConfig) -> dict[str, Any]:
    """`raw` with the Hub's `global_head_dim` keys for `per_layer_config`, which other runners cannot read."""
    sliding = {(layer.head_dim, layer.kv_heads) for layer in config.layers if layer.window}
    full = {(layer.head_dim, layer.kv_heads) for layer in config.layers if not layer.window}
    if len(full) > 1 or len(sliding) > 1:
        return raw
    text = {key: value for key, value in raw["text_config"].items() if key != "per_layer_config"}
    text["global_head_dim"], text["num_global_key_value_heads"] = full.pop()
    if sliding:
        text["head_dim"], text["num_key_value_heads"] = sliding.pop()
    return raw | {"text_config": text | {"final_logit_softcapping": config.softcap}}


def _sizes(raw: dict[str, Any], **defaults: int | None) -> dict[str, Any]:
    return {name: require_int(name, raw.get(name, default), 1, 2**31 - 1) for name, default in defaults.items()}


def _require_supported_blocks(raw: dict[str, Any]) -> None:
    require_choice("hidden_activation", raw.get("hidden_activation", "gelu_pytorch_tanh"), ["gelu_pytorch_tanh"])
    for name in ("attention_bias", "use_clipped_linears"):
        require_choice(name, raw.get(name, False), [False])


def _parse_text(raw: dict[str, Any]) -> TextConfig:
    _require_supported_blocks(raw)
    require_choice("use_bidirectional_attention", raw.get("use_bidirectional_attention"), ["vision", None])
    config = TextConfig(
        **_sizes(raw, vocab_size=262_144, hidden_size=2304, intermediate_size=9216, num_attention_heads=8),
        **_sizes(raw, num_experts=None, top_k_experts=None, moe_intermediate_size=None),
        **_sizes(raw, max_position_embeddings=131_072),
        rms_norm_eps=require_number("rms_norm_eps", raw.get("rms_norm_eps", 1e-6)),
        softcap=require_number("final_logit_softcapping", raw.get("final_logit_softcapping", 30.0)),
        layers=_parse_layers(raw),
    )
    require_int("top_k_experts", config.top_k_experts, 1, config.num_experts)
    if any(config.num_attention_heads % layer.kv_heads for layer in config.layers):
        raise ValueError("num_attention_heads must be a multiple of each layer's num_key_value_heads.")
    return config


def _parse_layers(raw: dict[str, Any]) -> tuple[LayerConfig, ...]:
    count = require_int("num_hidden_layers", raw.get("num_hidden_layers", 30), 1, MAX_LAYERS)
    kinds = raw.get("layer_types") or [_SLIDING if (index + 1) % 6 else _GLOBAL for index in range(count)]
    if len(kinds) != count:
        raise ValueError(f"layer_types lists {len(kinds)} layers, but num_hidden_layers is {count}.")
    kinds = [*kinds[:-1], _GLOBAL]  # the reference makes the last layer global, whatever the list says
    if "per_layer_config" in raw:
        overrides = {int(index): values for index, values in (raw["per_layer_config"] or {}).items()}
    else:
        wide = {"head_dim": raw.get("global_head_dim", 512)}
        if raw.get("num_global_key_value_heads") is not None:
            wide["num_key_value_heads"] = raw["num_global_key_value_heads"]
        overrides = {index: wide for index, kind in enumerate(kinds) if kind == _GLOBAL}
    return tuple(_parse_layer(raw, kind, overrides.get(index, {})) for index, kind in enumerate(kinds))


def _parse_layer(raw: dict[str, Any], kind: str, overrides: dict[str, Any]) -> LayerConfig:
    require_choice("layer_types", kind, [_SLIDING, _GLOBAL])
    for key in overrides:
        require_choice("a key of per_layer_config", key, ["head_dim", "num_key_value_heads"])
    sizes = _sizes(raw | overrides, head_dim=256, num_key_value_heads=4, sliding_window=512)
    if sizes["head_dim"] % 2:
        raise ValueError(f"head_dim must be even, not {sizes['head_dim']}.")
    rope = (raw.get("rope_parameters") or _DEFAULT_ROPE)[kind]
    proportional = require_choice("rope_type", rope["rope_type"], ["default", "proportional"]) == "proportional"
    fraction = require_number("partial_rotary_factor", rope.get("partial_rotary_factor", 1.0))
    if fraction > 1 or (fraction < 1 and not proportional):
        raise ValueError(f"partial_rotary_factor {fraction} does not go with rope_type {rope['rope_type']!r}.")
    return LayerConfig(
        window=sizes["sliding_window"] if kind == _SLIDING else None,
        head_dim=sizes["head_dim"],
        kv_heads=sizes["num_key_value_heads"],
        rope_theta=require_number("rope_theta", rope["rope_theta"]),
        rope_factor=require_number("factor", rope.get("factor", 1.0)) if proportional else 1.0,
        rotated_dims=2 * int(fraction * sizes["head_dim"] // 2),
    )


def _parse_vision(root: dict[str, Any], processor: dict[str, Any]) -> VisionConfig:
    raw = root["vision_config"]
    _require_supported_blocks(raw)
    return VisionConfig(
        **_sizes(raw, hidden_size=768, intermediate_size=3072, num_attention_heads=12, num_key_value_heads=12),
        **_sizes(raw, head_dim=64, patch_size=16, pooling_kernel_size=3, position_embedding_size=10_240),
        **_sizes(processor.get("image_processor", {}), max_soft_tokens=280),
        num_hidden_layers=require_int("num_hidden_layers", raw.get("num_hidden_layers", 16), 1, MAX_LAYERS),
        rms_norm_eps=require_number("rms_norm_eps", raw.get("rms_norm_eps", 1e-6)),
        rope_theta=require_number("rope_theta", (raw.get("rope_parameters") or {}).get("rope_theta", 100.0)),
        standardize=bool(raw.get("standardize", False)),
        bidirectional=root["text_config"].get("use_bidirectional_attention") == "vision",
        begin_token=root.get("boi_token_id", 255_999),
        image_token=root.get("image_token_id", 258_880),
        end_token=root.get("eoi_token_id", 258_882),
    )
