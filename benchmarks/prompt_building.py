"""How the time to build a prompt grows with its messages, and the memory that the largest picture takes.

`python -m benchmarks.prompt_building [chat_template.jinja ...]`. Without files it uses the tests' two templates.
"""

import io
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from timeit import timeit
from typing import Any

from PIL import Image

from mlx_dgemma.config.model import ModelConfig, read_config
from mlx_dgemma.text.images import read_image
from mlx_dgemma.text.prompt import build_prompt, vision_of
from mlx_dgemma.text.tokenizer import Tokenizer
from tests.templates import source_of

SAMPLE = Path(__file__).parents[1] / "tests/samples/format-1"
TARGET = 12
SIDE = 13_000

USER = {"role": "user", "content": "And what comes next?"}
REPLY = {"role": "assistant", "content": "This comes next."}
CALL = {"role": "assistant", "content": "Looking.", "tool_calls": [{"id": "1", "name": "read", "arguments": {"n": 1}}]}
RESULT = {"role": "tool", "tool_call_id": "1", "content": "What was read."}
HISTORIES: dict[str, list[Any]] = {"chat": [REPLY, USER], "tool loop": [CALL, RESULT]}


def by_messages(config: ModelConfig, name: str, source: str) -> bool:
    tokenizer = Tokenizer(SAMPLE, config.text.vocab_size)
    tokenizer.chat_template = source
    met = True
    for kind, pair in HISTORIES.items():
        seconds: dict[int, list[float]] = {200: [], 2000: []}
        for count in [200, 2000] * 7:
            # Each sample takes about as long. A short one would more often escape the machine's other load.
            build, repeats = partial(build_prompt, config, tokenizer, [USER, *pair * (count // 2)]), 2000 // count
            seconds[count].append(timeit(build, "gc.enable()", time.process_time, repeats) / repeats)
        short, long = min(seconds[200]), min(seconds[2000])
        print(
            f"{name}, {kind}: 200 messages {short * 1e3:.0f} CPU ms, 2,000 {long * 1e3:.0f}: {long / short:.1f} times "
            f"(target {TARGET})",
            flush=True,
        )
        met &= long <= TARGET * short
    return met


def picture(side: int) -> bytes:
    file = io.BytesIO()
    Image.new("RGBA", (side, side), (0, 128, 128, 128)).save(file, "PNG")
    return file.getvalue()


def peak_growth(content: bytes, config: ModelConfig) -> int:
    def peak() -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    vision = replace(vision_of(config, 280), patch_size=16, position_embedding_size=10_240)
    read_image(picture(64), vision)
    before = peak()
    read_image(content, vision)
    return peak() - before


def main(*paths: str) -> None:
    config = read_config(SAMPLE)
    config = replace(config, text=replace(config.text, max_position_embeddings=262_144))
    # A process for each, since a process's peak never falls.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        growth = pool.submit(peak_growth, pool.submit(picture, SIDE).result(), config).result()
    print(f"An RGBA PNG of {SIDE:,} by {SIDE:,}: {growth / 1e6:.0f} MB, where one copy is {4 * SIDE**2 / 1e6:.0f}")
    sources = {path: Path(path).read_text() for path in paths} or {name: source_of(name) for name in ("newer", "older")}
    met = [by_messages(config, name, source) for name, source in sources.items()]
    if not all(met):
        sys.exit("The target was missed.")


if __name__ == "__main__":
    main(*sys.argv[1:])
