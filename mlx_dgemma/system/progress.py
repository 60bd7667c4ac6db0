"""Progress of long work: a bar on a terminal, and in a log a line now and then."""

import sys
from typing import Any

from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 30


def progress_bar(*arguments: Any, **options: Any) -> tqdm:
    """It takes what `tqdm` does."""
    if sys.stderr.isatty():
        return tqdm(*arguments, **options)
    return tqdm(*arguments, file=_Lines(), mininterval=_SECONDS_BETWEEN_LINES, miniters=1, ascii=True, **options)


class _Lines:
    def write(self, drawn: str) -> None:
        if line := drawn.strip():
            print(line, file=sys.stderr, flush=True)

    def flush(self) -> None:
        """Each line was flushed."""
