"""A canvas between two steps, as text for people to watch."""

from collections.abc import Collection, Iterator, Sequence
from itertools import groupby, takewhile
from typing import NamedTuple

import numpy as np

from .reply import ReplyParser
from .tokenizer import Tokenizer


class Run(NamedTuple):
    text: str
    accepted: bool
    thought: bool


def read_draft(
    tokenizer: Tokenizer, tokens: Sequence[int], accepted: Sequence[bool], end_tokens: Collection[int]
) -> Iterator[Run]:
    """Up to the first accepted end token, without markers."""
    written = takewhile(lambda each: not (each[1] and each[0] in end_tokens), zip(tokens, accepted, strict=True))
    parser = ReplyParser(tokenizer, np.empty(0))
    for is_accepted, run in groupby(written, key=lambda each: each[1]):
        parts = parser.feed(token for token, _ in run)
        if parts.reasoning:
            yield Run(parts.reasoning, is_accepted, thought=True)
        if parts.text:
            yield Run(parts.text, is_accepted, thought=False)
