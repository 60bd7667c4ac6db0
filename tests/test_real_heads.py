"""The real model's heads, in each 16-bit type, on this machine's device. On a Mac they select MLX's real kernels."""

import mlx.core as mx
import numpy as np
import pytest
import torch

import mlx_dgemma
from mlx_dgemma.model.cache import Cache
from mlx_dgemma.model.segments import CanvasSegment, CausalSegment
from mlx_dgemma.model.transformer import softcapped

from .checkpoints import GLOBAL, SLIDING
from .lazy_passes import extend
from .metal import HAS_METAL
from .oracle import as_numpy, random_ids, reference_logits

REAL_HEADS = {
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_global_key_value_heads": 2,
    "head_dim": 256,
    "global_head_dim": 512,
    "layer_types": [SLIDING, GLOBAL],
}
# Metal has a kernel for one token's heads of 512 only from 1,024 keys on. A CPU has no such path to reach.
PROMPT, CANVAS, TOKENS = random_ids(0, 1040 if HAS_METAL else 40), random_ids(1, 16), 5


@pytest.mark.parametrize(("dtype", "bound"), [("float16", 0.01), ("bfloat16", 0.1)])
def test_tokens_and_a_canvas_give_the_references_logits(build_pair, caplog, dtype, bound):
    """By the median row's error, relative to the logits: in a few rows, rounding picks another expert."""
    folder, reference, *_ = build_pair(**REAL_HEADS)
    with torch.no_grad():
        hidden = reference.model.encoder(input_ids=torch.tensor([PROMPT])).last_hidden_state[0, -TOKENS:]
        expected = (
            (torch.tanh(reference.lm_head(hidden) / 30) * 30).numpy(),
            reference_logits(reference, PROMPT, CANVAS),
        )

    network = mlx_dgemma.load(folder, dtype=dtype)[0].network
    cache, rows = extend(network, Cache.empty(network.config.text), mx.array(PROMPT[:-TOKENS])), []
    for token in PROMPT[-TOKENS:]:
        passed = network.forward(network.embed(mx.array([token])), [CausalSegment(cache, 1)], eager=True)
        cache = passed.extended(0)
        rows.append(passed.hidden)
    canvas = network.forward(network.embed_canvas(mx.array(CANVAS), None), [CanvasSegment(cache, 16)], eager=True)

    for ours, theirs in zip((mx.concatenate(rows), canvas.hidden), expected, strict=True):
        error = as_numpy(softcapped(network.head(ours), 30.0)) - theirs
        assert np.median(np.linalg.norm(error, axis=-1) / np.linalg.norm(theirs, axis=-1)) < bound
    assert "kernel is off" not in caplog.text
