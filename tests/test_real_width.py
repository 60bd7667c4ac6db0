"""The logits check at the real width, heads and vocabulary, where small shapes hide faults of precision.

Run it with `pytest -m slow -s tests/test_real_width.py`. One side is in memory at a time.
"""

import gc
import os
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest
import torch
from transformers import DiffusionGemmaForBlockDiffusion

import mlx_dgemma
from benchmarks.shapes import REAL_TEXT

from .checkpoints import GLOBAL, SLIDING, randomize, reference_config, write_side_files
from .oracle import TOLERANCE, as_numpy, load_decoded_weights, random_ids, reference_logits

EXPERTS = int(os.environ.get("MLX_DGEMMA_TEST_EXPERTS", "128"))  # all 128 take 14 GB
PROMPT, CANVAS = random_ids(0, 48, 262_144), random_ids(1, 32, 262_144)


def conditioning():
    """From flat rows, whose probabilities are subnormal in float16, to peaked ones."""
    spread = np.linspace(0.1, 8, len(CANVAS))[:, None]
    return (spread * np.random.default_rng(2).standard_normal((len(CANVAS), 262_144))).astype(np.float32)


def our_logits(folder, dtype):
    model, _ = mlx_dgemma.load(folder, dtype=dtype)
    logits = as_numpy(mlx_dgemma.canvas_logits(model, PROMPT, CANVAS, self_conditioning_logits=conditioning()))
    del model
    gc.collect()
    mx.clear_cache()
    return logits


def row_errors(label, ours, theirs):
    errors = np.abs(ours - theirs).max(axis=-1)
    print(f"{label:48} largest {errors.max():.2e}, median row's largest {np.median(errors):.2e}", flush=True)
    return errors


@pytest.mark.slow
def test_logits_at_the_real_width(tmp_path):
    plain, quantized = tmp_path / "plain", tmp_path / "quantized"
    config = reference_config(**REAL_TEXT | {"layer_types": [SLIDING, GLOBAL], "num_experts": EXPERTS})
    with torch.device("meta"):
        reference = DiffusionGemmaForBlockDiffusion(config)
    reference.to_empty(device="cpu").tie_weights()
    randomize(reference, embedding_std=0.06)
    reference.bfloat16().save_pretrained(plain, max_shard_size="2GB")
    write_side_files(plain)
    del reference
    gc.collect()
    mlx_dgemma.convert(plain, quantized, quantize=True)

    def load_reference(dtype):
        return DiffusionGemmaForBlockDiffusion.from_pretrained(plain, dtype=dtype, experts_implementation="eager")

    # Many CPUs take an hour over this product in bfloat16. A GPU accumulates it in float32 too.
    with mock.patch.object(torch, "matmul", lambda a, b: (a.float() @ b.float()).to(a.dtype)):
        own_rounding = reference_logits(load_reference(torch.bfloat16), PROMPT, CANVAS, conditioning())
    reference = load_reference(torch.float32)
    exact = reference_logits(reference, PROMPT, CANVAS, conditioning())
    load_decoded_weights(reference, quantized)
    decoded = reference_logits(reference, PROMPT, CANVAS, conditioning())
    del reference
    gc.collect()

    print(f"\n{EXPERTS} experts; logits up to {np.abs(exact).max():.1f}")
    yardstick = np.median(row_errors("transformers in bfloat16 against its float32", own_rounding, exact))
    row_errors("transformers on the 4-bit weights against plain", decoded, exact)
    errors = {
        (folder, dtype): row_errors(f"{folder.name}, {dtype}", our_logits(folder, dtype), expected)
        for folder, expected, dtypes in (
            (plain, exact, ("float32", "bfloat16", "float16")),
            (quantized, decoded, ("float32", "float16")),
        )
        for dtype in dtypes
    }
    for (_, dtype), error in errors.items():
        if dtype == "float32":
            assert error.max() < TOLERANCE
        else:  # by the median, since in a few rows rounding picks another expert
            assert np.median(error) < yardstick * (1.5 if dtype == "bfloat16" else 0.5)
