"""Rows of training data, as the tokens that the model is to read and write."""

import hashlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from ..config.model import ModelConfig
from ..system.progress import progress_bar
from ..text import markers
from ..text.datasets.rows import Row, each_checked
from ..text.datasets.shapes import read_row
from ..text.datasets.turns import find_turns
from ..text.history import normalize
from ..text.images import read_image
from ..text.labelled import LabelledRow
from ..text.messages import Conversation, escape
from ..text.prompt import MAX_CHARACTERS_PER_TOKEN, encode_with_images
from ..text.tokenizer import Tokenizer
from .first_release import render_last_turn
from .turns import render_turn

AnyRow = TypeVar("AnyRow", Row, LabelledRow)

# Other models' notation, and the key that holds the same here.
_FOREIGN_TAGS = {"<think>": "reasoning", "<tool_call>": "tool_calls"}


class Rendering(IntEnum):
    """How rows become examples. A run stores its own, and resumes with that."""

    LAST_REPLY = 1
    WITH_NULLS = 2
    CURRENT = 3


class Image(NamedTuple):
    """Its pixels are read again at each use: a data set's would not fit in memory."""

    start: int  # its first placeholder
    stop: int
    source: object  # a path or a data URL
    digest: bytes

    def read_pixels(self, config: ModelConfig) -> np.ndarray:
        assert config.vision is not None
        patches = read_image(self.source, config.vision)
        if patches.digest != self.digest:
            raise ValueError(f"{self.source} has changed since training began. Restore it, then use --resume.")
        return patches.pixels


class Example(NamedTuple):
    """One reply."""

    tokens: np.ndarray  # the prompt, the reply with its end token, and end-of-text tokens up to a whole canvas
    prompt_length: int
    fill: int = 0  # how many of those end-of-text tokens
    images: tuple[Image, ...] = ()
    # For a decision, whose reply is one narrow canvas: the rows that get noise, and whether each one's token is known.
    blanks: Mapping[int, bool] = {}


@dataclass(frozen=True)
class Dataset:
    examples: list[Example] = field(default_factory=list)
    replies: list[int] = field(default_factory=list)  # how many examples each row gave
    notes: Counter[str] = field(default_factory=Counter)  # what may not train as it was meant, by number of rows


def encode_rows(
    rows: Sequence[Row],
    config: ModelConfig,
    tokenizer: Tokenizer,
    max_length: int,
    rendering: Rendering = Rendering.CURRENT,
) -> Dataset:
    encoder = _Encoder(config, tokenizer, max_length)
    if rendering == Rendering.LAST_REPLY:
        return encode_each(rows, lambda row, _: [encoder.encode(*render_last_turn(row.read(), tokenizer.template))])
    return encode_each(rows, partial(encoder.encode_row, keeps_nulls=rendering == Rendering.WITH_NULLS))


def encode_each(rows: Sequence[AnyRow], encode: Callable[[AnyRow, list[str]], list[Example]]) -> Dataset:
    """All of them, or an error that names the bad ones. `encode` adds a row's notes to the list that it is given."""
    dataset = Dataset()

    def add(row: AnyRow) -> None:
        notes: list[str] = []
        examples = encode(row, notes)
        dataset.examples.extend(examples)
        dataset.replies.append(len(examples))
        dataset.notes.update(notes)

    with progress_bar(rows, desc="Checking rows", unit="row", delay=2, leave=False) as counted:
        each_checked(counted, add, "Nothing was trained. Repair or remove these rows:")
    return dataset


def fingerprint(examples: Sequence[Example]) -> str:
    """Of the tokens and pixels, so that a file saved with other line endings is still the same data."""
    digest = hashlib.sha256()
    for example in examples:
        digest.update(np.concatenate([[len(example.tokens), example.prompt_length], example.tokens]).astype("<i4").data)
        digest.update(b"".join(image.digest for image in example.images))
        digest.update(bytes(example.blanks.values()))
    return digest.hexdigest()


@dataclass(frozen=True)
class _Encoder:
    config: ModelConfig
    tokenizer: Tokenizer
    max_length: int

    def encode_row(self, row: Row, notes: list[str], keeps_nulls: bool) -> list[Example]:
        body, unread = read_row(row.read(), Path(row.file_name).parent, keeps_nulls)
        notes += [f"The key {key[:40]!r} is ignored." for key in unread]
        if isinstance(body, str):
            return [self.encode(markers.BOS, escape(body) + markers.EOS)]
        return self._encode_turns(normalize(body), notes)

    def _encode_turns(self, conversation: Conversation, notes: list[str]) -> list[Example]:
        messages = conversation.messages
        if not (turns := list(find_turns(messages))):
            raise ValueError("it has no reply to train on: an assistant's message after another, without 'weight': 0.")
        notes += conversation.notices
        if messages[-1]["role"] != "assistant":
            notes.append("Messages after the last reply are not trained on.")
        for tag, key in _FOREIGN_TAGS.items():
            if any(escape(tag) in messages[turn.start]["content"] for turn in turns):
                notes.append(f"{tag} is trained as text. For this model's own notation, use the message's {key!r}.")
        examples = []
        for number, turn in reversed(list(enumerate(turns, 1))):  # a row that is too long fails at once
            try:
                examples.append(
                    self.encode(*render_turn(conversation, turn, self.tokenizer.template), conversation.images)
                )
            except ValueError as error:
                raise ValueError(f"in reply {number}, {error}" if len(turns) > 1 else error) from None
        return examples[::-1]

    def encode(self, prompt_text: str, reply_text: str, sources: Sequence[object] = ()) -> Example:
        """`sources` are the row's images, of which the prompt has the first few."""
        config, tokenizer = self.config, self.tokenizer
        context = config.text.max_position_embeddings
        if (size := len(prompt_text) + len(reply_text)) > context * MAX_CHARACTERS_PER_TOKEN:
            raise ValueError(f"it has {size:,} characters, far more than the model's context holds.")
        sources = sources[: prompt_text.count(markers.IMAGE)]
        prompt, placed = encode_with_images(config, tokenizer, prompt_text, sources)
        reply, known = tokenizer.encode_rendered(reply_text), tokenizer.vocabulary.markers
        if known.get("<unk>") in prompt + reply:
            raise ValueError("it has text for which this model's tokenizer has no token.")
        ends = tokenizer.end_tokens(config)
        end = next((index for index, token in enumerate(reply) if token in ends), None)
        if end is None or not prompt:
            raise ValueError("the chat template must write a prompt, and close the reply with an end token.")
        if rest := tokenizer.decode(reply[end + 1 :], skip_special_tokens=True).strip():
            raise ValueError(
                f"the reply goes on after its end token, with {rest[:40]!r}. Move that to another message."
            )
        fill = -(end + 1) % config.sampler.canvas_length
        tokens = prompt + reply[: end + 1] + [known.get(markers.EOS, reply[end])] * fill
        if len(tokens) > (limit := min(self.max_length, context)):
            remedy = "raise --max-seq-length" if len(tokens) <= context else "split it"
            raise ValueError(
                f"it takes {len(tokens):,} tokens, its last canvas counted whole, and the limit is {limit:,}. "
                f"Shorten it, or {remedy}."
            )
        images = (
            Image(at.start, at.stop, source, at.patches.digest) for at, source in zip(placed, sources, strict=True)
        )
        return Example(np.array(tokens, np.int32), len(prompt), fill, tuple(images))
