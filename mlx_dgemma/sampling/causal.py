"""One causal step: the next token, and every guessed token that would have been sampled anyway."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ..distributed.rows import Rows
from ..model.cache import Cache
from ..model.kernels.summary import NO_TOKEN
from ..model.segments import CausalSegment, Segment
from ..model.transformer import Network
from .logprobs import TokenLogprob, as_token_logprobs
from .step import require_finite
from .tokens import SamplingParams, sample_tokens
from .vocabulary import Logprobs, read_logprobs

# The most causal rows of one pass that get logits: as many as a canvas has.
MAX_CAUSAL_ROWS = 256


class SamplingInputs(NamedTuple):
    """The arrays have a row for each guessed token, and one more."""

    rule: SamplingParams
    uniforms: np.ndarray
    allowed: np.ndarray | None = None  # a bit for each token


class CausalStep(NamedTuple):
    """Every input of a causal step, so that a failed pass can be run again."""

    cache: Cache
    known: list[int]  # what the cache has yet to take in: at least the last token
    guess: list[int]
    sampling: SamplingInputs | None  # None scores the guess: all of it is kept, and nothing is added
    logprobs: int | None = None  # how many alternatives

    @property
    def read_rows(self) -> int:
        return len(self.guess) + (self.sampling is not None)

    @property
    def rows(self) -> int:
        return len(self.known) + self.read_rows - 1

    def inputs(self, network: Network) -> tuple[mx.array, Segment]:
        tokens = mx.array([*self.known, *self.guess][: self.rows])
        # Building the graph takes a good part of a causal token's time, and next to none of a canvas's.
        return network.embed(tokens), CausalSegment(self.cache, self.rows, eager=True)


class CausalResult(NamedTuple):
    tokens: list[int]
    logprobs: list[TokenLogprob] | None
    cache: Cache  # up to the last token, and without it


def position_noise(key: np.ndarray, position: int, rows: int) -> np.ndarray:
    """[rows, 2] uniforms that depend on the key and each row's position alone, so a guess cannot change them."""
    words = np.random.Philox(key=key, counter=position).random_raw((rows, 4))
    return (words[:, :2] >> 40).astype(np.float32) / 2**24


def sample_rows(
    network: Network, steps: Sequence[CausalStep], hidden: Sequence[mx.array], shares: Sequence[Rows]
) -> list[tuple[mx.array, Logprobs | None]]:
    """Lazily, a token for each row. One product serves all steps, so the embedding table is read once."""
    read = [share.own(rows[-step.read_rows :]) for step, rows, share in zip(steps, hidden, shares, strict=True)]
    logits, ends = network.head(mx.concatenate(read)), accumulate(share.count for share in shares)
    return [
        _sample(network, step, logits[end - share.count : end], share)
        for step, share, end in zip(steps, shares, ends, strict=True)
    ]


def read_causal_rows(
    network: Network, steps: Sequence[CausalStep], hidden: Sequence[mx.array]
) -> list[tuple[list[int], list[TokenLogprob] | None]]:
    """Each step's tokens, up to the first that differs from its guess."""
    shares = [Rows(network.ranks, step.read_rows) for step in steps]
    mx.eval(sampled := sample_rows(network, steps, hidden, shares))
    outputs = []
    for step, share, own in zip(steps, shares, sampled, strict=True):
        rows, logprobs = share.gather(own)
        tokens = np.array(rows).tolist()
        kept = next((index for index, token in enumerate(step.guess) if token != tokens[index]), len(step.guess))
        tokens = tokens[: kept + 1]
        finite = logprobs is None or bool(np.isfinite(logprobs.chosen[:kept]).all())
        require_finite(network, finite and NO_TOKEN not in tokens)
        outputs.append((tokens, None if logprobs is None else as_token_logprobs(tokens, logprobs)))
    return outputs


def _sample(network: Network, step: CausalStep, logits: mx.array, share: Rows) -> tuple[mx.array, Logprobs | None]:
    softcap, kernel = network.config.text.softcap, network.variants.vocabulary_kernel
    if step.sampling is None:
        tokens = share.own(mx.array(step.guess))
    else:
        rule, uniforms, allowed = step.sampling
        mask = None if allowed is None else mx.array(share.own(allowed))
        tokens = sample_tokens(logits, softcap, rule, mx.array(share.own(uniforms)), mask, kernel=kernel)
    if step.logprobs is None:
        return tokens, None
    return tokens, read_logprobs(logits, softcap, tokens, step.logprobs, kernel=kernel)
