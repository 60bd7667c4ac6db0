"""Checkpoints in other libraries' formats, written by those libraries, with their own decoding of the weights."""

import json
import shutil

import gguf
import mlx.core as mx
import numpy as np

from mlx_dgemma import canvas_logits, load
from mlx_dgemma.config.model import read_config
from mlx_dgemma.weights.checkpoint import SIDE_FILES, VISION_PREFIXES
from mlx_dgemma.weights.layout import open_checkpoint, plain_shapes

from .checkpoints import read_matrix

# What RedHatAI's checkpoints quantize.
COMPRESSED_PARTS = {"FP8_DYNAMIC": (".experts.", ".mlp.", ".self_attn."), "NVFP4": (".experts.", ".mlp.")}
ARCHITECTURE = "diffusion-gemma"
# llama.cpp's converter marks these as user-defined.
_SHOWN_MARKERS = ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", '<|"|>')


def read_weights(folder):
    """Decoded, by the model's names."""
    checkpoint = open_checkpoint(folder)

    def read(name):
        path = name.removesuffix(".weight")
        return checkpoint.read(name).astype(mx.float32) if path == name else read_matrix(checkpoint, path)

    return {name: np.array(read(name)) for name in plain_shapes(checkpoint.config)}


def relative_errors(weights, expected):
    assert weights.keys() == expected.keys()
    return {name: np.linalg.norm(weights[name] - each) / np.linalg.norm(each) for name, each in expected.items()}


def assert_same_weights(folder, expected):
    """Within float32 rounding, element by element."""
    weights = read_weights(folder)
    assert weights.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(weights[name], array, rtol=3e-7, atol=0, err_msg=name)


def logits_of(folder, dtype="float32", **options):
    return np.array(canvas_logits(load(folder, dtype=dtype, **options)[0], [2, 40, 41], [50, 51]))


def write_plain(like, folder, weights):
    """An unquantized checkpoint of `weights`, with the other files of `like`."""
    copy_side_files(like, folder)
    mx.save_safetensors(str(folder / "model.safetensors"), {name: mx.array(each) for name, each in weights.items()})
    return folder


def copy_side_files(source, folder, **config):
    folder.mkdir()
    for name in SIDE_FILES:
        if (source / name).exists():
            shutil.copyfile(source / name, folder / name)
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | config))


def split_experts(name, weight):
    """The matrices in which both libraries store a tensor, by their paths."""
    prefix, is_experts, projection = name.removesuffix(".weight").partition(".experts.")
    if not is_experts:
        return {prefix: weight}
    parts = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}[projection]
    return {
        f"{prefix}.experts.{expert}.{part}": rows
        for expert, matrix in enumerate(weight)
        for part, rows in zip(parts, np.split(matrix, len(parts)), strict=True)
    }


def compress(matrix, preset):
    """One matrix through compressed-tensors: its tensors by their last names, and their decoding in float32."""
    import torch
    from compressed_tensors.compressors import compress_module
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import dequantize, initialize_module_for_quantization, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset, ["Linear"])
    linear = torch.nn.Linear(*reversed(matrix.shape), bias=False, dtype=torch.bfloat16).requires_grad_(False)
    linear.weight.copy_(torch.from_numpy(matrix))
    initialize_module_for_quantization(linear, scheme)
    groups, factor = linear.weight.unflatten(-1, (linear.weight_scale.shape[-1], -1)), None
    if preset == "NVFP4":
        factor = linear.weight_global_scale.copy_(generate_gparam(groups.min(), groups.max()))
        linear.input_global_scale.fill_(7)
    scales, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights, factor)
    linear.weight_scale.copy_(scales)
    compress_module(linear)
    stored = dict(linear.state_dict())
    # Its `decompress` takes these steps in bfloat16.
    codes = stored.get("weight")
    codes = unpack_fp4_from_uint8(stored["weight_packed"], *matrix.shape, torch.float32) if codes is None else codes
    decoded = dequantize(codes, stored["weight_scale"].float(), args=scheme.weights, global_scale=factor)
    return stored, decoded.numpy()


def is_compressed(name, shape, preset):
    return len(shape) > 1 and name.startswith("model.decoder.") and any(map(name.count, COMPRESSED_PARTS[preset]))


def write_compressed(source, folder, preset, weights=None):
    """As RedHatAI's checkpoints are. Returns the decoded weights."""
    import torch
    from safetensors.torch import save_file

    copy_side_files(source, folder, quantization_config={"quant_method": "compressed-tensors"})
    stored, decoded = {}, {}
    for name, weight in (weights or read_weights(source)).items():
        if is_compressed(name, weight.shape, preset):
            pieces = {path: compress(matrix, preset) for path, matrix in split_experts(name, weight).items()}
            stored |= {f"{path}.{part}": each for path, (parts, _) in pieces.items() for part, each in parts.items()}
            decoded[name] = np.concatenate([values for _, values in pieces.values()]).reshape(weight.shape)
        else:
            stored[name] = torch.from_numpy(weight).bfloat16()
            decoded[name] = stored[name].float().numpy()
    save_file(stored, folder / "model.safetensors")
    return decoded


