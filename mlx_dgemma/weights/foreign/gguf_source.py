"""A GGUF model, in one file or in parts. It holds the text model only."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from ...config.model import parse_config
from ...system.device import choose_dtype
from ..checkpoint import FLOAT_TYPES, Tensor
from ..layout import check_names, check_tensor, plain_shapes
from ..location import Location
from ..source import Slab, WeightSource, read_bytes, require_scales, row_ranges
from . import gguf_blocks as blocks
from .gguf_header import read_header, unknown_block_type
from .gguf_metadata import ARCHITECTURES, Metadata

# Becomes partial_rotary_factor in the config.
ROPE_TENSOR = "rope_freqs.weight"

_EMBEDDING = "token_embd.weight"
_OUTSIDE_LAYERS = {
    "embed_tokens.weight": _EMBEDDING,
    "norm.weight": "output_norm.weight",
    "self_conditioning.pre_norm.weight": "self_cond_pre_norm.weight",
    **{f"self_conditioning.{part}_proj.weight": f"self_cond_{part}.weight" for part in ("gate", "up", "down")},
}
_IN_A_LAYER = {
    **{f"self_attn.{part}_proj.weight": f"attn_{part}.weight" for part in "qkv"},
    **{f"self_attn.{part}_norm.weight": f"attn_{part}_norm.weight" for part in "qk"},
    "self_attn.o_proj.weight": "attn_output.weight",
    **{f"mlp.{part}_proj.weight": f"ffn_{part}.weight" for part in ("gate", "up", "down")},
    **{f"experts.{part}_proj.weight": f"ffn_{part}_exps.weight" for part in ("gate_up", "down")},
    "router.proj.weight": "ffn_gate_inp.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "input_layernorm.weight": "attn_norm.weight",
    "post_attention_layernorm.weight": "post_attention_norm.weight",
    "pre_feedforward_layernorm.weight": "ffn_norm.weight",
    "pre_feedforward_layernorm_2.weight": "pre_ffw_norm_2.weight",
    **{f"post_feedforward_layernorm{end}.weight": f"post_ffw_norm{end}.weight" for end in ("", "_1", "_2")},
    "layer_scalar": "layer_output_scale.weight",
}


def gguf_name(name: str) -> str:
    """Of one of the model's tensors."""
    stack, in_layer, rest = name.partition(".layers.")
    if not in_layer:
        return _OUTSIDE_LAYERS[name.removeprefix("model.decoder.")]
    index, _, rest = rest.partition(".")
    prefix = "enc_" if stack.startswith("model.encoder") else ""
    return f"blk.{index}.{prefix}{_IN_A_LAYER[rest]}"


class GgufSource(WeightSource):
    def __init__(self, location: Location) -> None:
        self._path = location.folder / location.weights[0]
        values, stored = _read_parts(location)
        check_names(self._path, {_EMBEDDING, ROPE_TENSOR} - stored.keys(), ())
        divisors = _read_divisors(location, stored.pop(ROPE_TENSOR))
        with self._explained():
            self._metadata = Metadata(values)
            self.raw_config = self._metadata.config(stored[_EMBEDDING].shape[0], divisors)
            self.config = parse_config(self.raw_config, self._metadata.generation_config())
        shapes = plain_shapes(self.config)
        names = {gguf_name(name): name for name in shapes}
        check_names(self._path, names.keys() - stored.keys(), stored.keys() - names.keys())
        self._tensors = {names[name]: tensor for name, tensor in stored.items()}
        for name, tensor in self._tensors.items():
            check_tensor(tensor, shapes[name], [tensor.dtype])

        kinds = {name.removesuffix(".weight"): each.dtype for name, each in self._tensors.items() if each.shape[1:]}
        self.schemes = {path: scheme for path, kind in kinds.items() if (scheme := blocks.scheme_of(kind))}
        self.inexact = {path: kind for path, kind in kinds.items() if not (kind in FLOAT_TYPES or path in self.schemes)}
        weights: Counter[str] = Counter()
        for tensor in stored.values():
            weights[tensor.dtype] += math.prod(tensor.shape)
        ranked = [kind for kind, _ in weights.most_common()]
        self.description = f"GGUF ({', '.join(ranked)})"
        # ggml's scales are float16, and bfloat16 would round them eight times as coarsely.
        self.dtype = choose_dtype(FLOAT_TYPES.get(ranked[0], "float16"))

    def slabs(self, name: str) -> Iterator[Slab]:
        tensor = self._tensors[name]

        def values(rows: range) -> mx.array:
            return mx.array(blocks.decode(read_bytes(tensor, rows), tensor.dtype))

        def packed(rows: range) -> dict[str, mx.array]:
            parts = blocks.repack(read_bytes(tensor, rows), tensor.dtype)
            return {part: mx.array(array) for part, array in parts.items()}

        return (Slab(partial(values, rows), partial(packed, rows)) for rows in row_ranges(tensor))

    def side_files(self) -> dict[str, bytes]:
        with self._explained():
            return self._metadata.side_files()

    def check_scales(self) -> None:
        for tensor in self._tensors.values():
            for rows in row_ranges(tensor) if tensor.dtype in blocks.SCALE_OFFSETS else ():
                require_scales(tensor, blocks.has_finite_scales(read_bytes(tensor, rows), tensor.dtype))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        remedy = "Fetch it again, or use another build."
        try:
            yield
        except KeyError as error:
            raise ValueError(f"The metadata of {self._path} lacks {error}. {remedy}") from None
        except (ValueError, TypeError, AttributeError) as error:
            raise ValueError(f"Cannot use the metadata of {self._path}: {str(error)[:300]} {remedy}") from None


def _read_parts(location: Location) -> tuple[Mapping[str, Any], dict[str, Tensor]]:
    """The first part's metadata, and every part's tensors."""
    metadata = []
    tensors: dict[str, Tensor] = {}
    for number, name in enumerate(location.weights):
        path = location.folder / name
        with location.open(name) as (file, size):
            header = read_header(file, path, size, ARCHITECTURES)
        # llama.cpp writes a count of 0 when it merges parts.
        said = header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1
        if said != (number, len(location.weights)):
            raise ValueError(
                f"{path} is a part of a model in {said[1]!r:.20} files, but not the part that its name says. Keep all "
                "parts in one folder, under their own names, which end like -00001-of-00002.gguf."
            )
        metadata.append(header.metadata)
        for tensor in header.tensors:
            if tensors.setdefault(tensor.stored_name, tensor) is not tensor:
                raise ValueError(f"{path} holds {tensor.stored_name} a second time. Fetch the model again.")
    for kind, tensor in {tensor.dtype: tensor for tensor in tensors.values()}.items():
        if not blocks.can_decode(kind):
            raise unknown_block_type(tensor.stored_name, tensor.file, kind)
    return metadata[0], tensors


def _read_divisors(location: Location, tensor: Tensor) -> np.ndarray:
    check_tensor(tensor, tensor.shape[-1:], ["F32"])
    with location.open(tensor.file.relative_to(location.folder).as_posix()) as (file, _):
        file.seek(tensor.offset)
        return np.frombuffer(file.read(min(tensor.nbytes, 1 << 20)), np.float32)
