"""`mlx-dgemma decide`: one text, or a table of them."""

from .command import decide

__all__ = ["decide"]
