"""`mlx-dgemma chat`: its flags, its conversation, and the terminal."""

from .command import chat

__all__ = ["chat"]
