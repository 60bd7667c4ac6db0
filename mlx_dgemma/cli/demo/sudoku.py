"""The rules of 6x6 Sudoku. The solver only makes and checks puzzles; it answers none."""

import random
from collections.abc import Iterator
from itertools import islice

Grid = tuple[int, ...]  # row by row, 0 for a blank

SIDE, BOX_ROWS, BOX_COLUMNS = 6, 2, 3
CELLS = SIDE * SIDE

_DIGITS = range(1, SIDE + 1)


def _units(cell: int) -> set[tuple[object, ...]]:
    row, column = divmod(cell, SIDE)
    return {("row", row), ("column", column), ("box", row // BOX_ROWS, column // BOX_COLUMNS)}


# For each cell, the others in its row, column or box.
_PEERS = [[other for other in range(CELLS) if other != cell and _units(other) & _units(cell)] for cell in range(CELLS)]


def as_text(grid: Grid) -> str:
    return " ".join(map(str, grid))


def read_reply(text: str) -> Grid:
    """A word that is not one digit becomes a blank."""
    return tuple(int(word) if word in set("123456789") else 0 for word in text.split())


def solves(reply: Grid, puzzle: Grid) -> bool:
    return (
        len(reply) == CELLS
        and all(digit in _DIGITS and given in (0, digit) for given, digit in zip(puzzle, reply, strict=True))
        and not clashes(reply)
    )


def clashes(grid: Grid) -> set[int]:
    """The cells whose digit is there twice in their row, column or box."""
    return {cell for cell, digit in enumerate(grid) if digit and any(grid[peer] == digit for peer in _PEERS[cell])}


def solutions(puzzle: Grid, rng: random.Random | None = None) -> Iterator[Grid]:
    """By backtracking, from the cell with the fewest digits left. The givens must not clash."""
    if all(puzzle):
        yield puzzle
        return
    taken = {cell: {0, *(puzzle[peer] for peer in _PEERS[cell])} for cell in range(CELLS) if not puzzle[cell]}
    cell = max(taken, key=lambda each: len(taken[each]))
    left = [digit for digit in _DIGITS if digit not in taken[cell]]
    if rng:
        rng.shuffle(left)
    for digit in left:
        yield from solutions(_with(puzzle, cell, digit), rng)


def make_puzzle(rng: random.Random, givens: int) -> Grid:
    """A puzzle with one solution. It is very slow near the minimum number of givens."""
    while True:
        puzzle = next(solutions((0,) * CELLS, rng))
        for cell in rng.sample(range(CELLS), CELLS):
            if CELLS - puzzle.count(0) == givens:
                return puzzle
            harder = _with(puzzle, cell, 0)
            if len(list(islice(solutions(harder), 2))) == 1:
                puzzle = harder


def _with(grid: Grid, cell: int, digit: int) -> Grid:
    return (*grid[:cell], digit, *grid[cell + 1 :])
