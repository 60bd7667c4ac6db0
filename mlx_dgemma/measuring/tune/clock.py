"""Timing several things against each other."""

import time
from collections.abc import Callable, Sequence
from statistics import median

MIN_ROUNDS, MAX_ROUNDS = 3, 15


def time_in_turn(runs: Sequence[Callable[[], object]], seconds: float) -> list[float]:
    """Each one's median in ms, over as many rounds as fit in `seconds`.

    They take turns, so that a machine that warms up slows all alike. A first round compiles, and is not counted.
    """
    for run in runs:
        run()
    times: list[list[float]] = [[] for _ in runs]
    while len(times[0]) < MIN_ROUNDS or (len(times[0]) < MAX_ROUNDS and sum(map(sum, times)) < seconds):
        for run, own in zip(runs, times, strict=True):
            began = time.perf_counter()
            run()
            own.append(time.perf_counter() - began)
    return [1e3 * median(own) for own in times]
