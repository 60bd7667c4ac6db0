"""Run the real 4-bit layout with random weights, and measure its peak memory.

All 30 layers take 15.4 GB of disk. Random weights give flat probabilities, so self-conditioning is dense.
"""

import json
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


def measure_replies(folder: Path, dtype: str, memory_gb: float | None, tokens: int, steps: int) -> None:
    began = time.perf_counter()

    def report(phase: str) -> None:
        peaks = f"MLX's peak {mx.get_peak_memory() / 1e9:.2f} GB, the process's {peak_resident_gb():.2f} GB"
        read = f"{counts.bytes / 1e9:.2f} GB read, {counts.hits} hits, {counts.misses} misses"
        print(f"{phase}\n  so far: {peaks}; {read}; {time.perf_counter() - began:.0f} s", flush=True)

    model, tokenizer = mlx_dgemma.load(folder, dtype=dtype, memory_gb=memory_gb)
    counts = model.weights.read_counts
    report(f"Loaded under {model.weights.memory_limit() / 1e9:g} GB, with {model.weights.resident_share:.1%} resident")
    prompt = draw_tokens(np.random.default_rng(0), 8, model.config.text.vocab_size).tolist()
    causal = {"decoding": "causal", "temperature": 0, "speculate": False}
    report(f"generate: {mlx_dgemma.generate(model, tokenizer, prompt, max_tokens=tokens, **causal)!r}")
    if not steps:
        return
    sampler = mlx_dgemma.SamplerConfig(max_denoising_steps=steps)
    options = {"max_tokens": 256, "seed": 0, "sampler": sampler, "retry_empty": False, "drafts": True}
    for response in mlx_dgemma.stream_generate(model, tokenizer, prompt, **options):
        if draft := response.draft:
            report(f"Step {draft.step}: {draft.tokens[:8]}..., mean entropy {np.mean(draft.entropy):.4f}")


def write_numbering_tokenizer(folder: Path, size: int) -> None:
    """Each token is its own number, so that a reply of random weights can be read, and compared."""
    model = {"type": "BPE", "vocab": {f"{token},": token for token in range(size)}, "merges": []}
    (folder / "tokenizer.json").write_text(json.dumps({"version": "1.0", "model": model, "decoder": {"type": "Fuse"}}))


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.option("--layers", default=30, show_default=True)
@click.option("--context", default=4096, show_default=True)
@click.option("--prefilled", default=256, show_default=True, help="How much of the context is really prefilled.")
@click.option("--cap-gb", default=19.0, show_default=True, help="The process's limit on data, on Linux.")
def formula(layers: int, context: int, prefilled: int, cap_gb: float) -> None:
    """Set the measured peak beside the computed one.

    The context starts as random keys and values, since a CPU would take hours to prefill it. Its last tokens are then
    prefilled, and two steps follow.
    """
    with tempfile.TemporaryDirectory() as folder:
        raw = raw_config(REAL_TEXT, num_hidden_layers=layers)
        run_apart(write_random_checkpoint, Path(folder), raw, True)
        run_apart(measure, folder, context, prefilled, cap_gb)


@main.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--dtype", default="bfloat16", show_default=True, help="On a CPU, float16 takes four times as long.")
@click.option("--memory-gb", type=float, help="[default: the machine's]")
@click.option("--tokens", default=4, show_default=True, help="Causal tokens to write.")
@click.option("--steps", default=2, show_default=True, help="Steps of one canvas, or 0 for none.")
def replies(folder: Path, dtype: str, memory_gb: float | None, tokens: int, steps: int) -> None:
    """Reply through the public calls, under a memory limit. The checkpoint is written to FOLDER once, and kept."""
    if not (folder / "config.json").exists():
        run_apart(write_random_checkpoint, folder, raw_config(REAL_TEXT), True)
        write_numbering_tokenizer(folder, REAL_TEXT["vocab_size"])
    run_apart(measure_replies, folder, dtype, memory_gb, tokens, steps)


if __name__ == "__main__":
    main()
