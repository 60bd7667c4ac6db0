"""`mlx-dgemma generate`: one prompt, or a file of them."""

from .command import generate

__all__ = ["generate"]
