"""The decimal numbers between two bounds, as a terminal. llguidance's own would not let 4.3 end below 4.31."""

from decimal import Decimal

_DECIMAL = r"/-?(0|[1-9][0-9]{0,299})(\.[0-9]+)?/ & ~/-0(\.0+)?/"


def between(least: float | None, most: float | None) -> str:
    """Both bounds are included."""
    lower = [] if least is None else [_from(least, "", "-")]
    upper = [] if most is None else [_from(-most, "-", "")]
    at_zero = " | /0(\\.0+)?/" if (least or 0) <= 0 <= (most or 0) else ""
    return " & ".join([_DECIMAL, *lower, *upper]) + at_zero


def _from(bound: float, sign: str, other_sign: str) -> str:
    """From `bound` on, towards the numbers that are written with `sign`."""
    whole, _, fraction = f"{Decimal(repr(abs(bound))):f}".partition(".")
    larger = _larger(whole, fraction := fraction.rstrip("0"))
    if bound >= 0:
        equal = rf"{whole}\.{fraction}0*" if fraction else rf"{whole}(\.0*)?"
        return f"/{sign}({larger}|{equal})/"
    return f"~/{other_sign}({larger})/"


def _larger(whole: str, fraction: str) -> str:
    """It has more digits before the point, or a larger digit where it first differs."""
    size = len(whole)
    options = [rf"[0-9]{{{size + 1}}}.*", rf"{whole}\.{fraction}0*[1-9].*"]
    for place, digit in enumerate(whole + fraction):
        if digit != "9":
            before = whole[:place] if place < size else rf"{whole}\.{fraction[: place - size]}"
            options.append(f"{before}[{int(digit) + 1}-9][0-9]{{{max(0, size - place - 1)}}}.*")
    return "|".join(options)
