"""What a checkpoint takes in memory, whole or with some of its experts on disk. Computed from its headers."""

import math
from collections import defaultdict

import mlx.core as mx

from ..model.memory import cache_bytes, growth_bytes, workspace_bytes
from ..model.streaming.shapes import SPARE_POOLS, wave_size
from .checkpoint import FLOAT_TYPES, VISION_PREFIXES, Tensor, is_of_experts
from .layout import Checkpoint, held_type

# The slots are sized so that a request with this much context takes none of them. In a small model, where that
# context would outweigh the experts, at most this share of their size is set aside for it.
_USUAL_CONTEXT, _MOST_FOR_USUAL_CONTEXT = 4096, 0.03
# Slots would fill any limit, so this much is kept from them: for Python with the tokenizer, and for MLX's cache of
# buffers. A small model keeps less, in proportion to its experts.
_PROCESS_BYTES, STREAMING_BUFFER_CACHE_BYTES, _LARGE_EXPERT_BYTES = 400_000_000, 250_000_000, 12_000_000_000


class WeightSizes:
    def __init__(self, checkpoint: Checkpoint, dtype: mx.Dtype) -> None:
        self._config, self._dtype = checkpoint.config, dtype
        held = {name: _held_bytes(name, tensor, dtype) for name, tensor in checkpoint.tensors.items()}
        self.text = {name: size for name, size in held.items() if not name.startswith(VISION_PREFIXES)}
        self.text_bytes = sum(self.text.values())
        self.vision_bytes = sum(held.values()) - self.text_bytes
        self.expert_bytes = sum(size for name, size in held.items() if is_of_experts(name))
        self.stored_expert_bytes = sum(each.nbytes for name, each in checkpoint.tensors.items() if is_of_experts(name))
        self.experts = self._config.text.num_experts
        self.slot_bytes = self.expert_bytes // self.experts  # of one more slot in every layer
        self.spare_pool_bytes = (
            SPARE_POOLS * wave_size(self.experts) * _each_layout_bytes(checkpoint, held) // self.experts
        )
        scale = min(1.0, self.expert_bytes / _LARGE_EXPERT_BYTES)
        self.buffer_cache_bytes = int(scale * STREAMING_BUFFER_CACHE_BYTES)
        self._headroom = int(scale * _PROCESS_BYTES) + self.buffer_cache_bytes

    @property
    def expert_bits(self) -> float:
        """For each weight, in the files."""
        text = self._config.text
        weights = len(text.layers) * self.experts * 3 * text.hidden_size * text.moe_intermediate_size
        return 8 * self.stored_expert_bytes / weights

    @property
    def short_request_bytes(self) -> int:
        """Beside the weights, for a prompt and a reply of one canvas each."""
        return self._request_bytes(2 * self._config.sampler.canvas_length)

    def streamed_bytes(self, slots: int) -> int:
        """Of the text model with so many slots in a layer, the headroom included."""
        return self.text_bytes - self.expert_bytes + slots * self.slot_bytes + self.spare_pool_bytes + self._headroom

    @property
    def least_bytes(self) -> int:
        """With one slot in a layer. A request may also take the buffer cache's memory, which MLX frees at its limit."""
        return self.streamed_bytes(1) - self.buffer_cache_bytes

    def must_stream(self, limit: int) -> bool:
        return self._needs_experts_on_disk(self.short_request_bytes, limit)

    def may_have_to_lend(self, limit: int) -> bool:
        """Whether the largest request does not fit beside the whole weights, and experts on disk would make room."""
        largest = self.vision_bytes + self._request_bytes(self._config.text.max_position_embeddings)
        return self._needs_experts_on_disk(largest, limit)

    def usual_slots(self, limit: int) -> int:
        """As many as fit beside the usual context. At least one, even if that does not fit."""
        text = self._config.text
        context = min(_USUAL_CONTEXT, text.max_position_embeddings)
        request = self._request_bytes(context) + growth_bytes(text, self._dtype, context)
        at_most = self.short_request_bytes + int(_MOST_FOR_USUAL_CONTEXT * self.expert_bytes)
        return max(1, self._slots_within(limit - min(request, at_most)))

    def most_slots(self, limit: int) -> int:
        """As many as fit beside a short request."""
        return self._slots_within(limit - self.short_request_bytes)

    def _needs_experts_on_disk(self, request_bytes: int, limit: int) -> bool:
        """A model so small that streaming saves nothing stays resident."""
        return self.text_bytes + request_bytes > limit and self.streamed_bytes(1) < self.text_bytes

    def _slots_within(self, size: int) -> int:
        return min(self.experts - 1, (size - self.streamed_bytes(0)) // self.slot_bytes)

    def _request_bytes(self, tokens: int) -> int:
        text, width = self._config.text, self._config.sampler.canvas_length
        return workspace_bytes(text, self._dtype, width) + cache_bytes(text, self._dtype, tokens)


def _held_bytes(name: str, tensor: Tensor, dtype: mx.Dtype) -> int:
    return math.prod(tensor.shape) * held_type(name, dtype).size if tensor.dtype in FLOAT_TYPES else tensor.nbytes


def _each_layout_bytes(checkpoint: Checkpoint, held: dict[str, int]) -> int:
    """Of one layer's experts for each way in which layers are quantized."""
    layers = defaultdict[str, list[str]](list)
    for name in sorted(filter(is_of_experts, held)):
        layers[name.partition(".experts.")[0]].append(name)
    layouts = {tuple(checkpoint.tensors[name].shape for name in names): names for names in layers.values()}
    return sum(held[name] for names in layouts.values() for name in names)
