"""A reply whose text is fixed but for its slots. Choices are read first, and then free slots are denoised."""

from collections.abc import Generator
from dataclasses import replace
from itertools import accumulate, takewhile
from typing import Any

import numpy as np

from ...sampling.canvas import Canvas, draw_noise, draw_tokens
from ...sampling.constraints import ConstrainedStep, Constraints, banning
from ...sampling.step import CanvasState
from ...text import markers
from ...text.forms import CANVAS_MULTIPLE, Blank
from ...text.slots import Piece, Slot, read_template
from ..context import Context
from ..prompt_cache.snapshots import Snapshots
from ..requests import InfillRequest
from ..responses import FilledSlot, Infill
from ..runtime import Runtime
from .base import Steps, Task
from .reads import BlankCanvas, MeanReading, noise_key, read_blanks

# In a template longer than a canvas, this share of each canvas is only looked at, and is filled by the next one.
_LOOKAHEAD = 1 / 4


def _check_fit(pieces: list[Piece], width: int, max_width: int, canvas_length: int) -> None:
    if width > max_width:
        raise ValueError(
            f"The template takes {width:,} tokens, and only {max_width:,} fit after the prompt. Shorten it."
        )
    if any(_is_open_choice(piece) and piece.width > canvas_length for piece in pieces):
        raise ValueError(f"A choice is longer than the canvas of {canvas_length} tokens. Shorten it.")


def _is_open_choice(piece: Piece) -> bool:
    return piece.slot is not None and bool(piece.options)


class InfillTask(Task):
    """Its one output is an `Infill`."""

    request: InfillRequest

    def __init__(self, runtime: Runtime, request: InfillRequest, store: Snapshots | None) -> None:
        config, tokenizer = runtime.config, runtime.tokenizer
        settings = config.sampler.overridden(request.sampler)
        if settings.fast:
            raise ValueError("infill has no fast mode. Leave fast out of the SamplerConfig.")
        self._pieces = read_template(tokenizer, request.template)
        super().__init__(runtime, request, Context(runtime, request.prompt, store, settings.canvas_length))
        width = sum(piece.width for piece in self._pieces)
        _check_fit(self._pieces, width, self.context.max_length - len(request.prompt.tokens), settings.canvas_length)
        self.context.expect(width + settings.canvas_length)

        self._tokenizer, self._settings = tokenizer, settings
        self._ends = tokenizer.end_tokens(config)
        self._pad = config.pad_token or 0
        self._denoising_steps, self._converged = 0, True
        self._written: dict[int | None, list[int]] = {}  # by free slot
        self._readings: dict[int | None, MeanReading] = {}  # by slot with choices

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
            starts = list(accumulate((piece.width for piece in pending), initial=0))
            kept = width if starts[-1] <= width else max(1, int(width * (1 - _LOOKAHEAD)))
            count = max(1, sum(stop <= kept for stop in starts[1:]))  # of the pieces that this canvas settles
            if choices := [index for index, piece in enumerate(pending[:count]) if _is_open_choice(piece)]:
                settled, pending = [], (yield from self._choose(pending, starts, choices, width))
            else:
                settled, pending = yield from self._fill_canvas(pending, starts, count, kept, width)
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
        probabilities, coverage, _ = self._readings[number]
        return FilledSlot(
            text=slot.choices[int(probabilities.argmax())],
            probabilities=dict(zip(slot.choices, probabilities.tolist(), strict=True)),
            coverage=coverage,
        )

    def _choose(
        self, pending: list[Piece], starts: list[int], choices: list[int], width: int
    ) -> Generator[Any, Any, list[Piece]]:
        """The pieces, with those at `choices` turned into the text of their likeliest option."""
        width = min(width, starts[-1] + -starts[-1] % CANVAS_MULTIPLE)
        is_pinned, tokens = self._pins(pending, starts, width)
        noisy = np.flatnonzero(~is_pinned[: starts[-1]])  # behind the closing token stands padding
        canvas = BlankCanvas(tokens, noisy, [Blank(starts[index], pending[index].options) for index in choices])
        key = [*noise_key(self.request.seed or 0, self.request.prompt), self._denoising_steps]
        (readings,) = yield from read_blanks(self._runtime, [canvas], key, None)
        self._denoising_steps += 1
        decided = list(pending)
        for index, reading in zip(choices, readings, strict=True):
            self._readings[pending[index].slot] = reading
            chosen = pending[index].options[reading.probabilities.argmax()]
            decided[index] = Piece(len(chosen), (chosen,))
        return decided

    def _fill_canvas(
        self, pending: list[Piece], starts: list[int], count: int, kept: int, width: int
    ) -> Generator[ConstrainedStep, CanvasState, tuple[list[int], list[Piece]]]:
        """The tokens of the first `count` pieces, up to row `kept` and without padding, and the pieces left."""
        tokens = (yield from self._denoise(self._constraints(pending, starts, width), width)).likeliest
        settled: list[int] = []
        for index, (piece, start) in enumerate(zip(pending[:count], starts, strict=False)):
            if piece.options:
                settled += piece.options[0]
                continue
            seen = tokens[start : min(start + piece.width, kept)]
            written = list(takewhile(lambda token: token != self._pad and token not in self._ends, seen))
            self._written.setdefault(piece.slot, []).extend(written)
            settled += written
            if len(written) == len(seen) < piece.width:  # a slot longer than a canvas goes on in the next
                return settled, [replace(piece, width=piece.width - len(seen)), *pending[index + 1 :]]
        return settled, pending[count:]

    def _pins(self, pending: list[Piece], starts: list[int], width: int) -> tuple[np.ndarray, np.ndarray]:
        """Which rows hold fixed text, and the canvas with that text and padding."""
        is_pinned, tokens = np.zeros(width, dtype=bool), np.full(width, self._pad, dtype=np.int32)
        for piece, start in zip(pending, starts, strict=False):
            if piece.slot is None and start < width:
                is_pinned[start : start + piece.width] = True
                tokens[start : start + piece.width] = piece.options[0][: width - start]
        return is_pinned, tokens

    def _constraints(self, pending: list[Piece], starts: list[int], width: int) -> Constraints:
        """Behind the closing token the canvas is left to the model, which fills it as it was trained to."""
        is_pinned, tokens = self._pins(pending, starts, width)
        in_slot = ~is_pinned & (np.arange(width) < starts[-1])
        banned = [token for token in self._tokenizer.marker_names if token not in (self._pad, *self._ends)]
        return Constraints(is_pinned, tokens, banning(banned, in_slot, self._runtime.config.text.vocab_size))

    def _denoise(self, constraints: Constraints, width: int) -> Generator[ConstrainedStep, CanvasState, Canvas]:
        vocab_size = self._runtime.config.text.vocab_size
        state = CanvasState(Canvas(constraints.pinned(draw_tokens(self._random, width, vocab_size))))
        while not state.canvas.finished:
            noise = draw_noise(self._random, width, vocab_size)
            state = yield ConstrainedStep(state, noise, self._settings, constraints=constraints)
        self._denoising_steps += state.canvas.steps
        self._converged &= state.canvas.converged
        return state.canvas
