"""Text to tokens and back. Its files are read on first use."""

import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

from ..config.model import ModelConfig
from . import markers
from .history import normalize
from .messages import read_conversation, require_text, unescape
from .template import Template, read_template
from .vocabularies import Vocabulary, read_vocabulary


class Tokenizer:
    """The members up to `apply_chat_template` are public, under `transformers`' names; the rest is internal."""

    def __init__(self, folder: Path, vocab_size: int) -> None:
        self._folder = folder
        self._model_vocab_size = vocab_size

    @property
    def vocab_size(self) -> int:
        return self.vocabulary.size

    @property
    def bos_token_id(self) -> int | None:
        return self.vocabulary.markers.get(markers.BOS)

    @property
    def eos_token_id(self) -> int | None:
        return self.vocabulary.markers.get(markers.EOS)

    @property
    def chat_template(self) -> str | None:
        """The template's source, or None if the checkpoint has none."""
        return self._found_template.source if self._found_template else None

    @chat_template.setter
    def chat_template(self, source: str) -> None:
        self._found_template = Template(require_text("chat_template", source), "tokenizer.chat_template")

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

    def batch_decode(self, sequences: Iterable[Iterable[int]], skip_special_tokens: bool = False) -> list[str]:
        return [self.decode(ids, skip_special_tokens) for ids in sequences]

    def apply_chat_template(
        self,
        conversation: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = False,
        enable_thinking: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        return_dict: bool = False,
    ) -> list[int] | str:
        """Token ids, in which the messages' text stays text; or with `tokenize=False` the string."""
        if return_dict:
            raise ValueError("return_dict=True is not offered. Leave it out, and pass the ids as the prompt.")
        if continue_final_message and add_generation_prompt:
            raise ValueError("continue_final_message and add_generation_prompt exclude each other. Pass one of them.")
        read = normalize(read_conversation(conversation, tools, continue_final_message))
        rendered = self.template.render(read, enable_thinking, add_generation_prompt)
        for notice in read.notices:
            warnings.warn(notice, stacklevel=2)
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

    @property
    def template(self) -> Template:
        if self._found_template is None:
            raise ValueError(
                f"{self._folder} has no chat template. Add the model's chat_template.jinja, or pass the whole prompt "
                "with raw=True (--raw)."
            )
        return self._found_template

    @cached_property
    def _found_template(self) -> Template | None:
        return read_template(self._folder)

    @cached_property
    def _marker_pattern(self) -> re.Pattern[str]:
        names = sorted(self.vocabulary.markers, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, names)) or '(?!)'})")

    @cached_property
    def any_context(self) -> list[int]:
        """For `decode_after`, where it only matters that some text comes before."""
        return self.encode_text("a")

    def end_tokens(self, config: ModelConfig) -> list[int]:
        known = self.vocabulary.markers
        return list(config.end_tokens) or [known[name] for name in markers.ENDS if name in known]

    def decode_after(self, context: list[int], tokens: list[int]) -> str:
        """The text that `tokens` add to `context`. Some decoders drop a leading space where nothing comes before."""
        decode = self.vocabulary.decode
        before, whole = decode(context), decode(context + tokens)
        # A broken character would spoil the context's bytes too.
        return whole.removeprefix(before) if whole.startswith(before) and "\ufffd" not in whole else decode(tokens)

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
