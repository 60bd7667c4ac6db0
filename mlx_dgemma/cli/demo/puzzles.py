"""A 6x6 puzzle as people type it."""

import re

from .sudoku import CELLS, SIDE, Grid, clashes, solutions

_BLANKS = "0._"
# What stands between cells in a drawn grid, a list or a CSV file.
_SEPARATORS = re.compile(r"[\s,;|+\-=/\[\]\"'\u2500-\u257f]")


def read_puzzle(text: str) -> Grid:
    cells = _SEPARATORS.sub("", text)
    form = f"Give {CELLS} digits from 1 to {SIDE}, row by row, with 0 or . for a blank."
    if len(cells) == 81:
        raise ValueError(f"This seems to be a 9x9 puzzle, and the built-in model knows only 6x6. {form}")
    if stray := re.search(f"[^1-{SIDE}{_BLANKS}]", cells):
        raise ValueError(f"The puzzle holds {stray[0]!r}. {form}")
    if len(cells) != CELLS:
        raise ValueError(f"The puzzle has {len(cells)} cells. {form}")
    puzzle = tuple(0 if cell in _BLANKS else int(cell) for cell in cells)
    if clashing := clashes(puzzle):
        row, column = divmod(cell := min(clashing), SIDE)
        raise ValueError(
            f"The {puzzle[cell]} in row {row + 1}, column {column + 1} is there twice in its row, column or box. "
            "Check the givens; a box is 2 rows by 3 columns."
        )
    if next(solutions(puzzle), None) is None:
        raise ValueError("The puzzle has no solution. Check the givens; a box is 2 rows by 3 columns.")
    return puzzle
