"""Count what each rank holds, computes and sends at the real 26B shapes, in float16 with the 4-bit recipe.

The times at the end are estimates from those counts and from assumed links. None was measured.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_dgemma.config.model import parse_config
from mlx_dgemma.config.tuning import estimated_latencies
from mlx_dgemma.distributed.latencies import THUNDERBOLT, Link
from mlx_dgemma.distributed.ranks import Ranks
from mlx_dgemma.distributed.shares import Share
from mlx_dgemma.model.memory import array_bytes, cache_bytes, workspace_bytes
from mlx_dgemma.model.transformer import Network
from mlx_dgemma.weights.layout import cast, parameters_of, quantize_tree
from mlx_dgemma.weights.plan import recipe_schemes

from .graph import _stand_in
from .launches import cost, launches
from .shapes import FOUR_BITS, REAL_TEXT, raw_config
from .step_graphs import sampler_graph, step_graph, token_graph
from .synthetic import WIDTH, candidates_needed, canvas_entropies

CONTEXT = 1024
# All assumed.
LINKS = {"Thunderbolt": THUNDERBOLT, "10 Gb Ethernet": Link(1.1, 0.15), "1 Gb Ethernet": Link(0.11, 0.25)}


class CountingRanks(Ranks):
    """One of several, whose exchanges are nodes of the graph."""

    def __init__(self, index: int, count: int) -> None:
        super().__init__(mx.distributed.init())
        self.index, self.count = index, count
        self.summed = self.gathered = self.exchanges = 0

    def agree(self, *values: object) -> bool:
        self.exchanges += self.count > 1
        return True

    def _run(self, collective: Callable[..., mx.array], array: mx.array) -> mx.array:
        self.exchanges += 1
        if collective is mx.distributed.all_sum:
            self.summed += array.nbytes
            return _stand_in("Exchange", [array], array.shape, array.dtype)
        self.gathered += array.nbytes * self.count
        return mx.concatenate([array] * self.count)

    def traffic(self) -> "Traffic":
        """Since the last call. On a ring, a sum goes round twice and a gathering once."""
        sent = (2 * self.summed + self.gathered) * (self.count - 1) / self.count
        counted = Traffic(self.summed + self.gathered, sent, self.exchanges)
        self.summed = self.gathered = self.exchanges = 0
        return counted


class Traffic(NamedTuple):
    combined: int  # the bytes of all that was summed or gathered
    sent: float  # by each rank
    exchanges: int


class Counts(NamedTuple):
    weights: int
    memory: int  # at 4K of context
    gflop: np.ndarray  # of a step: between each two sums, and then the sampler's
    step: Traffic
    token_gb: float  # of weights that a causal token reads
    token: Traffic


def rank_model(raw: dict, ranks: Ranks) -> Network:
    """With weights that are never computed, in the shapes that `load` gives this rank."""
    mx.random.seed(0)
    config = parse_config(raw)
    schemes = recipe_schemes(config, FOUR_BITS)
    share = Share(config.text, {path: each.group_size for path, each in schemes.items()}, ranks.index, ranks.count)
    whole, model = Network(config), Network(replace(config, text=share.config), mx.float16, ranks)
    for each in (whole, model):
        quantize_tree(each, schemes)
    for name, array in parameters_of(whole).items():
        if cut := share.cut(name):
            array = mx.concatenate([array[index] for index in cut.slices(array.shape)], axis=cut.axis)
        model.load_weights([(name, cast(name, mx.zeros(array.shape, array.dtype), mx.float16))], strict=False)
    model.join_products(evaluate=False)
    return model


def count_rank(raw: dict, index: int, count: int, needed: np.ndarray) -> Counts:
    """`needed` has each step's candidates by row."""
    model = rank_model(raw, ranks := CountingRanks(index, count))
    text, share, phases = model.config.text, ranks.share_rows(WIDTH), [0.0]
    for launch in launches(step_graph(model, CONTEXT)):
        phases[-1] += launch.flop / 1e9
        if launch.name == "Exchange":
            phases.append(0.0)
    phases.append(np.mean([cost(sampler_graph(model, share.own(each))).gflop for each in needed]))
    share.gather([mx.zeros(share.count)] * 4)  # as a `Reading` does: the prediction, and then the conditioning
    share.gather(mx.zeros((share.count, text.hidden_size), model.dtype))
    step = ranks.traffic()
    token_gb = cost(token_graph(model, CONTEXT)).weights
    ranks.share_rows(1).gather(mx.zeros(1))
    weights = array_bytes(model.parameters())
    memory = weights + cache_bytes(text, model.dtype, 4096) + workspace_bytes(text, model.dtype, WIDTH)
    return Counts(weights, memory, np.array(phases), step, token_gb, ranks.traffic())


def estimated_ms(alone_ms: float, share: float, traffic: Traffic, count: int, link: str) -> float:
    """Nothing overlaps: a rank computes, and then exchanges."""
    return alone_ms * share + LINKS[link].exchange_ms(count, traffic.exchanges, traffic.sent)


def main() -> None:
    raw, needed = raw_config(REAL_TEXT), candidates_needed(np.array(canvas_entropies()), 2)
    alone = count_rank(raw, 0, 1, needed)
    gflop = alone.gflop.sum()
    print(f"1 rank: {alone.weights / 1e9:.2f} GB of weights, {alone.memory / 1e9:.1f} GB at 4K, {gflop:.0f} GFLOP")
    for count in (2, 4):
        ranks = [count_rank(raw, index, count, needed) for index in range(count)]
        weights, step, token = max(each.weights for each in ranks), ranks[0].step, ranks[0].token
        slowest = np.max([each.gflop for each in ranks], axis=0).sum() / gflop
        read = max(each.token_gb for each in ranks) / alone.token_gb
        print(f"\n{count} ranks, the most of any:")
        print(f"  weights {weights / 1e9:.2f} GB, {weights / alone.weights:.1%}")
        print(f"  memory at 4K {max(each.memory for each in ranks) / 1e9:.1f} GB")
        print(f"  a step's arithmetic {max(each.gflop.sum() for each in ranks) / gflop:.1%}", end=", ")
        print(f"or {slowest:.1%} where each sum waits for the rank with the most")
        print(f"  weights read for a causal token {read:.1%}")
        for name, each in (("a step", step), ("a causal token", token)):
            print(
                f"  {name}: {each.exchanges} exchanges of {each.combined / 1e6:.1f} MB, {each.sent / 1e6:.1f} MB sent"
            )
        for chip in ("Apple M3 Pro", "Apple M2 Max", "Apple M5 Max"):
            for name, rows, share, traffic in (("step", WIDTH, slowest, step), ("token", 1, read, token)):
                ms = estimated_latencies(chip).of(rows)
                times = (f"{estimated_ms(ms, share, traffic, count, link):.0f} over {link}" for link in LINKS)
                print(f"  estimated ms for a {name} on an {chip[6:]}: {ms:.0f} alone,", ", ".join(times))


if __name__ == "__main__":
    main()
