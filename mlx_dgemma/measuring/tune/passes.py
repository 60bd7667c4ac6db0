"""The passes that `tune` times. Each is the engine's own, on tokens that are the same for every variant."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from ...engine.prefill import prefill, run_step
from ...engine.runner import Runner
from ...engine.work import Work
from ...model.cache import Cache
from ...model.segments import CanvasSegment, CausalSegment
from ...model.transformer import Network
from ...sampling.canvas import Canvas, draw_noise
from ...sampling.causal import CausalStep, SamplingInputs
from ...sampling.step import CanvasState, DenoisingStep
from ...sampling.tokens import SamplingParams
from ...text.prompt import Prompt

CONTEXT, LONG_CONTEXT, PREFILL, TOKENS = 1024, 8192, 2048, 16


class TimedPass(NamedTuple):
    run: Callable[[], object]  # what is timed
    check: Callable[[], dict[str, mx.array]]  # runs what is checked, and gives what the sampler made, by row


def context(network: Network, tokens: int) -> Cache:
    return prefill(network, Prompt(_tokens(network, min(tokens, network.config.text.max_position_embeddings // 2))))


def canvas_step(network: Network, cache: Cache, rows: int, **sampler: Any) -> TimedPass:
    """Of a canvas of noise, with a self-conditioning signal that goes in and one that comes out."""
    tokens = _tokens(network, rows)
    signal = network.embed(mx.array(np.roll(tokens, 1)))
    noise = draw_noise(np.random.default_rng(0), rows, network.config.text.vocab_size)
    unending = replace(network.config.sampler, canvas_length=rows, max_denoising_steps=48, stability_threshold=48)
    step = DenoisingStep(CanvasState(Canvas(tokens), signal), noise, replace(unending, **sampler))

    def run() -> CanvasState:
        _, after = run_step(network, cache, step)
        mx.eval(after.conditioning)
        return after

    def check() -> dict[str, mx.array]:
        after = run()
        assert after.conditioning is not None and after.canvas.prediction is not None
        entropy = mx.array(after.canvas.prediction.entropy)[:, None]
        return {"self-conditioning": after.conditioning, "entropy": 1 + entropy}  # near 0, its error is absolute

    return TimedPass(run, check)


def causal_pass(network: Network, cache: Cache, rows: int) -> TimedPass:
    """A token and its guesses. Each run goes on from the last, as in a reply: going back would copy the cache."""
    known, *guess = _tokens(network, rows).tolist()
    sampling = _sampling(network, rows)

    def run() -> None:
        nonlocal cache
        cache, _ = run_step(network, cache, CausalStep(guess, sampling), [known])

    return TimedPass(run, partial(_repeat, run, TOKENS))


def causal_tokens(network: Network, queued_ahead: bool) -> Callable[[], None]:
    """A run of `TOKENS`, each of which is queued ahead or waits for the one before."""
    runner, cache, known = Runner(), context(network, CONTEXT), _tokens(network, 1)
    step = CausalStep([], _sampling(network, 1))
    steps, prompt = [step._replace(following=step if queued_ahead else None)], Prompt(known)

    def run() -> None:
        nonlocal cache
        tokens, queued = known.tolist(), None
        for left in reversed(range(TOKENS)):  # the last queues none, so that both ways run as many passes
            (outcome,) = runner.run(network, [Work(prompt, cache, tokens, steps if left else [step], queued=queued)])
            cache, tokens, queued = outcome.cache, outcome.results[0].tokens, outcome.queued

    return run


def causal_layers(network: Network, cache: Cache, rows: int) -> Callable[[], None]:
    """The part of a causal pass that grows with the number of layers."""
    x = network.embed(mx.array(_tokens(network, rows)))

    def run() -> None:
        nonlocal cache
        result = network.forward(x, [CausalSegment(cache, rows)], eager=True)
        cache = result.extended(0, 1)
        mx.eval(result.hidden, cache.arrays)

    return run


def canvas_layers(network: Network, cache: Cache, rows: int) -> Callable[[], object]:
    """The part of a step that grows with the number of layers."""
    x = network.embed_canvas(mx.array(_tokens(network, rows)), None)
    return lambda: mx.eval(network.forward(x, [CanvasSegment(cache, rows)], eager=True).hidden)


def _step(network: Network, tokens: int, **sampler: float) -> TimedPass:
    return canvas_step(network, context(network, tokens), network.config.sampler.canvas_length, **sampler)


def _step_and_tokens(network: Network) -> TimedPass:
    """For a variant that serves both kinds of decoding. So many tokens cost about what the step does."""
    step, token = _step(network, CONTEXT), causal_pass(network, context(network, CONTEXT), 1)
    return TimedPass(lambda: (step.run(), _repeat(token.run, TOKENS)), lambda: step.check() | token.check())


def _step_and_prefill(network: Network) -> TimedPass:
    step, prompt = _step(network, CONTEXT), _prefill(network)
    return TimedPass(lambda: (step.run(), prompt.run()), lambda: step.check() | prompt.check())


def _prefill(network: Network) -> TimedPass:
    run = partial(context, network, PREFILL)
    return TimedPass(run, partial(_repeat, run, 1))


def _repeat(run: Callable[[], object], times: int) -> dict[str, mx.array]:
    for _ in range(times):
        run()
    return {}


def _sampling(network: Network, rows: int) -> SamplingInputs:
    return SamplingInputs(SamplingParams(network.config.sampler.t_min), np.full((rows, 2), 0.5, np.float32))


def _tokens(network: Network, count: int) -> np.ndarray:
    return np.random.default_rng(count).integers(0, network.config.text.vocab_size, count, dtype=np.int32)


# By `Choice.timed_on`. Each builds its own cache, whose layout may depend on the variants.
PASSES: dict[str, Callable[[Network], TimedPass]] = {
    "step": lambda network: _step(network, CONTEXT),
    "long step": lambda network: _step(network, LONG_CONTEXT),
    # At this temperature every row is unsure, whatever the weights, and so multiplies the whole embedding table.
    "unsure step": lambda network: _step(network, CONTEXT, t_max=3.0),
    "step and tokens": _step_and_tokens,
    "step and prefill": _step_and_prefill,
    "prefill": _prefill,
}
