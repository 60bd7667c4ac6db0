"""A terminal for the decimals between two bounds.

llguidance's own refuses 4.3 when the maximum is 4.31, and -0.5 as a multiple of 0.25 between -5 and 0.
"""

from decimal import Decimal

_DECIMAL = r"/-?(0|[1-9][0-9]{0,299})(\.[0-9]+)?/ & ~/-0(\.0+)?/"
# Whether a number is a multiple of one of these shows in its digits after the point.
STEPS = tuple(0.5**halvings for halvings in range(9))


def decimal_range(minimum: float | None, maximum: float | None, step: float | None = None) -> str:
    """Both bounds are included. With a `step`, which is one of `STEPS`, it matches only its multiples."""
    multiples = [] if step is None else [_multiples(step)]
    lower = [] if minimum is None else [_at_least(minimum, "", "-")]
    upper = [] if maximum is None else [_at_least(-maximum, "-", "")]
    at_zero = " | /0(\\.0+)?/" if (minimum or 0) <= 0 <= (maximum or 0) else ""
    return " & ".join([_DECIMAL, *multiples, *lower, *upper]) + at_zero


def _multiples(step: float) -> str:
    fractions = (str(count * float(step)).removeprefix("0.") for count in range(round(1 / step)))
    return rf"/-?[0-9]+(\.({'|'.join(fractions)})0*)?/"


def _at_least(bound: float, sign: str, other_sign: str) -> str:
    """Matches x >= bound if `sign` is "". With the signs swapped it matches -x >= bound."""
    integer, _, fraction = f"{Decimal(repr(abs(bound))):f}".partition(".")
    larger = _larger(integer, fraction := fraction.rstrip("0"))
    if bound >= 0:
        equal = rf"{integer}\.{fraction}0*" if fraction else rf"{integer}(\.0*)?"
        return f"/{sign}({larger}|{equal})/"
    return f"~/{other_sign}({larger})/"


def _larger(integer: str, fraction: str) -> str:
    """A regex for larger magnitudes: more digits before the point, or a larger digit at the first difference."""
    size = len(integer)
    options = [rf"[0-9]{{{size + 1}}}.*", rf"{integer}\.{fraction}0*[1-9].*"]
    for index, digit in enumerate(integer + fraction):
        if digit != "9":
            before = integer[:index] if index < size else rf"{integer}\.{fraction[: index - size]}"
            options.append(f"{before}[{int(digit) + 1}-9][0-9]{{{max(0, size - index - 1)}}}.*")
    return "|".join(options)
