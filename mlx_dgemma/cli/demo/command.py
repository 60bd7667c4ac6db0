"""`mlx-dgemma demo`."""

import random
import sys
import time

import click

from ...config.checks import require_int, require_number
from ...config.sampler import SamplerConfig
from ...text.documents import read_document
from ...text.terminal import printable
from ..loading.room import make_room
from ..shared.common import Command, dtype_option, sampler_options
from ..shared.memory_flags import memory_options
from .puzzles import read_puzzle
from .sudoku import CELLS, Grid, as_text, make_puzzle, read_reply, solves

DEFAULT_GIVENS = 16
MIN_GIVENS = 10  # puzzles with fewer are too rare to find while someone waits
MAX_DELAY = 60


@click.command(cls=Command)
@click.argument("puzzle", nargs=-1)
@click.option("--givens", type=int, help=f"The digits given in a fresh puzzle. [default: {DEFAULT_GIVENS}]")
@click.option("--seed", type=int, help="Gives the same puzzle and the same steps each time.")
@click.option("--delay", default=0.3, show_default=True, help="Seconds to show each step for, in a terminal.")
@click.option("--model", "model_path", default="demo", help="A model trained like the built-in one, to use instead.")
@click.option("--adapter-path", help="A folder with a LoRA adapter to apply.")
@dtype_option
@memory_options
@sampler_options
def demo(
    puzzle: tuple[str, ...],
    givens: int | None,
    seed: int | None,
    delay: float,
    model_path: str,
    adapter_path: str | None,
    dtype: str | None,
    sampler: SamplerConfig,
) -> None:
    """Watch a tiny built-in model denoise a 6x6 Sudoku, offline.

    PUZZLE is 36 digits, row by row, with 0 or . for a blank; - reads it from stdin. Without one, a fresh puzzle is
    made. A box is 2 rows by 3 columns. The reply goes to stdout, and the exit status is 1 if it is wrong.
    """
    if seed is not None:
        require_int("--seed", seed, 0)
    if require_number("--delay", delay, allow_zero=True) > MAX_DELAY:
        raise ValueError(f"--delay is in seconds, and at most {MAX_DELAY}, not {delay:g}.")
    grid = _choose_puzzle(puzzle, givens, seed)

    from rich.console import Console
    from rich.live import Live

    from ...api import load, stream_generate
    from .board import Board

    memory = make_room(model_path, adapter_path, None, dtype)
    model, tokenizer = load(model_path, adapter_path=adapter_path, dtype=dtype, **memory)
    width = sampler.canvas_length or model.config.sampler.canvas_length
    if width < CELLS:
        raise ValueError(f"The grid has to fit on one canvas, so --canvas-length must be at least {CELLS}.")
    options = {"max_tokens": CELLS, "seed": seed, "sampler": sampler, "retry_empty": False}
    responses = stream_generate(model, tokenizer, as_text(grid), drafts=True, **options)
    console, board, reply = Console(stderr=True), Board(grid, grid), ""
    with Live(board.draw(), console=console, auto_refresh=False) as live:
        for response in responses:
            reply += response.text
            if draft := response.draft:
                digits = tuple((*read_reply(tokenizer.decode([token])), 0)[0] for token in draft.tokens)
                board = board.after(digits, draft.accepted)
                if console.is_terminal:
                    time.sleep(delay)
                live.update(board.draw(), refresh=True)
    if not console.is_terminal:
        console.line()
    click.echo(printable(reply))
    steps = "1 step" if board.step == 1 else f"{board.step} steps"
    summary = f"{steps}, {len(board.corrected)} of the cells corrected on the way."
    if not solves(read_reply(reply), grid):
        click.echo(f"Not solved: the model's answer is wrong after {summary}", err=True)
        sys.exit(1)
    click.echo(f"Solved in {summary}", err=True)


def _choose_puzzle(words: tuple[str, ...], givens: int | None, seed: int | None) -> Grid:
    if not words:
        count = require_int("--givens", DEFAULT_GIVENS if givens is None else givens, MIN_GIVENS, CELLS - 1)
        return make_puzzle(random.Random(seed), count)
    if givens is not None:
        raise click.UsageError("--givens is for a fresh puzzle, and you gave one. Leave out one of them.")
    return read_puzzle(read_document(sys.stdin.buffer, "stdin") if words == ("-",) else " ".join(words))
