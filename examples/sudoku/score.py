"""Count the puzzles of a test file that a model solves."""

from pathlib import Path
from typing import Any

import click
from tqdm import tqdm

import mlx_dgemma
from mlx_dgemma.cli.common import Command, load_model, model_options, sampler_options
from mlx_dgemma.cli.demo.sudoku import Grid, read_reply, solves
from mlx_dgemma.training.rows import Row, read_rows


def read_case(row: Row) -> tuple[list[dict[str, str]], Grid]:
    """The messages to send, and the puzzle in them."""
    try:
        content: Any = row.read()
        messages = (
            content["messages"][:-1] if "messages" in content else [{"role": "user", "content": content["prompt"]}]
        )
        puzzle = read_reply(messages[-1]["content"])
    except (ValueError, TypeError, LookupError, AttributeError):
        puzzle = ()
    if len(puzzle) not in (36, 81):
        raise ValueError(f"{row.place} is not a puzzle as make_data.py writes them.")
    return messages, puzzle


@click.command(cls=Command)
@click.argument("test_file", type=click.Path(path_type=Path))
@model_options
@click.option("--limit", type=click.IntRange(1), help="Score only this many puzzles.")
@sampler_options
def main(test_file: Path, limit: int | None, sampler: mlx_dgemma.SamplerConfig, **source: Any) -> None:
    """Score a model on TEST_FILE, the test.jsonl from make_data.py."""
    cases = [read_case(row) for row in read_rows(test_file)[:limit]]
    model, tokenizer = load_model(**source)
    solved = steps = 0
    for seed, (messages, puzzle) in enumerate(tqdm(cases, desc="Solving", unit="puzzle")):
        response = mlx_dgemma.complete(model, tokenizer, messages, seed=seed, sampler=sampler, max_tokens=256)
        solved += solves(read_reply(response.text), puzzle)
        steps += response.denoising_steps
    click.echo(f"Solved {solved} of {len(cases)} ({solved / len(cases):.1%}), in {steps / len(cases):.1f} steps each")


if __name__ == "__main__":
    main()
