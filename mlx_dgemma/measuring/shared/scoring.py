"""Whether a reply is the answer: by its text, its last number, its JSON or its tool calls."""

import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any

Call = Mapping[str, Any]  # has `name` and `arguments`

_NUMBER = re.compile(
    r"(?P<minus>(?<![\w)])[-\N{MINUS SIGN}][$€£]?)?"  # in "3-5" it is a dash
    r"(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?P<exponent>[eE][-+]?\d{1,3}\b)?"
    r"(?:/(?P<divisor>[1-9]\d{0,17})\b)?"
)
# As GSM8K and MATH mark their results.
_MARKED_RESULT = re.compile(r"(?:^|\n)#### *(.+)$|\\boxed\{([^{}]+)\}[\s$.\\\])]*$")
# Longer runs of digits, and those with a leading zero, are codes and not amounts.
_CODE = re.compile(r"0\d+|\d{16,}")
_FENCE = re.compile(r"```\w*[ \t]*\n(.*?)```", re.DOTALL)
_NOT_JSON = object()


def suggest_match(answer: str) -> str:
    """How a reply is compared with this answer, where the user does not say."""
    if isinstance(_parse_json(answer, whole=True), dict | list):
        return "json"
    result = answer.strip()
    if marked := _MARKED_RESULT.search(result):
        result = (marked[1] or marked[2]).strip()
    return "number" if _NUMBER.fullmatch(result) and not _CODE.fullmatch(result) else "text"


def same_text(reply: str, answer: str) -> bool:
    """Space at the ends of lines does not count, and the reply may put the text in a code fence."""
    return _tidy(answer) in (_tidy(reply), _tidy(_unfenced(reply)))


def same_number(reply: str, answer: str) -> bool:
    """Only the last number counts, so either may show its work first."""
    expected = last_number(answer)
    return expected is not None and last_number(reply) == expected


def same_json(reply: str, answer: str) -> bool:
    return is_json(answer) and _equal(_parse_json(reply), _parse_json(answer))


def same_calls(made: Sequence[Call], expected: Sequence[Call]) -> bool:
    """In any order."""
    left = list(made)
    for call in expected:
        twins = (index for index, each in enumerate(left) if _is_same_call(each, call))
        if (index := next(twins, None)) is None:
            return False
        del left[index]
    return not left


def last_number(text: str) -> Fraction | None:
    numbers = list(_NUMBER.finditer(text.replace("{,}", ",")))  # TeX's separator of thousands
    if not numbers:
        return None
    last = numbers[-1]
    value = Fraction(Decimal(last["digits"].replace(",", "") + (last["exponent"] or ""))) / int(last["divisor"] or 1)
    return -value if last["minus"] else value


def is_json(text: str) -> bool:
    return _parse_json(text) is not _NOT_JSON


def _is_same_call(one: Call, other: Call) -> bool:
    return one["name"] == other["name"] and _equal(one["arguments"], other["arguments"])


def _parse_json(text: str, whole: bool = False) -> object:
    """The text, or else its first code fence. With `whole`, nothing may stand around the fence."""
    fence = _FENCE.fullmatch(text.strip()) if whole else _FENCE.search(text)
    for candidate in (text, fence[1]) if fence else (text,):
        try:
            return json.loads(candidate, parse_constant=int)  # which refuses NaN and Infinity
        except (ValueError, RecursionError):
            continue
    return _NOT_JSON


def _equal(first: Any, second: Any) -> bool:
    """As JSON values: 1 is 1.0, but not true."""
    pairs = [(first, second)]
    while pairs:
        one, other = pairs.pop()
        if isinstance(one, dict) and isinstance(other, dict) and one.keys() == other.keys():
            pairs += [(one[key], other[key]) for key in one]
        elif isinstance(one, list) and isinstance(other, list) and len(one) == len(other):
            pairs += zip(one, other, strict=True)
        elif isinstance(one, bool) != isinstance(other, bool) or one != other:
            return False
    return True


def _unfenced(text: str) -> str:
    fence = _FENCE.search(text)
    return fence[1] if fence else text


def _tidy(text: str) -> str:
    """Without the differences that a reader cannot see."""
    plain = unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")
    return "\n".join(line.rstrip() for line in plain.strip().split("\n"))
