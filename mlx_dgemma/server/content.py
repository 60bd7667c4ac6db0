"""What a message can hold: text, pictures, and notes in place of what the model cannot read."""

import base64
import hashlib
import io
import json
import re
import threading
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..config.model import ModelConfig
from ..text.documents import NoPdfReaderError, is_pdf, read_document, read_pdf
from ..text.images import read_image
from ..text.patches import Patches
from ..text.prompt import vision_of
from .errors import ApiError, unsupported
from .fields import Json, OtherItem

_NOT_FETCHED = "the server fetches no URL and reads no file"
IMAGE_NOT_FETCHED = f"{_NOT_FETCHED}. Send the image as data:image/png;base64,..."
_TEXT_OR_IMAGES = "Send the document's text, or its pages as images."
_BOOKKEEPING = ("type", "id", "call_id", "tool_use_id", "cache_control", "prompt_cache_breakpoint", "fingerprint")
_BASE64 = re.compile(r"[A-Za-z0-9+/=_-]{1000,}")
_DATA_URL = re.compile(r"data:[^,\s]{0,200};base64,")

# The text of recent PDFs by digest, since an agent sends each again with every turn.
_MAX_CACHED_PDFS, _MAX_CACHED_CHARACTERS = 64, 32_000_000
_pdfs: dict[bytes, str] = {}
_pdfs_lock = threading.Lock()


class StandIn(NamedTuple):
    """A note in place of a part. The reply's header reports its `kind`."""

    kind: str
    text: str
    refusal: ApiError | None = None  # what the new turn gets for it instead


@dataclass
class Picture:
    path: str  # in the request
    url: str  # a data URL: the library would open any other string as a path
    is_new: bool = False  # in the new turn
    outcome: Patches | StandIn | None = None

    def decode(self, config: ModelConfig, image_tokens: int | None) -> int:
        """Returns the bytes that it now holds."""
        try:
            self.outcome = patches = read_image(self.url, vision_of(config, image_tokens))
        except ValueError as error:
            if self.is_new:
                raise ApiError(400, f"{self.path}: {error}", param=self.path) from None
            self.outcome = left_out("image", str(error))
            return 0
        return patches.levels.nbytes


ContentPart = str | Picture | StandIn


def left_out(kind: str, reason: str, path: str | None = None, code: str = "unsupported_parameter") -> StandIn:
    """With a `path`, it is refused in the new turn."""
    refusal = None if path is None else ApiError(400, f"{path}: {reason}", param=path, code=code)
    return StandIn(kind, f"[{kind} left out: {reason}]", refusal)


def image_part(path: str, url: str | None) -> ContentPart:
    if url and url.startswith("data:"):
        return Picture(path, url)
    return left_out("image", IMAGE_NOT_FETCHED, path, "invalid_image_url")


def file_parts(path: str, kind: str, name: str | None, data: str | None) -> list[ContentPart]:
    """A PDF, a text file or an image, in base64 or as a data URL, under its name."""
    heading: list[ContentPart] = [name] if name else []
    if data is None:
        return [*heading, left_out(kind, f"{_NOT_FETCHED}. Send the {kind} itself, in base64.", path)]
    if data.startswith("data:image/") and not data.startswith("data:image/svg"):
        return [*heading, Picture(path, data)]
    try:
        return [*heading, _file_text(data.partition(",")[2] if data.startswith("data:") else data)]
    except NoPdfReaderError as error:
        return [*heading, left_out(kind, str(error))]
    except ValueError as error:
        return [*heading, left_out(kind, str(error), path)]


def other_parts(path: str, item: OtherItem) -> list[ContentPart]:
    """For a part of a kind that no protocol's reader knows."""
    refusal = unsupported(f"{path}.type", f"the model cannot take {item.type!r} here. Send text, images or PDFs")
    if "audio" in item.type or "video" in item.type:
        return [left_out(item.type, "the model reads only text and images.")._replace(refusal=refusal)]
    return data_parts(path, item.type, item.fields, refusal)


def data_parts(path: str, kind: str, fields: Json, refusal: ApiError | None = None) -> list[ContentPart]:
    """A note with what can be read of the fields, as JSON, and then the images among them."""
    shown, pictures = readable_fields(path, fields)
    return [StandIn(kind, f"[{kind}: {json.dumps(shown, ensure_ascii=False)}]", refusal), *pictures]


def readable_fields(path: str, fields: Json) -> tuple[Json, list[Picture]]:
    """Without ids, and without what is binary or encrypted."""
    pictures: list[Picture] = []

    def readable(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: "(encrypted)" if "encrypted" in key else readable(each) for key, each in value.items()}
        if isinstance(value, list):
            return [readable(each) for each in value]
        if not isinstance(value, str) or not (_DATA_URL.match(value) or _BASE64.fullmatch(value)):
            return value
        if not value.startswith("data:image/"):
            return "(binary)"
        pictures.append(Picture(path, value))
        return "(image)"

    kept = {name: value for name, value in fields.items() if name not in _BOOKKEEPING and value is not None}
    return readable(kept), pictures


def _file_text(encoded: str) -> str:
    try:
        content = base64.b64decode(encoded)
    except ValueError:
        raise ValueError("it is not valid base64. Encode the whole file again.") from None
    if is_pdf(content):
        return _pdf_text(content)
    if not content:
        raise ValueError(f"it is empty. {_TEXT_OR_IMAGES}")
    try:
        return read_document(io.BytesIO(content), "The file", limit=len(content))
    except ValueError:
        raise ValueError(f"it is neither a PDF nor UTF-8 text. {_TEXT_OR_IMAGES}") from None


def _pdf_text(content: bytes) -> str:
    key = hashlib.sha256(content).digest()
    text = _pdfs.get(key) or read_pdf(content, "the file")
    with _pdfs_lock:
        _pdfs.pop(key, None)
        _pdfs[key] = text
        while len(_pdfs) > _MAX_CACHED_PDFS or sum(map(len, _pdfs.values())) > _MAX_CACHED_CHARACTERS:
            del _pdfs[next(iter(_pdfs))]
    return text
