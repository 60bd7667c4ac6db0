"""Infill templates: fixed text and slots, to the pieces that are laid on a canvas."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..config.checks import require_int
from .messages import require_text
from .tokenizer import Tokenizer

DEFAULT_SLOT_TOKENS = 16
MAX_CHOICES = 1024


@dataclass(frozen=True, kw_only=True)
class Slot:
    """A hole in a template: free text of up to `max_tokens` tokens (16 if unset), or one of `choices`."""

    max_tokens: int | None = None
    choices: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.max_tokens is not None:
            require_int("A slot's max_tokens", self.max_tokens)
        if self.choices is None:
            return
        if not isinstance(self.choices, list | tuple):
            raise TypeError(f"A slot's choices must be a list of strings, not {self.choices!r}.")
        require_int("The number of a slot's choices", len(self.choices), 1, MAX_CHOICES)
        choices = tuple(require_text("Each of a slot's choices", choice) for choice in self.choices)
        if not all(choices) or len(set(choices)) < len(choices):
            raise ValueError(f"A slot's choices must be distinct and not empty, unlike {list(choices)}.")
        object.__setattr__(self, "choices", choices)


@dataclass(frozen=True)
class Piece:
    """A stretch of the canvas. `options` are its allowed tokens: one for fixed text, one a choice, none if free."""

    width: int
    options: tuple[tuple[int, ...], ...] = ()
    slot: int | None = None  # its number among the template's slots


def read_template(tokenizer: Tokenizer, template: object) -> list[Piece]:
    if not isinstance(template, list | tuple) or not all(isinstance(part, str | Slot) for part in template):
        raise TypeError("template must be a list of strings and Slot(...), such as ['Name:', Slot(max_tokens=4)].")
    pieces: list[Piece] = []
    fixed, number = "", 0
    for part in template:
        if isinstance(part, str):
            fixed += require_text("The template's text", part)
            continue
        # A word's token holds the space before it, so that space is tokenized with the choices.
        space = " " if part.choices and fixed.endswith(" ") else ""
        pieces += [*_fixed(tokenizer, fixed.removesuffix(space)), _slot(tokenizer, part, space, number)]
        fixed, number = "", number + 1
    if not number:
        raise ValueError("The template has no Slot, so there is nothing to fill. Add one.")
    return [*pieces, *_fixed(tokenizer, fixed)]


def _fixed(tokenizer: Tokenizer, text: str) -> list[Piece]:
    tokens = tuple(tokenizer.encode_text(text))
    return [Piece(len(tokens), (tokens,))] if tokens else []


def _slot(tokenizer: Tokenizer, slot: Slot, space: str, number: int) -> Piece:
    if slot.choices is None:
        return Piece(slot.max_tokens or DEFAULT_SLOT_TOKENS, slot=number)
    options = tuple(tuple(tokenizer.encode_text(space + choice)) for choice in slot.choices)
    if not all(options) or len(set(options)) < len(options):
        raise ValueError(f"This model's tokenizer cannot tell the choices {list(slot.choices)} apart. Reword them.")
    width = max(map(len, options))
    if slot.max_tokens is not None and width > slot.max_tokens:
        raise ValueError(f"A choice takes {width} tokens, more than its slot's max_tokens. Leave max_tokens out.")
    return Piece(width, options, number)
