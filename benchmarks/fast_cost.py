"""Count `fast` beside the default at the real shapes, by replaying published canvases through the sampler's rules.

A row that a step computes gets that step's entropy, and its likeliest token changes until the published run accepts
it. So this shows what the rules save, and not how the real model answers them.
"""

import functools

import numpy as np

from mlx_dgemma.config.sampler import SamplerConfig, SamplerSettings
from mlx_dgemma.sampling.canvas import Canvas, Noise, Prediction, accept, advance
from mlx_dgemma.sampling.fast import FrozenRows, choose_rows, reply_length

from .launches import cost
from .shapes import REAL_TEXT, lazy_model, raw_config
from .step_graphs import sampler_graph, step_graph
from .synthetic import ENTROPY_BOUND, WIDTH, candidates_needed, canvas_entropies, short_reply_entropies

CONTEXT = 1024
END, WORD, NOISE, GUESS = range(4)


def replay(entropies: list[np.ndarray], length: int, fast: bool) -> list[np.ndarray]:
    """The rows that each step computes, for a reply of `length` tokens. No canvas outlasts the published one."""
    settings = SamplerSettings().overridden(SamplerConfig(fast=fast, max_denoising_steps=len(entropies)))
    final = np.where(np.arange(WIDTH) < length, WORD, END)
    noise = Noise(np.zeros((WIDTH, 2)), np.full(WIDTH, NOISE))
    canvas, frozen, steps = Canvas(noise.tokens), None, []
    while not canvas.finished:
        rows, entropy = choose_rows(canvas, frozen), entropies[canvas.steps]
        computed = np.full(WIDTH, True) if rows is None else np.isin(np.arange(WIDTH), rows)
        tokens = np.where(accept(entropy, ENTROPY_BOUND), final, GUESS + canvas.steps)
        new = Prediction(tokens, tokens, entropy)
        prediction = Prediction(*np.where(computed, new, canvas.prediction or new))
        frozen = FrozenRows((), np.where(computed, canvas.tokens, frozen.tokens if frozen else 0)) if fast else None
        canvas = advance(
            canvas, prediction, noise, settings, reply_length(prediction, settings, [END]) if fast else None
        )
        steps.append(np.flatnonzero(computed))
    return steps


def main() -> None:
    model = lazy_model(raw_config(REAL_TEXT))
    layers = functools.cache(lambda rows, first: cost(step_graph(model, CONTEXT, rows, not first)).gflop)

    def gflop(entropies: list[np.ndarray], steps: list[np.ndarray]) -> float:
        """The last step needs no self-conditioning."""
        needed = [candidates_needed(entropy[rows], 2) for entropy, rows in zip(entropies, steps[:-1], strict=False)]
        passes = sum(layers(len(rows), index == 0) for index, rows in enumerate(steps))
        return passes + sum(cost(sampler_graph(model, each)).gflop for each in needed)

    for name, entropies, length in (("12 tokens", short_reply_entropies(), 12), ("Long", canvas_entropies(), WIDTH)):
        default, fast = (replay(entropies, length, each) for each in (False, True))
        costs = gflop(entropies, default), gflop(entropies, fast)
        print(f"{name}, by default: {len(default)} steps, {costs[0]:.0f} GFLOP")
        print(f"{name}, fast: rows {[len(rows) for rows in fast]}, {costs[1]:.0f} GFLOP, {costs[1] / costs[0]:.1%}")


if __name__ == "__main__":
    main()
