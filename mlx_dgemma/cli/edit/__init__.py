"""`mlx-dgemma edit`: its flags, and the file that a reply makes."""

from .command import edit

__all__ = ["edit"]
