"""Attention of a pass's rows over a cache and each other."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate, groupby
from operator import itemgetter
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ..config.model import LayerConfig, TextConfig
from ..config.tuning import Variants
from ..system.device import fused
from .cache import Block, continued
from .kernels.heads import Heads, split_heads
from .products import matmul, project, project_jointly, sum_last_axis
from .segments import CausalSegment, Layout, Segment

# So many values add up within float16: they are normed without a scale, so none passes sqrt(head_dim).
_SUMMABLE_VALUES = 2048


class Attention(nn.Module):
    def __init__(self, config: TextConfig, index: int) -> None:
        super().__init__()
        self.heads = config.num_attention_heads
        self.layer: LayerConfig = config.layers[index]
        self.eps = config.rms_norm_eps
        head_dim = self.layer.head_dim
        query_size, key_size = config.num_attention_heads * head_dim, self.layer.kv_heads * head_dim
        self.q_proj = nn.Linear(config.hidden_size, query_size, bias=False)
        self.k_proj = nn.Linear(config.hidden_size, key_size, bias=False)
        if self.layer.window is not None:
            self.v_proj = nn.Linear(config.hidden_size, key_size, bias=False)
        self.o_proj = nn.Linear(query_size, config.hidden_size, bias=False)
        self.q_norm = nn.RMSNorm(head_dim, self.eps)
        self.k_norm = nn.RMSNorm(head_dim, self.eps)
        self._periods = rope_periods(self.layer)

    @property
    def joinable(self) -> tuple[str, ...]:
        """A global layer's values are its keys, before their norm's weight and their rotation."""
        return ("q_proj", "k_proj", "v_proj") if "v_proj" in self else ("q_proj", "k_proj")

    def split(self, x: mx.array, positions: mx.array, layout: Layout) -> list[list[mx.array]]:
        """From [rows, hidden] to each segment's queries, keys and values, which are [stack, heads, width, dim]."""
        projected = project_jointly(self, x, layout.is_causal).reshape(x.shape[0], -1, self.layer.head_dim)
        heads = Heads(self.heads, self.layer.kv_heads, self.q_norm.weight, self.k_norm.weight, self._periods, self.eps)
        by_segment: list[list[mx.array]] = []
        start = 0
        for width, alike in groupby(layout.shapes, key=itemgetter(1)):  # neighbours of one width share a kernel
            *ends, count = accumulate(stack for stack, _ in alike)
            rows = slice(start, start + count * width)
            together = split_heads(layout.variants.heads_kernel, projected[rows], positions[rows], width, heads)
            by_segment += map(list, zip(*(mx.split(each, ends) for each in together), strict=True))
            start = rows.stop
        return by_segment

    def attend(
        self, index: int, by_segment: Sequence[Sequence[mx.array]], segments: Sequence[Segment], variants: Variants
    ) -> tuple[list[mx.array], list[Block]]:
        """Each segment's result, in the shape of its queries, and its own keys and values. `index` is the layer's."""
        layer, attended, blocks = self.layer, [], []
        visible: dict[Segment, list[Block]] = {}
        for segment, (queries, keys, values) in zip(segments, by_segment, strict=True):
            own = segment.own_block(index, Block(keys, values))
            if segment.after is None:
                visible[segment] = seen = segment.cache.followed_by(layer, index, own)
            else:
                visible[segment] = seen = continued(layer, visible[segment.after], own)
            if segment.width == 1 and layer.window:  # the commonest case, in which there is nothing to choose
                keys, values = seen[0]
                attended.append(mx.fast.scaled_dot_product_attention(queries, keys, values, scale=1.0))
            else:
                attended.append(self._attend(segment, queries, seen, variants))
            blocks.append(own)
        return attended, blocks

    def merge(self, attended: Sequence[mx.array], layout: Layout) -> mx.array:
        """From the results of `attend` to [rows, hidden]."""
        by_row = (each.swapaxes(1, 2) if each.shape[2] > 1 else each for each in attended)
        rows = [each.reshape(-1, self.heads * self.layer.head_dim) for each in by_row]
        return project(self.o_proj, mx.concatenate(rows), layout.is_causal)

    def _attend(self, segment: Segment, queries: mx.array, blocks: list[Block], variants: Variants) -> mx.array:
        """The last of `blocks` ends with the segment's own keys."""
        window = self.layer.window
        masked = segment if isinstance(segment, CausalSegment) and segment.width > 1 else None
        if len(blocks) == 1:
            # A sliding layer gives just what a canvas or a single token may see, so those need no mask.
            masking = _masking(masked, blocks[0].tokens, window) if masked else {}
            attend = partial(mx.fast.scaled_dot_product_attention, queries, *blocks[0], scale=1.0, **masking)
            if segment.width == 1 or (variants.attention_kernel and queries.dtype != mx.float32):
                with suppress(ValueError):  # MLX has no kernel for this shape on this chip
                    return attend(force_fused=True)
            if window or not segment.cache.length:
                return attend()
        blocks = _in_pieces(blocks, variants.attention_block // segment.width, segment.keys)
        mask = _causal_mask(masked, blocks[-1].tokens, None) if masked else None
        return attend_in_blocks(queries, blocks, mask)


def _masking(segment: CausalSegment, keys: int, window: int | None) -> dict[str, Any]:
    if segment.images:
        return {"mask": _causal_mask(segment, keys, window)}
    return {"mask": "causal", "window_size": window if window and keys > window else -1}


def _in_pieces(blocks: Sequence[Block], size: int, own: int) -> list[Block]:
    """Views of about `size` keys at most, of which the last has all of the segment's `own`."""
    *earlier, last = blocks
    if last.tokens > (size := max(size, own)):
        earlier, last = [*earlier, last.view(0, -size)], last.view(-size, None)
    return [*(piece for block in earlier for piece in block.split(size)), last]


def rope_periods(layer: LayerConfig) -> mx.array:
    """Positions per radian. Made by numpy, since a lazy table could not be used from another thread."""
    pairs = np.arange(0, layer.head_dim, 2)
    periods = layer.rope_factor * float(layer.rope_theta) ** (pairs / layer.head_dim)
    return mx.array(np.where(pairs < layer.rotated_dims, periods, np.inf), mx.float32)


def _causal_mask(segment: CausalSegment, keys: int, window: int | None) -> mx.array:
    """[width, keys], where the last keys are the segment's own."""
    query = mx.arange(segment.width)[:, None]
    key = mx.arange(segment.width - keys, segment.width)[None]
    mask = key <= query
    if window is not None:
        mask = mask & (key > query - window)
    for start, stop in segment.images:
        mask = mask | ((start <= query) & (query < stop) & (start <= key) & (key < stop))
    return mask


def attend_in_blocks(queries: mx.array, blocks: Sequence[Block], last_mask: mx.array | None) -> mx.array:
    """Softmax attention, one block of keys at a time: no key is copied, and the scores never outgrow a block."""
    stack, _, width, head_dim = queries.shape
    *earlier, last = blocks
    # Heads that share keys become more rows of one product.
    grouped = queries.reshape(stack, last.keys.shape[1], -1, head_dim)
    scores = matmul(grouped, last.keys.swapaxes(2, 3))
    if last_mask is not None:
        scores = mx.where(last_mask, scores.reshape(-1, width, last.tokens), -mx.inf).reshape(scores.shape)
    if not earlier:
        return matmul(mx.softmax(scores, axis=-1, precise=True), last.values).reshape(queries.shape)
    gain = mx.array(min(1.0, _SUMMABLE_VALUES / max(block.tokens for block in blocks)))
    peak, mass, total = _weigh_values(scores, last.values, gain)
    for block in earlier:
        # Until both sums have taken a block's weights, MLX holds them; unless it waits, it holds every block's.
        (waiting,) = mx.depends([grouped], [mx.stop_gradient(mass), mx.stop_gradient(total)])
        scores = matmul(waiting, block.keys.swapaxes(2, 3))
        peak, mass, total = _merge(peak, mass, total, *_weigh_values(scores, block.values, gain))
    return (total / mass).astype(queries.dtype).reshape(queries.shape)


def _weigh_values(scores: mx.array, values: mx.array, gain: mx.array) -> tuple[mx.array, mx.array, mx.array]:
    peak = mx.stop_gradient(scores.max(axis=-1, keepdims=True))
    weights = _weights(scores, peak, gain)
    return peak, sum_last_axis(weights)[..., None], matmul(weights, values)


@fused
def _weights(scores: mx.array, peak: mx.array, gain: mx.array) -> mx.array:
    return (mx.exp(scores.astype(mx.float32) - peak.astype(mx.float32)) * gain).astype(scores.dtype)


@fused
def _rescaled_sum(a: mx.array, a_peak: mx.array, b: mx.array, b_peak: mx.array, peak: mx.array) -> mx.array:
    def rescaled(x: mx.array, own_peak: mx.array) -> mx.array:
        return x * mx.exp(own_peak.astype(mx.float32) - peak.astype(mx.float32))

    return rescaled(a, a_peak) + rescaled(b, b_peak)


def _merge(
    peak: mx.array, mass: mx.array, total: mx.array, new_peak: mx.array, new_mass: mx.array, new_total: mx.array
) -> tuple[mx.array, mx.array, mx.array]:
    highest = mx.maximum(peak, new_peak)
    mass = _rescaled_sum(mass, peak, new_mass, new_peak, highest)
    return highest, mass, _rescaled_sum(total, peak, new_total, new_peak, highest)
