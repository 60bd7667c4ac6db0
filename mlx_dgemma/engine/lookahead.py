"""Queueing a causal token's pass before the token ahead of it is read, so that the GPU never waits for the host.

The queued pass takes its input on the GPU. If the reply turns out to end or to go another way, it is dropped: its row
lies in the cache's spare capacity, and no cache has kept it.
"""

from collections.abc import Sequence

import mlx.core as mx

from ..model.cache import Cache
from ..model.segments import CausalSegment
from ..model.transformer import Network
from ..sampling.causal import CausalStep, read_tokens, sample_rows
from .work import Outcome, QueuedToken, Work


def can_queue_next(network: Network, works: Sequence[Work]) -> bool:
    """Whether each work is one token, on which no guess or mask waits. Ranks wait for each other anyway."""
    return network.group.count == 1 and all(
        work.causal_step and work.causal_step.following and len(work.tokens) == 1 and not work.checkpoints
        for work in works
    )


def run_ahead(network: Network, works: Sequence[Work]) -> list[Outcome]:
    steps = {index: step for index, work in enumerate(works) if (step := work.causal_step)}
    current = {index: work.queued for index, work in enumerate(works) if work.queued}
    if fresh := [index for index in steps if index not in current]:
        tokens = mx.array([works[index].tokens[0] for index in fresh])
        started = _queue(network, tokens, [works[index].cache for index in fresh], [steps[index] for index in fresh])
        current |= zip(fresh, started, strict=True)
    rows = [current[index] for index in steps]
    caches = [row.passed.extended(row.segment) for row in rows]
    following = [step.following for step in steps.values() if step.following]
    ahead = _queue(network, mx.concatenate([row.sampled.tokens for row in rows]), caches, following)
    return [
        Outcome(cache, [read_tokens(network, [], row.sampled)], queued=queued)
        for cache, row, queued in zip(caches, rows, ahead, strict=True)
    ]


def read_queued(network: Network, work: Work) -> Outcome:
    """Its one token. A guess that has come up since the pass was queued is left for the next pass."""
    assert work.queued is not None
    passed, segment, sampled = work.queued
    return Outcome(passed.extended(segment), [read_tokens(network, [], sampled)])


def _queue(
    network: Network, tokens: mx.array, caches: Sequence[Cache], steps: Sequence[CausalStep]
) -> list[QueuedToken]:
    passed = network.forward(network.embed(tokens), [CausalSegment(cache, 1) for cache in caches], eager=True)
    sampled = sample_rows(network, steps, list(mx.split(passed.hidden, len(steps))))
    mx.async_eval(sampled)
    return [QueuedToken(passed, segment, own) for segment, own in enumerate(sampled)]
