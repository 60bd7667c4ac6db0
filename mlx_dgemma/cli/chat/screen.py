"""Permanent lines, and under them a live region that is redrawn in place.

rich's `Live` finds its region by counting rows up from the end, which goes wrong once a resize has rewrapped them.
Here the cursor rests at the region's start, and the terminal itself keeps track of that place.
"""

import os
from collections.abc import Sequence
from typing import TextIO

from rich.console import Console
from rich.text import Text
from rich.theme import Theme

_ERASE_LINE = "\x1b[2K"
# From the second column, because tmux treats an erase from the top left as `clear` and saves it to the scrollback.
_ERASE_BELOW = f"{_ERASE_LINE}\x1b[C\x1b[J\r"
_HIDE_CURSOR, _SHOW_CURSOR = "\x1b[?25l", "\x1b[?25h"
# With wrapping off a line takes one row, even where the terminal finds an emoji wider than rich does.
_WRAP_OFF, _WRAP_ON = "\x1b[?7l", "\x1b[?7h"


class Screen:
    def __init__(self, file: TextIO) -> None:
        self._file = file
        self.console = Console(file=file, theme=Theme({"markdown.code": "bold cyan"}))
        self.update_size()

    def update_size(self) -> None:
        """Read the window's size. $COLUMNS, which rich prefers, does not follow a resize."""
        columns, rows = os.get_terminal_size(self._file.fileno())
        self.console.size = (columns or 80, rows or 24)

    @property
    def region_rows(self) -> int:
        """Less than the window: a resize can rewrap the region, and rows that scroll off the top cannot be erased."""
        return max(1, self.console.height * 2 // 3)

    def draw(self, permanent: Sequence[Text] = (), region: Sequence[Text] = ()) -> None:
        """Replace the region with `permanent` lines and a new region, in one write."""
        frame = ["\r", _ERASE_BELOW if permanent else "", *(f"{self._styled(line)}\n" for line in permanent)]
        if region := region[-self.region_rows :]:
            frame += [_HIDE_CURSOR, _WRAP_OFF, *(f"{_ERASE_LINE}{self._styled(line, crop=True)}\n" for line in region)]
            frame += [_WRAP_ON, _ERASE_BELOW, f"\x1b[{len(region)}A"]
        else:
            frame += [_ERASE_BELOW, _SHOW_CURSOR]
        self._file.write("".join(frame))
        self._file.flush()

    def _styled(self, line: Text, crop: bool = False) -> str:
        with self.console.capture() as captured:
            self.console.print(line, end="", no_wrap=True, overflow="ignore", crop=crop)
        return captured.get()
