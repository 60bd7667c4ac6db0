"""What `tune` measures on each machine: the fastest of equivalent code paths, and a pass's latency by its rows."""

import re
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np


@dataclass(frozen=True, kw_only=True)
class Variants:
    """Ways to compute the same logits. The defaults hold until `mlx-dgemma tune` has timed them."""

    compiled_layers: bool = True  # see model/compiled.py
    routing_kernel: bool = True
    combining_kernel: bool = True
    vocabulary_kernel: bool = True
    norms_kernel: bool = True  # a layer's norms and residual sums, in two kernels
    heads_kernel: bool = True  # the norms and the rotation of queries, keys and values, in one
    attention_kernel: bool = False  # MLX's fused attention wherever it has one, and not only where it would choose it
    attention_block: int = 1 << 21  # without it, the most query-key pairs that a global layer scores at once
    conditioning_product: str = "batched"  # how probabilities multiply quantized embeddings: see model/mixing.py
    prefill_chunk: int = 1024

    def without_kernels(self) -> "Variants":
        """MLX's own operations alone, which have gradients."""
        off: dict[str, Any] = {field.name: False for field in fields(self) if field.name.endswith("_kernel")}
        return replace(self, **off)


class Choice(NamedTuple):
    options: tuple[Any, ...]
    # See tune/passes.py.
    timed_on: Literal["step", "step and tokens", "step and prefill", "long step", "unsure step", "prefill"]


# What `tune` times, in this order: a row for each field of `Variants`.
CHOICES = {
    "compiled_layers": Choice((True, False), "step and tokens"),
    "routing_kernel": Choice((True, False), "step and tokens"),
    "combining_kernel": Choice((True, False), "step"),
    "vocabulary_kernel": Choice((True, False), "step and tokens"),
    "norms_kernel": Choice((True, False), "step and tokens"),
    "heads_kernel": Choice((True, False), "step and tokens"),
    "attention_kernel": Choice((False, True), "step and prefill"),
    "attention_block": Choice((1 << 18, 1 << 19, 1 << 20, 1 << 21), "long step"),
    "conditioning_product": Choice(("batched", "decoded", "whole"), "unsure step"),
    "prefill_chunk": Choice((256, 512, 1024), "prefill"),
}


@dataclass(frozen=True)
class Latencies:
    """Milliseconds for a pass of so many rows, the head and the sampler included. Only their ratios matter."""

    rows: list[int]  # rising, from 1
    ms: list[float]
    # How long the GPU waits for the host between two passes, unless the second was queued ahead.
    host_ms: float = 0.0

    def __post_init__(self) -> None:
        rising = self.rows[:1] == [1] and self.rows == sorted(set(self.rows))
        if not rising or len(self.ms) != len(self.rows) or min(self.ms) <= 0:
            raise ValueError("latencies need rows that rise from 1, each with a time above 0")
        if self.host_ms < 0:
            raise ValueError("host_ms cannot be below 0")

    def of(self, rows: int) -> float:
        """Without the host's share. Interpolated linearly, and proportional to `rows` past the last point."""
        if rows not in self._known:
            self._known[rows] = float(np.interp(rows, self.rows, self.ms)) * max(1.0, rows / self.rows[-1])
        return self._known[rows]

    def with_host(self, rows: int, queued_ahead: bool = False) -> float:
        return self.of(rows) + (0.0 if queued_ahead else self.host_ms)

    @cached_property
    def _known(self) -> dict[int, float]:
        return {}


# About what `benchmarks.host_time` measures between two steps, on a machine that is not busy.
_HOST_MS = 0.5


def _estimate(token_ms: float, narrow_ms: float, canvas_ms: float) -> Latencies:
    """A pass of up to 32 rows is bound by memory bandwidth, and a whole canvas by compute."""
    return Latencies([1, 20, 32, 256], [token_ms, narrow_ms, narrow_ms, canvas_ms], _HOST_MS)


# Estimates from others' published times, for the 4-bit recipe at 1K of context. docs/tune.md has the sources.
M2_MAX_LATENCIES = _estimate(14.0, 90.0, 300.0)
_ESTIMATES = {
    r"Apple M([5-9]|\d\d)\b.*": _estimate(9.0, 59.0, 178.0),  # an M5 Max
    r"Apple M\d Ultra": _estimate(13.0, 84.0, 261.0),  # an M2 Ultra
    r"Apple M\d( Pro)?": _estimate(37.0, 240.0, 940.0),  # an M3 Pro
}


def estimated_latencies(chip: str) -> Latencies:
    """The estimate for the most similar chip that has published times."""
    return next(
        (latencies for pattern, latencies in _ESTIMATES.items() if re.fullmatch(pattern, chip)), M2_MAX_LATENCIES
    )
