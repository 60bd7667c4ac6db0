"""One request, as a state that advances by one pass at a time: a prefill chunk, a denoising step or a commit."""

import time
from dataclasses import replace

import mlx.core as mx
import numpy as np

from ..model.cache import Cache
from ..model.memory import cache_bytes
from ..model.transformer import Model
from ..sampling.canvas import Canvas, draw_noise, draw_tokens
from ..sampling.step import Denoising, denoise
from ..text import markers
from ..text.prompt import Prompt
from ..text.reply import Parts, ReplyParser
from ..text.tokenizer import Tokenizer
from .admission import admit, room_for_caches
from .options import Options
from .prefill import commit, prefill_chunk
from .response import Draft, FinishReason, GenerationResponse


class Request:
    """Between two calls of `advance` it holds only evaluated arrays: any thread may go on, and dropping it cancels."""

    def __init__(self, model: Model, tokenizer: Tokenizer, prompt: Prompt, options: Options, drafts: bool) -> None:
        self.done = False
        self._model, self._tokenizer, self._prompt, self._options, self._drafts = (
            model,
            tokenizer,
            prompt,
            options,
            drafts,
        )
        self._settings = model.config.sampler.overridden(options.sampler)
        self._cache_limit = admit(model, prompt, self._settings.canvas_length)
        self._random = np.random.default_rng(options.seed)
        self._parser = ReplyParser(tokenizer, prompt.tokens, options.stop)
        known = tokenizer.vocabulary.markers
        self._end_tokens = model.config.end_tokens or [known[name] for name in markers.ENDS if name in known]
        self._snapshot_lengths = _snapshot_lengths(prompt, known.get(markers.TURN)) if options.prompt_cache else ()

        # In positions, padding included: a model that only pads must end too.
        left = model.config.text.max_position_embeddings - len(prompt.tokens)
        self._max_positions = left if options.max_tokens == -1 else min(left, options.max_tokens)
        self._positions = 0

        self._cache: Cache | None = None
        self._denoising: Denoising | None = None
        self._uncommitted: np.ndarray | None = None
        self._totals = GenerationResponse(prompt_tokens=len(prompt.tokens))
        self._prefill_seconds = self._generation_seconds = 0.0

    def advance(self) -> list[GenerationResponse]:
        """Run the next pass, and return what it has to report."""
        if self._cache is None:
            self._start()
        elif self._cache.length < len(self._prompt.tokens):
            self._prefill(self._cache)
        else:
            with self._model.lock:
                began = time.perf_counter()
                finished = self._generate(self._cache)
                self._generation_seconds += time.perf_counter() - began
            return self._report(finished) if finished else []
        return []

    def _start(self) -> None:
        store = self._options.prompt_cache
        found = store._find(self._model.identity, self._prompt) if store else None
        self._cache = found or Cache.empty(self._model.config.text)
        self._totals = replace(self._totals, cached_tokens=self._cache.length)
        self._report_progress(self._cache)

    def _prefill(self, cache: Cache) -> None:
        self._make_room(cache, len(self._prompt.tokens))
        with self._model.lock:
            began = time.perf_counter()
            self._cache = cache = prefill_chunk(self._model, cache, self._prompt, self._snapshot_lengths)
            self._prefill_seconds += time.perf_counter() - began
        if self._options.prompt_cache and cache.length in self._snapshot_lengths:
            self._options.prompt_cache._store(self._model.identity, self._prompt, cache)
        self._report_progress(cache)

    def _report_progress(self, cache: Cache) -> None:
        if self._options.prompt_progress_callback:
            self._options.prompt_progress_callback(cache.length, len(self._prompt.tokens))

    def _make_room(self, cache: Cache, length: int) -> None:
        """Stored prompts give way to the one that runs."""
        if store := self._options.prompt_cache:
            config, dtype = self._model.config.text, self._model.dtype
            room = room_for_caches(self._model, self._prompt, self._settings.canvas_length)
            store._shrink(room - cache_bytes(config, dtype, length), in_use=cache)

    def _generate(self, cache: Cache) -> Canvas | None:
        """A commit, or a step and the canvas after it."""
        if self._uncommitted is not None:
            self._make_room(cache, cache.length + len(self._uncommitted))
            self._cache, self._uncommitted = commit(self._model, cache, self._uncommitted), None
            return None
        state = self._denoising or self._new_canvas(self._settings.canvas_length)
        noise = draw_noise(self._random, len(state.canvas.tokens), self._model.config.text.vocab_size)
        self._denoising = denoise(self._model, cache, state, noise, self._settings)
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
        out_of_memory = len(self._prompt.tokens) + self._positions > self._cache_limit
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
        prefilled = totals.prompt_tokens - totals.cached_tokens
        return replace(
            totals,
            text=parts.text,
            tokens=parts.tokens,
            reasoning=parts.reasoning,
            tool_calls=parts.tool_calls,
            draft=draft,
            prompt_tps=prefilled / self._prefill_seconds if prefilled else 0.0,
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


def _snapshot_lengths(prompt: Prompt, turn_token: int | None) -> set[int]:
    """A sliding window cannot be cut back, so snapshots are taken where later prompts are likely to branch off.

    That is after the first turn, which is the system's if there is one, before the model's turn, and at the end.
    """
    turns = np.flatnonzero(prompt.tokens == turn_token).tolist()
    return {*turns[1:2], *turns[1:][-1:], len(prompt.tokens)}
