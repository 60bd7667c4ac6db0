"""Text files, stdin and PDFs, as users bring them."""

import io
import logging
import re
from pathlib import Path
from typing import BinaryIO

# The real model's context holds about a megabyte of text.
MAX_DOCUMENT_BYTES = 32_000_000
MAX_PDF_PAGES = 2000

_SURROGATE = re.compile("[\ud800-\udfff]")


class NoPdfReaderError(ValueError):
    """The 'pdf' extra is not installed."""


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


def is_pdf(content: bytes) -> bool:
    return content.startswith(b"%PDF-")


def read_pdf(content: bytes, name: str) -> str:
    """The text of its pages, with a blank line between them. Pictures, and so scans, are not read."""
    try:
        import pypdf
    except ImportError:
        remedy = "In mlx_dgemma's folder, run: pip install '.[pdf]'"
        raise NoPdfReaderError(f"Cannot read {name}: PDFs need the 'pdf' extra. {remedy}") from None
    logging.getLogger("pypdf").setLevel(logging.CRITICAL)  # it logs each flaw that it works around
    texts: list[str] = []
    try:
        pages = pypdf.PdfReader(io.BytesIO(content)).pages
        is_too_long = len(pages) > MAX_PDF_PAGES
        for page in pages:
            if is_too_long:
                break
            texts.append(page.extract_text().strip())
            is_too_long = sum(map(len, texts)) > MAX_DOCUMENT_BYTES
    except pypdf.errors.FileNotDecryptedError:
        raise ValueError(f"Cannot read {name}: it has a password. Save a copy without one.") from None
    except Exception as error:  # a damaged file can raise anything
        raise ValueError(
            f"Cannot read {name} as a PDF ({str(error)[:200]}). Save it again, or send its text."
        ) from None
    if is_too_long:
        limits = f"{MAX_PDF_PAGES:,} pages or {MAX_DOCUMENT_BYTES // 10**6} MB of text"
        raise ValueError(f"Cannot read {name}: it has over {limits}. Send a part of it.")
    if not any(texts):
        raise ValueError(f"Cannot read {name}: it holds no text, and may be a scan. Send its pages as images.")
    return without_surrogates("\n\n".join(filter(None, texts)))


def without_surrogates(text: str) -> str:
    """Half a character, as is left where UTF-16 was cut, becomes U+FFFD."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)
