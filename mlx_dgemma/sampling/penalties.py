"""`logit_bias` and the penalties for repeating, which change a causal row's logits before the temperature does.

A row that checks a guess counts the guessed tokens before it as written. So speculation yields the same tokens.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ..model.transformer import softcapped

# The sampler softcaps what it is given. Adjusted logits may pass the model's cap, so they go in under this wider one.
WIDE_SOFTCAP = 256.0
_LARGEST = 0.98 * WIDE_SOFTCAP


class Adjustment(NamedTuple):
    """For the few tokens that are affected. The other arrays are [rows, tokens]."""

    tokens: np.ndarray
    divisors: np.ndarray  # of a positive logit; a negative one is multiplied
    added: np.ndarray


class Penalties:
    """`repetition` counts the prompt too, as in `transformers`. The other two count the reply alone, as at OpenAI."""

    def __init__(
        self, prompt: np.ndarray, bias: Mapping[int, float], repetition: float, presence: float, frequency: float
    ) -> None:
        self._bias, self._repetition, self._presence, self._frequency = bias, repetition, presence, frequency
        self._in_prompt = np.unique(prompt if repetition != 1 else prompt[:0])
        self._written: Counter[int] = Counter()

    def observe(self, tokens: Sequence[int]) -> None:
        self._written.update(tokens)

    def adjustment(self, guess: Sequence[int]) -> Adjustment:
        """With a row for each guessed token, and one more."""
        tokens = np.union1d(self._in_prompt, np.array([*self._bias, *self._written, *guess], np.int32))
        counts = np.tile(_by_token(tokens, self._written), (len(guess) + 1, 1))
        for row, place in enumerate(np.searchsorted(tokens, guess), 1):
            counts[row:, place] += 1
        is_written = counts > 0
        divisors = np.where(is_written | np.isin(tokens, self._in_prompt), self._repetition, 1)
        added = _by_token(tokens, self._bias) - np.where(is_written, self._presence, 0) - self._frequency * counts
        return Adjustment(tokens, divisors.astype(np.float32), added.astype(np.float32))


def adjusted(logits: mx.array, softcap: float, tokens: mx.array, divisors: mx.array, added: mx.array) -> mx.array:
    """Float32 logits that `WIDE_SOFTCAP` turns into the softcapped and adjusted ones."""
    capped = softcapped(logits, softcap)
    own = capped[:, tokens]
    capped[:, tokens] = mx.clip(mx.where(own > 0, own / divisors, own * divisors) + added, -_LARGEST, _LARGEST)
    # An overflow stays what it is, for the sampler to report.
    return mx.where(mx.isfinite(logits), mx.arctanh(capped / WIDE_SOFTCAP) * WIDE_SOFTCAP, logits)


def _by_token(tokens: np.ndarray, values: Mapping[int, float]) -> np.ndarray:
    result = np.zeros(len(tokens))
    result[np.searchsorted(tokens, list(values))] = list(values.values())
    return result
