"""One canvas pass in the reference's terms, for comparing with it."""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from ...model.cache import Block, Cache
from ...model.segments import CanvasSegment, CausalSegment, Segment
from ...model.transformer import Network, softcapped
from ...sampling.conditioning import condition_on_logits
from ...sampling.reading import require_finite
from ...sampling.step import CanvasStep
from ..context import Context
from ..prompt_cache.snapshots import Snapshots
from ..requests import LogitsRequest
from ..runtime import Runtime
from .base import Steps, Task


class LogitsTask(Task):
    """Its one output is the softcapped float32 logits."""

    request: LogitsRequest

    def __init__(self, runtime: Runtime, request: LogitsRequest, store: Snapshots | None) -> None:
        super().__init__(runtime, request, Context(runtime, request.prompt, store, len(request.canvas)))
        self.context.expect(0)

    def _run(self) -> Steps:
        self.outputs.append((yield LogitsStep(self.request)))


@dataclass(frozen=True)
class LogitsStep(CanvasStep):
    request: LogitsRequest

    @property
    def rows(self) -> int:
        return len(self.request.canvas)

    def inputs(self, network: Network, cache: Cache, after: CausalSegment | None) -> tuple[mx.array, Segment]:
        given = self.request.conditioning_logits
        conditioning = None if given is None else condition_on_logits(network, mx.array(given))
        embedded = network.embed_canvas(mx.array(self.request.canvas), conditioning)
        return embedded, CanvasSegment(cache, self.rows, after=after)

    def finish(self, network: Network, hidden: mx.array, blocks: tuple[Block, ...]) -> mx.array:
        logits = network.head(hidden)
        require_finite(network, bool(mx.isfinite(logits).all()))
        mx.eval(capped := softcapped(logits, network.config.text.softcap))
        return capped


def read_conditioning_logits(given: Any, width: int, vocab_size: int) -> np.ndarray:
    logits = np.asarray(given.astype(mx.float32) if isinstance(given, mx.array) else given, dtype=np.float32)
    if logits.shape not in ((width, vocab_size), (1, width, vocab_size)):
        raise ValueError(f"self_conditioning_logits must have the shape {(width, vocab_size)}, not {logits.shape}.")
    if not np.isfinite(logits.max(axis=-1)).all():
        raise ValueError("self_conditioning_logits holds NaN or infinity. Pass finite logits.")
    return logits.reshape(width, vocab_size)
