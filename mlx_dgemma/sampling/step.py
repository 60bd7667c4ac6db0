"""The denoising step, as the reference takes it. Its variants are subclasses, each in a module of its own."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import mlx.core as mx

from ..config.sampler import SamplerSettings
from ..model.cache import Block, Cache
from ..model.segments import CanvasSegment, CausalSegment, Segment
from ..model.transformer import Network
from .canvas import Canvas, Noise, advance
from .reading import Reading


class CanvasStep(ABC):
    """Rows that see the cache and each other. It holds all its inputs, so a failed pass can be run again."""

    keeps_blocks: ClassVar[bool] = False  # whether `finish` needs the rows' keys and values

    @property
    @abstractmethod
    def rows(self) -> int: ...

    @abstractmethod
    def inputs(self, network: Network, cache: Cache, after: CausalSegment | None) -> tuple[mx.array, Segment]:
        """What it adds to a pass: its embedded rows, and their segment."""

    @abstractmethod
    def finish(self, network: Network, hidden: mx.array, blocks: tuple[Block, ...]) -> Any:
        """Its result, from its rows of the pass's output."""


@dataclass(frozen=True, eq=False)
class CanvasState:
    """A canvas between two steps. None of its arrays is lazy, so any thread may take the next one."""

    canvas: Canvas
    conditioning: mx.array | None = None  # [canvas, hidden]


@dataclass(frozen=True, eq=False)
class DenoisingStep(CanvasStep):
    state: CanvasState
    noise: Noise
    settings: SamplerSettings
    greedy: bool = False  # an accepted position takes its likeliest token

    @property
    def rows(self) -> int:
        return len(self.state.canvas.tokens)

    @property
    def temperature(self) -> float:
        return self.settings.temperature(self.state.canvas.steps)

    def inputs(self, network: Network, cache: Cache, after: CausalSegment | None) -> tuple[mx.array, Segment]:
        embedded = network.embed_canvas(mx.array(self.state.canvas.tokens), self.state.conditioning)
        return embedded, CanvasSegment(cache, self.rows, after=after)

    def finish(self, network: Network, hidden: mx.array, blocks: tuple[Block, ...]) -> CanvasState:
        return self.denoise(Reading(network, hidden, self.temperature, self.noise.uniforms, self.greedy))

    def denoise(self, reading: Reading) -> CanvasState:
        """Accept the surest rows and put noise in the others. The probabilities condition the next step."""
        canvas = advance(self.state.canvas, reading.prediction, self.noise, self.settings)
        if canvas.finished:
            return CanvasState(canvas)
        return CanvasState(canvas, queued(reading.conditioning()))


def queued(array: mx.array) -> mx.array:
    """The GPU computes it while the host builds the next pass."""
    mx.async_eval(array)
    return array
