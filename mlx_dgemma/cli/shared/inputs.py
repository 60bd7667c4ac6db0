"""What a prompt is made of besides its question: files, and the text on stdin."""

import io
import re
import select
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import click

from ...text.documents import is_pdf, read_document, read_pdf
from ...text.terminal import printable
from .common import inform

MAX_PDF_BYTES = 200_000_000


def read_file(path: Path) -> str:
    """A text file or a PDF. It may be a pipe, so it is read once."""
    with path.open("rb") as file:
        content = file.read(MAX_PDF_BYTES + 1)
    if not is_pdf(content):
        return read_document(io.BytesIO(content), str(path))
    if len(content) > MAX_PDF_BYTES:
        raise ValueError(
            f"{path} is larger than {MAX_PDF_BYTES // 10**6} MB, the most that is read. Send a part of it."
        )
    return read_pdf(content, str(path))


def fence_for(text: str, shortest: int = 3) -> str:
    """One that `text` cannot close."""
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])


def label_of(path: Path) -> str:
    """A relative path tells files of one name apart. An absolute one would only add the user's name."""
    return printable(path.name if path.is_absolute() else str(path))


def quote_file(path: Path, text: str) -> str:
    fence = fence_for(text)
    return f"{label_of(path)}:\n{fence}\n{text}\n{fence}"


def read_prompt(question: str | None, files: Sequence[Path]) -> str:
    """The files, the text on stdin, and then the question. Without a question, stdin is one."""
    parts = list(map(_quoted, files))
    is_piped = sys.stdin is not None and (question == "-" or not sys.stdin.isatty())
    if question == "-":
        question = None
    elif is_piped and (question is not None or files):
        _say_if_waiting()
    document = read_document(sys.stdin.buffer, "stdin") if is_piped else ""
    if document.strip():
        parts.append(document if question is None else document.rstrip("\n"))
    return "\n\n".join(parts if question is None else [*parts, question])


def read_prompt_without_stdin(question: str | None, files: Sequence[Path], has_images: bool) -> str:
    """mlx.launch passes stdin on, but never its end, so there is no telling when a document is whole."""
    piped = sys.stdin is not None and not sys.stdin.isatty() and select.select([sys.stdin], [], [], 0)[0]
    if question == "-" or not (question or files or has_images) or (piped and sys.stdin.buffer.read(1)):
        raise click.UsageError("With --shard, stdin is not read. Use --file FILE, or --prompts FILE.")
    return "\n\n".join([*map(_quoted, files), *([question] if question else [])])


def _quoted(path: Path) -> str:
    return quote_file(path, read_file(path).rstrip("\n"))


def _say_if_waiting() -> None:
    """A script can hand down a pipe that nothing writes to, which would look like a hang."""
    with suppress(OSError):  # stdin need not be a real file
        if not select.select([sys.stdin], [], [], 2)[0]:
            inform("Waiting for text on stdin. If there is none, add < /dev/null to the command.")
