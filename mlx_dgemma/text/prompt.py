"""Each kind of prompt, to checked tokens and the images among them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from ..config.checks import format_count, require_bool, require_choice, require_int
from ..config.model import ModelConfig, VisionConfig
from . import markers
from .history import normalize
from .messages import read_conversation, require_text
from .patches import IMAGE_TOKENS, Patches
from .tokenizer import Tokenizer

# Far above any text that fits a context, so that a wrong file is refused before it is tokenized.
MAX_CHARACTERS_PER_TOKEN = 32
# Above ordinary text. Past it, tokens are counted slice by slice, which stops early and lets other threads run.
_USUAL_CHARACTERS_PER_TOKEN = 5
_SLICE_CHARACTERS = 1 << 16


class PromptTooLongError(ValueError):
    """Set apart because agents answer it by shortening their conversation."""


class PlacedImage(NamedTuple):
    start: int  # its first placeholder
    patches: Patches

    @property
    def stop(self) -> int:
        return self.start + self.patches.tokens


@dataclass(frozen=True, eq=False)
class Prompt:
    tokens: np.ndarray
    images: tuple[PlacedImage, ...] = ()
    notices: tuple[str, ...] = ()  # what the tools' schemas say and the prompt could not, a sentence each


def build_prompt(
    config: ModelConfig,
    tokenizer: Tokenizer,
    prompt: object,
    *,
    raw: bool = False,
    images: Sequence[object] = (),
    tools: object = None,
    enable_thinking: bool = False,
    continue_final_message: bool = False,
    image_tokens: int | None = None,
) -> Prompt:
    if image_tokens is not None:
        config = replace(config, vision=vision_of(config, image_tokens))
    is_chat = isinstance(prompt, list | tuple) and any(isinstance(item, Mapping) for item in prompt[:1])
    if require_bool("continue_final_message", continue_final_message) and not is_chat:
        raise ValueError("continue_final_message takes chat messages, the last of them an assistant's. Pass those.")
    if raw and is_chat:
        raise ValueError("raw=True takes the whole prompt as a string, not chat messages. Leave raw out.")
    if raw or not (is_chat or isinstance(prompt, str)):
        if tools or enable_thinking:
            raise ValueError("tools and enable_thinking act through the chat template. Pass a string or messages.")
        if not isinstance(prompt, str):
            return prompt_from_ids(config, prompt, images)
        return prompt_from_rendered(config, tokenizer, require_text("The prompt", prompt), images)
    if isinstance(prompt, str):
        prompt = [_as_user_turn(prompt, len(images))]
    conversation = read_conversation(prompt, tools, continue_final_message)
    placeholders = sum(source is None for source in conversation.images)
    _require_one_each(len(images), placeholders, "Put one {'type': 'image'} part in a message for each image.")
    given = iter(images)
    sources = [next(given) if source is None else source for source in conversation.images]
    conversation = normalize(replace(conversation, images=sources))
    rendered = tokenizer.template.render(conversation, enable_thinking, add_generation_prompt=True)
    built = prompt_from_rendered(config, tokenizer, rendered, conversation.images)
    return replace(built, notices=conversation.notices)


def prompt_from_ids(config: ModelConfig, ids: object, images: Sequence[object] = ()) -> Prompt:
    """The ids are used as they are, so each image's placeholders must be written out."""
    tokens = read_token_ids("The prompt", ids, config.text.vocab_size)
    if not images:
        return _checked(config, Prompt(tokens))
    vision = vision_of(config)
    edges = np.flatnonzero(np.diff(tokens == vision.image_token, prepend=False, append=False)).reshape(-1, 2)
    _require_one_each(len(images), len(edges), f"Write one run of token {vision.image_token} for each image.")
    placed = tuple(_place_image(int(start), each, vision) for (start, _), each in zip(edges, images, strict=True))
    for number, (image, (start, stop)) in enumerate(zip(placed, edges, strict=True), 1):
        if image.stop != stop:
            raise ValueError(f"Image {number} needs {image.patches.tokens} placeholder tokens, not {stop - start}.")
    return _checked(config, Prompt(tokens, placed))


