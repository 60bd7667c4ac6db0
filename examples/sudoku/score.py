"""Count the puzzles of a test file that a model solves."""

import json
import math
from dataclasses import fields
from pathlib import Path
from typing import Any

import click
from tqdm import tqdm

import mlx_dgemma

MODEL = "mlx-community/diffusiongemma-26B-A4B-it-4bit"

Case = tuple[list[dict[str, str]], list[str]]  # the messages to send, and the cells of the puzzle in them


def read_cases(path: Path) -> list[Case]:
    cases = []
    for number, line in enumerate(path.read_text(encoding="utf-8-sig").splitlines(), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            messages = row["messages"][:-1] if "messages" in row else [{"role": "user", "content": row["prompt"]}]
            puzzle = messages[-1]["content"].split()
        except (ValueError, TypeError, LookupError, AttributeError):
            puzzle = []
        if len(puzzle) not in (36, 81):
            raise ValueError(f"Line {number} of {path} is not a puzzle as make_data.py writes them.")
        cases.append((messages, puzzle))
    if not cases:
        raise ValueError(f"{path} is empty. Make puzzles with make_data.py.")
    return cases


def solves(reply: list[str], puzzle: list[str]) -> bool:
    if len(reply) != len(puzzle) or any(given not in ("0", digit) for given, digit in zip(puzzle, reply, strict=True)):
        return False
    side = math.isqrt(len(puzzle))
    height = side // 3  # of a box, which is 3 cells wide
    rows = [reply[start : start + side] for start in range(0, len(reply), side)]
    boxes = [
        [digit for row in rows[top : top + height] for digit in row[left : left + 3]]
        for top in range(0, side, height)
        for left in range(0, side, 3)
    ]
    return all(sorted(unit) == list("123456789"[:side]) for unit in [*rows, *zip(*rows, strict=True), *boxes])


def sampler_flags() -> list[click.Parameter]:
    """One for each field of `SamplerConfig`, named as `mlx-dgemma generate` names it."""
    kinds = {int | None: {"type": int}, float | None: {"type": float}, bool: {"is_flag": True}}
    return [
        click.Option(["--" + field.name.replace("_", "-")], **kinds[field.type])
        for field in fields(mlx_dgemma.SamplerConfig)
    ]


@click.command(params=sampler_flags())
@click.argument("test_file", type=click.Path(path_type=Path))
@click.option("--model", "model_path", default=MODEL, envvar="MLX_DGEMMA_MODEL", help="A folder or a Hub id.")
@click.option("--adapter-path", help="A folder with a LoRA adapter to apply.")
@click.option("--revision", help="A branch, tag or commit on the Hub.")
@click.option("--dtype")
@click.option("--limit", type=click.IntRange(1), help="Score only this many puzzles.")
def main(test_file: Path, model_path: str, limit: int | None, **flags: Any) -> None:
    """Score a model on TEST_FILE, the test.jsonl from make_data.py."""
    source = {name: flags.pop(name) for name in ("adapter_path", "revision", "dtype")}
    solved = steps = 0
    try:
        cases, sampler = read_cases(test_file)[:limit], mlx_dgemma.SamplerConfig(**flags)
        model, tokenizer = mlx_dgemma.load(model_path, **source)
        for seed, (messages, puzzle) in enumerate(tqdm(cases, desc="Solving", unit="puzzle")):
            response = mlx_dgemma.complete(model, tokenizer, messages, seed=seed, sampler=sampler, max_tokens=256)
            solved += solves(response.text.split(), puzzle)
            steps += response.denoising_steps
    except (ValueError, OSError) as error:
        raise click.ClickException(str(error)) from None
    click.echo(f"Solved {solved} of {len(cases)} ({solved / len(cases):.1%}), in {steps / len(cases):.1f} steps each")


if __name__ == "__main__":
    main()
