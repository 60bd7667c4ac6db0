"""Files and images for the next message, read and checked when they are attached."""

import base64
import mimetypes
from pathlib import Path

from ...config.model import ModelConfig
from ...text.images import read_image
from ...text.prompt import MAX_CHARACTERS_PER_TOKEN, vision_of
from ...text.tokenizer import Tokenizer
from ..shared.inputs import label_of, quote_file, read_file
from .conversation import Attachment, ChatState

# A conversation keeps each image's file in memory.
MAX_IMAGE_BYTES = 200_000_000


class FileTooLongError(ValueError):
    """Set apart because a pattern skips the other files that cannot be attached, and not this one."""


def attach_file(path: Path, config: ModelConfig, tokenizer: Tokenizer) -> tuple[Attachment, int]:
    """The attachment, and the tokens that it takes."""
    _require_file(path)
    text = read_file(path).rstrip()
    if not text:
        raise ValueError(f"{path} is empty, so there is nothing to attach.")
    context = config.text.max_position_embeddings
    too_long = len(text) > context * MAX_CHARACTERS_PER_TOKEN
    if too_long or (tokens := len(tokenizer.vocabulary.encode(text))) >= context:
        raise FileTooLongError(f"{path} is longer than the model's context of {context:,} tokens. Attach a part of it.")
    return Attachment(label_of(path), text=quote_file(path, text)), tokens


def attach_image(path: Path, config: ModelConfig) -> tuple[Attachment, int]:
    _require_file(path)
    if path.stat().st_size > MAX_IMAGE_BYTES:
        raise ValueError(f"{path} is larger than {MAX_IMAGE_BYTES // 10**6} MB. Scale it down first.")
    tokens = _image_tokens(path, config)
    kind = mimetypes.guess_type(path)[0] or "application/octet-stream"
    return Attachment(path.name, image_url=f"data:{kind};base64,{base64.b64encode(path.read_bytes()).decode()}"), tokens


def check_images(conversation: ChatState, config: ModelConfig, name: str) -> None:
    for url in conversation.image_urls:
        try:
            _image_tokens(url, config)
        except ValueError as error:
            raise ValueError(f"Cannot load {name}, because of an image in it. {error}") from None


def _image_tokens(source: Path | str, config: ModelConfig) -> int:
    """Refuses an image that the model cannot take."""
    return read_image(source, vision_of(config)).tokens


def _require_file(path: Path) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file in it.")
    if not path.is_file():
        raise FileNotFoundError(f"There is no file at {path}. Check the path.")
