"""The memory of a LoRA step on the 4-bit model: computed for the real shapes, and checked on a scale model.

    python -m benchmarks.training_memory

The check runs the operations that Metal runs, without the CPU shortcut, in bfloat16. It takes minutes on a CPU.
"""

import os
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import click

import mlx_dgemma  # noqa: F401 (before MLX, for OpenBLAS)

# isort: split
import mlx.core as mx
import numpy as np

from mlx_dgemma.model.memory import array_bytes
from mlx_dgemma.training import loss, memory
from mlx_dgemma.training.base import open_base
from mlx_dgemma.training.batches import draw_training, make_batch
from mlx_dgemma.training.data import Example
from mlx_dgemma.training.gradients import in_one_graph, layer_by_layer, trainable
from mlx_dgemma.training.optimizer import Optimizer
from mlx_dgemma.training.recipe import Recipe

from .shapes import REAL_TEXT, SCALE_TEXT, lazy_model, raw_config, write_random_checkpoint

CANVAS = 256
TARGET_BYTES = 22e9
# One layer of each kind sets the peak, and the CPU's 16-bit products are slow.
SHALLOW = {"num_hidden_layers": 2, "vocab_size": 8192}


def real_footprint(prompt: int, recipe: Recipe) -> memory.Footprint:
    model = lazy_model(raw_config(REAL_TEXT), mx.bfloat16)
    projections = [
        module for path, module in model.named_modules() if path.endswith("proj") and module.weight.ndim == 2
    ]
    trained = recipe.lora_rank * sum(
        each.weight.shape[0] + each.weight.shape[1] * 32 // each.bits for each in projections
    )
    return memory.footprint(
        model.config, mx.bfloat16, recipe, prompt + CANVAS, array_bytes(model.parameters()), trained
    )


def measure(folder: Path, prompt: int, recipe: Recipe, canvas: int = CANVAS) -> tuple[memory.Footprint, int]:
    """The computed footprint, and MLX's peak over one step with self-conditioning."""
    before = mx.get_active_memory()
    base = open_base(str(folder), None, "bfloat16", recipe)
    model = base.build()
    optimizer = Optimizer(recipe, trainable(model), base.config.text.hidden_size)
    tokens = np.random.default_rng(0).integers(0, base.config.text.vocab_size, prompt + canvas, dtype=np.int32)
    places = range(recipe.batch_size)
    batch = make_batch(draw_training([Example(tokens, prompt)], base.config, 0, place) for place in places)
    # A chunk of logits gets as many rows as it has with the real vocabulary.
    chunk = loss.CHUNK_LOGITS // REAL_TEXT["vocab_size"] * base.config.text.vocab_size
    with mock.patch.object(loss, "CHUNK_LOGITS", chunk), mock.patch.object(memory, "CHUNK_LOGITS", chunk):
        mx.eval(model.parameters(), optimizer.state)
        mx.reset_peak_memory()
        _, gradients = (layer_by_layer if recipe.grad_checkpoint else in_one_graph)(model, batch)
        optimizer.step(trainable(model), gradients, 0)
        return memory.footprint_of(base, prompt + canvas), mx.get_peak_memory() - before


@click.command()
@click.option("--prompt", "prompts", multiple=True, default=[256, 1024], show_default=True, help="On the scale model.")
@click.option("--no-grad-checkpoint", is_flag=True, help="Measure the scale model's step in one graph.")
def main(prompts: tuple[int, ...], no_grad_checkpoint: bool) -> None:
    print("Real shapes, computed, in GB\n| Prompt | Batch | Weights | Optimizer | Kept | Temporaries | Total |")
    for prompt, batch_size in ((256, 1), (1024, 1), (1024, 2), (2048, 1), (3840, 1)):
        parts = real_footprint(prompt, Recipe(batch_size=batch_size))
        print(f"| {prompt} | {batch_size} |", *(f"{size / 1e9:.1f} |" for size in (*parts, parts.total)), flush=True)
    print("The target of 22 GB is", "met" if real_footprint(1024, Recipe()).total <= TARGET_BYTES else "MISSED")

    os.environ.setdefault("MLX_DGEMMA_CPU_SHORTCUT", "0")
    print("Scale model, in MB beyond its weights\n| Prompt | Computed | Measured |")
    with tempfile.TemporaryDirectory() as folder:
        write_random_checkpoint(Path(folder), raw_config(SCALE_TEXT, **SHALLOW), quantized=True)
        for prompt in prompts:
            parts, peak = measure(Path(folder), prompt, replace(Recipe(), grad_checkpoint=not no_grad_checkpoint))
            sizes = (parts.total - parts.weights, peak - parts.weights)
            print(f"| {prompt} |", *(f"{size / 1e6:.0f} |" for size in sizes), flush=True)


if __name__ == "__main__":
    main()
