"""Count the rows that Metal's expert kernel computes for each useful one, by the canvases in a pass. No time is taken.

The pairs of row and expert are read from the graph of a batched step at the real shapes. The kernel gives each expert
its own tiles of 16 rows. How evenly the real router spreads rows is unknown, so they are routed at random: evenly, and
with the k-th most popular expert weighted 1/k.
"""

import numpy as np

from .launches import cost
from .shapes import REAL_TEXT, lazy_model, raw_config
from .step_graphs import step_graph

TILE_ROWS = 16
LAYERS_DRAWN = 300


def rows_per_useful_row(pairs: int, top_k: int, popularity: np.ndarray) -> float:
    random, computed = np.random.default_rng(0), 0
    for _ in range(LAYERS_DRAWN):
        scores = np.log(popularity) + random.gumbel(size=(pairs // top_k, len(popularity)))
        counts = np.bincount(np.argpartition(-scores, top_k - 1)[:, :top_k].ravel())
        computed += (-(-counts // TILE_ROWS) * TILE_ROWS).sum()
    return computed / (LAYERS_DRAWN * pairs)


def main() -> None:
    model = lazy_model(raw_config(REAL_TEXT))
    text = model.config.text
    for canvases in (1, 2, 3, 4):
        graph = step_graph(model, 1024, canvases=canvases)
        gathers = graph.named("GatherQMM")
        (pairs,) = {node.inputs[0].shape[0] for node in gathers}
        even, skewed = (
            rows_per_useful_row(pairs, text.top_k_experts, np.arange(1, text.num_experts + 1) ** -exponent)
            for exponent in (0.0, 1.0)
        )
        useful = sum(2 * node.outputs[0].size * node.inputs[0].shape[-1] for node in gathers) / 1e9
        computed = (cost(graph).gflop + useful * (even - 1)) / canvases
        print(
            f"{canvases} canvases: {len(gathers)} gathered products of {pairs} pairs; {even:.2f} rows per useful row "
            f"if even, {skewed:.2f} if skewed; {computed:.0f} GFLOP a canvas with the idle rows, if even"
        )


if __name__ == "__main__":
    main()
