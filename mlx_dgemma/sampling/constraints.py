"""A denoising step on a canvas where some spans may only hold one of a few token sequences."""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ..config.sampler import SamplerSettings
from ..model.cache import Cache
from ..model.transformer import Model, softcapped
from .canvas import Noise, advance
from .conditioning import condition
from .step import Denoising, prediction_of
from .vocabulary import read_logits

# Far enough below any logit that the softcap puts it at its floor, and within float16.
_BANNED = -1e4


class Span(NamedTuple):
    """With one option, it is pinned."""

    start: int
    options: Sequence[Sequence[int]]
    padded: np.ndarray  # [options, width], the options as they stand on the canvas

    @property
    def rows(self) -> slice:
        return slice(self.start, self.start + self.padded.shape[1])


class Constraints(NamedTuple):
    spans: Sequence[Span]
    free_rows: np.ndarray  # [canvas], true where the banned tokens may not be written
    banned_tokens: Sequence[int]

    def pinned(self, tokens: np.ndarray) -> np.ndarray:
        tokens = tokens.copy()
        for span in self.spans:
            if len(span.options) == 1:
                tokens[span.rows] = span.padded[0]
        return tokens


def denoise_within(
    model: Model, cache: Cache, state: Denoising, noise: Noise, settings: SamplerSettings, constraints: Constraints
) -> tuple[Denoising, list[np.ndarray]]:
    """One step, and each span's probabilities for its options. A span is sampled whole, so it is always an option."""
    config, temperature = model.config.text, settings.temperature(state.canvas.steps)
    banned: np.ndarray = np.isin(np.arange(config.vocab_size), constraints.banned_tokens)
    logits = model.predict(cache, mx.array(state.canvas.tokens), state.conditioning)
    logits = mx.where(mx.array(constraints.free_rows)[:, None] & mx.array(banned), _BANNED, logits)
    reading = read_logits(logits, config.softcap, mx.array(temperature), mx.array(noise.uniforms))
    scores = [_score(logits, span, config.softcap, temperature) for span in constraints.spans]
    mx.eval(reading, scores)

    prediction, needed = prediction_of(model, reading), np.array(reading.needed)
    chances = [
        option_probabilities(span.options, np.array(each)) for span, each in zip(constraints.spans, scores, strict=True)
    ]
    for span, chance in zip(constraints.spans, chances, strict=True):
        drawn = np.searchsorted(chance.cumsum()[:-1], noise.uniforms[span.start, 0], side="right")
        prediction.argmax[span.rows] = span.padded[chance.argmax()]
        prediction.sampled[span.rows] = span.padded[drawn]
        prediction.entropy[span.rows] = -(chance * np.log(np.maximum(chance, 1e-300))).sum()
        needed[span.rows] = 1  # their conditioning is replaced below
    canvas = advance(state.canvas, prediction, noise._replace(tokens=constraints.pinned(noise.tokens)), settings)
    if canvas.finished:
        return Denoising(canvas), chances

    conditioning = condition(model, reading, needed)
    for span, chance in zip(constraints.spans, chances, strict=True):
        weighted = model.embed(mx.array(span.padded)) * mx.array(chance, mx.float32)[:, None, None]
        conditioning[span.rows] = weighted.sum(axis=0).astype(model.dtype)
    mx.eval(conditioning)
    return Denoising(canvas, conditioning), chances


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
