"""The self-conditioning signal: each row's expected embedding under the step's probabilities."""

import mlx.core as mx
import numpy as np

from ..device import fused
from ..model.products import matmul
from ..model.transformer import PROBABILITY_SCALE, Model
from .vocabulary import Reading

# Rows are grouped by how many candidates they need, so that a sure row does not pay for an unsure one.
_GROUP_WIDTHS = (8, 64)


def condition(model: Model, reading: Reading, needed: np.ndarray) -> mx.array:
    """[rows, hidden]. A row whose candidates miss too much probability is multiplied by the whole table."""
    count = reading.candidates.shape[1]
    widths = [*(width for width in _GROUP_WIDTHS if width < count), count]
    groups = np.searchsorted(widths, needed)
    parts = []
    for group in np.unique(groups):
        members = np.flatnonzero(groups == group)
        rows = slice(None) if len(members) == len(needed) else mx.array(members)
        if group == len(widths):
            scaled = _scale(reading.weights[rows], PROBABILITY_SCALE / reading.total[rows], model.dtype == mx.bfloat16)
            parts.append(model.soft_embed(scaled))
        else:
            width = widths[group]
            parts.append(_mix(model, reading.candidates[rows, :width], reading.probabilities[rows, :width]))
    return mx.concatenate(parts)[mx.array(np.argsort(np.argsort(groups, kind="stable")))]


def condition_on_logits(model: Model, logits: mx.array) -> mx.array:
    """The reference's formula, over the whole vocabulary."""
    return model.soft_embed(mx.softmax(logits.astype(mx.float32), axis=-1) * PROBABILITY_SCALE)


@fused
def _scale(weights: mx.array, factor: mx.array, to_bfloat16: bool) -> mx.array:
    return (weights * factor).astype(mx.bfloat16 if to_bfloat16 else weights.dtype)


def _mix(model: Model, tokens: mx.array, probabilities: mx.array) -> mx.array:
    embeddings = model.decoder.embed_tokens(tokens).astype(model.dtype)
    mixed = matmul((probabilities * PROBABILITY_SCALE).astype(model.dtype)[:, None], embeddings)[:, 0]
    return model.unscale(mixed)
