"""What the readers of [rows, vocab] logits share. A logit of -inf has no probability, whatever the softcap."""

from collections.abc import Iterator

import mlx.core as mx
import numpy as np

from ...system.device import fused

# A mask has a word for each group of this many tokens, and a summary has their maximum.
GROUP = 32
# The shaders hold a row's blocks and groups in registers. A larger vocabulary takes the plain graph.
MAX_VOCAB = 1 << 18


def masked(logits: mx.array, allowed: mx.array | None) -> mx.array:
    """`allowed` is [rows, ceil(vocab / 32)] 32-bit words, with a bit for each token, the lowest bit first."""
    if allowed is None:
        return logits
    _require_fit(logits, allowed)
    bits = mx.array(1 << np.arange(GROUP, dtype=np.uint32))
    return _where_set(allowed[..., None], bits, in_parts(logits, GROUP)).flatten(1)[:, : logits.shape[1]]


@fused
def _where_set(words: mx.array, bits: mx.array, logits: mx.array) -> mx.array:
    return mx.where(words.astype(mx.uint32) & bits, logits, -mx.inf)


def in_parts(logits: mx.array, size: int) -> mx.array:
    """[rows, parts, size], of which the last part is filled up with -inf."""
    if spare := -logits.shape[1] % size:
        logits = mx.pad(logits, [(0, 0), (0, spare)], constant_values=-mx.inf)
    return mx.unflatten(logits, 1, (-1, size))


def take_parts(parts: mx.array, indices: mx.array) -> mx.array:
    """Each row's own [rows, count] of its parts, side by side."""
    return mx.take_along_axis(parts, indices[..., None], axis=1).flatten(1)


def shader_inputs(logits: mx.array, allowed: mx.array | None) -> tuple[mx.array, mx.array, mx.array]:
    """`logits`, `allowed` and `words` for a shader's `read_logit`."""
    if allowed is None:
        return logits, mx.array([0]), mx.array(0)
    _require_fit(logits, allowed)
    return logits, allowed, mx.array(allowed.shape[1])


def _require_fit(logits: mx.array, allowed: mx.array) -> None:
    """The plain graph might broadcast a smaller mask, where a shader would read past its end."""
    if allowed.shape != (logits.shape[0], -(-logits.shape[1] // GROUP)):
        raise ValueError(f"A mask of shape {allowed.shape} does not fit logits of shape {logits.shape}.")


def example_logits(dtype: mx.Dtype) -> Iterator[tuple[mx.array, mx.array | None]]:
    """Logits with ties: many rows and one, with a mask and without. Two rows have overflowed or allow nothing."""
    random = np.random.default_rng(0)
    logits, allowed = random.normal(0, 4, (9, 9001)).round(1), random.integers(-(2**31), 2**31, (9, 282), np.int32)
    logits[0, 64:96], allowed[1] = np.inf, 0
    yield mx.array(logits).astype(dtype), mx.array(allowed)
    yield mx.array(logits[2:6, :2048]).astype(dtype), None
    yield mx.array(logits[2:3, :2048]).astype(dtype), mx.array(allowed[2:3, :64])
    yield mx.array(logits[2:3, :2048]).astype(dtype), None
