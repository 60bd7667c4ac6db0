"""Time the host's share of generation: one thread's CPU time, on the path that Metal takes, beside mlx-lm's Gemma 4.

Each side runs its own streaming call, with its defaults: the scheduler, the graph, the sampler and the detokenizer.
The models have the real depth, heads, experts, vocabulary and bits, and are narrow, since nothing is computed.
Left out on both sides is all that MLX does in an evaluation: walking the graph, encoding kernels, and freeing.

The last line is JSON. `idle_ms` is the host's time between a token's result and the submission of the next token's
pass, which is 0 where that pass is queued first.
"""

import gc
import importlib.util
import json
import statistics
import sys
import tempfile
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import tokenizers

import mlx_dgemma
from mlx_dgemma.text import markers

from .absent_gpu import AbsentGPU
from .shapes import REAL_TEXT, raw_config, write_random_checkpoint
from .step_peers import gemma4

NARROW_TEXT = REAL_TEXT | {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 64}
CONTEXT, BATCH = 1024, 8
_WARM_UP, _MAX_TOKENS = 6, 1024

# It yields after each pass how many tokens each reply has so far, or how many steps.
Run = Generator[float, None, None]


def write_model(folder: Path) -> None:
    """Its markers and its end token come last in the vocabulary, where the absent GPU never draws."""
    size = NARROW_TEXT["vocab_size"]
    write_random_checkpoint(folder, raw_config(NARROW_TEXT) | {"eos_token_id": size - 1}, quantized=True)
    pieces = [*(f"▁w{number}" for number in range(size - len(markers.KNOWN))), *markers.KNOWN]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({piece: at for at, piece in enumerate(pieces)}, "▁w0"))
    decoders = tokenizers.decoders
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.save(str(folder / "tokenizer.json"))


def prompt(seed: int) -> list[int]:
    return np.random.default_rng(seed).integers(1, 200_000, CONTEXT).tolist()


def our_tokens(package: Any, loaded: tuple[Any, Any], replies: int, **options: Any) -> Run:
    with ExitStack() as stack:
        start = partial(package.stream_generate, *loaded, decoding="causal", max_tokens=_MAX_TOKENS, **options)
        streams = [stack.enter_context(closing(start(prompt(seed), seed=seed))) for seed in range(replies)]
        while True:
            yield sum(next(stream).generation_tokens for stream in streams) / replies


def our_steps(package: Any, loaded: tuple[Any, Any]) -> Run:
    """Only drafts let a caller count steps, so their cost is included."""
    with closing(package.stream_generate(*loaded, prompt(0), seed=0, drafts=True, max_tokens=_MAX_TOKENS)) as stream:
        yield from (response.denoising_steps for response in stream)


def mlx_lm_tokens(model: Any, tokenizer: Any) -> Run:
    from mlx_lm import stream_generate

    with closing(stream_generate(model, tokenizer, prompt(0), max_tokens=_MAX_TOKENS)) as stream:
        yield from (response.generation_tokens for response in stream)


def mlx_lm_batch(model: Any, tokenizer: Any) -> Run:
    """With a detokenizer for each reply, as its server has."""
    from mlx_lm.generate import BatchGenerator

    with closing(BatchGenerator(model, max_tokens=_MAX_TOKENS)) as generator:
        uids = generator.insert([prompt(seed) for seed in range(BATCH)])
        replies = dict(zip(uids, [tokenizer.detokenizer for _ in uids], strict=True))  # each is a new one
        tokens = 0
        while True:
            for response in generator.next_generated():
                replies[response.uid].add_token(response.token)
                tokens += bool(replies[response.uid].last_segment)
            yield tokens / BATCH


def load_mlx_lm(folder: Path) -> tuple[Any, Any]:
    from mlx_lm.tokenizer_utils import SPMStreamingDetokenizer, TokenizerWrapper
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    return gemma4(NARROW_TEXT), TokenizerWrapper(tokenizer, SPMStreamingDetokenizer)


def import_baseline(checkout: Path) -> Any:
    """Another version of the package, under another name."""
    spec = importlib.util.spec_from_file_location("mlx_dgemma_baseline", checkout / "mlx_dgemma" / "__init__.py")
    assert spec and spec.loader
    sys.modules[spec.name] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    return package


def measure(gpu: AbsentGPU, start: Callable[[], Run], count: int) -> tuple[float, float]:
    """The host's ms for one of about `count` tokens or steps, and how much of that the GPU had nothing queued."""
    with closing(start()) as run:
        first = next(done for done in run if done >= _WARM_UP)
        began, idle = gpu.clock(), gpu.idle
        counted = next(done for done in run if done >= first + count) - first
        return 1e3 * (gpu.clock() - began) / counted, 1e3 * (gpu.idle - idle) / counted


def make_cases(folder: Path, baseline: Path | None) -> dict[str, Callable[[], Run]]:
    write_model(folder)
    loaded, peer = mlx_dgemma.load(folder, dtype="float16"), load_mlx_lm(folder)
    cases: dict[str, Callable[[], Run]] = {
        "token": partial(our_tokens, mlx_dgemma, loaded, 1),
        "mlx_lm_token": partial(mlx_lm_tokens, *peer),
        "waiting_token": partial(our_tokens, mlx_dgemma, loaded, 1, logit_bias={0: -1}),  # which is not queued ahead
        "batch": partial(our_tokens, mlx_dgemma, loaded, BATCH),
        "mlx_lm_batch": partial(mlx_lm_batch, *peer),
        "step": partial(our_steps, mlx_dgemma, loaded),
    }
    if baseline:
        package = import_baseline(baseline)
        other = package.load(folder, dtype="float16")
        cases["baseline_token"] = partial(our_tokens, package, other, 1)
        cases["baseline_step"] = partial(our_steps, package, other)
    return cases


@click.command(help=__doc__)
@click.option(
    "--rounds",
    type=click.IntRange(1),
    default=7,
    show_default=True,
    help="The cases take turns, and the median counts.",
)
@click.option(
    "--count", type=click.IntRange(1, 500), default=40, show_default=True, help="Tokens or steps in each round."
)
@click.option(
    "--baseline",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A checkout of another version of this package, to time too.",
)
def main(rounds: int, count: int, baseline: Path | None) -> None:
    with tempfile.TemporaryDirectory() as folder:
        cases, gpu = make_cases(Path(folder), baseline), AbsentGPU()
    gc.freeze()  # or a full collection, on either side, walks all that transformers imported
    timed = gpu.run(lambda: [[measure(gpu, start, count) for start in cases.values()] for _ in range(rounds)])
    report = {}
    print(f"{'Host ms for one pass':24} {'median':>8} {'least':>8} {'most':>8} {'GPU idle':>9}")
    for name, own in zip(cases, zip(*timed, strict=True), strict=True):
        times, idle = [ms for ms, _ in own], statistics.median(ms for _, ms in own)
        print(f"{name:24} {statistics.median(times):8.2f} {min(times):8.2f} {max(times):8.2f} {idle:9.2f}")
        report[f"{name}_ms"] = round(statistics.median(times), 3)
        report["idle_ms" if name == "token" else f"{name}_idle_ms"] = round(idle, 3)
    print(json.dumps(report))


if __name__ == "__main__":
    main()
