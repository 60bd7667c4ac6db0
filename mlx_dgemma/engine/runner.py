"""Runs a pass through the network, which the prefills, commits, canvases and causal tokens of all tasks share."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import mlx.core as mx

from ..model.cache import Block, Cache
from ..model.segments import CausalSegment, Segment
from ..model.transformer import Network, Pass
from ..sampling.causal import MAX_CAUSAL_ROWS, SampledRows, read_tokens, sample_rows
from ..sampling.step import CanvasStep
from .lookahead import can_queue_next, read_queued, run_ahead
from .work import Outcome, Work


class Runner:
    """It has no state. A test gives the engine a subclass that scripts the outcomes."""

    queues_ahead = True

    def run(self, network: Network, works: Sequence[Work]) -> list[Outcome]:
        if self.queues_ahead and can_queue_next(network, works):
            return run_ahead(network, works)
        fresh = [work for work in works if not work.queued]
        outcomes = iter(run_pass(network, fresh) if fresh else ())
        return [read_queued(network, work) if work.queued else next(outcomes) for work in works]


def run_pass(network: Network, works: Sequence[Work]) -> list[Outcome]:
    """Canvases are read one at a time, so the logits in memory do not grow with their number."""
    shares = _forward(network, works)
    causal = {share: step for share in shares if (step := share.work.causal_step)}
    hidden = [share.causal_hidden[-step.read_rows :] for share, step in causal.items()]
    sampled = sample_rows(network, list(causal.values()), hidden) if causal else []
    if wanted := [*sampled, *(array for share in shares for array in share.new_arrays)]:
        mx.eval(wanted)
    outcomes = {share: share.causal_outcome(own) for share, own in zip(causal, sampled, strict=True)}
    return [outcomes[share] if share in causal else share.canvas_outcome() for share in shares]


class _SegmentOutput(NamedTuple):
    hidden: mx.array
    blocks: tuple[Block, ...]


class _WorkInPass:
    """One work's part of a lazy pass. It keeps only what is still needed, so MLX frees the rest layer by layer."""

    def __init__(self, network: Network, work: Work, outputs: Iterator[_SegmentOutput]) -> None:
        self._network, self.work = network, work
        self._cache, self._checkpoints = work.cache, dict[int, Cache]()
        if work.tokens:
            self.causal_hidden, self._blocks = next(outputs)
            self._checkpoints = {length: self._extended(length) for length in work.checkpoints}
            if not (work.causal_step and work.causal_step.guess):  # else the length depends on the result
                length = work.cache.length + len(work.tokens)
                self._cache, self._blocks = self._checkpoints.get(length) or self._extended(length), ()
        self._canvases = []
        for step in _canvas_steps(work):
            hidden, blocks = next(outputs)
            self._canvases.append((step, hidden, tuple(map(Block.compact, blocks)) if step.keeps_blocks else ()))

    @property
    def new_arrays(self) -> list[mx.array]:
        caches = [self._cache, *self._checkpoints.values()]
        return [array for cache in caches if cache is not self.work.cache for array in cache.arrays]

    def causal_outcome(self, sampled: SampledRows) -> Outcome:
        work, cache = self.work, self._cache
        assert work.causal_step is not None
        result = read_tokens(self._network, work.causal_step.guess, sampled)
        if work.causal_step.guess:
            cache = self._extended(cache.length + len(work.tokens) + len(result.tokens) - 1)
            mx.eval(cache.arrays)
        return Outcome(cache, [result], self._checkpoints)

    def canvas_outcome(self) -> Outcome:
        results = [step.finish(self._network, hidden, blocks) for step, hidden, blocks in self._canvases]
        return Outcome(self._cache, results, self._checkpoints)

    def _extended(self, length: int) -> Cache:
        cache = self.work.cache
        if length == cache.length:
            return cache
        return cache.extended(self._network.config.text, self._blocks, length - cache.length)


def _forward(network: Network, works: Sequence[Work]) -> list[_WorkInPass]:
    embedded, segments = zip(*(each for work in works for each in _inputs(network, work)), strict=True)
    # Building the graph takes a good part of a step's time, and next to none of a prefill's.
    eager = any(work.steps for work in works) and all(len(work.tokens) <= MAX_CAUSAL_ROWS for work in works)
    outputs = _by_segment(network.forward(mx.concatenate(list(embedded)), segments, eager))
    return [_WorkInPass(network, work, outputs) for work in works]


def _inputs(network: Network, work: Work) -> Iterator[tuple[mx.array, Segment]]:
    """The embedded rows of each of its segments: the causal one, if it has tokens, and then its canvases."""
    causal = None
    if work.tokens:
        start, step = work.cache.length, work.causal_step
        tokens = [*work.tokens, *step.guess[: step.rows]] if step else work.tokens
        images = [
            (image.start - start, network.image_features(mx.array(image.patches.pixels)))
            for image in work.prompt.images
            if start <= image.start < start + len(tokens)
        ]
        spans = network.two_way_spans(images)
        causal = CausalSegment(work.cache, len(tokens), images=spans, keys_only=step is None)
        yield network.embed(mx.array(tokens), images), causal
    for canvas in _canvas_steps(work):
        yield canvas.inputs(network, work.cache, causal)


def _canvas_steps(work: Work) -> list[CanvasStep]:
    return [step for step in work.steps if isinstance(step, CanvasStep)]


def _by_segment(passed: Pass) -> Iterator[_SegmentOutput]:
    start = 0
    for segment, blocks in zip(passed.segments, passed.blocks, strict=True):
        yield _SegmentOutput(passed.hidden[start : start + segment.width], blocks)
        start += segment.width
