"""One request, as a state that advances by one pass at a time: a prefill chunk, a denoising step or a commit."""

import time
from dataclasses import replace

import mlx.core as mx
import numpy as np

from ..model.transformer import Model
from ..sampling.canvas import Canvas, draw_noise, draw_tokens
from ..sampling.step import Denoising, denoise
from ..text import markers
from ..text.prompt import Prompt
from ..text.reply import Parts, ReplyParser
from ..text.tokenizer import Tokenizer
from .context import Context
from .options import Options
from .response import Draft, FinishReason, GenerationResponse


class Request:
    """Between two calls of `advance` it holds only evaluated arrays: any thread may go on, and dropping it cancels."""

    def __init__(self, model: Model, tokenizer: Tokenizer, prompt: Prompt, options: Options, drafts: bool) -> None:
        self.done = False
        self._model, self._tokenizer, self._prompt = model, tokenizer, prompt
        self._options, self._drafts = options, drafts
        self._settings = model.config.sampler.overridden(options.sampler)
        self._context = Context(model, tokenizer, prompt, options, self._settings.canvas_length)
        self._random = np.random.default_rng(options.seed)
        self._parser = ReplyParser(tokenizer, prompt.tokens, options.stop)
        self._end_tokens = end_tokens(model, tokenizer)

        # In positions, padding included: a model that only pads must end too.
        left = model.config.text.max_position_embeddings - len(prompt.tokens)
        self._max_positions = left if options.max_tokens == -1 else min(left, options.max_tokens)
        self._positions = 0

        self._denoising: Denoising | None = None
        self._uncommitted: np.ndarray | None = None
        self._totals = GenerationResponse(prompt_tokens=len(prompt.tokens))
        self._generation_seconds = 0.0

    def advance(self) -> list[GenerationResponse]:
        """Run the next pass, and return what it has to report."""
        if not self._context.is_prefilled:
            self._context.prefill_some()
            return []
        with self._model.lock:
            began = time.perf_counter()
            canvas = self._commit_or_step()
            self._generation_seconds += time.perf_counter() - began
        return self._report(canvas) if canvas else []

    def _commit_or_step(self) -> Canvas | None:
        if self._uncommitted is not None:
            self._context.commit(self._uncommitted)
            self._uncommitted = None
            return None
        state = self._denoising or self._new_canvas(self._settings.canvas_length)
        noise = draw_noise(self._random, len(state.canvas.tokens), self._model.config.text.vocab_size)
        self._denoising = denoise(self._model, self._context.cache, state, noise, self._settings)
        return self._denoising.canvas

    def _new_canvas(self, width: int) -> Denoising:
        config = self._model.config.text
        width = min(width, config.max_position_embeddings - len(self._prompt.tokens) - self._positions)
        return Denoising(Canvas(draw_tokens(self._random, width, config.vocab_size)))

    def _report(self, canvas: Canvas) -> list[GenerationResponse]:
        self._totals = replace(self._totals, denoising_steps=self._totals.denoising_steps + 1)
        responses = [self._response(Parts(), draft=_draft(canvas, self._positions))] if self._drafts else []
        if canvas.finished:
            self._denoising = None
            self._totals = replace(self._totals, canvases=self._totals.canvases + 1)
            responses += self._finish_canvas(canvas)
        return responses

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
        out_of_memory = len(self._prompt.tokens) + self._positions > self._context.max_length
        last = end is not None or self._positions >= self._max_positions or out_of_memory
        parts = self._parser.feed(tokens, last=last)
        self.done = last or self._parser.stopped
        self._uncommitted = None if self.done else canvas.prediction.argmax
        self._totals = replace(
            self._totals,
            generation_tokens=self._totals.generation_tokens + len(parts.tokens),
            converged=self._totals.converged and canvas.converged,
            finish_reason=self._finish_reason(ended=end is not None) if self.done else None,
        )
        return [self._response(parts)]

    def _should_retry(self, canvas: Canvas, tokens: list[int]) -> bool:
        if not self._options.retry_empty or self._totals.retried or self._positions or len(canvas.tokens) < 2:
            return False
        parts = ReplyParser(self._tokenizer, self._prompt.tokens).feed(tokens, last=True)
        return not (parts.text.strip() or parts.reasoning.strip() or parts.tool_calls)

    def _finish_reason(self, ended: bool) -> FinishReason:
        if not (ended or self._parser.stopped):
            return "length"
        return "tool_calls" if self._parser.call_count else "stop"

    def _response(self, parts: Parts, draft: Draft | None = None) -> GenerationResponse:
        totals = self._totals
        prefilled = totals.prompt_tokens - self._context.cached_tokens
        return replace(
            totals,
            text=parts.text,
            tokens=parts.tokens,
            reasoning=parts.reasoning,
            tool_calls=parts.tool_calls,
            draft=draft,
            cached_tokens=self._context.cached_tokens,
            prompt_tps=prefilled / self._context.prefill_seconds if prefilled else 0.0,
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


def end_tokens(model: Model, tokenizer: Tokenizer) -> list[int]:
    known = tokenizer.vocabulary.markers
    return list(model.config.end_tokens) or [known[name] for name in markers.ENDS if name in known]
