"""Run the real 4-bit layout with random weights under a memory cap, and set the measured peak beside the computed one.

All 30 layers take 15.4 GB of disk and of memory. The context starts as random keys and values, since a CPU would
take hours to prefill it; its last tokens are then prefilled, and two steps follow. Random weights give flat
probabilities, so self-conditioning is dense.
"""

import resource
import sys
import tempfile
import time
from pathlib import Path

import click
import mlx.core as mx
import numpy as np

import mlx_dgemma
from mlx_dgemma.engine.prefill import commit, run_step
from mlx_dgemma.model.memory import cache_bytes, workspace_bytes
from mlx_dgemma.sampling.canvas import Canvas, draw_noise, draw_tokens
from mlx_dgemma.sampling.step import CanvasState, DenoisingStep

from .shapes import REAL_TEXT, filler_cache, peak_resident_gb, raw_config, run_apart, write_random_checkpoint


def measure(folder: str, context: int, prefilled: int, cap_gb: float) -> None:
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (int(cap_gb * 1e9),) * 2)
    began = time.perf_counter()

    def report(phase: str) -> None:
        peaks = f"MLX's peak {mx.get_peak_memory() / 1e9:5.2f} GB, process so far {peak_resident_gb():5.2f} GB"
        print(f"{phase:8} {peaks}, after {time.perf_counter() - began:.0f} s", flush=True)
        mx.reset_peak_memory()

    engine, _ = mlx_dgemma.load(folder, dtype="float16")
    model = engine.network
    text, settings = model.config.text, model.config.sampler
    parts = (
        engine.weights.held_bytes(),
        cache_bytes(text, model.dtype, context),
        workspace_bytes(text, model.dtype, 256),
    )
    print(
        "computed {:.2f} GB: weights {:.2f}, cache {:.2f}, workspace {:.2f}".format(
            *(n / 1e9 for n in (sum(parts), *parts))
        )
    )
    report("load")
    random = np.random.default_rng(0)
    cache = filler_cache(model, context - prefilled)
    for layer in cache.layers:
        for block in layer:
            mx.eval(block)
    del layer, block
    cache = commit(model, cache, draw_tokens(random, prefilled, text.vocab_size))
    report("prefill")
    state = CanvasState(Canvas(draw_tokens(random, 256, text.vocab_size)))
    for step in (1, 2):
        _, state = run_step(model, cache, DenoisingStep(state, draw_noise(random, 256, text.vocab_size), settings))
        mx.eval(state.conditioning)
        report(f"step {step}")


@click.command(help=__doc__)
@click.option("--layers", default=30, show_default=True)
@click.option("--context", default=4096, show_default=True)
@click.option("--prefilled", default=256, show_default=True, help="How much of the context is really prefilled.")
@click.option("--cap-gb", default=19.0, show_default=True, help="The process's limit on data, on Linux.")
def main(layers: int, context: int, prefilled: int, cap_gb: float) -> None:
    with tempfile.TemporaryDirectory() as folder:
        raw = raw_config(REAL_TEXT, num_hidden_layers=layers)
        run_apart(write_random_checkpoint, Path(folder), raw, True)
        run_apart(measure, folder, context, prefilled, cap_gb)


if __name__ == "__main__":
    main()
