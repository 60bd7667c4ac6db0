"""A GGUF file's metadata as the files of a checkpoint: the configs, the tokenizer and the chat template."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import tokenizers
from gguf import TokenType

from ...config.checks import require_choice, require_int
from ...config.model import MAX_LAYERS, MODEL_TYPE
from ...config.sampler import SamplerSettings
from ...text import markers

ARCHITECTURES = ("diffusion-gemma", "diffusion_gemma")

_TEXT_KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "moe_intermediate_size": "expert_feed_forward_length",
    "num_experts": "expert_count",
    "top_k_experts": "expert_used_count",
    "final_logit_softcapping": "final_logit_softcapping",
    "num_attention_heads": "attention.head_count",
    "global_head_dim": "attention.key_length",
    "head_dim": "attention.key_length_swa",
    "sliding_window": "attention.sliding_window",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
}
# The published files have none of these, but llama.cpp reads them.
_SAMPLER_KEYS = {
    "max_denoising_steps": "diffusion.eb_max_steps",
    "entropy_bound": "diffusion.eb_entropy_bound",
    "t_max": "diffusion.eb_t_max",
    "t_min": "diffusion.eb_t_min",
    "confidence_threshold": "diffusion.eb_confidence_threshold",
    "stability_threshold": "diffusion.eb_stability_threshold",
}
_TOKEN_ROLES = {"bos": "bos", "eos": "eos", "pad": "padding", "unk": "unknown", "mask": "mask"}
_IMAGE_TOKENS = {"boi_token_id": "<|image>", "eoi_token_id": "<image|>", "image_token_id": markers.IMAGE}
# llama.cpp stops a pair from rotating by dividing its frequency by 1e30.
_UNROTATED = 1e20


class Metadata:
    """Its methods raise KeyError for a key that the file lacks, and ValueError or TypeError for a bad value."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values
        self._architecture = values["general.architecture"]
        require_choice("tokenizer.ggml.model", values["tokenizer.ggml.model"], ["gemma4"])
        self._tokens: list[str] = values["tokenizer.ggml.tokens"]
        self._ids = {token: index for index, token in enumerate(self._tokens)}
        if len(self._ids) < len(self._tokens):
            raise ValueError("tokenizer.ggml.tokens lists a token twice.")
        self._roles = {role: token for role in _TOKEN_ROLES if (token := self._token_for(role)) is not None}

    def config(self, vocab_size: int, rope_divisors: np.ndarray) -> dict[str, Any]:
        require_int("The number of tokens", len(self._tokens), 1, vocab_size)
        text = {name: self._own(key) for name, key in _TEXT_KEYS.items()}
        count = require_int("block_count", text["num_hidden_layers"], 1, MAX_LAYERS)
        sliding, heads = self._own("attention.sliding_window_pattern"), self._own("attention.head_count_kv")
        by_kind = dict(zip(sliding, heads if isinstance(heads, list) else [heads] * count, strict=True))
        proportional = {"rope_type": "proportional", "rope_theta": self._own("rope.freq_base")}
        text |= {
            "model_type": f"{MODEL_TYPE}_text",
            "vocab_size": vocab_size,
            "layer_types": ["sliding_attention" if each else "full_attention" for each in sliding],
            "num_key_value_heads": by_kind.get(True, by_kind.get(False)),
            "num_global_key_value_heads": by_kind.get(False),
            "use_bidirectional_attention": "vision",
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": self._own("rope.freq_base_swa")},
                "full_attention": proportional | {"partial_rotary_factor": _rotary_fraction(rope_divisors, text)},
            },
            **self._role_ids("bos", "eos", "pad"),
        }
        return {
            "architectures": ["DiffusionGemmaForBlockDiffusion"],
            "model_type": MODEL_TYPE,
            "canvas_length": self._values["diffusion.canvas_length"],
            "tie_word_embeddings": True,
            "text_config": text,
            **{key: self._ids[token] for key, token in _IMAGE_TOKENS.items() if token in self._ids},
        }

    def generation_config(self) -> dict[str, Any]:
        """The file names one end token. Without the other two, neither a turn nor a tool call would stop."""
        ends = dict.fromkeys([self._roles.get("eos"), *markers.ENDS])
        defaults = SamplerSettings()
        settings = {name: self._values.get(key, getattr(defaults, name)) for name, key in _SAMPLER_KEYS.items()}
        sampler = {"_cls_name": "EntropyBoundSamplerConfig", "entropy_bound": settings.pop("entropy_bound")}
        end_ids = [self._ids[token] for token in ends if token in self._ids]
        return settings | {"sampler_config": sampler, "eos_token_id": end_ids, **self._role_ids("pad")}

    @property
    def template(self) -> str | None:
        return template if isinstance(template := self._values.get("tokenizer.chat_template"), str) else None

    def side_files(self) -> dict[str, bytes]:
        roles = {f"{role}_token": token for role, token in self._roles.items()}
        files = {
            "tokenizer.json": self._tokenizer().to_str(),
            "tokenizer_config.json": json.dumps({"tokenizer_class": "TokenizersBackend", **roles}, indent=2),
            "generation_config.json": json.dumps(self.generation_config(), indent=2),
            "chat_template.jinja": self.template,
        }
        return {name: text.encode() for name, text in files.items() if text is not None}

    def _tokenizer(self) -> tokenizers.Tokenizer:
        """Gemma 4's pipeline. It adds no <bos>, whatever the file says: the template writes that."""
        merges = [tuple(merge.split(" ")) for merge in self._values["tokenizer.ggml.merges"]]
        # The converter writes a space inside a token as Ġ. No space is left in normalized text, so those never apply.
        merges = [pair for pair in merges if self._knows(*pair) or "Ġ" not in "".join(pair)]
        if bad := next((pair for pair in merges if len(pair) != 2 or not self._knows(*pair, "".join(pair))), None):
            raise ValueError(f"tokenizer.ggml.merges holds {' '.join(bad)!r:.60}, which joins no two of its tokens.")
        model = tokenizers.models.BPE(
            self._ids, merges, unk_token=self._roles.get("unk"), fuse_unk=True, byte_fallback=True
        )
        tokenizer, decoders = tokenizers.Tokenizer(model), tokenizers.decoders
        tokenizer.normalizer = tokenizers.normalizers.Replace(" ", "▁")
        tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
        added = []
        for token, kind in zip(self._tokens, self._values["tokenizer.ggml.token_type"], strict=True):
            # llama.cpp calls some markers user-defined, so that it prints them.
            is_special = kind in (TokenType.CONTROL, TokenType.UNKNOWN) or token in markers.KNOWN
            if is_special or kind == TokenType.USER_DEFINED:
                added.append(tokenizers.AddedToken(token, normalized=False, special=is_special))
        tokenizer.add_tokens(added)
        return tokenizer

    def _knows(self, *tokens: str) -> bool:
        return all(token in self._ids for token in tokens)

    def _own(self, key: str) -> Any:
        return self._values[f"{self._architecture}.{key}"]

    def _token_for(self, role: str) -> str | None:
        key = f"tokenizer.ggml.{_TOKEN_ROLES[role]}_token_id"
        if key in self._values:
            return self._tokens[require_int(key, self._values[key], 0, len(self._tokens) - 1)]
        return f"<{role}>" if self._knows(f"<{role}>") else None

    def _role_ids(self, *roles: str) -> dict[str, int]:
        return {f"{role}_token_id": self._ids[self._roles[role]] for role in roles if role in self._roles}


def _rotary_fraction(divisors: np.ndarray, text: Mapping[str, Any]) -> float:
    width, rotated = text["global_head_dim"], int((divisors == 1).sum())
    if 2 * len(divisors) != width or not (divisors[rotated:] >= _UNROTATED).all():
        raise ValueError("rope_freqs.weight must hold 1 for each rotated pair of a global head, and then 1e30.")
    fraction = rotated / len(divisors)
    # The count is read back by rounding down, which the nearest float can miss.
    return fraction if fraction * width // 2 == rotated else (rotated + 0.5) / len(divisors)
