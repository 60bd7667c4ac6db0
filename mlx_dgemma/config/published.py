"""The shapes of google/diffusiongemma-26B-A4B-it, for working at full size without its files."""

from typing import Any

FULL_SIZE_CONFIG: dict[str, Any] = {
    "model_type": "diffusion_gemma",
    "canvas_length": 256,
    "text_config": {
        "vocab_size": 262_144,
        "hidden_size": 2816,
        "intermediate_size": 2112,
        "moe_intermediate_size": 704,
        "num_hidden_layers": 30,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_global_key_value_heads": 2,
        "head_dim": 256,
        "global_head_dim": 512,
        "num_experts": 128,
        "top_k_experts": 8,
        "sliding_window": 1024,
        "max_position_embeddings": 262_144,
    },
}

# transformers builds a vision tower whatever the config says. Where only text runs, it gets this tiny one.
PLACEHOLDER_VISION_CONFIG = {
    "model_type": "gemma4_vision",
    "num_hidden_layers": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
}
