"""`mlx-dgemma finetune`: its flags, and the test rows that it scores."""

from .command import finetune

__all__ = ["finetune"]
