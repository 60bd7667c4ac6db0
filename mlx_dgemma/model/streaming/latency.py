"""The latency of a pass with the reads that it should expect. It does not depend on what is resident just then."""

from ...config.model import TextConfig
from ...config.tuning import Latencies

# Fitted to a published routing trace of Gemma 4, which has the same experts: n rows use n ** 0.65 times as many experts
# as one does. A canvas is reported to use under half of them.
_EXPERTS_BY_ROWS, _MOST_USED = 0.65, 0.5
# Fitted to published hit rates: with a share s resident, a token misses (1 - s) ** 3.5 of its experts.
_MISSES_BY_SHARE = 3.5
# A pass of this many rows reads while it computes, for about this share of the shorter of the two.
_OVERLAPPING_ROWS, _HIDDEN = 64, 0.7
_ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256)


def expected_read_share(config: TextConfig, rows: int, resident_share: float) -> float:
    """Of all the experts' bytes, what a pass of so many rows reads."""
    one_row = config.top_k_experts / config.num_experts
    used = min(one_row * rows**_EXPERTS_BY_ROWS, max(one_row, _MOST_USED))
    return max(used * (1 - resident_share) ** _MISSES_BY_SHARE, used - resident_share)


def with_reads(resident: Latencies, config: TextConfig, resident_share: float, ms_to_read_all: float) -> Latencies:
    """Every layer waits for its routing, so no queueing hides the host's share."""
    points, ms = sorted({*_ROWS, *resident.rows}), [0.0]
    for rows in points:
        computing = resident.with_host(rows)
        reading = ms_to_read_all * expected_read_share(config, rows, resident_share)
        hidden = _HIDDEN * min(computing, reading) if rows >= _OVERLAPPING_ROWS else 0.0
        ms.append(max(ms[-1], computing + reading - hidden))
    return Latencies(points, ms[1:])
