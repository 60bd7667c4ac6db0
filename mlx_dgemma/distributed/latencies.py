"""The latency of a pass on several machines. It is estimated, not timed, so that the clock cannot change a reply."""

from collections.abc import Sequence
from typing import NamedTuple

from ..config.model import TextConfig
from ..config.tuning import Latencies

# Assumed, as the links are. For each exchange the GPU stops, and starts again.
_GPU_PAUSE_MS = 0.3
# A layer sums its attention's output, and then the two feed-forward outputs in one exchange.
_EXCHANGES_A_LAYER, _ARRAYS_A_LAYER = 2, 3


class Link(NamedTuple):
    gbps: float  # GB/s that a rank sends
    hop_ms: float  # for each hop around the ring

    def exchange_ms(self, ranks: int, exchanges: int, sent_bytes: float) -> float:
        return sent_bytes / self.gbps / 1e6 + exchanges * (_GPU_PAUSE_MS + 2 * (ranks - 1) * self.hop_ms)


THUNDERBOLT = Link(3.0, 0.1)


def shared_latencies(by_rank: Sequence[Latencies], config: TextConfig, element_bytes: int) -> Latencies:
    """From each machine's own. The slowest sets the pace, and no pass is queued ahead, so the host's share counts."""
    ranks, layers = len(by_rank), len(config.layers)
    # On a ring, a sum goes round twice.
    row_bytes = 2 * (ranks - 1) / ranks * layers * _ARRAYS_A_LAYER * config.hidden_size * element_bytes
    points = sorted({rows for own in by_rank for rows in own.rows})
    ms = [
        max(own.of(rows) / ranks + own.host_ms for own in by_rank)
        + THUNDERBOLT.exchange_ms(ranks, layers * _EXCHANGES_A_LAYER, rows * row_bytes)
        for rows in points
    ]
    return Latencies(points, ms)
