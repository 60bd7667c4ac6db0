"""`infill`: a reply whose text is fixed but for its slots, which are denoised together."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, takewhile
from typing import Any

import numpy as np

from ..config.sampler import SamplerSettings
from ..model.memory import PREFILL_TOKENS
from ..model.transformer import Model
from ..sampling.canvas import Canvas, draw_noise, draw_tokens
from ..sampling.constraints import Constraints, Span
from ..sampling.step import Denoising, Step, denoise
from ..text import markers
from ..text.slots import Piece, Slot, read_template
from ..text.tokenizer import Tokenizer
from .api import PromptLike, prepare
from .context import Context

# In a template longer than a canvas, this share of each canvas is only looked at, and is filled by the next one.
_LOOKAHEAD = 1 / 4
_NOT_FOR_INFILL = ("max_tokens", "stop", "tools", "enable_thinking", "retry_empty")


@dataclass(frozen=True, kw_only=True)
class FilledSlot:
    text: str
    probabilities: dict[str, float] | None = None  # by choice, where the slot has choices


@dataclass(frozen=True, kw_only=True)
class Infill:
    text: str  # the fixed parts included
    slots: list[FilledSlot]
    denoising_steps: int
    converged: bool  # no canvas was ended by the step cap


def infill(
    model: Model, tokenizer: Tokenizer, prompt: PromptLike, template: Sequence[str | Slot], **options: Any
) -> Infill:
    """Answer `prompt` with `template`, a list of fixed strings and `Slot`s.

    The options are `raw`, `seed`, `sampler`, `images`, `prompt_cache` and `prompt_progress_callback`.
    """
    for name in _NOT_FOR_INFILL:
        if options.get(name):
            raise TypeError(f"infill does not take {name}, since the template fixes the reply's shape. Leave it out.")
    built, checked = prepare(model, tokenizer, prompt, options)
    settings = model.config.sampler.overridden(checked.sampler)
    if settings.fast:
        raise ValueError("infill has no fast mode. Leave fast out of the SamplerConfig.")
    pieces = read_template(tokenizer, template)
    context = Context(model, tokenizer, built, checked, settings.canvas_length)
    _check_fit(pieces, context.max_length - len(built.tokens), settings.canvas_length)
    while context.unread_tokens:
        context.prefill_some()

    filler = _Filler(model, tokenizer, context, settings, checked.seed)
    filler.fill(pieces)
    text = ""
    slots: list[FilledSlot] = []
    for part in template:
        if isinstance(part, Slot):
            slots.append(filler.result(len(slots), part, before=tokenizer.encode_text(text[-8:])))
        text += part if isinstance(part, str) else slots[-1].text
    return Infill(text=text, slots=slots, denoising_steps=filler.steps, converged=filler.converged)


def _check_fit(pieces: list[Piece], room: int, canvas_length: int) -> None:
    if (width := sum(piece.width for piece in pieces)) > room:
        raise ValueError(f"The template takes {width:,} tokens, and only {room:,} fit after the prompt. Shorten it.")
    if any(piece.options and piece.slot is not None and piece.width > canvas_length for piece in pieces):
        raise ValueError(f"A choice is longer than the canvas of {canvas_length} tokens. Shorten it.")


class _Filler:
    def __init__(
        self, model: Model, tokenizer: Tokenizer, context: Context, settings: SamplerSettings, seed: int | None
    ) -> None:
        self.steps, self.converged = 0, True
        self._model, self._tokenizer, self._context, self._settings = model, tokenizer, context, settings
        self._random = np.random.default_rng(seed)
        self._ends = tokenizer.end_tokens(model.config)
        self._pad = model.config.pad_token or 0
        banned = [token for token in tokenizer.marker_names if token not in (self._pad, *self._ends)]
        self._banned: np.ndarray = np.isin(np.arange(model.config.text.vocab_size), banned)
        self._written: dict[int | None, list[int]] = {}  # by free slot
        self._chances: dict[int | None, np.ndarray] = {}  # by slot with choices

    def fill(self, pieces: list[Piece]) -> None:
        turn_end = self._tokenizer.vocabulary.markers.get(markers.TURN_END)
        closing = [turn_end] if turn_end in self._ends else self._ends[:1]
        pending = [*pieces, *(Piece(1, ((token,),)) for token in closing)]
        settled: list[int] = []
        while any(piece.slot is not None for piece in pending):
            room = self._model.config.text.max_position_embeddings - self._context.cache.length - len(settled)
            width = min(self._settings.canvas_length, room)
            if pending[0].slot is None and sum(piece.width for piece in pending) > width:
                settled += pending.pop(0).options[0]  # leading text needs no place on the canvas
                continue
            for start in range(0, len(settled), PREFILL_TOKENS):
                self._context.commit(np.array(settled[start : start + PREFILL_TOKENS]))
            settled, pending = self._fill_canvas(pending, width)

    def result(self, number: int, slot: Slot, before: list[int]) -> FilledSlot:
        if slot.choices is None:
            written = [token for token in self._written[number] if token not in self._tokenizer.marker_names]
            return FilledSlot(text=self._tokenizer.decode_after(before, written))
        chances = self._chances[number]
        return FilledSlot(
            text=slot.choices[int(chances.argmax())],
            probabilities=dict(zip(slot.choices, chances.tolist(), strict=True)),
        )

    def _fill_canvas(self, pending: list[Piece], width: int) -> tuple[list[int], list[Piece]]:
        """The tokens that this canvas settles, without padding, and the pieces that are left."""
        starts = list(accumulate((piece.width for piece in pending), initial=0))
        constraints = self._constraints(pending, starts, width)
        tokens, chances = self._denoise(constraints, width)
        by_start = {span.start: chance for span, chance in zip(constraints.spans, chances, strict=True)}

        kept = width if starts[-1] <= width else max(1, int(width * (1 - _LOOKAHEAD)))
        settled: list[int] = []
        for index, (piece, start) in enumerate(zip(pending, starts, strict=False)):
            if index and start + piece.width > kept:
                return settled, pending[index:]
            if piece.options:
                self._chances[piece.slot] = by_start[start]
                settled += piece.options[by_start[start].argmax()]
                continue
            seen = tokens[start : min(start + piece.width, kept)]
            written = list(takewhile(lambda token: token != self._pad and token not in self._ends, seen))
            self._written.setdefault(piece.slot, []).extend(written)
            settled += written
            if len(written) == len(seen) < piece.width:  # a slot longer than a canvas goes on in the next
                return settled, [replace(piece, width=piece.width - len(seen)), *pending[index + 1 :]]
        return settled, []

    def _constraints(self, pending: list[Piece], starts: list[int], width: int) -> Constraints:
        """Behind the closing token the canvas is left to the model, which fills it as it was trained to."""
        spans, free_rows = [], np.zeros(width, dtype=bool)
        for piece, start in zip(pending, starts, strict=False):
            room = min(piece.width, width - start)
            if room <= 0:
                break
            if not piece.options:
                free_rows[start : start + room] = True
            elif room == piece.width or len(piece.options) == 1:
                options = [option[:room] for option in piece.options]
                padded = [[*option, *[self._pad] * (room - len(option))] for option in options]
                spans.append(Span(start, options, np.array(padded, dtype=np.int32)))
        return Constraints(spans, (free_rows[:, None], self._banned))

    def _denoise(self, constraints: Constraints, width: int) -> tuple[list[int], Sequence[np.ndarray]]:
        model, vocab_size = self._model, self._model.config.text.vocab_size
        state = Denoising(Canvas(constraints.pinned(draw_tokens(self._random, width, vocab_size))))
        while not state.canvas.finished:
            noise = draw_noise(self._random, width, vocab_size)
            with model.lock:
                (state,) = denoise(model, [Step(self._context.cache, state, noise, self._settings, constraints)])
        self.steps += state.canvas.steps
        self.converged &= state.canvas.converged
        assert state.canvas.prediction is not None
        return state.canvas.prediction.argmax.tolist(), state.chances
