"""Full-size sources in each published format. Every matrix repeats a few rows of Gaussian weights, really quantized."""

import ctypes
import functools
import json
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import gguf
import numpy as np

from mlx_dgemma.config.model import parse_config
from mlx_dgemma.config.published import FULL_SIZE_CONFIG
from mlx_dgemma.text import markers
from mlx_dgemma.weights.checkpoint import VISION_PREFIXES
from mlx_dgemma.weights.layout import plain_shapes
from tests import foreign

from .shapes import REAL_VISION

GGUF_TAGS = ("Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0", "BF16")
FORMATS = ("google", "fp8", "nvidia", "redhat", *GGUF_TAGS)

_ROWS, _MERGES = 64, 514_906
_TYPES = {"torch.bfloat16": "BF16", "torch.float32": "F32", "torch.uint8": "U8", "torch.float8_e4m3fn": "F8_E4M3"}


class Stored(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    pattern: bytes  # repeated to fill it


def write_source(folder: Path, form: str, layers: int, ggml: Path | None = None, hollow: bool = False) -> Path:
    """As one file. A `hollow` one is its header over a hole. K-quants that are not hollow need `ggml`'s library."""
    raw = FULL_SIZE_CONFIG | {"vision_config": REAL_VISION}
    raw["text_config"] = raw["text_config"] | {"num_hidden_layers": layers}
    folder.mkdir(parents=True, exist_ok=True)
    if form in GGUF_TAGS:
        return _write_gguf(folder / f"model-{form}.gguf", raw, form, ggml, hollow)
    (folder / "config.json").write_text(json.dumps(raw))
    shapes = plain_shapes(parse_config(raw))
    tensors = [each for name, shape in shapes.items() for each in _as_safetensors(name, shape, form)]
    write_safetensors(folder / "model.safetensors", tensors, hollow)
    return folder


def write_safetensors(path: Path, tensors: Iterable[Stored], hollow: bool) -> None:
    tensors, header, end = list(tensors), {}, 0
    for tensor in tensors:
        header[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [end, end + tensor.nbytes]}
        end += tensor.nbytes
    with path.open("wb") as file:
        encoded = json.dumps(header).encode()
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        if hollow:
            file.truncate(file.tell() + end)
        for tensor in () if hollow else tensors:
            _fill(file, tensor.nbytes, tensor.pattern)


def _fill(file: BinaryIO, count: int, pattern: bytes) -> None:
    for start in range(0, count, len(pattern)):
        file.write(pattern[: count - start])


@functools.cache
def _gaussian(width: int) -> np.ndarray:
    """Rounded to bfloat16, like the weights that every published format was made from."""
    weights = np.random.default_rng(width).normal(0, 0.02, (_ROWS, width)).astype(np.float32)
    return gguf.dequantize(gguf.quantize(weights, gguf.GGMLQuantizationType.BF16), gguf.GGMLQuantizationType.BF16)


@functools.cache
def _bfloat16(width: int) -> bytes:
    return gguf.quantize(_gaussian(width), gguf.GGMLQuantizationType.BF16).tobytes()


@functools.cache
def _compressed(shape: tuple[int, int], form: str) -> list[Stored]:
    import torch

    parts, _ = foreign.compress(_gaussian(shape[1]), "FP8_DYNAMIC" if form == "fp8" else "NVFP4")
    if form == "nvidia":
        factors = {"weight_scale_2": 1 / parts["weight_global_scale"][0], "input_scale": torch.tensor(1.0)}
        parts = {"weight": parts["weight_packed"], "weight_scale": parts["weight_scale"], **factors}
    stored = []
    for part, tensor in parts.items():
        whole = (shape[0], tensor.shape[1]) if tensor.ndim == 2 else tuple(tensor.shape)
        pattern = tensor.flatten().view(torch.uint8).numpy().tobytes()
        stored.append(Stored(part, _TYPES[str(tensor.dtype)], whole, math.prod(whole) * tensor.itemsize, pattern))
    return stored


def _as_safetensors(name: str, shape: tuple[int, ...], form: str) -> list[Stored]:
    is_quantized = foreign.is_compressed(name, shape, "FP8_DYNAMIC" if form == "fp8" else "NVFP4")
    if not is_quantized or form == "google" or (form == "nvidia" and ".experts." not in name):
        return [Stored(name, "BF16", shape, 2 * math.prod(shape), _bfloat16(shape[-1]))]
    pieces = foreign.split_experts(name, np.broadcast_to(0, shape))
    return [
        each._replace(name=f"{path}.{each.name}")
        for path, matrix in pieces.items()
        for each in _compressed(matrix.shape, form)
    ]


def _write_gguf(path: Path, raw: dict[str, Any], tag: str, ggml: Path | None, hollow: bool) -> Path:
    config, writer = parse_config(raw), gguf.GGUFWriter(path, foreign.ARCHITECTURE)
    foreign.add_config(writer, config)
    _add_vocabulary(writer, len(markers.KNOWN) if hollow else config.text.vocab_size)
    (rope,) = writer.tensors[0].values()
    fillers: list[Callable[[], bytes]] = [rope.tensor.tobytes]
    for name, shape in plain_shapes(config).items():
        if not name.startswith(VISION_PREFIXES):
            kind = foreign.block_type(name, shape, tag, len(config.text.layers))
            in_bytes = gguf.quant_shape_to_byte_shape(shape, kind)
            writer.add_tensor_info(foreign.name_in_gguf(name), in_bytes, np.uint8, math.prod(in_bytes), kind)
            fillers.append(functools.partial(_blocks, shape[-1], kind, ggml))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    (file,) = writer.fout
    for info, filler in zip(writer.tensors[0].values(), fillers, strict=True):
        file.seek(writer.ggml_pad(file.tell(), writer.data_alignment))
        if hollow and info is not rope:
            file.seek(info.nbytes, 1)
        else:
            _fill(file, info.nbytes, filler())
    file.truncate()
    writer.close()
    return path


def _add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    """At full size, it has as many tokens and merges as the real one."""
    tokens = [*markers.KNOWN, *map(str, range(size - len(markers.KNOWN)))]
    numbers = tokens[len(markers.KNOWN) :]
    merges = [f"{each[:cut]} {each[cut:]}" for each in numbers for cut in range(1, len(each)) if each[cut] != "0"]
    writer.add_tokenizer_model("gemma4")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.NORMAL] * size)
    writer.add_token_merges(merges[:_MERGES])


@functools.cache
def _blocks(width: int, kind: gguf.GGMLQuantizationType, ggml: Path | None) -> bytes:
    weights = _gaussian(width)
    if not kind.name.endswith("_K"):
        return gguf.quantize(weights, kind).tobytes()
    if ggml is None:
        raise SystemExit("Only ggml can write K-quants. Give the path of llama.cpp's libggml-base with --ggml.")
    blocks = np.empty(gguf.quant_shape_to_byte_shape(weights.shape, kind), np.uint8)
    counts = map(ctypes.c_int64, (0, *weights.shape))
    pointers = (ctypes.c_void_p(array.ctypes.data) for array in (weights, blocks))
    ctypes.CDLL(str(ggml)).ggml_quantize_chunk(int(kind), *pointers, *counts, None)
    return blocks.tobytes()