def read_token_ids(name: str, ids: Any, vocab_size: int) -> np.ndarray:
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    if isinstance(ids, list | tuple) and len(ids) == 1 and isinstance(ids[0], list | tuple):
        ids = ids[0]  # a batch of one, as the reference takes it
    if not isinstance(ids, list | tuple | range):
        raise TypeError(
            f"{name} cannot be a {type(ids).__name__}. Pass a list of token ids, or text where it is taken."
        )
    if not ids:
        raise ValueError(f"{name} is empty. Give it at least one token.")
    for token in ids:
        if isinstance(token, bool) or not isinstance(token, Integral):
            raise TypeError(f"{name} holds a {type(token).__name__} where a token id belongs. Pass one list of ids.")
        if not 0 <= int(token) < vocab_size:
            raise ValueError(f"{name} holds the token id {token}. This model's ids run from 0 to {vocab_size - 1}.")
    return np.array(ids, dtype=np.int32)


def _as_user_turn(text: str, image_count: int) -> dict[str, Any]:
    if text.startswith(markers.BOS):
        raise ValueError(
            f"The prompt starts with {markers.BOS}, so it seems to be templated already. Pass raw=True (--raw) to use "
            "it as it is, or pass the user's text alone."
        )
    if not text.strip() and not image_count:
        raise ValueError("The prompt is empty. Give the model something to answer.")
    parts = [{"type": "image"}] * image_count + [{"type": "text", "text": require_text("The prompt", text)}]
    return {"role": "user", "content": parts if image_count else text}


def prompt_from_rendered(config: ModelConfig, tokenizer: Tokenizer, rendered: str, images: Sequence[object]) -> Prompt:
    limit = config.text.max_position_embeddings
    if _is_far_too_long(tokenizer, rendered, limit):
        raise PromptTooLongError(
            f"The prompt has {len(rendered):,} characters, and the context holds {limit:,} tokens. Shorten it."
        )
    tokens, placed = encode_with_images(config, tokenizer, rendered, images)
    return _checked(config, Prompt(read_token_ids("The prompt", tokens, config.text.vocab_size), tuple(placed)))


def encode_with_images(
    config: ModelConfig, tokenizer: Tokenizer, rendered: str, images: Sequence[object]
) -> tuple[list[int], list[PlacedImage]]:
    """Each image's marker becomes its run of placeholders."""
    first, *rest = rendered.split(markers.IMAGE)
    _require_one_each(len(images), len(rest), f"The prompt needs one {markers.IMAGE} for each image.")
    tokens, placed = tokenizer.encode_rendered(first), []
    for source, text in zip(images, rest, strict=True):
        vision = vision_of(config)
        placed.append(_place_image(len(tokens) + 1, source, vision))
        tokens += [vision.begin_token, *[vision.image_token] * placed[-1].patches.tokens, vision.end_token]
        tokens += tokenizer.encode_rendered(text)
    return tokens, placed


def _place_image(start: int, source: object, vision: VisionConfig) -> PlacedImage:
    from .images import read_image  # here, so that a command without images does not wait for Pillow

    return PlacedImage(start, read_image(source, vision))


def _is_far_too_long(tokenizer: Tokenizer, rendered: str, limit: int) -> bool:
    if len(rendered) <= limit * _USUAL_CHARACTERS_PER_TOKEN:
        return False
    slices = (rendered[start : start + _SLICE_CHARACTERS] for start in range(0, len(rendered), _SLICE_CHARACTERS))
    counts = accumulate(len(tokenizer.encode_rendered(each)) for each in slices)
    # The margin is for the tokens that the slices cut in two.
    return len(rendered) > limit * MAX_CHARACTERS_PER_TOKEN or any(count > 1.1 * limit for count in counts)


def _require_one_each(images: int, placeholders: int, remedy: str) -> None:
    if images != placeholders:
        given, wanted = format_count(images, "image"), format_count(placeholders, "placeholder")
        raise ValueError(f"The prompt has {given} for {wanted}. {remedy}")


def vision_of(config: ModelConfig, image_tokens: int | None = None) -> VisionConfig:
    if config.vision is None:
        raise ValueError("This checkpoint is text-only. For images, use one that has the vision tower.")
    if image_tokens is None:
        return config.vision
    budget = require_choice("image_tokens", require_int("image_tokens", image_tokens), IMAGE_TOKENS)
    return replace(config.vision, max_soft_tokens=budget)


def _checked(config: ModelConfig, prompt: Prompt) -> Prompt:
    limit = config.text.max_position_embeddings
    if len(prompt.tokens) >= limit:
        raise PromptTooLongError(
            f"The prompt has {len(prompt.tokens):,} tokens, and the model's context holds {limit:,} with the reply. "
            "Shorten it."
        )
    return prompt
