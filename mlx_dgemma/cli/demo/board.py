"""The grid as the model's drafts fill it in."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from rich.text import Text

from .sudoku import BOX_COLUMNS, BOX_ROWS, CELLS, SIDE, Grid

_GIVEN, _GUESS, _ACCEPTED, _CORRECTED, _FRAME = "bold", "bright_black", "green", "bold yellow", "blue"


@dataclass(frozen=True)
class Board:
    puzzle: Grid
    digits: Grid  # the puzzle at first, then the model's own digits, in the given cells too
    step: int = 0
    accepted: tuple[bool, ...] = (False,) * CELLS
    corrected: frozenset[int] = frozenset()  # the cells in which a step has replaced an earlier step's digit

    def after(self, digits: Grid, accepted: Sequence[bool]) -> "Board":
        """The board after a step, from its draft's digits and accepted flags."""
        digits, flags = digits[:CELLS], tuple(accepted[:CELLS])
        changed = {cell for cell in range(CELLS) if self.step and digits[cell] != self.digits[cell]}
        return replace(self, digits=digits, step=self.step + 1, accepted=flags, corrected=self.corrected | changed)

    def draw(self) -> Text:
        lines = [_rule("┌", "┬", "┐")]
        for row in range(SIDE):
            if row and row % BOX_ROWS == 0:
                lines.append(_rule("├", "┼", "┤"))
            lines.append(self._row(row))
        lines.append(_rule("└", "┴", "┘"))
        status = f"Step {self.step}: {sum(self.accepted)} of {CELLS} accepted" if self.step else "The puzzle"
        notes = {1: Text(status), 3: Text("given", _GIVEN), 4: Text("guess", _GUESS)}
        notes |= {5: Text("accepted", _ACCEPTED), 6: Text("corrected*", _CORRECTED)}
        return Text("\n").join(Text.assemble(line, "  ", notes.get(index, "")) for index, line in enumerate(lines))

    def _row(self, row: int) -> Text:
        line = Text()
        for column in range(SIDE):
            if column % BOX_COLUMNS == 0:
                line.append("│ ", _FRAME)
            cell = row * SIDE + column
            line.append(f"{self.digits[cell] or '.'}{'*' if cell in self.corrected else ' '} ", self._style(cell))
        return line.append("│", _FRAME)

    def _style(self, cell: int) -> str:
        if self.puzzle[cell]:
            return _GIVEN if self.digits[cell] == self.puzzle[cell] else "bold red"
        if not self.accepted[cell]:
            return _GUESS
        return _CORRECTED if cell in self.corrected else _ACCEPTED


def _rule(left: str, middle: str, right: str) -> Text:
    return Text(left + middle.join(["─" * (3 * BOX_COLUMNS + 1)] * (SIDE // BOX_COLUMNS)) + right, _FRAME)
