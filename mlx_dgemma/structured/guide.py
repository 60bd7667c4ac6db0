"""Guided decoding for one reply: checks a canvas's tokens, and gives the masks for causal ones.

Some spans of a reply are free, and the matcher never sees their tokens. If the text is constrained, the thought is the
free span. If only the calls are, everything between them is free.
"""

from collections.abc import Sequence
from functools import cached_property, lru_cache

import numpy as np
from llguidance import LLMatcher

from ..config.model import ModelConfig
from ..text import markers
from ..text.reply import Part, Parts, ReplyParser
from ..text.tokenizer import Tokenizer
from .constraint import Constraint
from .matchers import GrammarError, compile_cached, error_message, ll_tokenizer
from .replies import reply_grammar
from .unique import Place, RepeatFilter

_DOES_NOT_FIT = "The reply does not fit, in a way that its grammar could not prevent. Try another seed."


class Guide:
    """Not thread-safe. The request feeds `parser`; the guide only reads it, and tries tokens on copies."""

    def __init__(
        self, constraint: Constraint, config: ModelConfig, tokenizer: Tokenizer, parser: ReplyParser, thinking: bool
    ) -> None:
        known, ends = tokenizer.vocabulary.markers, tokenizer.end_tokens(config)
        self._constraint, self._ends, self._pad = constraint, frozenset(ends), config.pad_token
        self._parser, self._parts = parser, list[Part]()
        self._call_token, self._num_calls = known.get(markers.CALL), 0

        self._in_free_span = constraint.text_is_free or self._parser.in_thought
        if constraint.text_is_free:
            self._free_span_start, exits = known.get(markers.CALL_END), [markers.CALL]
        else:
            self._free_span_start = known.get(markers.THOUGHT) if thinking or self._in_free_span else None
            exits = [markers.CALL, markers.THOUGHT_END]
        self._free_span_ends = self._ends | {known[name] for name in exits if name in known}
        self._vocab_mask = _mask_without(config.text.vocab_size, frozenset())
        self._free_mask = _mask_without(config.text.vocab_size, self._free_span_ends)
        self._repeats = RepeatFilter(constraint, tokenizer) if constraint.has_unique_items else None
        self._place = self._repeats.start if self._repeats else Place()

        grammar = reply_grammar(constraint, tokenizer, ends, thinking, self._parser.in_thought)
        try:
            self._shared_matcher = compile_cached(grammar, ll_tokenizer(tokenizer, config.text.vocab_size, ends))
        except GrammarError as error:
            raise ValueError(f"The schemas together cannot be enforced ({error}). Use fewer or smaller ones.") from None

    @cached_property
    def _matcher(self) -> LLMatcher:
        """Copied on first use, so that waiting requests hold no matcher of their own."""
        return self._shared_matcher.deep_copy()

    def valid_prefix(self, tokens: Sequence[int]) -> int:
        """How many of `tokens` may come next, an end token included and nothing after it.

        If they end the reply and it validates, all of them count, even where the grammar is narrower than the schema.
        """
        end = next((index for index, token in enumerate(tokens) if token in self._ends), None)
        tokens = tokens if end is None else tokens[: end + 1]
        indices, _ = self._constrained_indices(tokens, self._in_free_span)
        constrained = [tokens[index] for index in indices]
        count = self._matcher.validate_tokens(constrained)
        self._raise_on_error()
        if self._repeats:
            count = self._repeats.valid_prefix(self._place, self._matcher, constrained[:count])
        if count == len(indices) or (end is not None and self._accepts_ending(tokens[:end])):
            return len(tokens)
        return indices[count]

    def consume(self, tokens: Sequence[int], parts: Sequence[Part]) -> None:
        """Advances over valid `tokens`, which parsed to `parts`. At the end token it validates the whole reply."""
        self._parts += parts
        self._num_calls += tokens.count(self._call_token)
        if not tokens or tokens[-1] not in self._ends:
            indices, self._in_free_span = self._constrained_indices(tokens, self._in_free_span)
            self._matcher.consume_tokens([tokens[index] for index in indices])
            self._raise_on_error()
            for index in indices:
                self._place = self._after(self._place, tokens[index])
        elif not (self._parser.stopped or self._accepts(self._parts, self._num_calls)):
            raise ValueError(_DOES_NOT_FIT)

    def could_go_on(self, tokens: Sequence[int]) -> bool:
        """Whether the grammar accepts these valid tokens without their end token, so that the reply could continue."""
        return tokens[-1] not in self._ends or self.valid_prefix(tokens[:-1]) == len(tokens) - 1

    def forced(self) -> list[int]:
        """The tokens that must come next, short of the end token."""
        tokens = [] if self._in_free_span else self._matcher.compute_ff_tokens()
        return [token for token in tokens if token not in self._ends]

    def masks(self, guess: Sequence[int]) -> np.ndarray:
        """[len(guess) + 1, words]: the tokens allowed before each token of `guess` and after the last, a bit each.

        The rows after a token that its own row bans, or after an end token, mean nothing.
        """
        rows = np.empty((len(guess) + 1, len(self._free_mask)), dtype=np.uint32)
        free, place, fed = self._in_free_span, self._place, 0
        rows[0] = self._mask(free, place)
        for row, token in enumerate(guess):
            indices, after = self._constrained_indices([token], free)
            if token in self._ends or (indices and not self._try_token(place, token)):
                rows[row + 1 :] = rows[row]
                break
            free, fed = after, fed + len(indices)
            if indices:
                place = self._after(place, token)
            rows[row + 1] = self._mask(free, place) if indices else rows[row]
        self._matcher.rollback(fed)
        self._raise_on_error()
        return rows

    def _try_token(self, place: Place, token: int) -> bool:
        """Feeds `token` to the matcher, if it may come next."""
        if self._repeats and not (
            self._matcher.validate_tokens([token]) and self._repeats.valid_prefix(place, self._matcher, [token])
        ):
            return False
        return bool(self._matcher.try_consume_tokens([token]))

    def _after(self, place: Place, token: int) -> Place:
        following = self._repeats.after(place, token) if self._repeats else place
        if following is None:
            raise ValueError(_DOES_NOT_FIT)
        return following

    def _mask(self, free: bool, place: Place) -> np.ndarray:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint32, len(self._vocab_mask)) & self._vocab_mask
        self._raise_on_error()
        if not (free or mask.any()):
            raise ValueError("This tokenizer has no token for what the reply needs next. Loosen the schema or regex.")
        if free:
            return mask | self._free_mask
        return self._repeats.narrow(place, self._matcher, mask) if self._repeats else mask

    def _constrained_indices(self, tokens: Sequence[int], free: bool) -> tuple[list[int], bool]:
        """The indices of the tokens outside free spans, and whether a free span is open after the last."""
        indices = []
        for index, token in enumerate(tokens):
            if not free or token in self._free_span_ends:
                indices.append(index)
                free = token == self._free_span_start
        return indices, free

    def _accepts_ending(self, rest: Sequence[int]) -> bool:
        last = self._parser.copy().feed((token for token in rest if token != self._pad), last=True)
        return self._accepts(self._parts + last.ordered, self._num_calls + rest.count(self._call_token))

    def _accepts(self, parts: list[Part], num_calls: int) -> bool:
        """Fewer parsed calls than `num_calls` means that one became text, which must not let it escape its schema."""
        reply = Parts(ordered=parts)
        return len(reply.tool_calls) >= num_calls and self._constraint.accepts(reply)

    def _raise_on_error(self) -> None:
        if self._matcher.is_error():
            raise ValueError(f"The reply cannot be held to its grammar ({error_message(self._matcher)}). Simplify it.")


@lru_cache(maxsize=16)
def _mask_without(vocab_size: int, banned: frozenset[int]) -> np.ndarray:
    allowed = np.arange(vocab_size + -vocab_size % 32) < vocab_size
    allowed[list(banned)] = False
    return np.packbits(allowed, bitorder="little").view(np.uint32)
