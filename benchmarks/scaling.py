"""How time and memory grow with the prompt, and what a long-lived process costs.

It runs one sliding and two global layers of the 4-bit scale model, with the real canvas and window.
"""

import statistics
import tempfile
import time
from pathlib import Path

import mlx.core as mx
from PIL import Image

import mlx_dgemma
from mlx_dgemma.engine.engine import Engine
from mlx_dgemma.text.images import read_image
from mlx_dgemma.text.tokenizer import Tokenizer
from tests.checkpoints import ID, write_tokenizer

from .launches import cost
from .shapes import SCALE_TEXT, raw_config, write_random_checkpoint
from .step_graphs import extension_graph, step_graph

ONE_SMALL_STEP = {"max_tokens": 1, "sampler": mlx_dgemma.SamplerConfig(max_denoising_steps=1, canvas_length=16)}


def by_prompt_length(model: Engine, tokenizer: Tokenizer) -> None:
    """The prefill's peak is taken apart, since a step's larger temporaries would hide its growth."""
    network = model.network
    picture = Image.new("RGB", (64, 64), "teal")
    assert model.config.vision is not None
    placeholders = [ID["<|image|>"]] * read_image(picture, model.config.vision).tokens
    for images in ([], [picture]):
        for length in (4096, 8192, 16_384) if images else (1638, 4096, 8192, 16_384):
            prompt = [100 + 7 * index % 20_000 for index in range(length)]
            prompt[-300 : -300 + len(placeholders) * len(images)] = placeholders * len(images)
            peaks: list[int] = []

            def note_peak(*_: int, peaks: list[int] = peaks) -> None:
                peaks.append(mx.get_peak_memory())

            mx.reset_peak_memory()
            began = time.process_time()
            steps = mlx_dgemma.stream_generate(
                model, tokenizer, prompt, drafts=True, images=images, prompt_progress_callback=note_peak
            )
            next(steps)
            mx.reset_peak_memory()
            middle = time.process_time()
            next(steps)
            step_seconds, step_peak = time.process_time() - middle, mx.get_peak_memory()
            steps.close()
            chunks = (extension_graph(network, start, min(1024, length - start)) for start in range(0, length, 1024))
            print(
                f"{length:6} tokens, {len(images)} images: prefill and first step {middle - began:5.1f} CPU s, peak "
                f"{peaks[-1] / 1e6:.1f} MB; a step {step_seconds:.2f} CPU s, peak {step_peak / 1e6:.1f} MB; counted "
                f"GFLOP: prefill {sum(cost(each).gflop for each in chunks):.1f}, "
                f"step {cost(step_graph(network, length)).gflop:.1f}",
                flush=True,
            )


def fifty_replies(model: Engine, tokenizer: Tokenizer) -> None:
    """The first and the last five have the same lengths."""
    lengths = [40 + 37 * (index % 45) % 200 for index in range(50)]
    seconds, held = [], []
    for length in lengths:
        began = time.process_time()
        mlx_dgemma.generate(model, tokenizer, [100] * length, **ONE_SMALL_STEP)
        seconds.append(time.process_time() - began)
        held.append(mx.get_active_memory() / 1e6)
    first, last = statistics.mean(seconds[:5]), statistics.mean(seconds[-5:])
    print(f"50 replies: first five {first:.3f} CPU s each, {held[4]:.1f} MB held; last {last:.3f} s, {held[-1]:.1f} MB")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        kinds = ["sliding_attention", "full_attention", "full_attention"]  # a prefill skips the last one's attention
        raw = raw_config(SCALE_TEXT, num_hidden_layers=3, layer_types=kinds, use_bidirectional_attention="vision")
        write_random_checkpoint(Path(folder), raw | {"image_token_id": ID["<|image|>"]}, quantized=True)
        write_tokenizer(Path(folder))
        model, tokenizer = mlx_dgemma.load(folder)
        for benchmark in (fifty_replies, by_prompt_length):
            benchmark(model, tokenizer)


if __name__ == "__main__":
    main()
