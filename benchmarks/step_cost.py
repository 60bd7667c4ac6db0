"""Count a denoising step at the real 26B shapes, in float16 with the 4-bit recipe. Nothing here is a time."""

import functools
from collections.abc import Iterator

import click
import numpy as np

from mlx_dgemma.config.sampler import SamplerSettings
from mlx_dgemma.model.memory import MAX_CANDIDATES, cache_bytes, workspace_bytes
from mlx_dgemma.sampling.canvas import Canvas, Prediction, accept
from mlx_dgemma.sampling.fast import Frozen, choose_rows

from .graph import Array, Graph
from .shapes import REAL_TEXT, lazy_model, raw_config
from .step_graphs import conditioning_graph, extension_graph, global_blocks, reading_graph
from .synthetic import ENTROPY_BOUND, VOCAB, WIDTH, ZipfRows, canvas_entropies

CONTEXT = 1024
model = lazy_model(raw_config(REAL_TEXT))


def is_wide(array: Array) -> bool:
    """As large as a canvas's logits, or any number of whole rows of them."""
    return array.size >= WIDTH * VOCAB or VOCAB in array.shape


def cost(graph: Graph) -> np.ndarray:
    return np.array([graph.gflop(), graph.traffic_bytes(is_wide) / 1e9])


@functools.cache
def reading_cost(rows: int, conditioned: bool = True) -> np.ndarray:
    return cost(reading_graph(model, CONTEXT, rows, conditioned))


def step_cost(step: int, needed: np.ndarray) -> np.ndarray:
    """The last step of a real canvas skips self-conditioning; here every step pays for it."""
    return reading_cost(len(needed), step > 0) + cost(conditioning_graph(model, needed))


def fast_rows(entropies: list[np.ndarray]) -> Iterator[np.ndarray]:
    """The rows that fast mode computes in each step, if acceptance follows the same trace."""
    tokens, everything = np.zeros(WIDTH, np.int32), np.arange(WIDTH)
    computed_from = np.ones(WIDTH, np.int32)  # 0 stands for a position's accepted token, 1 for noise
    rows: np.ndarray | None = None
    for done, entropy in enumerate(entropies, 1):
        yield everything if rows is None else rows
        accepted = accept(entropy, ENTROPY_BOUND)
        tokens = (~accepted).astype(np.int32)
        canvas = Canvas(tokens, done, Prediction(tokens, tokens, entropy), accepted)
        rows = choose_rows(canvas, Frozen((), computed_from.copy()), SamplerSettings(fast=True))
        chosen = everything if rows is None else rows
        computed_from[chosen] = tokens[chosen]


def print_canvas(exponent: float, by_step: bool) -> None:
    rows, entropies = ZipfRows(exponent), canvas_entropies()
    needed = [rows.needed(entropy) for entropy in entropies]
    costs = np.array([step_cost(step, each) for step, each in enumerate(needed)])
    dense = np.array([(each > MAX_CANDIDATES).mean() for each in needed])
    chosen = list(fast_rows(entropies))
    fast = sum(step_cost(step, needed[step][each])[0] for step, each in enumerate(chosen))
    fast += reading_cost(WIDTH)[0]  # the full pass that has to end it
    print(
        f"tail exponent {exponent}: GFLOP mean {costs[:, 0].mean():.0f}, worst {costs[:, 0].max():.0f}; "
        f"wide GB mean {costs[:, 1].mean():.2f}, worst {costs[:, 1].max():.2f}; dense rows {dense.mean():.0%}, "
        f"steps with any {np.count_nonzero(dense)} of 16; fast mode {fast / costs[:, 0].sum():.1%} of the arithmetic",
        flush=True,
    )
    for step, entropy in enumerate(entropies if by_step else ()):
        print(
            f"  step {step + 1:2}: accepted {accept(entropy, ENTROPY_BOUND).sum():3}, entropy {entropy.mean():.2f}, "
            f"dense rows {dense[step]:4.0%}, {costs[step, 0]:.0f} GFLOP, {costs[step, 1]:.2f} GB, "
            f"fast rows {len(chosen[step])}"
        )


@click.command(help=__doc__)
@click.option("--exponent", "exponents", multiple=True, type=float, default=(1.5, 2, 2.5, 3, 4), show_default=True)
@click.option("--by-step", is_flag=True, help="Print every step.")
def main(exponents: tuple[float, ...], by_step: bool) -> None:
    for exponent in exponents:
        print_canvas(exponent, by_step)
    for label, needed in (("every row sure", 1), ("every row dense", VOCAB)):
        print("{}: {:.0f} GFLOP, {:.2f} wide GB".format(label, *step_cost(1, np.full(WIDTH, needed))))
    for context in (1024, 10_240, 32_768):
        step, chunk = reading_graph(model, context), extension_graph(model, context, 1024)
        print(
            f"context {context}: step {step.gflop():.0f} GFLOP before self-conditioning, global keys and values copied "
            f"{step.copied_bytes(global_blocks(model, step))} bytes; prefill {chunk.gflop() / 1024:.2f} GFLOP a token"
        )
    text = model.config.text
    for context in (4096, 262_144):
        parts = model.weight_bytes(), cache_bytes(text, model.dtype, context), workspace_bytes(text, model.dtype, WIDTH)
        sizes = (size / 1e9 for size in (sum(parts), *parts))
        print("memory at {}: {:.2f} GB = weights {:.2f} + cache {:.2f} + workspace {:.2f}".format(context, *sizes))


if __name__ == "__main__":
    main()
