"""Making and checking Sudoku puzzles of 6 or 9 rows. The solver only makes and checks puzzles; it answers none."""

import math
import random
from collections.abc import Iterator
from functools import cache
from itertools import islice

Grid = tuple[int, ...]  # row by row, 0 for a blank

BOX_COLUMNS = 3


def side_of(grid: Grid) -> int:
    return math.isqrt(len(grid))


def as_text(grid: Grid) -> str:
    return " ".join(map(str, grid))


def read_reply(text: str) -> Grid:
    """A word that is not one digit becomes a blank."""
    return tuple(int(word) if word in set("123456789") else 0 for word in text.split())


def solves(reply: Grid, puzzle: Grid) -> bool:
    digits = range(1, side_of(puzzle) + 1)
    return (
        len(reply) == len(puzzle)
        and all(digit in digits and given in (0, digit) for given, digit in zip(puzzle, reply, strict=True))
        and not clashes(reply)
    )


def clashes(grid: Grid) -> set[int]:
    """The cells whose digit is there twice in their row, column or box."""
    cells_by_digit: dict[tuple[int, int], list[int]] = {}
    for cell, units in enumerate(_units(side_of(grid))):
        for unit in units if grid[cell] else ():
            cells_by_digit.setdefault((unit, grid[cell]), []).append(cell)
    return {cell for cells in cells_by_digit.values() if len(cells) > 1 for cell in cells}


def solutions(puzzle: Grid, rng: random.Random | None = None) -> Iterator[Grid]:
    """By backtracking, from the cell with the fewest digits left."""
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

    if not clashes(puzzle):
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
