"""A canvas between two steps, as text for people to watch."""

from collections.abc import Collection, Iterator, Sequence
from itertools import groupby, takewhile
from typing import NamedTuple

import numpy as np

from . import markers
from .reply import ReplyParser, Text, Thought
from .tokenizer import Tokenizer


class Run(NamedTuple):
    text: str
    accepted: bool
    thought: bool


def read_draft(
    tokenizer: Tokenizer,
    tokens: Sequence[int],
    accepted: Sequence[bool],
    end_tokens: Collection[int],
    in_thought: bool = False,
) -> Iterator[Run]:
    """The text up to the first accepted end token. `in_thought` says that an earlier canvas left a thought open."""
    written = takewhile(lambda each: not (each[1] and each[0] in end_tokens), zip(tokens, accepted, strict=True))
    parser = ReplyParser(tokenizer, np.array(tokenizer.encode_rendered(markers.THOUGHT) if in_thought else []))
    for is_accepted, run in groupby(written, key=lambda each: each[1]):
        for part in parser.feed(token for token, _ in run).ordered:
            if isinstance(part, Text | Thought):
                yield Run(part.text, is_accepted, thought=isinstance(part, Thought))
