"""Logprobs that spell a reply's text exactly: without thoughts, calls and markers, and up to a stop string."""

import codecs
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from ..engine.responses import GenerationResponse
from ..sampling.logprobs import TokenLogprob
from ..text import markers
from ..text.reply import Parts, ReplyParser
from ..text.tokenizer import Tokenizer
from ..text.vocabularies import fallback_byte
from .fields import Json

_BROKEN = "\ufffd".encode()


class SpeltToken(NamedTuple):
    scored: TokenLogprob
    data: bytes  # its share of the text
    text: str  # the characters that it completes, so "" for a character's first bytes


class Speller:
    """For one reply. It reads the tokens again, one at a time, to see which of them became text."""

    def __init__(self, tokenizer: Tokenizer, parser: ReplyParser) -> None:
        """`parser` is as the reply's own was at the start, but has no stop strings."""
        self._tokenizer, self._parser = tokenizer, parser
        self._undecided: list[TokenLogprob] = []  # the parser holds their text back
        self._unsent: deque[tuple[TokenLogprob, bytes]] = deque()  # the reply holds their text back
        self._owed = 0  # bytes of the reply's text that no token has yet been given for
        self._characters = codecs.getincrementaldecoder("utf-8")()

    def feed(self, response: GenerationResponse) -> list[SpeltToken]:
        for scored in response.logprobs:
            self._undecided.append(scored)
            self._read([scored.token])
        if response.finish_reason:
            self._read([], last=True)
        self._owed += len(Parts(ordered=response.ordered).text.encode())
        spelt = []
        while self._unsent and self._owed and (len(self._unsent[0][1]) <= self._owed or response.finish_reason):
            scored, data = self._unsent.popleft()
            data = data[: self._owed]  # a stop string can begin inside a token
            self._owed -= len(data)
            spelt.append(SpeltToken(scored, data, self._characters.decode(data)))
        return spelt

    def _read(self, tokens: list[int], last: bool = False) -> None:
        thought_before = self._parser.reasoning_tokens
        parts = self._parser.feed(tokens, last=last)
        if parts.text:
            names = self._tokenizer.marker_names
            written = [each for each in self._undecided if names.get(each.token) in (None, markers.QUOTE)]
            written = written or self._undecided
            own = [b'"' if each.token in names else token_bytes(each.token, self._tokenizer) for each in written]
            self._unsent += zip(written, _divide(parts.text.encode(), own), strict=True)
        if parts.ordered or self._parser.reasoning_tokens != thought_before:
            self._undecided = []


def spell(tokens: Sequence[int], text: str, tokenizer: Tokenizer) -> list[str]:
    """Each token's share of `text`, in which markers are written out."""
    characters = codecs.getincrementaldecoder("utf-8")()
    own = {token: token_bytes(token, tokenizer) for token in set(tokens)}
    return [characters.decode(data) for data in _divide(text.encode(), [own[token] for token in tokens])]


def token_bytes(token: int, tokenizer: Tokenizer) -> bytes:
    """As it reads after other text: a decoder may drop a leading space."""
    if name := tokenizer.marker_names.get(token):
        return name.encode()
    byte = fallback_byte(tokenizer.vocabulary.piece(token))
    return byte or tokenizer.decode_after(tokenizer.any_context, [token]).encode()


def token_json(spelt: SpeltToken, tokenizer: Tokenizer) -> Json:
    """In the shape that OpenAI's chat completions and Ollama share."""
    others = ((token_bytes(token, tokenizer), logprob) for token, logprob in spelt.scored.top)
    top = [{"token": data.decode(errors="replace"), "logprob": value, "bytes": list(data)} for data, value in others]
    return {"token": spelt.text, "logprob": spelt.scored.logprob, "bytes": list(spelt.data), "top_logprobs": top}


def _divide(text: bytes, own: list[bytes]) -> list[bytes]:
    """The share of `text` of each token, whose `own` bytes are given. The last takes what is left."""
    shares, start = [], 0
    for data in own[:-1]:
        # A byte that is part of no character reads as U+FFFD.
        readings = (_BROKEN, data) if len(data) == 1 else (data,)
        share = next((each for each in (*readings, data.removeprefix(b" ")) if text.startswith(each, start)), b"")
        shares.append(share)
        start += len(share)
    return [*shares, text[start:]] if own else []
