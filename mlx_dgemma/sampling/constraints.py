"""Limits on what a step may write: banned tokens, and spans that hold one of a few token sequences."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ..model.cache import Block
from ..model.transformer import Network, softcapped
from .canvas import Noise, Prediction, advance
from .reading import Reading
from .step import CanvasState, DenoisingStep, queued


class Span(NamedTuple):
    """With one option, it is pinned."""

    start: int
    options: Sequence[Sequence[int]]
    padded: np.ndarray  # [options, width], the options as they stand on the canvas

    @property
    def rows(self) -> slice:
        return slice(self.start, self.start + self.padded.shape[1])


class Constraints(NamedTuple):
    """A span is sampled whole, so it is always one of its options."""

    spans: Sequence[Span] = ()
    allowed: mx.array | None = None  # for each row, a bit for each token that may be written there

    @property
    def has_choices(self) -> bool:
        """Scoring them takes the logits of a whole span."""
        return any(len(span.options) > 1 for span in self.spans)

    def pinned(self, tokens: np.ndarray) -> np.ndarray:
        tokens = tokens.copy()
        for span in self.spans:
            if len(span.options) == 1:
                tokens[span.rows] = span.padded[0]
        return tokens

    def score(self, logits: mx.array, softcap: float, temperature: float) -> list[mx.array]:
        return [_score(logits, span, softcap, temperature) for span in self.spans]

    def choose(
        self, scores: Sequence[mx.array], noise: Noise, prediction: Prediction, needed: np.ndarray
    ) -> list[np.ndarray]:
        """Each span's probabilities for its options. Overwrites the spans' rows of `prediction` and `needed`."""
        by_span = []
        for span, own in zip(self.spans, scores, strict=True):
            by_span.append(shares := option_probabilities(span.options, np.array(own)))
            drawn = np.searchsorted(shares.cumsum()[:-1], noise.uniforms[span.start, 0], side="right")
            prediction.argmax[span.rows] = span.padded[shares.argmax()]
            prediction.sampled[span.rows] = span.padded[drawn]
            prediction.entropy[span.rows] = -(shares * np.log(np.maximum(shares, 1e-300))).sum()
            needed[span.rows] = 1  # `conditioned` replaces these rows
        return by_span

    def conditioned(self, network: Network, conditioning: mx.array, by_span: Sequence[np.ndarray]) -> mx.array:
        for span, shares in zip(self.spans, by_span, strict=True):
            weighted = network.embed(mx.array(span.padded)) * mx.array(shares, mx.float32)[:, None, None]
            conditioning[span.rows] = weighted.sum(axis=0).astype(network.dtype)
        return conditioning


@dataclass(frozen=True, eq=False, kw_only=True)
class ConstrainedState(CanvasState):
    choice_probabilities: Sequence[np.ndarray] = ()  # each span's, for its options


@dataclass(frozen=True, eq=False, kw_only=True)
class ConstrainedStep(DenoisingStep):
    constraints: Constraints

    def finish(self, network: Network, hidden: mx.array, blocks: tuple[Block, ...]) -> ConstrainedState:
        constraints, noise = self.constraints, self.noise._replace(tokens=self.constraints.pinned(self.noise.tokens))
        divided = not constraints.has_choices
        reading = Reading(network, hidden, self.temperature, noise.uniforms, False, constraints.allowed, divided)
        scores = constraints.score(reading.logits, network.config.text.softcap, self.temperature)
        mx.eval(scores)
        by_span = constraints.choose(network.group.of_leader(scores), noise, reading.prediction, reading.needed)
        canvas = advance(self.state.canvas, reading.prediction, noise, self.settings)
        if canvas.finished:
            return ConstrainedState(canvas, choice_probabilities=by_span)
        conditioning = constraints.conditioned(network, reading.conditioning(), by_span)
        return ConstrainedState(canvas, queued(conditioning), choice_probabilities=by_span)


def banning(tokens: Sequence[int], rows: np.ndarray, vocab_size: int) -> mx.array:
    """The `allowed` that bans `tokens` wherever `rows` is true."""
    bits = np.ones(-(-vocab_size // 32) * 32, dtype=bool)
    bits[list(tokens)] = False
    return mx.array(np.where(rows[:, None], np.packbits(bits, bitorder="little").view("<u4"), np.uint32(2**32 - 1)))


def _score(logits: mx.array, span: Span, softcap: float, temperature: float) -> mx.array:
    """[options, width]: the log-probability of each option's token at each position."""
    if len(span.options) == 1:
        return mx.zeros(span.padded.shape)
    tempered = softcapped(logits[span.rows], softcap) / temperature
    own = mx.take_along_axis(tempered, mx.array(span.padded.T), axis=-1)
    return (own - mx.logsumexp(tempered, axis=-1, keepdims=True)).T


def option_probabilities(options: Sequence[Sequence[int]], scores: np.ndarray) -> np.ndarray:
    """The options form a tree of tokens. At each fork, the branches share its probability as their tokens do.

    So shared tokens and length count for nothing. Where one option ends and others go on, the one that ends takes
    the probability of every token that goes on to none.
    """
    result = np.zeros(len(options))
    forks = [(0, list(range(len(options))), 1.0)]
    while forks:
        depth, members, share = forks.pop()
        if len(members) == 1:
            result[members[0]] = share
            continue
        branches: dict[int | None, list[int]] = {}
        for member in members:
            branches.setdefault(options[member][depth] if depth < len(options[member]) else None, []).append(member)
        logs: dict[int | None, float] = {
            token: float(scores[own[0], depth]) for token, own in branches.items() if token is not None
        }
        if None in branches:
            logs[None] = np.log(max(1 - np.exp(list(logs.values())).sum(), 1e-12))
        total = np.logaddexp.reduce(list(logs.values()))
        forks += [(depth + 1, own, share * np.exp(logs[token] - total)) for token, own in branches.items()]
    return result