def name_in_gguf(name):
    """By the `gguf` package's own table for Gemma 4, and what DiffusionGemma's converter adds to it."""
    path = name.removeprefix("model.decoder.").removesuffix(".weight")
    if path.startswith("self_conditioning."):
        return f"self_cond_{path.split('.')[1].removesuffix('_proj')}.weight"
    if path.startswith("model.encoder."):
        return f"blk.{path.split('.')[-2]}.enc_layer_output_scale.weight"
    for own, stored in {"router.scale": "ffn_gate_inp", "router.per_expert_scale": "ffn_down_exps"}.items():
        if path.endswith(own):
            return f"blk.{path.split('.')[1]}.{stored}.scale"
    return _GEMMA_4_NAMES.get_name(f"model.{path}") + ".weight"


_GEMMA_4_NAMES = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA4, 30)


def add_config(writer, config):
    text = config.text
    sliding, full = (next(each for each in text.layers if bool(each.window) == kind) for kind in (True, False))
    writer.add_block_count(len(text.layers))
    writer.add_context_length(text.max_position_embeddings)
    writer.add_embedding_length(text.hidden_size)
    writer.add_feed_forward_length(text.intermediate_size)
    writer.add_expert_count(text.num_experts)
    writer.add_expert_used_count(text.top_k_experts)
    writer.add_expert_feed_forward_length(text.moe_intermediate_size)
    writer.add_final_logit_softcapping(text.softcap)
    writer.add_head_count(text.num_attention_heads)
    writer.add_head_count_kv([layer.kv_heads for layer in text.layers])
    writer.add_key_length(full.head_dim)
    writer.add_key_length_swa(sliding.head_dim)
    writer.add_sliding_window(sliding.window)
    writer.add_sliding_window_pattern([bool(layer.window) for layer in text.layers])
    writer.add_layer_norm_rms_eps(text.rms_norm_eps)
    writer.add_rope_freq_base(full.rope_theta)
    writer.add_rope_freq_base_swa(sliding.rope_theta)
    writer.add_uint32("diffusion.canvas_length", config.sampler.canvas_length)
    is_rotated = np.arange(full.head_dim // 2) < full.rotated_dims // 2
    writer.add_tensor("rope_freqs.weight", np.where(is_rotated, 1, 1e30).astype(np.float32))


def add_tokenizer(writer, source):
    tokens, _, kinds = zip(*gguf.LlamaHfVocab(source).all_tokens(), strict=True)
    writer.add_tokenizer_model("gemma4")
    writer.add_token_list(tokens)
    shown = [token.decode() in _SHOWN_MARKERS for token in tokens]
    writer.add_token_types(np.where(shown, gguf.TokenType.USER_DEFINED, kinds).tolist())
    gguf.SpecialVocab(source, load_merges=True).add_to_gguf(writer, quiet=True)
    writer.add_add_bos_token(True)


def encode_blocks(weight, kind, random):
    """The package cannot write K-quants, so those are random valid blocks, whatever the weights."""
    if not kind.name.endswith("_K"):
        return gguf.quantize(weight, kind)
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (weight.size // block, block_bytes), np.uint8)
    start, sizes = {"Q3_K": (108, [1e-3]), "Q4_K": (0, [4e-4, 3e-3]), "Q5_K": (0, [2e-4, 3e-3]), "Q6_K": (208, [5e-5])}[
        kind.name
    ]
    scales = (random.uniform(0.5, 1, (len(blocks), len(sizes))) * sizes).astype(np.float16)
    blocks[:, start : start + 2 * len(sizes)] = scales.view(np.uint8)
    return blocks.reshape(*weight.shape[:-1], -1)


def block_type(name, shape, tag, layers):
    """The type that llama.cpp gives a tensor in a file with this tag."""
    if len(shape) == 1 or ".router." in name:
        return gguf.GGMLQuantizationType.F32
    kind = tag.removesuffix("_M")
    if tag.endswith("_M"):
        index = int(name.split(".")[3]) if ".layers." in name else None
        edge = layers // 8
        is_favoured = index is not None and (index < edge or index >= 7 * layers // 8 or (index - edge) % 3 == 2)
        if "embed_tokens" in name or (is_favoured and ("v_proj" in name or "down_proj" in name)):
            kind = "Q6_K"
    if kind.endswith("_K") and shape[-1] % 256:
        kind = {"Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}[kind]
    return gguf.GGMLQuantizationType[kind]


def write_gguf(source, path, tag, change=None, **options):
    """Returns the decoded weights. `change` may edit the writer, and `options` go to it."""
    config, random = read_config(source), np.random.default_rng(0)
    writer, decoded = gguf.GGUFWriter(path, ARCHITECTURE, **options), {}
    add_config(writer, config)
    add_tokenizer(writer, source)
    for name, weight in read_weights(source).items():
        if not name.startswith(VISION_PREFIXES):
            kind = block_type(name, weight.shape, tag, len(config.text.layers))
            blocks = encode_blocks(weight, kind, random)
            writer.add_tensor(name_in_gguf(name), blocks, raw_dtype=kind)
            decoded[name] = gguf.dequantize(blocks, kind)
    if change:
        change(writer)
    save_gguf(writer)
    return decoded


def save_gguf(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
