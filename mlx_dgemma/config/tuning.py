"""What differs from one machine to the next: the quickest of equivalent variants, and the price of a pass."""

from dataclasses import dataclass, fields, replace

import numpy as np


@dataclass(frozen=True, kw_only=True)
class Variants:
    """Ways to compute the same logits. The defaults hold until `mlx-dgemma tune` has timed them."""

    routing_kernel: bool = True
    combining_kernel: bool = True
    vocabulary_kernel: bool = True
    prefill_chunk: int = 1024

    def without_kernels(self) -> "Variants":
        """MLX's own operations alone, which have gradients."""
        return replace(self, **{field.name: False for field in fields(self) if field.name.endswith("_kernel")})


@dataclass(frozen=True)
class Prices:
    """Milliseconds for a pass of so many rows, the head and the sampler included. Only their ratios matter."""

    rows: list[int]  # rising, from 1
    ms: list[float]

    def of(self, rows: int) -> float:
        """On a line between the known points, and in proportion past the last."""
        return float(np.interp(rows, self.rows, self.ms)) * max(1.0, rows / self.rows[-1])


# Estimated from published times, for the 4-bit recipe at 1K of context.
M2_MAX_PRICES = Prices([1, 20, 32, 256], [14.0, 90.0, 90.0, 300.0])
