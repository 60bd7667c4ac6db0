"""The computed memory of a training step."""

import pytest

from benchmarks.shapes import SCALE_TEXT, raw_config, write_random_checkpoint
from benchmarks.training_memory import TARGET_BYTES, measure, real_footprint
from mlx_dgemma.training.recipe import Recipe


def test_lora_on_the_real_4_bit_shapes_needs_checkpointing_to_fit():
    assert (
        real_footprint(1024, Recipe()).total < TARGET_BYTES < real_footprint(1024, Recipe(grad_checkpoint=False)).total
    )


@pytest.mark.slow
def test_checkpointing_lowers_the_peak_and_the_formula_covers_both(tmp_path, monkeypatch):
    monkeypatch.setenv("MLX_DGEMMA_CPU_SHORTCUT", "0")
    raw = raw_config(SCALE_TEXT, hidden_size=64, intermediate_size=64, num_experts=8, top_k_experts=2, vocab_size=2048)
    write_random_checkpoint(tmp_path, raw, quantized=True)
    peaks = []
    for grad_checkpoint in (True, False):
        parts, peak = measure(tmp_path, 16, Recipe(grad_checkpoint=grad_checkpoint))
        assert peak < parts.total
        peaks.append(peak)
    assert peaks[0] < peaks[1] / 2
