"""What stands in for the real model's logits over a typical canvas."""

import functools

import numpy as np

from mlx_dgemma.sampling.vocabulary import MAX_DROPPED_MASS

WIDTH, VOCAB, ENTROPY_BOUND = 256, 262_144, 0.1
# By step, over 250 canvases of the real model, from github.com/jonahbernard/diffgemma-probing.
MEAN_ENTROPY = (4.00, 3.56, 3.00, 2.40, 1.80, 1.26, 0.84, 0.54, 0.34, 0.21, 0.12, 0.076, 0.049, 0.034, 0.025, 0.018)
# Accepted rows by step: medians over ten long canvases, from the log of github.com/mmastrac/diffgemma.
_ACCEPTED = {1: 3, 2: 6, 3: 15, 4: 20, 5: 30, 6: 60, 8: 63, 10: 137, 12: 184, 14: 195, 16: 220}


def canvas_entropies() -> list[np.ndarray]:
    """Each step's entropy by row: a power of the row's rank, fitted to the step's mean and its accepted count."""
    steps = []
    for step, mean in enumerate(MEAN_ENTROPY, 1):
        accepted = np.interp(step, list(_ACCEPTED), list(_ACCEPTED.values()))
        power = np.log(ENTROPY_BOUND / (WIDTH * mean)) / np.log((round(accepted) - 0.5) / WIDTH)
        steps.append(np.diff((np.arange(WIDTH + 1) / WIDTH) ** power) * WIDTH * mean)
    return steps


def short_reply_entropies() -> list[np.ndarray]:
    """A 12-token reply, with the accepted counts that diffgemma's log shows for one. Its padding settles first."""
    steps = []
    for accepted in (5, 251, 254, 256, 256):
        # The rule also takes the surest of the rows that are over the bound.
        steps.append(np.array([*[MEAN_ENTROPY[0]] * (WIDTH - accepted), 2 * ENTROPY_BOUND, *[1e-4] * (accepted - 1)]))
    return steps


def candidates_needed(entropies: np.ndarray, exponent: float) -> np.ndarray:
    """How many of its likeliest tokens self-conditioning needs, for each row of these entropies.

    A row's k-th likeliest token has a probability proportional to (k + offset) ** -exponent, over the whole
    vocabulary. A lower exponent makes the tail heavier, and the offset sets the entropy. Each row takes the next rung
    up a ladder of offsets, which errs on the dear side.
    """
    ladder, needed = _ladder(exponent)
    return needed[np.minimum(np.searchsorted(ladder, entropies), len(ladder) - 1)]


@functools.cache
def _ladder(exponent: float) -> tuple[np.ndarray, np.ndarray]:
    entropies, needed = [], []
    for offset in np.geomspace(1e-5, 1e4, 192):
        logits = -exponent * np.log1p(np.arange(VOCAB) / offset)
        weights = np.exp(logits)
        cumulative = weights.cumsum()
        entropies.append(np.log(cumulative[-1]) - weights @ logits / cumulative[-1])
        needed.append(1 + np.searchsorted(cumulative, (1 - MAX_DROPPED_MASS) * cumulative[-1]))
    return np.array(entropies), np.array(needed)
