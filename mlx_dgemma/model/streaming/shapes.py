"""The sizes of the pools that all layers share, for the experts that a pass needs beyond a layer's own slots."""

# One computes while the others fill.
SPARE_POOLS = 4


def wave_size(experts: int) -> int:
    """How many of a layer's experts are computed together as they arrive. A spare pool has as many slots."""
    return max(1, experts // 8)
