"""An image as the vision tower takes it. `images.py` makes one from a file."""

from dataclasses import dataclass

import numpy as np

IMAGE_TOKENS = (70, 140, 280, 560, 1120)  # the budgets that the reference offers


@dataclass(frozen=True, eq=False)
class Patches:
    levels: np.ndarray  # uint8 pixel values: [rows, columns, values of a patch]
    tokens: int  # how many placeholders it fills
    digest: bytes

    @property
    def pixels(self) -> np.ndarray:
        """From 0 to 1, rounded as the reference's processor rounds them."""
        return (self.levels * (1 / 255)).astype(np.float32)
