"""A reply whose text is fixed but for its slots, which are denoised together."""

from collections.abc import Generator
from dataclasses import replace
from itertools import accumulate, takewhile

import numpy as np

from ...config.sampler import SamplerConfig
from ...sampling.canvas import Canvas, draw_noise, draw_tokens
from ...sampling.constraints import ConstrainedState, ConstrainedStep, Constraints, Span, banning
from ...text import markers
from ...text.slots import Piece, Slot, read_template
from ..context import Context
from ..prompt_cache.snapshots import Snapshots
from ..requests import InfillRequest
from ..responses import FilledSlot, Infill
from ..runtime import Runtime
from .base import Steps, Task

# In a template longer than a canvas, this share of each canvas is only looked at, and is filled by the next one.
_LOOKAHEAD = 1 / 4
# A classifier's canvas is a multiple of this: a tile of Metal's products, and the narrowest known to work.
_NARROW_CANVAS = 32


def _check_fit(pieces: list[Piece], max_width: int, canvas_length: int) -> None:
    if (width := sum(piece.width for piece in pieces)) > max_width:
        raise ValueError(
            f"The template takes {width:,} tokens, and only {max_width:,} fit after the prompt. Shorten it."
        )
    if any(piece.options and piece.slot is not None and piece.width > canvas_length for piece in pieces):
        raise ValueError(f"A choice is longer than the canvas of {canvas_length} tokens. Shorten it.")


class InfillTask(Task):
    """Its one output is an `Infill`."""

    request: InfillRequest

    def __init__(self, runtime: Runtime, request: InfillRequest, store: Snapshots | None) -> None:
        config, tokenizer = runtime.config, runtime.tokenizer
        settings = config.sampler.overridden(request.sampler)
        if settings.fast:
            raise ValueError("infill has no fast mode. Leave fast out of the SamplerConfig.")
        self._pieces = read_template(tokenizer, request.template)
        self._width = sum(piece.width for piece in self._pieces)
        self._one_pass = (
            request.classify and request.sampler in (None, SamplerConfig()) and all(p.options for p in self._pieces)
        )
        if self._one_pass:
            narrow = min(settings.canvas_length, (self._width // _NARROW_CANVAS + 1) * _NARROW_CANVAS)
            settings = replace(settings, canvas_length=narrow, max_denoising_steps=1, t_max=1.0, t_min=1.0)
        super().__init__(runtime, request, Context(runtime, request.prompt, store, settings.canvas_length))
        _check_fit(self._pieces, self.context.max_length - len(request.prompt.tokens), settings.canvas_length)
        self.context.expect(self._width + settings.canvas_length)

        self._tokenizer, self._settings = tokenizer, settings
        self._ends = tokenizer.end_tokens(config)
        self._pad = config.pad_token or 0
        self._denoising_steps, self._converged = 0, True
        self._written: dict[int | None, list[int]] = {}  # by free slot
        self._probabilities: dict[int | None, np.ndarray] = {}  # by slot with choices

    def _run(self) -> Steps:
        self._random = np.random.default_rng(self._runtime.network.group.seed(self.request.seed))
        turn_end = self._tokenizer.vocabulary.markers.get(markers.TURN_END)
        closing = [turn_end] if turn_end in self._ends else self._ends[:1]
        pending = [*self._pieces, *(Piece(1, ((token,),)) for token in closing)]
        settled: list[int] = []
        while any(piece.slot is not None for piece in pending):
            max_width = self._runtime.config.text.max_position_embeddings - self.context.length - len(settled)
            width = min(self._settings.canvas_length, max_width)
            if pending[0].slot is None and sum(piece.width for piece in pending) > width:
                settled += pending.pop(0).options[0]  # leading text needs no place on the canvas
                continue
            self.context.write(len(self.context.written), settled)
            settled, pending = yield from self._fill_canvas(pending, width)
        self.outputs.append(self._result())

    def _result(self) -> Infill:
        text = ""
        slots: list[FilledSlot] = []
        for part in self.request.template:
            if isinstance(part, Slot):
                slots.append(self._filled(len(slots), part, before=self._tokenizer.encode_text(text[-8:])))
            text += part if isinstance(part, str) else slots[-1].text
        return Infill(text=text, slots=slots, denoising_steps=self._denoising_steps, converged=self._converged)

    def _filled(self, number: int, slot: Slot, before: list[int]) -> FilledSlot:
        if slot.choices is None:
            written = [token for token in self._written[number] if token not in self._tokenizer.marker_names]
            return FilledSlot(text=self._tokenizer.decode_after(before, written))
        probabilities = self._probabilities[number]
        return FilledSlot(
            text=slot.choices[int(probabilities.argmax())],
            probabilities=dict(zip(slot.choices, probabilities.tolist(), strict=True)),
        )

    def _fill_canvas(
        self, pending: list[Piece], width: int
    ) -> Generator[ConstrainedStep, ConstrainedState, tuple[list[int], list[Piece]]]:
        """The tokens that this canvas settles, without padding, and the pieces that are left."""
        starts = list(accumulate((piece.width for piece in pending), initial=0))
        constraints = self._constraints(pending, starts, width)
        state = yield from self._denoise(constraints, width)
        tokens = state.canvas.likeliest
        by_start = dict(zip((span.start for span in constraints.spans), state.choice_probabilities, strict=True))

        kept = width if starts[-1] <= width else max(1, int(width * (1 - _LOOKAHEAD)))
        settled: list[int] = []
        for index, (piece, start) in enumerate(zip(pending, starts, strict=False)):
            if index and start + piece.width > kept:
                return settled, pending[index:]
            if piece.options:
                self._probabilities[piece.slot] = by_start[start]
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
            rows = min(piece.width, width - start)
            if rows <= 0:
                break
            if not piece.options:
                free_rows[start : start + rows] = True
            elif rows == piece.width or len(piece.options) == 1:
                options = [option[:rows] for option in piece.options]
                padded = [[*option, *[self._pad] * (rows - len(option))] for option in options]
                spans.append(Span(start, options, np.array(padded, dtype=np.int32)))
        banned = [token for token in self._tokenizer.marker_names if token not in (self._pad, *self._ends)]
        vocab_size = self._runtime.config.text.vocab_size
        return Constraints(spans, banning(banned, free_rows, vocab_size) if free_rows.any() else None)

    def _denoise(
        self, constraints: Constraints, width: int
    ) -> Generator[ConstrainedStep, ConstrainedState, ConstrainedState]:
        vocab_size = self._runtime.config.text.vocab_size
        state = ConstrainedState(Canvas(constraints.pinned(draw_tokens(self._random, width, vocab_size))))
        while not state.canvas.finished:
            noise = draw_noise(self._random, width, vocab_size)
            state = yield ConstrainedStep(state, noise, self._settings, constraints=constraints)
        self._denoising_steps += state.canvas.steps
        self._converged &= state.canvas.converged or self._one_pass
        return state
