"""Time a causal token on the 4-bit scale model, beside mlx-lm's Gemma 4 of the same shapes and bits, in one run.

Both run their own generation loop, greedy and in float32, and take turns.
"""

import statistics
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import click
import mlx.core as mx

import mlx_dgemma

from .shapes import SCALE_TEXT, raw_config, write_random_checkpoint
from .step_peers import gemma4
from .step_time_worker import PROMPT


def ms_per_token(tokens: Iterator[object], count: int) -> tuple[float, float]:
    """In the process's CPU time, and by the clock."""
    mx.synchronize()
    cpu, clock = time.process_time(), time.perf_counter()
    done = sum(1 for _ in islice(tokens, count))
    mx.synchronize()
    assert done == count, "the reply ended early"
    return (time.process_time() - cpu) * 1e3 / count, (time.perf_counter() - clock) * 1e3 / count


@click.command(help=__doc__)
@click.option("--rounds", default=7, show_default=True)
@click.option("--tokens", default=40, show_default=True, help="In each round.")
def main(rounds: int, tokens: int) -> None:
    from mlx_lm.generate import generate_step

    with tempfile.TemporaryDirectory() as folder:
        write_random_checkpoint(Path(folder), raw_config(SCALE_TEXT), quantized=True)
        model, tokenizer = mlx_dgemma.load(folder, dtype="float32")
        peer = gemma4(SCALE_TEXT, mx.float32)
        options = {"decoding": "causal", "speculate": False, "temperature": 0, "max_tokens": -1}
        runners = {
            "mlx_dgemma": mlx_dgemma.stream_generate(model, tokenizer, PROMPT, **options),
            "mlx-lm": generate_step(mx.array(PROMPT), peer, max_tokens=-1),
        }
        for runner in runners.values():
            ms_per_token(runner, 3)  # the prefill, and whatever compiles
        times = [[ms_per_token(runner, tokens) for runner in runners.values()] for _ in range(rounds)]
    for name, own in zip(runners, zip(*times, strict=True), strict=True):
        cpu, clock = map(statistics.median, zip(*own, strict=True))
        print(f"{name:12} {cpu:6.1f} CPU ms a token, {clock:6.1f} ms by the clock (medians)")


if __name__ == "__main__":
    main()
