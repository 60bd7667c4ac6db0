"""One causal step: the next token, and every guessed token that would have been sampled anyway."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple, cast

import mlx.core as mx
import numpy as np

from ..model.group import RowShare
from ..model.kernels.summary import NO_TOKEN
from ..model.transformer import Network
from .logprobs import TokenLogprob, as_token_logprobs
from .penalties import WIDE_SOFTCAP, Adjustment, adjusted
from .reading import require_finite
from .tokens import SamplingParams, sample_tokens
from .vocabulary import Logprobs, read_logprobs

# The most causal rows of one pass that get logits: as many as a canvas has.
MAX_CAUSAL_ROWS = 256


class SamplingInputs(NamedTuple):
    """The arrays have a row for each guessed token, and one more."""

    rule: SamplingParams
    uniforms: np.ndarray
    allowed: np.ndarray | None = None  # a bit for each token
    adjustment: Adjustment | None = None


class CausalStep(NamedTuple):
    """It reads the row of the last known token, and a row for each guessed one."""

    guess: list[int]
    sampling: SamplingInputs | None  # None scores the guess: all of it is kept, and nothing is added
    logprobs: int | None = None  # how many alternatives
    # The step after this one, where that does not depend on this one's token.
    following: "CausalStep | None" = None

    @property
    def read_rows(self) -> int:
        return len(self.guess) if self.sampling is None else len(self.guess) + 1

    @property
    def rows(self) -> int:
        """Those that it adds to the known tokens' rows."""
        return self.read_rows - 1


class CausalResult(NamedTuple):
    tokens: list[int]
    logprobs: list[TokenLogprob] | None


class SampledRows(NamedTuple):
    """A token for each row that a step reads, perhaps not computed yet."""

    tokens: mx.array
    logprobs: Logprobs | None


def position_noise(key: np.ndarray, position: int, rows: int) -> np.ndarray:
    """[rows, 2] uniforms that depend on the key and each row's position alone, so a guess cannot change them."""
    words = np.random.Philox(key=key, counter=position).random_raw((rows, 4))
    return (words[:, :2] >> 40).astype(np.float32) / 2**24


class NoiseAhead:
    """`position_noise`, drawn for many positions at once, since starting a generator costs more than its numbers."""

    def __init__(self, key: np.ndarray) -> None:
        self._key, self._start, self._uniforms = key, 0, np.empty((0, 2), np.float32)

    def at(self, position: int, rows: int) -> np.ndarray:
        if not self._start <= position <= self._start + len(self._uniforms) - rows:
            self._start, self._uniforms = position, position_noise(self._key, position, rows + MAX_CAUSAL_ROWS)
        return self._uniforms[position - self._start :][:rows]


def sample_rows(network: Network, steps: Sequence[CausalStep], hidden: Sequence[mx.array]) -> list[SampledRows]:
    """`hidden` has the rows that each step reads. One product serves all, so the embedding table is read once."""
    shares = [network.group.share_rows(step.read_rows) for step in steps]
    logits = network.head(mx.concatenate([share.own(rows) for share, rows in zip(shares, hidden, strict=True)]))
    ends = list(accumulate(share.count for share in shares))
    if network.group.count == 1 and (together := _as_one_step(steps)):
        tokens, _ = _sample(network, together, logits, RowShare(len(logits)))
        return [SampledRows(own, None) for own in mx.split(tokens, ends[:-1])]
    return [
        share.gather(_sample(network, step, logits[end - share.count : end], share))
        for step, share, end in zip(steps, shares, ends, strict=True)
    ]


def read_tokens(network: Network, guess: Sequence[int], sampled: SampledRows) -> CausalResult:
    """The tokens up to the first that differs from the guess. It waits for them."""
    tokens, logprobs = cast(list[int], sampled.tokens.tolist()), sampled.logprobs
    agreeing = (token == guessed for token, guessed in zip(tokens, guess, strict=False))
    kept = next((index for index, agrees in enumerate(agreeing) if not agrees), len(guess))
    tokens = tokens[: kept + 1]
    finite = logprobs is None or bool(np.isfinite(np.array(logprobs.chosen)[:kept]).all())
    require_finite(network, finite and NO_TOKEN not in tokens)
    return CausalResult(tokens, None if logprobs is None else as_token_logprobs(tokens, logprobs))


def _as_one_step(steps: Sequence[CausalStep]) -> CausalStep | None:
    """For several that differ only in their noise, so that the sampler runs once."""
    plain = [
        step.sampling
        for step in steps
        if step.sampling and step.sampling.allowed is None and not step.sampling.adjustment and step.logprobs is None
    ]
    if len(steps) == 1 or len(plain) < len(steps) or any(each.rule != plain[0].rule for each in plain):
        return None
    return CausalStep([], SamplingInputs(plain[0].rule, np.concatenate([each.uniforms for each in plain])))


def _sample(network: Network, step: CausalStep, logits: mx.array, share: RowShare) -> SampledRows:
    softcap, kernel = network.config.text.softcap, network.variants.vocabulary_kernel
    if step.sampling is None:
        tokens = share.own(mx.array(step.guess))
    else:
        tokens = _draw(step.sampling, logits, softcap, share, kernel)
    if step.logprobs is None:
        return SampledRows(tokens, None)
    return SampledRows(tokens, read_logprobs(logits, softcap, tokens, step.logprobs, kernel=kernel))


def _draw(sampling: SamplingInputs, logits: mx.array, softcap: float, share: RowShare, kernel: bool) -> mx.array:
    rule, uniforms, allowed, adjustment = sampling
    if adjustment:
        by_row = (mx.array(share.own(each)) for each in (adjustment.divisors, adjustment.added))
        logits, softcap = adjusted(logits, softcap, mx.array(adjustment.tokens), *by_row), WIDE_SOFTCAP
    mask = None if allowed is None else mx.array(share.own(allowed))
    return sample_tokens(logits, softcap, rule, mx.array(share.own(uniforms)), mask, kernel=kernel)
