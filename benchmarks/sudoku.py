"""The built-in model on unseen puzzles: each way to decode, and steering by pinned tokens.

    python -m benchmarks.sudoku

The puzzles are those of the test file from examples/sudoku/make_data.py, whose solutions training never sees.
Arithmetic is counted from shapes, for the rows that each pass was really given.
"""

import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import click

import mlx_dgemma  # before MLX, for OpenBLAS

# isort: split
import mlx.core as mx

from examples.sudoku.make_data import HELD_OUT_ROWS, OPEN_GIVENS, held_out_puzzles, make_open_puzzle
from mlx_dgemma.cli.demo.sudoku import CELLS, SIDE, Grid, as_text, read_reply, solves
from mlx_dgemma.config.model import TextConfig
from mlx_dgemma.engine.engine import Engine
from mlx_dgemma.engine.runner import Runner
from mlx_dgemma.model.segments import CausalSegment, Segment
from mlx_dgemma.model.transformer import Network
from mlx_dgemma.text.tokenizer import Tokenizer

HALF = CELLS // 2


def denoise(model: Engine, tokenizer: Tokenizer, puzzle: Grid, seed: int, **sampler: Any) -> Grid:
    config = mlx_dgemma.SamplerConfig(**sampler)
    return read_reply(
        mlx_dgemma.generate(model, tokenizer, as_text(puzzle), seed=seed, sampler=config, max_tokens=CELLS)
    )


def left_to_right(model: Engine, tokenizer: Tokenizer, puzzle: Grid, seed: int) -> Grid:
    options: dict[str, Any] = {"decoding": "causal", "temperature": 0, "speculate": False, "max_tokens": CELLS}
    return read_reply(mlx_dgemma.generate(model, tokenizer, as_text(puzzle), **options))


def fill_first_half(model: Engine, tokenizer: Tokenizer, puzzle: Grid, solution: Grid, seed: int) -> Grid:
    template = [mlx_dgemma.Slot(max_tokens=HALF), " " + as_text(solution[HALF:])]
    return read_reply(mlx_dgemma.infill(model, tokenizer, as_text(puzzle), template, seed=seed).slots[0].text)


def operations(config: TextConfig, rows: int, keys: int, causal: bool) -> int:
    """Multiplications and additions in one pass's matrix products."""
    hidden = config.hidden_size
    per_row = 0 if causal else hidden * (3 * config.intermediate_size + config.vocab_size)  # self-conditioning
    for layer in config.layers:
        queries = config.num_attention_heads * layer.head_dim
        per_row += hidden * (2 * queries + layer.kv_heads * layer.head_dim * (2 if layer.window else 1))
        per_row += 3 * hidden * (config.intermediate_size + config.top_k_experts * config.moe_intermediate_size)
        per_row += hidden * config.num_experts + 2 * queries * keys
    return 2 * (rows * per_row + (1 if causal else rows) * hidden * config.vocab_size)


class _InTurn(Runner):
    queues_ahead = False  # a pass that is queued ahead may be dropped


@contextmanager
def counting() -> Iterator[Counter[str]]:
    totals: Counter[str] = Counter()
    forward = Network.forward

    def counted(model: Network, x: mx.array, segments: Sequence[Segment], eager: bool = False) -> Any:
        totals.update(passes=1)
        for segment in segments:
            causal = isinstance(segment, CausalSegment)
            keys = segment.start + (segment.width if causal else model.config.sampler.canvas_length)
            totals.update(rows=segment.width, flop=operations(model.config.text, segment.width, keys, causal))
        return forward(model, x, segments, eager)

    with mock.patch.object(Network, "forward", counted):
        yield totals


def compare_decoders(model: Engine, tokenizer: Tokenizer, puzzles: Sequence[Grid]) -> None:
    model.runner = _InTurn()
    decoders: dict[str, Callable[..., Grid]] = {
        "One pass": partial(denoise, max_denoising_steps=1),
        "Full denoising": denoise,
        "`fast`": partial(denoise, fast=True),
        "Causal, at temperature 0": left_to_right,
    }
    print(f"| Decoding | Solved of {len(puzzles)} | Passes | Rows | MFLOP |\n|---|---|---|---|---|")
    for name, decode in decoders.items():
        with counting() as totals:
            solved = sum(solves(decode(model, tokenizer, puzzle, seed), puzzle) for seed, puzzle in enumerate(puzzles))
        passes, rows, flop = (totals[key] / len(puzzles) for key in ("passes", "rows", "flop"))
        print(f"| {name} | {solved} | {passes:.2f} | {rows:.0f} | {flop / 1e6:.1f} |", flush=True)


def measure_steering(model: Engine, tokenizer: Tokenizer, count: int) -> None:
    shuffler = random.Random("steering")
    totals: Counter[str] = Counter()
    for seed in range(count):
        puzzle, solution = make_open_puzzle(shuffler, SIDE, OPEN_GIVENS)
        halves = {
            "pinned": fill_first_half(model, tokenizer, puzzle, solution, seed),
            "not pinned": denoise(model, tokenizer, puzzle, seed)[:HALF],
        }
        for name, half in halves.items():
            totals[f"{name}, fits"] += solves(half + solution[HALF:], puzzle)
            totals[f"{name}, same"] += half == solution[:HALF]
    for name in ("pinned", "not pinned"):
        print(
            f"Second half {name}: the first half completes it in {totals[f'{name}, fits']} of {count}, "
            f"and is that of the very solution chosen in {totals[f'{name}, same']}."
        )


@click.command()
@click.option("--model", "model_path", default="demo", show_default=True)
@click.option("--puzzles", type=click.IntRange(0, HELD_OUT_ROWS), default=HELD_OUT_ROWS, show_default=True)
@click.option("--steered", type=click.IntRange(0), default=100, show_default=True)
def main(model_path: str, puzzles: int, steered: int) -> None:
    model, tokenizer = mlx_dgemma.load(model_path)
    if puzzles:
        _, test = held_out_puzzles(random.Random(0), SIDE, HELD_OUT_ROWS)
        compare_decoders(model, tokenizer, [puzzle for puzzle, _ in test[:puzzles]])
    if steered:
        measure_steering(model, tokenizer, steered)


if __name__ == "__main__":
    main()
