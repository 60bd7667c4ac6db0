"""One read of a canvas that has noise only in its blanks: how likely each blank's options are."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ..model.cache import Block, Cache
from ..model.segments import CanvasSegment, CausalSegment, Segment
from ..model.transformer import Network, softcapped
from .reading import require_finite
from .step import CanvasStep

Options = Sequence[Sequence[int]]


class BlankReading(NamedTuple):
    probabilities: np.ndarray  # by option
    coverage: float
    entropy: float  # in nats: of its first row over the vocabulary, or over its options if that is more


@dataclass(frozen=True, eq=False)
class BlanksStep(CanvasStep):
    """At temperature 1 and without self-conditioning, so the model has not seen a guess of its own."""

    tokens: np.ndarray
    blanks: Sequence[tuple[int, Options]]  # each one's first row

    @property
    def rows(self) -> int:
        return len(self.tokens)

    def inputs(self, network: Network, cache: Cache, after: CausalSegment | None) -> tuple[mx.array, Segment]:
        return network.embed_canvas(mx.array(self.tokens), None), CanvasSegment(cache, self.rows, after=after)

    def finish(self, network: Network, hidden: mx.array, blocks: tuple[Block, ...]) -> list[BlankReading]:
        """Only the blanks' rows get logits."""
        wanted = [_by_position(options) for _, options in self.blanks]
        rows = [start + row for (start, _), own in zip(self.blanks, wanted, strict=True) for row in range(len(own))]
        logits = network.head(hidden[mx.array(rows)])
        capped = softcapped(logits, network.config.text.softcap)
        logprobs = capped - mx.logsumexp(capped, axis=-1, keepdims=True)
        firsts = np.cumsum([0, *map(len, wanted)])[:-1].tolist()
        scores = [
            mx.take_along_axis(logprobs[first : first + len(own)], mx.array(own), axis=-1).T
            for first, own in zip(firsts, wanted, strict=True)
        ]
        entropies = -(mx.exp(logprobs) * logprobs).sum(axis=-1)[mx.array(firsts)]
        mx.eval(arrays := [mx.isfinite(logits).all().astype(mx.float32), entropies, *scores])
        finite, entropies, *scores = network.group.of_leader(arrays)
        require_finite(network, bool(finite))
        readings = []
        for (_, options), own, entropy in zip(self.blanks, scores, np.array(entropies).tolist(), strict=True):
            shares, coverage = weigh_options(options, np.array(own))
            among_options = float(-(shares * np.log(np.maximum(shares, 1e-300))).sum())
            readings.append(BlankReading(shares, coverage, max(entropy, among_options)))
        return readings


def _by_position(options: Options) -> np.ndarray:
    """[width, options]. Past an option's end stands any token, whose score is not used."""
    width = max(map(len, options))
    return np.array([[*option, *[0] * (width - len(option))] for option in options], np.int32).T.copy()


def weigh_options(options: Options, scores: np.ndarray) -> tuple[np.ndarray, float]:
    """Their probabilities and their coverage, from the log-probability of each one's tokens, [options, width].

    The options form a tree of tokens. At each fork, the branches share its probability as their tokens do, so shared
    tokens and length count for nothing. Where one option ends and others go on, the one that ends takes the
    probability of every token that goes on to none. Coverage is how likely the tokens are that settle on any option.
    """
    shares, coverage = np.zeros(len(options)), 0.0
    forks = [(0, list(range(len(options))), 1.0, 1.0)]
    while forks:
        depth, members, share, reached = forks.pop()
        if depth and len(members) == 1:
            shares[members[0]] = share
            coverage += reached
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
        for token, own in branches.items():
            forks.append((depth + 1, own, share * np.exp(logs[token] - total), reached * np.exp(logs[token])))
    return shares, min(1.0, float(coverage))
