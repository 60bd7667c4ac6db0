"""Logits that stand in for the real model's over one long canvas."""

import mlx.core as mx
import numpy as np

from mlx_dgemma.sampling.vocabulary import read_logits

WIDTH, VOCAB, SOFTCAP, TEMPERATURE, ENTROPY_BOUND = 256, 262_144, 30.0, 0.75, 0.1
# Medians over ten long canvases of the real model, from the log of github.com/mmastrac/diffgemma.
_STEPS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 14, 16)
_ACCEPTED = (3, 6, 15, 20, 30, 60, 63, 137, 184, 195, 220)
_MEAN_ENTROPY = (4.06, 2.98, 2.68, 2.08, 1.41, 1.15, 1.16, 0.67, 0.47, 0.27, 0.04)


def canvas_entropies() -> list[np.ndarray]:
    """Each step's entropy by row: a power of the row's rank, fitted to the step's mean and its accepted count."""
    steps = []
    for step in range(1, 17):
        accepted, mean = (np.interp(step, _STEPS, values) for values in (_ACCEPTED, _MEAN_ENTROPY))
        power = np.log(ENTROPY_BOUND / (WIDTH * mean)) / np.log((round(accepted) - 0.5) / WIDTH)
        steps.append(np.diff((np.arange(WIDTH + 1) / WIDTH) ** power) * WIDTH * mean)
    return steps


class ZipfRows:
    """Rows whose k-th likeliest token has a probability proportional to (k + offset) ** -exponent, after temperature.

    The tail covers the whole vocabulary, and a lower exponent makes it heavier. The offset sets a row's entropy.
    Each row has its own random order of tokens. Rows are read independently, so one ladder of them serves all steps.
    """

    def __init__(self, exponent: float) -> None:
        random, ranks = np.random.default_rng(0), np.arange(VOCAB)
        entropies, needed = [], []
        for offsets in np.geomspace(1e-5, 1e4, 192).reshape(-1, 32, 1):
            tempered = np.maximum(25 - TEMPERATURE * exponent * np.log1p(ranks / offsets), -29.9)
            raw = random.permuted(SOFTCAP * np.arctanh(tempered / SOFTCAP), axis=-1)
            reading = read_logits(mx.array(raw).astype(mx.float16), SOFTCAP, mx.array(TEMPERATURE), mx.zeros((32, 2)))
            entropies += reading.entropy.tolist()
            needed += reading.needed.tolist()
        self._entropies, self._needed = np.maximum.accumulate(entropies), np.array(needed)

    def needed(self, entropies: np.ndarray) -> np.ndarray:
        """How many candidates self-conditioning needs. Each row takes the next rung up, which errs on the dear side."""
        return self._needed[np.minimum(np.searchsorted(self._entropies, entropies), len(self._needed) - 1)]
