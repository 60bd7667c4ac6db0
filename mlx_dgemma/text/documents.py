"""Text files and stdin, as users bring them."""

import io
from pathlib import Path
from typing import BinaryIO

# The real model's context holds about a megabyte of text.
MAX_DOCUMENT_BYTES = 32_000_000


def read_document(stream: BinaryIO, name: str, limit: int = MAX_DOCUMENT_BYTES) -> str:
    """UTF-8, with or without a BOM, and with any line ending."""
    content = stream.read(limit + 1)
    if len(content) > limit:
        raise ValueError(f"{name} is larger than {limit // 10**6} MB, the most that is read. Send a part of it.")
    remedy = "If it is text, save it as UTF-8; if it is a picture, pass it as an image."
    if b"\0" in content:
        raise ValueError(f"{name} is not UTF-8 text: it holds NUL bytes, as UTF-16 and binary files do. {remedy}")
    try:
        return io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise ValueError(f"{name} is not UTF-8 text (at byte {error.start}). {remedy}") from None


def read_text_file(path: Path, limit: int = MAX_DOCUMENT_BYTES) -> str:
    with path.open("rb") as file:
        return read_document(file, str(path), limit)
