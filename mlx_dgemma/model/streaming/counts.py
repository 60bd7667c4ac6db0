"""What reading experts from disk has cost."""

from dataclasses import dataclass


@dataclass
class ReadCounts:
    """Since the model was loaded. An expert counts once for each pass that uses it."""

    hits: int = 0
    misses: int = 0
    bytes: int = 0  # those of wrong guesses included
    waited_seconds: float = 0.0
