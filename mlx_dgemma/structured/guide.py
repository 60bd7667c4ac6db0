"""Keeps one reply within its constraint, in tokens.

The grammar holds the whole reply but for one kind of free stretch, whose tokens the matcher never sees. Where the text
is constrained, that is the thought. Where only the calls are, it is all that lies between them.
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
from .matchers import GrammarError, compiled, reason_of, set_up
from .replies import reply_grammar


class Guide:
    """For one thread at a time. `parser` is the reply's own: its owner feeds it, and the guide only tries copies."""

    def __init__(
        self, constraint: Constraint, config: ModelConfig, tokenizer: Tokenizer, parser: ReplyParser, thinking: bool
    ) -> None:
        known, ends = tokenizer.vocabulary.markers, tokenizer.end_tokens(config)
        self._constraint, self._ends, self._pad = constraint, frozenset(ends), config.pad_token
        self._parser, self._said = parser, list[Part]()
        self._call, self._calls = known.get(markers.CALL), 0

        self._free = constraint.text_is_free or self._parser.in_thought
        if constraint.text_is_free:
            self._opens, exits = known.get(markers.CALL_END), [markers.CALL]
        else:
            self._opens = known.get(markers.THOUGHT) if thinking or self._free else None
            exits = [markers.CALL, markers.THOUGHT_END]
        self._exits = self._ends | {known[name] for name in exits if name in known}
        self._all_mask = _mask_without(config.text.vocab_size, frozenset())
        self._free_mask = _mask_without(config.text.vocab_size, self._exits)

        grammar = reply_grammar(constraint, tokenizer, ends, thinking, self._parser.in_thought)
        try:
            self._unused = compiled(grammar, set_up(tokenizer, config.text.vocab_size, ends))
        except GrammarError as error:
            raise ValueError(f"The schemas together cannot be enforced ({error}). Use fewer or smaller ones.") from None

    @cached_property
    def _matcher(self) -> LLMatcher:
        """Copied late, so that the waiting requests of a batch share one."""
        return self._unused.deep_copy()

    def valid_prefix(self, tokens: Sequence[int]) -> int:
        """How many of `tokens` may come next, an end token included and nothing after it.

        Tokens that finish the reply are all valid if it fits, also where it is written as the grammar would not.
        """
        end = next((index for index, token in enumerate(tokens) if token in self._ends), None)
        tokens = tokens if end is None else tokens[: end + 1]
        places, _ = self._constrained(tokens, self._free)
        count = self._matcher.validate_tokens([tokens[place] for place in places])
        self._require_working()
        if count == len(places) or (end is not None and self._would_fit(tokens[:end])):
            return len(tokens)
        return places[count]

    def consume(self, tokens: Sequence[int], said: Sequence[Part]) -> None:
        """Valid tokens, and what the parser made of them. At the end token the whole reply is validated."""
        self._said += said
        self._calls += tokens.count(self._call)
        if not tokens or tokens[-1] not in self._ends:
            places, self._free = self._constrained(tokens, self._free)
            self._matcher.consume_tokens([tokens[place] for place in places])
            self._require_working()
        elif not (self._parser.stopped or self._fits(self._said, self._calls)):
            raise ValueError("The reply does not fit, in a way that its grammar could not prevent. Try another seed.")

    def could_go_on(self, tokens: Sequence[int]) -> bool:
        """Whether the grammar still holds the reply if it does not end with the last of these valid tokens."""
        return tokens[-1] not in self._ends or self.valid_prefix(tokens[:-1]) == len(tokens) - 1

    def forced(self) -> list[int]:
        """The tokens that must come next, short of the end token."""
        tokens = [] if self._free else self._matcher.compute_ff_tokens()
        return [token for token in tokens if token not in self._ends]

    def masks(self, guess: Sequence[int]) -> np.ndarray:
        """[len(guess) + 1, words]: the tokens allowed before each token of `guess` and after the last, a bit each.

        The rows after a token that its own row bans, or after an end token, mean nothing.
        """
        rows = np.empty((len(guess) + 1, len(self._free_mask)), dtype=np.uint32)
        rows[0], free, fed = self._mask(self._free), self._free, 0
        for row, token in enumerate(guess):
            places, after = self._constrained([token], free)
            if token in self._ends or (places and not self._matcher.try_consume_tokens([token])):
                rows[row + 1 :] = rows[row]
                break
            free, fed = after, fed + len(places)
            rows[row + 1] = self._mask(free) if places else rows[row]
        self._matcher.rollback(fed)
        self._require_working()
        return rows

    def _mask(self, free: bool) -> np.ndarray:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint32, len(self._all_mask)) & self._all_mask
        self._require_working()
        if not (free or mask.any()):
            raise ValueError("This tokenizer has no token for what the reply needs next. Loosen the schema or regex.")
        return mask | self._free_mask if free else mask

    def _constrained(self, tokens: Sequence[int], free: bool) -> tuple[list[int], bool]:
        """The places of the tokens that the matcher sees, and whether a free stretch is open after them."""
        places = []
        for place, token in enumerate(tokens):
            if not free or token in self._exits:
                places.append(place)
                free = token == self._opens
        return places, free

    def _would_fit(self, rest: Sequence[int]) -> bool:
        last = self._parser.copy().feed((token for token in rest if token != self._pad), last=True)
        return self._fits(self._said + last.ordered, self._calls + rest.count(self._call))

    def _fits(self, said: list[Part], calls: int) -> bool:
        """A call that cannot be read has become text, which is no way out of its schema."""
        reply = Parts(ordered=said)
        return len(reply.tool_calls) >= calls and self._constraint.accepts(reply)

    def _require_working(self) -> None:
        if self._matcher.is_error():
            raise ValueError(f"The reply cannot be held to its grammar ({reason_of(self._matcher)}). Simplify it.")


@lru_cache(maxsize=16)
def _mask_without(vocab_size: int, banned: frozenset[int]) -> np.ndarray:
    allowed = np.arange(vocab_size + -vocab_size % 32) < vocab_size
    allowed[list(banned)] = False
    return np.packbits(allowed, bitorder="little").view(np.uint32)
