"""What reading experts from disk cost a run."""

from collections.abc import Sequence

from ...model.streaming.counts import ReadCounts
from ..shared.results import ExpertReads, Measurement


def describe_reads(before: ReadCounts, after: ReadCounts, replies: Sequence[Measurement]) -> ExpertReads | None:
    """None where all experts are resident."""
    hits, misses = after.hits - before.hits, after.misses - before.misses
    if not hits + misses:
        return None
    tokens = sum(reply.generation_tokens or 0 for reply in replies)
    waited = after.waited_seconds - before.waited_seconds
    return ExpertReads(
        hit_rate=hits / (hits + misses),
        mb_per_token=(after.bytes - before.bytes) / tokens / 1e6 if tokens else None,
        waiting_seconds=waited,
        waiting_share=waited / sum(reply.prefill_seconds + reply.generation_seconds for reply in replies),
    )
