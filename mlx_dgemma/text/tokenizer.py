"""Text to tokens and back. Its files are read on first use."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

from ..config.model import ModelConfig
from . import markers
from .messages import Conversation, read_conversation, require_text, unescape
from .template import read_template, render
from .vocabularies import Vocabulary, read_vocabulary


class Tokenizer:
    """`encode`, `decode` and `apply_chat_template` are public; the rest is internal."""

    def __init__(self, folder: Path, vocab_size: int) -> None:
        self._folder = folder
        self._model_vocab_size = vocab_size

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Markers in `text` become markers."""
        require_text("text", text)
        return [*(self.vocabulary.prefix if add_special_tokens else ()), *self.encode_rendered(text)]

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        parts: list[str] = []
        for is_marker, run in groupby(map(int, ids), key=self.marker_names.__contains__):
            tokens = list(run)
            if not all(0 <= token < self._model_vocab_size for token in tokens):
                raise ValueError(f"Token ids must be from 0 to {self._model_vocab_size - 1}.")
            if not is_marker:
                parts.append(self.vocabulary.decode(tokens))
            elif not skip_special_tokens:
                parts.extend(self.marker_names[token] for token in tokens)
        return "".join(parts)

    def apply_chat_template(
        self,
        conversation: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = False,
        enable_thinking: bool = False,
        tokenize: bool = True,
    ) -> list[int] | str:
        """Token ids, in which the messages' text stays text; or with `tokenize=False` the string."""
        rendered = self.render(read_conversation(conversation, tools), enable_thinking, add_generation_prompt)
        return self.encode_rendered(rendered) if tokenize else unescape(rendered)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        vocabulary = read_vocabulary(self._folder)
        if vocabulary.size > self._model_vocab_size:
            raise ValueError(
                f"The tokenizer in {self._folder} has {vocabulary.size} tokens and the model only "
                f"{self._model_vocab_size}. Use the tokenizer that belongs to these weights."
            )
        return vocabulary

    @cached_property
    def marker_names(self) -> dict[int, str]:
        return {token: name for name, token in self.vocabulary.markers.items()}

    @cached_property
    def _template(self) -> str:
        return read_template(self._folder)

    @cached_property
    def _marker_pattern(self) -> re.Pattern[str]:
        names = sorted(self.vocabulary.markers, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, names)) or '(?!)'})")

    def end_tokens(self, config: ModelConfig) -> list[int]:
        known = self.vocabulary.markers
        return list(config.end_tokens) or [known[name] for name in markers.ENDS if name in known]

    def decode_after(self, context: list[int], tokens: list[int]) -> str:
        """The text that `tokens` add to `context`. Some decoders drop a leading space where nothing comes before."""
        decode = self.vocabulary.decode
        before, whole = decode(context), decode(context + tokens)
        # A broken character would spoil the context's bytes too.
        return whole.removeprefix(before) if whole.startswith(before) and "\ufffd" not in whole else decode(tokens)

    def render(self, conversation: Conversation, enable_thinking: bool, add_generation_prompt: bool = True) -> str:
        """The prompt as a string in which the user's text is still escaped."""
        return render(self._template, conversation, enable_thinking, add_generation_prompt)

    def encode_rendered(self, rendered: str) -> list[int]:
        ids: list[int] = []
        for index, part in enumerate(self._marker_pattern.split(rendered)):
            ids += [self.vocabulary.markers[part]] if index % 2 else self.encode_text(unescape(part))
        return ids

    def encode_text(self, text: str) -> list[int]:
        """Markers in `text` stay text."""
        ids: list[int] = []
        for token in self.vocabulary.encode(text):
            name = self.marker_names.get(token)
            if name in markers.KNOWN:
                # The vocabulary holds this marker as an ordinary piece, so it is spelt out.
                ids += [piece for character in name for piece in self.vocabulary.encode(character)]
            else:
                ids.append(token)
        return ids
