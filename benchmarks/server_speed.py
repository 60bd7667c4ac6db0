"""Throughput and time to first text of `mlx-dgemma serve` on the 4-bit scale model, beside mlx-vlm's server.

mlx-vlm is no dependency: install it in an environment of its own, and pass that environment's Python.
The clients start together, and each streams one canvas of 256 tokens for a short prompt of its own. Random weights
never converge, so with the checkpoint's sampler every canvas takes exactly --steps on both servers.
"""

import json
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import click
import tokenizers

from mlx_dgemma import convert
from mlx_dgemma.text import markers

from .servers import Server, chunks, running, text_of
from .shapes import SCALE_TEXT, raw_config, write_random_checkpoint

CANVAS = 256
TEMPLATE = "<bos>{% for m in messages %}{{ m.content if m.content is string else m.content[0].text }}{% endfor %}"
# mlx-vlm's own default is a cheaper sampler on a narrower canvas.
VLM_FIELDS = {"diffusion_sampler": "entropy-bound", "diffusion_full_canvas": True, "temperature": 1.0}


def write_model(folder: Path) -> None:
    write_random_checkpoint(folder, raw_config(SCALE_TEXT), quantized=True)
    special = ["<pad>", "<eos>", "<bos>", "<unk>", markers.IMAGE, "<|image>", "<image|>"]
    words = [*special, *(f"w{number}" for number in range(SCALE_TEXT["vocab_size"] - len(special)))]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))
    names = {f"{name}_token": f"<{name}>" for name in ("pad", "eos", "bos", "unk")}
    sampler = {"_cls_name": "EntropyBoundSamplerConfig", "entropy_bound": 0.1}
    rules = {"t_max": 0.8, "t_min": 0.4, "stability_threshold": 1, "confidence_threshold": 0.005}
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "TokenizersBackend", **names}))
    (folder / "generation_config.json").write_text(json.dumps({"sampler_config": sampler, "eos_token_id": 1, **rules}))
    (folder / "chat_template.jinja").write_text(TEMPLATE)


def first_text_seconds(server: Server, fields: dict[str, object], number: int) -> float:
    began = time.perf_counter()
    prompt = " ".join(f"w{number * 31 + place}" for place in range(31))
    body = {"messages": [{"role": "user", "content": prompt}], "stream": True, "max_tokens": CANVAS, "seed": number}
    with server.post("/v1/chat/completions", body | fields) as connection:
        times = [time.perf_counter() for chunk in chunks(connection) if text_of(chunk)]
    return times[0] - began


@click.command(help=__doc__)
@click.option("--vlm-python", required=True, type=click.Path(exists=True), help="A Python that has mlx-vlm.")
@click.option("--clients", "counts", multiple=True, type=click.IntRange(1), default=(1, 2, 4, 8), show_default=True)
@click.option("--steps", type=click.IntRange(1), default=6, show_default=True, help="For each canvas.")
def main(vlm_python: str, counts: tuple[int, ...], steps: int) -> None:
    ours, theirs = [sys.executable, "-m", "mlx_dgemma", "serve"], [vlm_python, "-m", "mlx_vlm.server"]
    patient = {"MLX_VLM_TOKEN_QUEUE_TIMEOUT": "3600"}
    with tempfile.TemporaryDirectory() as scratch:
        write_model(stored := Path(scratch, "bfloat16"))
        wide = convert(stored, Path(scratch, "float32"), dtype="float32")
        rows = [
            ("ours, default", ours, stored, {}, {}),
            ("ours, shortcut off", ours, stored, {"MLX_DGEMMA_CPU_SHORTCUT": "0"}, {}),
            ("mlx-vlm, as it loads", theirs, stored, patient, VLM_FIELDS),
            ("mlx-vlm, float32", theirs, wide, patient, VLM_FIELDS),
        ]
        for label, command, folder, environment, own_fields in rows:
            fields = {"model": str(folder), "max_denoising_steps": steps, **own_fields}
            with running([*command, "--model", str(folder)], environment) as server:
                first_text_seconds(server, fields | {"max_denoising_steps": 2}, 0)  # warms up
                for count in counts:
                    began = time.perf_counter()
                    with ThreadPoolExecutor(count) as pool:
                        waits = list(pool.map(partial(first_text_seconds, server, fields), range(count, 2 * count)))
                    seconds = time.perf_counter() - began
                    print(
                        f"{label:22} {count} clients: {count * steps / seconds:.3f} steps/s, "
                        f"{count * CANVAS / seconds:5.1f} tokens/s; first text after {min(waits):.1f} s at best, "
                        f"{statistics.median(waits):.1f} at the median, {max(waits):.1f} at worst",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
