"""Write train.jsonl, valid.jsonl and test.jsonl: 9x9 puzzles for the real model, or 6x6 for the tiny one."""

import json
import random
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import click

from mlx_dgemma.cli.common import Command
from mlx_dgemma.cli.demo.sudoku import BOX_COLUMNS, Grid, as_text, make_open_puzzle, make_puzzle, side_of
from mlx_dgemma.system.files import replacing

INSTRUCTION = "Solve this Sudoku, in which 0 is an empty cell. Reply with the 81 digits alone, separated by spaces."
# By the grid's side: the range of givens in training, the givens in the test, and the rows to train on.
TRAINING_GIVENS = {6: (12, 20), 9: (30, 45)}
TEST_GIVENS = {6: 16, 9: 36}
TRAINING_ROWS = {6: 64_000, 9: 4000}
HELD_OUT_ROWS = 200
# The tiny model also learns from puzzles with several solutions, so that tokens pinned on its canvas can steer it.
OPEN_SHARE, OPEN_GIVENS = 0.3, 14
# Searching for a puzzle is slow, so each one that is found is used in several disguises.
DISGUISES = {6: 25, 9: 2}


def disguise(shuffler: random.Random, puzzle: Grid, solution: Grid) -> tuple[Grid, Grid]:
    """With digits renamed, and rows and columns shuffled within the rules, which keeps the number of solutions."""
    side = side_of(puzzle)

    def lines(group: int) -> list[int]:
        starts = shuffler.sample(range(0, side, group), side // group)
        return [start + line for start in starts for line in shuffler.sample(range(group), group)]

    digits = [0, *shuffler.sample(range(1, side + 1), side)]
    rows, columns = lines(side // BOX_COLUMNS), lines(BOX_COLUMNS)
    cells = [row * side + column for row in rows for column in columns]
    return tuple(digits[puzzle[cell]] for cell in cells), tuple(digits[solution[cell]] for cell in cells)


def held_out_puzzles(shuffler: random.Random, side: int, count: int) -> list[list[tuple[Grid, Grid]]]:
    """For validation, and for the test."""
    return [[make_puzzle(shuffler, side, TEST_GIVENS[side]) for _ in range(count)] for _ in range(2)]


def training_pairs(shuffler: random.Random, side: int) -> Iterator[tuple[Grid, Grid]]:
    while True:
        if side == 6 and shuffler.random() < OPEN_SHARE:
            pair = make_open_puzzle(shuffler, side, OPEN_GIVENS)
        else:
            pair = make_puzzle(shuffler, side, shuffler.randint(*TRAINING_GIVENS[side]))
        yield from (disguise(shuffler, *pair) for _ in range(DISGUISES[side]))


def as_row(puzzle: Grid, solution: Grid) -> dict[str, Any]:
    if side_of(puzzle) == 6:
        return {"prompt": as_text(puzzle), "completion": as_text(solution)}
    turns = {"system": INSTRUCTION, "user": as_text(puzzle), "assistant": as_text(solution)}
    return {"messages": [{"role": role, "content": content} for role, content in turns.items()]}


@click.command(cls=Command)
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--size", "side", type=click.Choice([6, 9]), default=9, show_default=True, help="The grid's side.")
@click.option("--rows", type=click.IntRange(1), help="Training rows. [default: 64,000 of size 6, 4,000 of size 9]")
@click.option("--held-out", type=click.IntRange(1), default=HELD_OUT_ROWS, show_default=True, help="Test rows.")
@click.option("--seed", type=int, default=0, show_default=True)
def main(folder: Path, side: int, rows: int | None, held_out: int, seed: int) -> None:
    """Make puzzles in FOLDER. No solution of a validation or test puzzle occurs in training."""
    paths = [folder / f"{name}.jsonl" for name in ("train", "valid", "test")]
    if existing := [path for path in paths if path.exists()]:
        raise FileExistsError(f"{existing[0]} already exists. Choose another folder.")
    shuffler = random.Random(seed)
    valid, test = held_out_puzzles(shuffler, side, held_out)
    reserved = {solution for _, solution in valid + test}
    unseen = (pair for pair in training_pairs(shuffler, side) if pair[1] not in reserved)
    train = list(islice(unseen, rows or TRAINING_ROWS[side]))
    folder.mkdir(parents=True, exist_ok=True)
    for path, pairs in zip(paths, (train, valid, test), strict=True):
        with replacing(path) as partial:
            partial.write_text("".join(json.dumps(as_row(*pair)) + "\n" for pair in pairs))
        click.echo(f"Wrote {len(pairs):,} rows to {path}", err=True)


if __name__ == "__main__":
    main()
