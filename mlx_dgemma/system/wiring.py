"""Wiring the GPU's memory, which keeps macOS from paging the weights out between two passes.

Wiring has panicked the kernel in processes whose requests overlap (mlx issue 3186). So memory is wired for a reply that
runs alone, as mlx-lm does it, and never again once requests can overlap. `MLX_DGEMMA_WIRE_MEMORY` forces either way.
"""

import os
import threading

import mlx.core as mx

_VARIABLE = "MLX_DGEMMA_WIRE_MEMORY"


class Wiring:
    """The limit belongs to the process, so all engines report to `WIRING`."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # a stream that the garbage collector closes reports too
        self._requests: dict[int, int] = {}  # by engine
        self._can_overlap = False
        self._limit_before: int | None = None  # None while nothing is wired

    def update(self, engine: object, requests: int, can_overlap: bool) -> None:
        """Between two passes, with the number of requests that the engine has."""
        with self._lock:
            if self._requests.get(id(engine), 0) == requests and can_overlap <= self._can_overlap:
                return
            forced = read_wiring_variable()
            self._requests[id(engine)] = requests
            total = sum(self._requests.values())
            self._can_overlap = self._can_overlap or can_overlap or total > 1
            self._set(forced if forced is not None else total == 1 and not self._can_overlap)

    def _set(self, wired: bool) -> None:
        working_set = mx.device_info().get("max_recommended_working_set_size")
        if not working_set or wired == (self._limit_before is not None):
            return
        mx.synchronize()  # the limit must not change under a queued pass
        if self._limit_before is None:
            self._limit_before = mx.set_wired_limit(int(working_set))
        else:
            mx.set_wired_limit(self._limit_before)
            self._limit_before = None


def read_wiring_variable() -> bool | None:
    value = os.environ.get(_VARIABLE)
    if value not in (None, "", "0", "1"):
        raise ValueError(f"{_VARIABLE} must be 1 (always) or 0 (never), not {value!r}. Change it, or unset it.")
    return value == "1" if value else None


WIRING = Wiring()
