"""A request for a reply, which it writes by canvases, by causal tokens, or by both."""

from collections.abc import Generator
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from typing import TYPE_CHECKING

import mlx.core as mx
import numpy as np

from ..model.memory import key_value_bytes
from ..model.transformer import Network
from ..sampling.auto import AutoPolicy
from ..sampling.canvas import Canvas, draw_noise, draw_tokens
from ..sampling.causal import MAX_CAUSAL_ROWS, CausalResult, CausalStep, SamplingInputs, position_noise
from ..sampling.logprobs import TokenLogprob
from ..sampling.speculation import Speculator
from ..sampling.step import CanvasState, Step
from ..sampling.tokens import SamplingParams
from ..text.prompt import Prompt
from ..text.reply import ReplyParser
from ..text.tokenizer import Tokenizer
from .base import BaseRequest, Commit, Passes, causal_context
from .context import Context
from .options import Options
from .reply import Reply
from .responses import Draft, GenerationResponse

if TYPE_CHECKING:
    from ..structured.guide import Guide


class Request(BaseRequest):
    def __init__(self, model: Network, tokenizer: Tokenizer, prompt: Prompt, options: Options, drafts: bool) -> None:
        self._tokenizer, self._options, self.drafts = tokenizer, options, drafts
        self._settings = settings = model.config.sampler.overridden(options.sampler)
        make_context = Context if options.decoding == "diffusion" and not options.is_constrained else causal_context
        super().__init__(model, prompt, make_context(model, tokenizer, prompt, options, settings.canvas_length))
        self._reply = Reply(model.config, tokenizer, prompt, options, self.context.max_length)
        self._guide = _make_guide(model, tokenizer, self._reply.parser, options) if options.is_constrained else None
        self._auto = AutoPolicy(settings) if options.decoding == "auto" else None

        temperature = settings.t_min if options.temperature is None else options.temperature
        self._rule = SamplingParams(temperature, options.top_k, options.top_p, options.min_p)

        self._written: list[int] = []  # padding included
        self._causal_until = 0  # a canvas that did not fit is finished causally, up to this position

    @property
    def memory(self) -> int:
        config, dtype, width = self._model.config.text, self._model.dtype, self._settings.canvas_length
        # Fast mode keeps the canvas's keys and values, and during a step the old ones too.
        frozen = 2 * key_value_bytes(config, dtype, width) * self._settings.fast
        return self._cache_bytes(self._reply.max_positions) + frozen + width * config.hidden_size * dtype.size

    def _run(self) -> Passes:
        seed = 0 if self._options.seed is None and self._options.temperature == 0 else self._options.seed
        seeds = np.random.SeedSequence(self._model.ranks.seed(seed))
        self._random = np.random.default_rng(seeds)
        self._noise_key = seeds.spawn(1)[0].generate_state(2, np.uint64)
        while not self._reply.totals.finish_reason:
            yield from self._write_canvas() if self._wants_canvas() else self._write_causally()

    def _wants_canvas(self) -> bool:
        reply = self._reply
        if reply.positions < self._causal_until:
            return False
        if self._auto:
            return self._auto.tries_canvas(reply.positions, reply.left, self._price(self._settings.canvas_length))
        return self._options.decoding == "diffusion"

    def _write_canvas(self) -> Passes:
        reply = self._reply
        # If none of the canvas is kept, causal tokens go on from before this commit: they need its last row.
        before = self.context.cache if self._guide or self._auto else None
        if uncached := self._uncached():
            yield Commit(uncached)
        width = min(self._settings.canvas_length, self._context_left())
        state = yield from self._denoise(width)
        if state.canvas.finished and width > 1 and reply.should_retry(reply.cut(state.canvas.likeliest)):
            reply.note(retried=True)
            state = yield from self._denoise(width // 2)
        tokens = reply.cut(state.canvas.likeliest)
        kept = 0
        if state.canvas.finished:
            kept = self._guide.valid_prefix(tokens) if self._guide else len(tokens)
            reply.note(converged=reply.totals.converged and state.canvas.converged)
            reply.count(repairs=kept < len(tokens))
            self._causal_until = reply.positions + width * (kept < len(tokens))
        if kept:
            self._write(tokens[:kept], state.logprobs)
        elif before:
            self.context.cache, self._causal_until = before, max(self._causal_until, reply.positions + 1)
        if kept < len(tokens):
            self._speculator.offer(tokens[kept:])

    def _denoise(self, width: int) -> Generator[Step, CanvasState, CanvasState]:
        """A canvas to its end, or until auto gives it up."""
        vocab_size, options = self._model.config.text.vocab_size, self._options
        state = CanvasState(Canvas(draw_tokens(self._random, width, vocab_size)))
        while not state.canvas.finished:
            noise = draw_noise(self._random, width, vocab_size)
            step = Step(self.context.cache, state, noise, self._settings, end_tokens=self._reply.end_tokens)
            state = yield step._replace(greedy=options.temperature == 0, logprobs=options.logprobs)
            self._reply.count(denoising_steps=1)
            if self.drafts:
                draft = _draft(state.canvas, self._reply.positions)
                self._respond(replace(self._reply.totals, draft=draft, _in_thought=self._reply.parser.in_thought))
            if self._auto and self._auto.gives_up(state.canvas, self._price(step.rows)):
                break
        self._reply.count(canvases=state.canvas.finished)
        return state

    def _write_causally(self) -> Passes:
        reply, guess = self._reply, self._guess()
        self._reserve(MAX_CAUSAL_ROWS)
        uniforms = position_noise(self._noise_key, reply.positions, len(guess) + 1)
        sampling = SamplingInputs(self._rule, uniforms, self._guide.masks(guess) if self._guide else None)
        step = CausalStep(self.context.cache, self._uncached(), guess, sampling, self._options.logprobs)
        result: CausalResult = yield step
        self.context.cache = result.cache
        reply.count(causal_passes=1, speculated_tokens=len(result.tokens) - 1)
        if self._auto:
            self._auto.count_causal_pass(len(result.tokens), self._price(len(guess) + 1))
        self._write(result.tokens, result.logprobs)

    def _guess(self) -> list[int]:
        """It stops before an end token, so that only a step's last token can end the reply."""
        if self._options.speculate is False:
            return []
        limit = self._reply.left_in_memory - 1
        guess = self._speculator.guess(limit, self._model.prices.of)
        guess = list(takewhile(lambda token: token not in self._reply.end_tokens, guess))
        if self._guide:
            guess = max(guess[: self._guide.valid_prefix(guess)], self._guide.forced()[:limit], key=len)
        return guess[: MAX_CAUSAL_ROWS - 1]

    @cached_property
    def _speculator(self) -> Speculator:
        speculator = Speculator(np.array([*self.prompt.tokens, *self._written]))
        speculator.offer(self._tokenizer.encode_text(self._options.prediction or ""))
        return speculator

    def _write(self, tokens: list[int], logprobs: list[TokenLogprob] | None) -> None:
        if not self._guide or self._guide.could_go_on(tokens):
            tokens = self._reply.with_thought_closed(tokens)
        if "_speculator" in vars(self):
            self._speculator.observe(tokens)
        self._written += tokens
        response = self._reply.write(tokens, logprobs)
        if self._guide:
            self._guide.consume(tokens, response._ordered)
        self._respond(response)

    def _uncached(self) -> list[int]:
        cached = self.context.cache.length
        return [*self.prompt.tokens[cached:].tolist(), *self._written[max(0, cached - len(self.prompt.tokens)) :]]

    def _context_left(self) -> int:
        return self._model.config.text.max_position_embeddings - len(self.prompt.tokens) - self._reply.positions

    def _price(self, rows: int) -> float:
        """Its share of a pass. With a seed, as if it ran alone, so that the load cannot change the reply."""
        seeded = self._options.seed is not None or self._options.temperature == 0
        together = rows + (0 if seeded else sum(each.rows for each in self.others))
        return self._model.prices.of(together) * rows / together

    def _respond(self, response: GenerationResponse) -> None:
        context = self.context
        prefilled = response.prompt_tokens - context.cached_tokens
        self._outputs.append(
            replace(
                response,
                cached_tokens=context.cached_tokens,
                prompt_tps=prefilled / context.prefill_seconds if context.prefill_seconds else 0.0,
                generation_tps=response.generation_tokens / self._seconds,
                peak_memory=mx.get_peak_memory() / 1e9,
            )
        )


def _make_guide(model: Network, tokenizer: Tokenizer, parser: ReplyParser, options: Options) -> "Guide":
    from ..structured.constraint import read_constraint  # here, so that other requests never import llguidance
    from ..structured.guide import Guide

    constraint = read_constraint(
        json_schema=options.json_schema,
        regex=options.regex,
        tools=options.tools,
        tool_choice=options.tool_choice,
        parallel_tool_calls=options.parallel_tool_calls,
    )
    return Guide(constraint, model.config, tokenizer, parser, options.enable_thinking)


def _draft(canvas: Canvas, offset: int) -> Draft:
    assert canvas.prediction is not None and canvas.accepted is not None
    return Draft(
        step=canvas.steps,
        offset=offset,
        tokens=canvas.likeliest,
        entropy=canvas.prediction.entropy.tolist(),
        accepted=canvas.accepted.tolist(),
    )
