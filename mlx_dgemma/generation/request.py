"""One request, as a state that a scheduler advances a pass at a time: a prefill chunk, a step or a commit."""

import time
from collections.abc import Sequence
from dataclasses import replace

import mlx.core as mx
import numpy as np

from ..model.cache import Cache
from ..model.memory import cache_bytes
from ..model.transformer import Model
from ..sampling.canvas import Canvas, draw_noise, draw_tokens
from ..sampling.step import Denoising, Step
from ..text.prompt import Prompt
from ..text.reply import Parts, ReplyParser
from ..text.tokenizer import Tokenizer
from .context import Context
from .options import Options
from .response import Draft, FinishReason, GenerationResponse


class Request:
    """Between two passes it holds only evaluated arrays: any thread may go on, and dropping it cancels."""

    def __init__(self, model: Model, tokenizer: Tokenizer, prompt: Prompt, options: Options, drafts: bool) -> None:
        self._model, self._tokenizer, self.prompt = model, tokenizer, prompt
        self._options, self._drafts = options, drafts
        self._settings = model.config.sampler.overridden(options.sampler)
        self.context = Context(model, tokenizer, prompt, options, self._settings.canvas_length)
        self._random = np.random.default_rng(options.seed)
        self._parser = ReplyParser(tokenizer, prompt.tokens, options.stop)
        self._end_tokens = tokenizer.end_tokens(model.config)

        # In positions, padding included: a model that only pads must end too.
        left = model.config.text.max_position_embeddings - len(prompt.tokens)
        self._max_positions = left if options.max_tokens == -1 else min(left, options.max_tokens)
        self._positions = 0

        self._denoising: Denoising | None = None
        self._uncommitted: np.ndarray | None = None
        self._totals = GenerationResponse(prompt_tokens=len(prompt.tokens))
        self._generation_seconds = 0.0

    @property
    def canvas_length(self) -> int:
        return self._settings.canvas_length

    @property
    def memory(self) -> int:
        """The most that it will hold between passes, in bytes."""
        config, dtype = self._model.config.text, self._model.dtype
        longest = min(len(self.prompt.tokens) + self._max_positions, self.context.max_length)
        # Fast mode keeps the canvas's keys and values, and during a step the old ones too.
        frozen = 2 * cache_bytes(config, dtype, self.canvas_length) * self._settings.fast
        return cache_bytes(config, dtype, longest) + frozen + self.canvas_length * config.hidden_size * dtype.size

    @property
    def pending_tokens(self) -> int:
        """What the cache has to take in before the next step."""
        return self.context.unread_tokens if self._uncommitted is None else len(self._uncommitted)

    def extend(self, others: Sequence[Context]) -> int:
        """Prefill a chunk, or commit a canvas. Returns how many tokens were computed."""
        if (tokens := self._uncommitted) is None:
            return self.context.prefill_some(others)
        began = time.perf_counter()
        self.context.commit(tokens, others)
        self._generation_seconds += time.perf_counter() - began
        self._uncommitted = None
        return len(tokens)

    def next_step(self) -> Step:
        state = self._denoising or self._new_canvas(self.canvas_length)
        noise = draw_noise(self._random, len(state.canvas.tokens), self._model.config.text.vocab_size)
        return Step(self.context.cache, state, noise, self._settings)

    def finish_step(self, state: Denoising, seconds: float) -> list[GenerationResponse]:
        self._denoising, canvas = state, state.canvas
        self._generation_seconds += seconds
        self._totals = replace(self._totals, denoising_steps=self._totals.denoising_steps + 1)
        responses = [self._response(Parts(), draft=_draft(canvas, self._positions))] if self._drafts else []
        if canvas.finished:
            self._denoising = None
            self._totals = replace(self._totals, canvases=self._totals.canvases + 1)
            responses += self._finish_canvas(canvas)
        return responses

    def release(self) -> None:
        """Free its arrays, whoever still holds the request."""
        self.context.cache, self._denoising = Cache.empty(self._model.config.text), None

    def _new_canvas(self, width: int) -> Denoising:
        config = self._model.config.text
        width = min(width, config.max_position_embeddings - len(self.prompt.tokens) - self._positions)
        return Denoising(Canvas(draw_tokens(self._random, width, config.vocab_size)))

    def _finish_canvas(self, canvas: Canvas) -> list[GenerationResponse]:
        assert canvas.prediction is not None
        written = canvas.prediction.argmax[: self._max_positions - self._positions].tolist()
        end = next((index for index, token in enumerate(written) if token in self._end_tokens), None)
        tokens = [token for token in written[:end] if token != self._model.config.pad_token]
        if end is not None and self._should_retry(canvas, tokens):
            self._totals = replace(self._totals, retried=True)
            self._denoising = self._new_canvas(len(canvas.tokens) // 2)
            return []

        self._positions += len(written)
        out_of_memory = len(self.prompt.tokens) + self._positions > self.context.max_length
        last = end is not None or self._positions >= self._max_positions or out_of_memory
        parts = self._parser.feed(tokens, last=last)
        done = last or self._parser.stopped
        self._uncommitted = None if done else canvas.prediction.argmax
        self._totals = replace(
            self._totals,
            generation_tokens=self._totals.generation_tokens + len(parts.tokens),
            converged=self._totals.converged and canvas.converged,
            finish_reason=self._finish_reason(ended=end is not None) if done else None,
        )
        return [self._response(parts)]

    def _should_retry(self, canvas: Canvas, tokens: list[int]) -> bool:
        if not self._options.retry_empty or self._totals.retried or self._positions or len(canvas.tokens) < 2:
            return False
        parts = ReplyParser(self._tokenizer, self.prompt.tokens).feed(tokens, last=True)
        return not (parts.text.strip() or parts.reasoning.strip() or parts.tool_calls)

    def _finish_reason(self, ended: bool) -> FinishReason:
        if not (ended or self._parser.stopped):
            return "length"
        return "tool_calls" if self._parser.call_count else "stop"

    def _response(self, parts: Parts, draft: Draft | None = None) -> GenerationResponse:
        totals = self._totals
        prefilled = totals.prompt_tokens - self.context.cached_tokens
        return replace(
            totals,
            text=parts.text,
            tokens=parts.tokens,
            reasoning=parts.reasoning,
            tool_calls=parts.tool_calls,
            draft=draft,
            cached_tokens=self.context.cached_tokens,
            prompt_tps=prefilled / self.context.prefill_seconds if prefilled else 0.0,
            generation_tps=totals.generation_tokens / self._generation_seconds,
            peak_memory=mx.get_peak_memory() / 1e9,
        )


def _draft(canvas: Canvas, offset: int) -> Draft:
    assert canvas.prediction is not None and canvas.accepted is not None
    return Draft(
        step=canvas.steps,
        offset=offset,
        tokens=canvas.prediction.argmax.tolist(),
        entropy=canvas.prediction.entropy.tolist(),
        accepted=canvas.accepted.tolist(),
    )
