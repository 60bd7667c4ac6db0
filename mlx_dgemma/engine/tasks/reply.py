"""A reply, written by canvases, by causal tokens, or by both."""

from dataclasses import replace
from typing import TYPE_CHECKING

import mlx.core as mx
import numpy as np

from ...config.checks import require_int
from ...model.memory import key_value_bytes
from ...sampling.auto import AutoPolicy
from ...sampling.canvas import Canvas
from ...sampling.logprobs import TokenLogprob
from ...sampling.scored import ScoredState
from ...sampling.step import DenoisingStep
from ...text.reply import ReplyParser
from ..context import Context
from ..prompt_cache.snapshots import Snapshots
from ..requests import ReplyRequest
from ..responses import Draft, GenerationResponse
from ..runtime import Runtime
from ..writing.canvases import CanvasWriter
from ..writing.reply import Reply
from ..writing.tokens import TokenWriter
from .base import Steps, Task

if TYPE_CHECKING:
    from ...structured.guide import Guide

# For each token that speculation searches: the corpus with its spare capacity, and the prediction itself.
_BYTES_TO_SEARCH = 12


class ReplyTask(Task):
    """Its outputs are `GenerationResponse`s."""

    request: ReplyRequest

    def __init__(self, runtime: Runtime, request: ReplyRequest, store: Snapshots | None) -> None:
        config, decoding = runtime.config, request.sampling.decoding
        self._settings = settings = config.sampler.overridden(request.sampling.sampler)
        may_go_causal = decoding != "diffusion" or request.is_constrained
        for token in request.sampling.logit_bias or ():
            require_int("Each token id in logit_bias", token, 0, config.text.vocab_size - 1)
        context = Context(runtime, request.prompt, store, settings.canvas_length, may_go_causal)
        super().__init__(runtime, request, context)
        self._reply = Reply(config, runtime.tokenizer, request, context.max_length)
        self._guide = _make_guide(runtime, request, self._reply.parser) if request.is_constrained else None
        # A canvas would pass the penalties by, so with them auto stays with causal tokens.
        self._auto = AutoPolicy(settings) if decoding == "auto" and not request.sampling.adjusts_logits else None
        self._causal_until = 0  # a canvas that did not fit is finished causally, up to this position
        context.expect(self._reply.max_positions, self._other_bytes())

    def _other_bytes(self) -> int:
        config, dtype, width = self._runtime.config.text, self._runtime.network.dtype, self._settings.canvas_length
        size = width * config.hidden_size * dtype.size
        if self._settings.fast:  # it keeps the canvas's keys and values, and during a step the old ones too
            size += 2 * key_value_bytes(config, dtype, width)
        if self.request.prediction is not None:
            size += _BYTES_TO_SEARCH * len(self.request.prediction)
        return size

    def _run(self) -> Steps:
        runtime, request, settings, reply = self._runtime, self.request, self._settings, self._reply
        seed = 0 if request.sampling.seed is None and request.sampling.temperature == 0 else request.sampling.seed
        seeds = np.random.SeedSequence(runtime.network.group.seed(seed))
        random, noise_key = np.random.default_rng(seeds), seeds.spawn(1)[0].generate_state(2, np.uint64)
        canvases = CanvasWriter(request, settings, runtime.config.text.vocab_size, reply, random, self._after_step)
        causal = TokenWriter(request, settings.t_min, self.context, reply, self._guide, noise_key, runtime.latencies)
        while not reply.totals.finish_reason:
            if self._wants_canvas():
                yield from self._write_canvas(canvases, causal)
            else:
                yield from self._write_tokens(causal)

    def _wants_canvas(self) -> bool:
        reply = self._reply
        if reply.positions < self._causal_until:
            return False
        if self._auto:
            return self._auto.tries_canvas(reply.positions, reply.left, self._latency(self._settings.canvas_length))
        return self.request.sampling.decoding == "diffusion"

    def _write_canvas(self, canvases: CanvasWriter, causal: TokenWriter) -> Steps:
        """What a guide does not accept of it, or auto gives up, becomes a guess for causal tokens."""
        reply = self._reply
        width = min(
            self._settings.canvas_length, self._runtime.config.text.max_position_embeddings - self.context.length
        )
        state = yield from canvases.write(width)
        tokens, kept = reply.cut(state.canvas.likeliest), 0
        if state.canvas.finished:
            kept = self._guide.valid_prefix(tokens) if self._guide else len(tokens)
            reply.totals.converged = reply.totals.converged and state.canvas.converged
            if kept < len(tokens):
                reply.totals.repairs += 1
                self._causal_until = reply.positions + width
        if kept:
            self._write(causal, tokens[:kept], state.logprobs if isinstance(state, ScoredState) else None)
        else:
            self.context.take_back_last_token()
            self._causal_until = max(self._causal_until, reply.positions + 1)
        if kept < len(tokens):
            causal.expect(tokens[kept:])

    def _after_step(self, step: DenoisingStep, canvas: Canvas) -> bool:
        """Whether auto gives the canvas up."""
        if self.request.drafts:
            draft = _draft(canvas, self._reply.positions)
            self._respond(self._reply.response(draft=draft, in_thought=self._reply.parser.in_thought))
        return self._auto is not None and self._auto.gives_up(canvas, self._latency(step.rows))

    def _write_tokens(self, causal: TokenWriter) -> Steps:
        run = yield from causal.write()
        if self._auto:
            self._auto.count_causal_pass(len(run.tokens), self._latency(run.rows, causal.is_queued_ahead(run.rows)))
        self._write(causal, run.tokens, run.logprobs)

    def _write(self, causal: TokenWriter, tokens: list[int], logprobs: list[TokenLogprob] | None) -> None:
        if not self._guide or self._guide.could_go_on(tokens):
            tokens = self._reply.with_thought_closed(tokens)
        causal.observe(tokens)
        self.context.write(self._reply.positions, tokens)
        response = self._reply.write(tokens, logprobs)
        if self._guide:
            self._guide.consume(tokens, response.ordered)
        self._respond(response)

    def _latency(self, rows: int, queued_ahead: bool = False) -> float:
        """Its share of a pass. With a seed, as if it ran alone, so that the load cannot change the reply."""
        sampling = self.request.sampling
        seeded = sampling.seed is not None or sampling.temperature == 0
        together = rows if seeded else rows + self.others_rows
        return self._runtime.latencies.with_host(together, queued_ahead) * rows / together

    def _respond(self, response: GenerationResponse) -> None:
        prefilled = response.prompt_tokens - self.context.cached_tokens
        self.outputs.append(
            replace(
                response,
                cached_tokens=self.context.cached_tokens,
                prompt_tps=prefilled / self._prefill_seconds if self._prefill_seconds else 0.0,
                generation_tps=response.generation_tokens / self._step_seconds,
                peak_memory=mx.get_peak_memory() / 1e9,
                streamed_bytes=self.streamed_bytes,
            )
        )


def _make_guide(runtime: Runtime, request: ReplyRequest, parser: ReplyParser) -> "Guide":
    from ...structured.constraint import read_constraint  # here, so that other requests never import llguidance
    from ...structured.guide import Guide

    output = request.output
    constraint = read_constraint(
        json_schema=output.json_schema,
        regex=output.regex,
        tools=request.tools,
        tool_choice=output.tool_choice,
        parallel_tool_calls=output.parallel_tool_calls,
    )
    return Guide(constraint, runtime.config, runtime.tokenizer, parser, request.thinking)


def _draft(canvas: Canvas, offset: int) -> Draft:
    assert canvas.prediction is not None and canvas.accepted is not None
    return Draft(
        step=canvas.steps,
        offset=offset,
        tokens=canvas.likeliest,
        entropy=canvas.prediction.entropy.tolist(),
        accepted=canvas.accepted.tolist(),
    )
