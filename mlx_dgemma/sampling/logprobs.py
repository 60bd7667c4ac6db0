"""A token's log-probability, as callers get it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

MAX_TOP_LOGPROBS = 20


@dataclass(frozen=True)
class TokenLogprob:
    """At temperature 1, and before any mask."""

    token: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens in falling order, each with its logprob


def as_token_logprobs(tokens: Sequence[int], arrays: Sequence[Any]) -> list[TokenLogprob]:
    """`arrays` are what `read_logprobs` gives, for these tokens or for more."""
    rows = zip(tokens, *(array.tolist() for array in arrays), strict=False)
    return [TokenLogprob(token, own, list(zip(ids, top, strict=True))) for token, own, ids, top in rows]
