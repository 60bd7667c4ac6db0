"""What a count of right answers says about the share in general. Every interval is for 95%."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

SIGNIFICANCE = 0.05
_Z = NormalDist().inv_cdf(1 - SIGNIFICANCE / 2)


@dataclass(frozen=True)
class Interval:
    low: float
    high: float


@dataclass(frozen=True, kw_only=True)
class Difference:
    """Of one setting's share from another's, on the same rows."""

    gained: int  # rows that only this one has right
    lost: int
    share: float
    interval: Interval
    p_value: float
    could_be_chance: bool


def share_interval(right: int, rows: int) -> Interval:
    """Wilson's, which also holds where all rows or none are right."""
    centre = (right + _Z**2 / 2) / (rows + _Z**2)
    reach = _Z * math.sqrt(right * (rows - right) / rows + _Z**2 / 4) / (rows + _Z**2)
    return Interval(centre - reach if right else 0.0, centre + reach if right < rows else 1.0)


def paired_difference(ours: Sequence[bool], theirs: Sequence[bool]) -> Difference:
    pairs = list(zip(ours, theirs, strict=True))
    gained, lost, rows = pairs.count((True, False)), pairs.count((False, True)), len(pairs)
    p_value = _sign_test(gained, lost)
    return Difference(
        gained=gained,
        lost=lost,
        share=(gained - lost) / rows,
        interval=Interval(_lower_bound(gained, lost, rows), -_lower_bound(lost, gained, rows)),
        p_value=p_value,
        could_be_chance=p_value > SIGNIFICANCE,
    )


def fewest_rows(margin: float) -> int:
    """With which two settings that agree on every row are shown to differ by less than `margin`."""
    return math.floor(_Z**2 * (1 - margin) / margin) + 1


def _sign_test(gained: int, lost: int) -> float:
    """McNemar's exact test, two-sided: how often a fair coin splits the rows that differ at least so unevenly."""
    count = gained + lost
    scale = math.lgamma(count + 1) - count * math.log(2)
    tail = sum(math.exp(scale - math.lgamma(k + 1) - math.lgamma(count - k + 1)) for k in range(min(gained, lost) + 1))
    return min(1.0, 2 * tail)


def _lower_bound(gained: int, lost: int, rows: int) -> float:
    """Of Tango's score interval, by bisection. Unlike the usual one, it has a width where no row differs."""
    low, high = -1.0, (gained - lost) / rows
    for _ in range(50):
        middle = (low + high) / 2
        linear = (2 * rows - gained + lost) * middle - gained - lost
        root = math.sqrt(max(0.0, linear**2 + 8 * rows * lost * middle * (1 - middle)))
        likeliest_loss = (root - linear) / (4 * rows)
        variance = rows * (2 * likeliest_loss + middle * (1 - middle))
        if gained - lost - rows * middle > _Z * math.sqrt(max(0.0, variance)):
            low = middle
        else:
            high = middle
    return high
