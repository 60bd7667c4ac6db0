"""Small random checkpoints, built and saved by `transformers`, with a tokenizer and a template of our own."""

import json
import string
from pathlib import Path

import pytest
import tokenizers

from mlx_dgemma.text import markers

SHARED = Path(__file__).parents[2] / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the real checkpoints' files are not beside the checkout")

MARKERS = ["<pad>", "<eos>", "<bos>", "<unk>"]
MARKERS += [name for name in markers.KNOWN if name not in MARKERS]
ID = {name: token for token, name in enumerate(MARKERS)}
END_TOKENS = [ID[name] for name in markers.ENDS]
TEMPLATE = (Path(__file__).parent / "template.jinja").read_text()

SLIDING, GLOBAL = "sliding_attention", "full_attention"
PLAIN = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 64,
    "moe_intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_global_key_value_heads": 1,
    "head_dim": 16,
    "global_head_dim": 32,
    "num_experts": 8,
    "top_k_experts": 2,
    "sliding_window": 24,
    "layer_types": [SLIDING, SLIDING, GLOBAL],
    "max_position_embeddings": 4096,
    "use_bidirectional_attention": "vision",
}
SHAPES = {
    "plain": {},
    # Nothing divides by a quantization group, and the window is narrower than the canvas.
    "odd": {
        "vocab_size": 401,
        "hidden_size": 54,
        "intermediate_size": 37,
        "moe_intermediate_size": 19,
        "num_attention_heads": 3,
        "num_key_value_heads": 3,
        "head_dim": 10,
        "global_head_dim": 22,
        "num_experts": 5,
        "top_k_experts": 3,
        "sliding_window": 7,
        "layer_types": [SLIDING, GLOBAL, SLIDING, GLOBAL],
    },
    # A vocabulary large enough for self-conditioning to choose candidates, and every expert in use.
    "wide": {
        "vocab_size": 4096,
        "num_key_value_heads": 1,
        "num_global_key_value_heads": 2,
        "num_experts": 4,
        "top_k_experts": 4,
        "sliding_window": 17,
        "layer_types": [SLIDING, GLOBAL],
    },
}
VISION = {
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 12,
    "patch_size": 4,
    "position_embedding_size": 256,
    "standardize": True,
}
SOFT_TOKENS = 70


def write_tokenizer(folder):
    """Byte-fallback BPE with the real tokenizer's pipeline."""
    merges = [("t", "h"), ("th", "e"), ("▁", "the"), ("i", "n"), ("e", "r"), ("o", "u"), ("▁", "▁")]
    pieces = [*MARKERS, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "\n", *string.printable[:94]]
    pieces += ["".join(pair) for pair in merges]
    model = tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, merges, byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    decoders = tokenizers.decoders
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens(MARKERS)
    tokenizer.save(str(folder / "tokenizer.json"))
    names = {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "pad", "unk")}
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "TokenizersBackend", **names}))
    (folder / "chat_template.jinja").write_text(TEMPLATE)


def reference_config(canvas_length=16, vision=VISION, **text):
    from transformers import DiffusionGemmaConfig

    text = PLAIN | text
    return DiffusionGemmaConfig(
        text_config=text | {"num_hidden_layers": len(text["layer_types"]), "layer_types": list(text["layer_types"])},
        vision_config={"model_type": "gemma4_vision", **vision},
        canvas_length=canvas_length,
        boi_token_id=ID["<|image>"],
        eoi_token_id=ID["<image|>"],
        image_token_id=ID[markers.IMAGE],
    )


def randomize(model, seed=0, embedding_std=0.15, update_scale=1.0):
    """Norms, router scales and both sets of layer scalars far from 1, so that none can be dropped unnoticed."""
    import torch

    generator = torch.Generator().manual_seed(seed)
    stored = {tensor.data_ptr(): (name, tensor) for name, tensor in model.state_dict().items()}  # tied ones once
    for name, tensor in stored.values():
        if name.endswith(("embed_tokens.weight", "lm_head.weight")):
            tensor.normal_(0, embedding_std, generator=generator)
        elif name.endswith(("q_norm.weight", "k_norm.weight")):
            # Attention is not divided by sqrt(head_dim); trained norms do that.
            tensor.uniform_(0.7, 1.7, generator=generator).mul_(tensor.numel() ** -0.25)
        elif tensor.ndim == 1:
            tensor.uniform_(0.4, 1.6, generator=generator)
            if name.endswith(("post_attention_layernorm.weight", "post_feedforward_layernorm.weight")):
                tensor.mul_(update_scale)
        else:
            tensor.normal_(0, (4 if "router" in name else 1) * tensor.shape[-1] ** -0.5, generator=generator)


def build_checkpoint(folder, shape="plain", *, seed=0, embedding_std=0.15, update_scale=1.0, **overrides):
    """Save a checkpoint in `folder`, and return the reference model.

    A larger `embedding_std` makes it surer. With a small `update_scale` it repeats its input, so canvases settle.
    """
    from transformers import DiffusionGemmaForBlockDiffusion

    model = DiffusionGemmaForBlockDiffusion(reference_config(**SHAPES[shape] | overrides)).eval()
    model.set_experts_implementation("eager")  # the grouped one refuses odd widths
    randomize(model, seed, embedding_std, update_scale)
    model.save_pretrained(folder, max_shard_size="1MB")
    write_side_files(Path(folder))
    return model


def write_side_files(folder):
    write_tokenizer(folder)
    generation = {
        "max_denoising_steps": 4,
        "sampler_config": {"_cls_name": "EntropyBoundSamplerConfig", "entropy_bound": 0.2},
        "t_max": 0.9,
        "t_min": 0.3,
        "stability_threshold": 1,
        "confidence_threshold": 0.01,
        "eos_token_id": END_TOKENS,
        "pad_token_id": 0,
        "max_new_tokens": 256,
    }
    (folder / "generation_config.json").write_text(json.dumps(generation))
    processor = {"max_soft_tokens": SOFT_TOKENS, "patch_size": VISION["patch_size"], "pooling_kernel_size": 3}
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": processor}))


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def read_matrix(checkpoint, path):
    """A module's weight in float32, decoded if it is quantized."""
    import mlx.core as mx

    from mlx_dgemma.weights.codes import decode

    if (scheme := checkpoint.schemes.get(path)) is None:
        return checkpoint.read(f"{path}.weight").astype(mx.float32)
    return decode({part: checkpoint.read(f"{path}.{part}") for part in scheme.parts}, scheme)


def rewrite_tensors(folder, change):
    """Let `change` edit the dict of all tensors, and save them as one file."""
    import mlx.core as mx

    shards = list(folder.glob("*.safetensors"))
    tensors = {name: array for shard in shards for name, array in mx.load(str(shard)).items()}
    mx.eval(tensors)
    change(tensors)
    for path in [*shards, *folder.glob("*.index.json")]:
        path.unlink()
    mx.save_safetensors(str(folder / "model.safetensors"), tensors)
