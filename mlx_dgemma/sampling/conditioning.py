"""The self-conditioning signal: each row's expected embedding under the step's probabilities."""

from itertools import pairwise

import mlx.core as mx
import numpy as np

from ..model.kernels.logits import masked
from ..model.mixing import mix_slabs, slab_count
from ..model.products import matmul
from ..model.transformer import PROBABILITY_SCALE, Network
from ..system.device import dtype_name
from .vocabulary import Distribution, SamplerOutput, probabilities

# Rows are grouped by how many candidates they need, so that a sure row does not pay for an unsure one.
_GROUP_WIDTHS = (64, 8)
# The dense rows are a multiple of this, since MLX traces and allocates anew for each shape. Metal's tile has 32.
_DENSE_ROWS = 8


def condition(network: Network, output: SamplerOutput, needed: np.ndarray) -> mx.array:
    """[rows, hidden]. A row whose candidates miss too much probability is dense: it multiplies the whole table."""
    rows, count = output.candidates.shape
    widths = [count, *(width for width in _GROUP_WIDTHS if width < count)]
    starts = [int(np.count_nonzero(needed > width)) for width in widths]
    dense = starts[0] + -starts[0] % _DENSE_ROWS  # the next neediest rows fill it up
    if dense >= rows:
        return _mix_all(network, output.distribution)

    order = np.argsort(-needed.astype(np.int64), kind="stable")
    parts = [_mix_all(network, output.distribution.of_rows(mx.array(order[:dense])))] if dense else []
    sparse = mx.array(order[dense:])
    tokens, weights = (
        output.candidates[sparse],
        (output.probabilities[sparse] * PROBABILITY_SCALE).astype(network.dtype),
    )
    for width, (start, stop) in zip(widths, pairwise(max(0, each - dense) for each in (*starts, rows)), strict=True):
        if start < stop:
            embeddings = network.decoder.embed_tokens(tokens[start:stop, :width]).astype(network.dtype)
            parts.append(network.unscale(matmul(weights[start:stop, None, :width], embeddings)[:, 0]))
    return mx.concatenate(parts)[mx.array(np.argsort(order))]


def condition_on_logits(network: Network, logits: mx.array) -> mx.array:
    """The reference's formula, over the whole vocabulary."""
    return network.soft_embed(mx.softmax(logits.astype(mx.float32), axis=-1) * PROBABILITY_SCALE)


def _mix_all(network: Network, distribution: Distribution) -> mx.array:
    logits, allowed, peak, total, temperature, softcap, weights = distribution
    if weights is not None:
        return network.soft_embed(weights * (PROBABILITY_SCALE / total))
    table, product = network.decoder.embed_tokens, network.variants.conditioning_product
    slabs = slab_count(table, product)
    by_slab = mx.unflatten(masked(logits, allowed), 1, (slabs, -1)).swapaxes(0, 1)
    scaled = probabilities(by_slab, peak, total / PROBABILITY_SCALE, temperature, softcap, dtype_name(network.dtype))
    return network.soft_embed(scaled[0]) if slabs == 1 else network.unscale(mix_slabs(table, scaled, product))
