"""`mlx-dgemma demo`: its flags, its puzzles, and the board that it draws."""

from .command import demo

__all__ = ["demo"]
