"""What a task adds to a pass, and what it gets back."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from ..model.cache import Cache
from ..model.transformer import Pass
from ..sampling.causal import CausalStep, SampledRows
from ..sampling.step import CanvasStep
from ..text.prompt import Prompt

Step = CanvasStep | CausalStep


class QueuedToken(NamedTuple):
    """A task's row of a pass that the GPU may still be running."""

    passed: Pass
    segment: int  # its number in the pass
    sampled: SampledRows


class Work(NamedTuple):
    """Tokens for the cache to take in, and then steps. Either may be absent. A failed pass leaves it valid."""

    prompt: Prompt  # for the images among the tokens
    cache: Cache
    tokens: list[int]
    steps: Sequence[Step] = ()  # one causal step, which needs at least one token, or any number of canvases
    checkpoints: Collection[int] = ()  # the lengths at which the cache is wanted too
    queued: QueuedToken | None = None  # the pass of its one token, if that was queued already

    @property
    def rows(self) -> int:
        return len(self.tokens) + sum(step.rows for step in self.steps)

    @property
    def causal_step(self) -> CausalStep | None:
        return self.steps[0] if self.steps and isinstance(self.steps[0], CausalStep) else None


class Outcome(NamedTuple):
    cache: Cache  # with the work's tokens, and with all but the last of a causal step's
    results: Sequence[Any]  # by step
    checkpoints: Mapping[int, Cache] = {}
    queued: QueuedToken | None = None  # the pass that takes in the token of this result
