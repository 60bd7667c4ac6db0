"""Writing by causal tokens: one a pass, and with it as many guessed ones as turn out right."""

from collections.abc import Generator, Sequence
from itertools import takewhile
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ...config.tuning import Latencies
from ...sampling.causal import MAX_CAUSAL_ROWS, CausalResult, CausalStep, NoiseAhead, SamplingInputs
from ...sampling.logprobs import TokenLogprob
from ...sampling.penalties import Penalties
from ...sampling.speculation import Speculator
from ...sampling.tokens import SamplingParams
from ..context import Context
from ..options import SamplingOptions
from ..requests import ReplyRequest
from .reply import Reply

if TYPE_CHECKING:
    from ...structured.guide import Guide


class TokenRun(NamedTuple):
    """The guessed tokens that were right, and the one after them."""

    tokens: list[int]
    logprobs: list[TokenLogprob] | None
    rows: int  # of the pass that checks the whole guess


class TokenWriter:
    def __init__(
        self,
        request: ReplyRequest,
        default_temperature: float,
        context: Context,
        reply: Reply,
        guide: "Guide | None",
        noise_key: np.ndarray,
        latencies: Latencies,
    ) -> None:
        sampling = request.sampling
        temperature = default_temperature if sampling.temperature is None else sampling.temperature
        self._rule = SamplingParams(temperature, sampling.top_k, sampling.top_p, sampling.min_p)
        self._request, self._context, self._reply, self._guide = request, context, reply, guide
        self._noise, self._latencies = NoiseAhead(noise_key), latencies
        self._penalties = _make_penalties(sampling, request.prompt.tokens) if sampling.adjusts_logits else None
        self._speculator: Speculator | None = None  # made when first needed, which in diffusion is seldom

    def write(self) -> Generator[CausalStep, CausalResult, TokenRun]:
        """A pass that was queued ahead gives the first token alone. If the guess begins with it, a second follows."""
        start, guess = self._reply.positions, self._guess()
        tokens: list[int] = []
        logprobs: list[TokenLogprob] = []
        while tokens == guess[: len(tokens)]:
            self._context.write(start, tokens)
            result = yield self._step(start + len(tokens), guess[len(tokens) :])
            self._reply.totals.causal_passes += 1
            self._reply.totals.speculated_tokens += len(result.tokens) - 1
            tokens += result.tokens
            logprobs += result.logprobs or ()
        return TokenRun(tokens, None if self._request.output.logprobs is None else logprobs, len(guess) + 1)

    def is_queued_ahead(self, rows: int) -> bool:
        """Whether a pass of so many rows can be built before the token ahead of it is known."""
        return rows == 1 and not (self._guide or self._penalties)

    def observe(self, tokens: Sequence[int]) -> None:
        """All that is written, by either writer."""
        if self._speculator:
            self._speculator.observe(tokens)
        if self._penalties:
            self._penalties.observe(tokens)

    def expect(self, draft: Sequence[int]) -> None:
        """What is left of a canvas, as a guess."""
        self._started_speculator().offer(draft)

    def _step(self, position: int, guess: list[int]) -> CausalStep:
        alternatives = self._request.output.logprobs
        is_last = self._reply.left_in_memory <= position - self._reply.positions + 1
        if is_last or not self.is_queued_ahead(len(guess) + 1):
            uniforms = self._noise.at(position, len(guess) + 1)
            masks = self._guide.masks(guess) if self._guide else None
            adjustment = self._penalties.adjustment(guess) if self._penalties else None
            return CausalStep(guess, SamplingInputs(self._rule, uniforms, masks, adjustment), alternatives)
        uniforms = self._noise.at(position, 2)
        following = CausalStep([], SamplingInputs(self._rule, uniforms[1:]), alternatives)
        return CausalStep([], SamplingInputs(self._rule, uniforms[:1]), alternatives, following)

    def _guess(self) -> list[int]:
        """It stops before an end token, so that only a run's last token can end the reply."""
        if self._request.sampling.speculate is False:
            return []
        limit = self._reply.left_in_memory - 1
        guess = self._started_speculator().guess(limit, self._latency)
        guess = list(takewhile(lambda token: token not in self._reply.end_tokens, guess))
        if self._guide:
            guess = max(guess[: self._guide.valid_prefix(guess)], self._guide.forced()[:limit], key=len)
        return guess[: MAX_CAUSAL_ROWS - 1]

    def _latency(self, rows: int) -> float:
        return self._latencies.with_host(rows, self.is_queued_ahead(rows))

    def _started_speculator(self) -> Speculator:
        if self._speculator is None:
            self._speculator = Speculator(np.append(self._context.prompt.tokens, self._context.written))
            if self._request.prediction is not None:
                self._speculator.offer(self._request.prediction)
        return self._speculator


def _make_penalties(given: SamplingOptions, prompt: np.ndarray) -> Penalties:
    presence, frequency = given.presence_penalty or 0.0, given.frequency_penalty or 0.0
    return Penalties(prompt, given.logit_bias or {}, given.repetition_penalty or 1.0, presence, frequency)
