"""llguidance's matchers, and the tokenizers that they run on. A grammar is a string in its dialect of Lark."""

import json
import re
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from ..text import markers
from ..text.tokenizer import Tokenizer
from ..text.vocabularies import fallback_byte

# The markers that grammars name. No grammar matches any other.
MARKER_SYMBOLS = {
    markers.THOUGHT: "<thought>",
    markers.THOUGHT_END: "<thought_end>",
    markers.CALL: "<call>",
    markers.CALL_END: "<call_end>",
    markers.QUOTE: "<quote>",
}

# Well above llguidance's defaults: a limit that is met in the middle of a reply fails it.
_LIMITS = LLParserLimits(
    max_items_in_row=50_000,
    initial_lexer_fuel=20_000_000,
    step_lexer_fuel=10_000_000,
    step_max_items=2_000_000,
    verbose_errors=False,
)
_SPECIAL = b"\xff"  # how llguidance tells a marker's name from text; UTF-8 has no such byte


class GrammarError(ValueError):
    """llguidance's reason, in one line."""


class _TokenizerWrapper:
    """The interface that LLTokenizer takes. A token with no bytes matches nothing."""

    is_tokenizer_wrapper = True
    bos_token_id = None
    eos_token_id = None  # llguidance then adds one past the vocabulary; the grammar names the real end tokens
    special_token_ids = ()

    def __init__(self, tokens: list[bytes], encode: Callable[[str], list[int]]) -> None:
        self.tokens, self._encode = tokens, encode
        self._byte_tokens = {data[0]: token for token, data in enumerate(tokens) if len(data) == 1}

    def __call__(self, text: str) -> list[int]:
        """Encodes text that a grammar forces. Falls back to bytes if the encoder changes it, as by a leading space."""
        tokens, data = self._encode(text), text.encode()
        if b"".join(self.tokens[token] for token in tokens) == data:
            return tokens
        return [self._byte_tokens[byte] for byte in data] if self._byte_tokens.keys() >= set(data) else []


def _build(tokens: list[bytes], encode: Callable[[str], list[int]]) -> LLTokenizer:
    wrapper: Any = _TokenizerWrapper(tokens, encode)
    return LLTokenizer(wrapper)


# One token for each byte: enough to check a grammar, or to match a string, without the model's vocabulary.
_BYTE_TOKENIZER = _build(
    [*(bytes([byte]) for byte in range(0xFF)), *(_SPECIAL + symbol.encode() for symbol in MARKER_SYMBOLS.values())],
    lambda text: list(text.encode()),
)
_ll_tokenizers: WeakKeyDictionary[Tokenizer, dict[tuple[int, ...], LLTokenizer]] = WeakKeyDictionary()
_lock = threading.Lock()


def end_symbol(token: int) -> str:
    return f"<end_{token}>"


def ll_tokenizer(tokenizer: Tokenizer, vocab_size: int, end_tokens: Sequence[int]) -> LLTokenizer:
    """Built once for each tokenizer: it takes seconds at the real vocabulary's size."""
    with _lock:
        built, key = _ll_tokenizers.setdefault(tokenizer, {}), (vocab_size, *end_tokens)
        if key not in built:
            vocabulary = tokenizer.vocabulary
            tokens = [token_bytes(vocabulary.piece(token)) for token in range(vocabulary.size)]
            tokens += [b""] * (vocab_size - vocabulary.size)
            for name, token in vocabulary.markers.items():
                tokens[token] = _SPECIAL + MARKER_SYMBOLS[name].encode() if name in MARKER_SYMBOLS else b""
            for token in end_tokens:
                tokens[token] = _SPECIAL + end_symbol(token).encode()
            built[key] = _build(tokens, vocabulary.encode)
        return built[key]


def token_bytes(piece: str) -> bytes:
    if byte := fallback_byte(piece):
        return byte.removeprefix(_SPECIAL)
    return b"" if piece == "<unk>" else piece.replace("▁", " ").encode()


def compile_grammar(grammar: str, tokens: LLTokenizer = _BYTE_TOKENIZER) -> LLMatcher:
    """Also used only to check a grammar: it releases the GIL, and `LLMatcher.validate_grammar` does not."""
    matcher = LLMatcher(tokens, grammar, log_level=0, limits=_LIMITS)
    if matcher.is_error():
        raise GrammarError(error_message(matcher))
    return matcher


def error_message(matcher: LLMatcher) -> str:
    """The matcher's error without its quotes from the grammar, which the user never wrote."""
    error = matcher.get_error()
    line = found[1] if (found := re.search(r"^error: (.*)", error, re.MULTILINE)) else error.partition("\n")[0]
    return re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", line)[:200]


def matches(grammar: str, text: str) -> bool:
    """Whether all of `text` matches. It takes linear time, where Python's `re` can backtrack for ever."""
    matcher, data = compile_cached(grammar, _BYTE_TOKENIZER).deep_copy(), list(text.encode())
    return matcher.try_consume_tokens(data) == len(data) and matcher.is_accepting()


# The cached matchers are shared, so deep-copy one before feeding it.
compile_cached = lru_cache(maxsize=64)(compile_grammar)


def literal(text: str) -> str:
    return json.dumps(text)


def json_rule(schema: dict[str, Any], whitespace: str | None = None) -> str:
    """A rule that hands `schema` to llguidance's built-in JSON grammar."""
    options = {"whitespace_flexible": False, "whitespace_pattern": whitespace}
    return "%json " + json.dumps(schema | {"x-guidance": options | {"json_allow_general_unicode_escapes": True}})
