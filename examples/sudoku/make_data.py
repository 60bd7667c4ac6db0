"""Write train.jsonl, valid.jsonl and test.jsonl: 9x9 puzzles for the real model, or 6x6 for the tiny one."""

import json
import math
import random
from collections.abc import Iterator
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import click

Grid = tuple[int, ...]  # row by row, 0 for a blank

BOX_COLUMNS = 3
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


def side_of(grid: Grid) -> int:
    return math.isqrt(len(grid))


def as_text(grid: Grid) -> str:
    return " ".join(map(str, grid))


def solutions(puzzle: Grid, rng: random.Random | None = None) -> Iterator[Grid]:
    """By backtracking, from the cell with the fewest digits left. The givens must not clash."""
    side, grid = side_of(puzzle), list(puzzle)
    units, used = _units(side), [0] * 3 * side  # a bit mask of digits for each unit

    def toggle(cell: int, digit: int) -> None:
        for unit in units[cell]:
            used[unit] ^= 1 << digit

    def taken(cell: int) -> int:
        row, column, box = units[cell]
        return used[row] | used[column] | used[box]

    def search(blanks: list[int]) -> Iterator[Grid]:
        if not blanks:
            yield tuple(grid)
            return
        cell = max(blanks, key=lambda cell: taken(cell).bit_count())
        digits = [digit for digit in range(1, side + 1) if not taken(cell) >> digit & 1]
        if rng:
            rng.shuffle(digits)
        for digit in digits:
            grid[cell] = digit
            toggle(cell, digit)
            yield from search([other for other in blanks if other != cell])
            toggle(cell, digit)

    for cell, digit in enumerate(puzzle):
        if digit:
            toggle(cell, digit)
    yield from search([cell for cell, digit in enumerate(puzzle) if not digit])


def has_one_solution(puzzle: Grid) -> bool:
    return len(list(islice(solutions(puzzle), 2))) == 1


def make_puzzle(rng: random.Random, side: int, givens: int) -> tuple[Grid, Grid]:
    """A puzzle with one solution, and that solution. It is very slow near the minimum number of givens."""
    while True:
        solution = puzzle = next(solutions((0,) * side**2, rng))
        for cell in rng.sample(range(side**2), side**2):
            if puzzle.count(0) == side**2 - givens:
                return puzzle, solution
            if has_one_solution(harder := (*puzzle[:cell], 0, *puzzle[cell + 1 :])):
                puzzle = harder


def make_open_puzzle(rng: random.Random, side: int, givens: int) -> tuple[Grid, Grid]:
    """A puzzle with several solutions, and one of them."""
    while True:
        solution = next(solutions((0,) * side**2, rng))
        kept = rng.sample(range(side**2), givens)
        puzzle = tuple(digit if cell in kept else 0 for cell, digit in enumerate(solution))
        if not has_one_solution(puzzle):
            return puzzle, solution


@cache
def _units(side: int) -> list[tuple[int, int, int]]:
    """Each cell's row, column and box, as ids from 0 to 3 * side - 1."""
    box_rows = side // BOX_COLUMNS
    return [
        (row, side + column, 2 * side + row // box_rows * box_rows + column // BOX_COLUMNS)
        for row in range(side)
        for column in range(side)
    ]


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


@click.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--size", "side", type=click.Choice([6, 9]), default=9, show_default=True, help="The grid's side.")
@click.option("--rows", type=click.IntRange(1), help="Training rows. [default: 64,000 of size 6, 4,000 of size 9]")
@click.option("--held-out", type=click.IntRange(1), default=HELD_OUT_ROWS, show_default=True, help="Test rows.")
@click.option("--seed", type=int, default=0, show_default=True)
def main(folder: Path, side: int, rows: int | None, held_out: int, seed: int) -> None:
    """Make puzzles in FOLDER. No solution of a validation or test puzzle occurs in training."""
    paths = [folder / f"{name}.jsonl" for name in ("train", "valid", "test")]
    if existing := [path for path in paths if path.exists()]:
        raise click.ClickException(f"{existing[0]} already exists. Choose another folder.")
    shuffler = random.Random(seed)
    valid, test = held_out_puzzles(shuffler, side, held_out)
    reserved = {solution for _, solution in valid + test}
    unseen = (pair for pair in training_pairs(shuffler, side) if pair[1] not in reserved)
    train = list(islice(unseen, rows or TRAINING_ROWS[side]))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, pairs in zip(paths, (train, valid, test), strict=True):
            partial = path.with_suffix(".partial")  # so that an interrupted run leaves no short file
            partial.write_text("".join(json.dumps(as_row(*pair)) + "\n" for pair in pairs))
            partial.replace(path)
            click.echo(f"Wrote {len(pairs):,} rows to {path}", err=True)
    except OSError as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main()
