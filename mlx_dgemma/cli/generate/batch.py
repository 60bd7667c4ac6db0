"""`mlx-dgemma generate --prompts`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ...batch.lines import MAX_FILE_BYTES, read_lines
from ...batch.replies import Json, as_line
from ...batch.run import Batch, describe_settings, open_replies
from ...config.checks import format_count
from ...engine.prompt_cache.file import PromptCacheFile
from ...system.files import check_outputs
from ...system.progress import progress_bar
from ...text.documents import read_document, read_text_file
from ...text.terminal import printable
from ..shared.common import describe, inform, is_quiet

if TYPE_CHECKING:
    from ...engine.base import BaseEngine
    from ...text.tokenizer import Tokenizer


def generate_batch(
    path: Path,
    column: str | None,
    output: Path | None,
    load: Callable[[], tuple[BaseEngine, Tokenizer]],
    flags: Json,
    options: Json,
    saved: Collection[str],
    batch_size: int,
    prompt_cache_file: Path | None,
) -> None:
    """`flags` are the model's and the system prompt, and `saved` names what comes from the saved defaults."""
    lines = read_lines(*_read(path), flags["system"], options, inform, column, saved)
    check_outputs({"--output": output, "--prompt-cache-file": prompt_cache_file}, [path])
    settings = describe_settings(flags, options)
    with open_replies(output, settings) as file, PromptCacheFile(prompt_cache_file) as kept:
        model, tokenizer = load()
        batch = Batch(model, tokenizer, kept.read(model), lines, file, settings, inform)
        failed, cut = _run(batch, len(lines), batch_size, prints=file is None)
    if cut:
        inform(f'{cut:,} of the replies were cut off, and have the finish_reason "length".')
    if failed:
        raise click.ClickException(f"{failed:,} of {len(lines):,} lines got no reply, for the reasons above.")
    inform(f"Wrote {format_count(len(batch.pending), 'reply', 'replies')}" + (f" to {output}." if output else "."))


def _read(path: Path) -> tuple[str, str]:
    """The text, and its name for errors."""
    if str(path) == "-":
        return read_document(sys.stdin.buffer, "stdin", MAX_FILE_BYTES), "stdin"
    return read_text_file(path, MAX_FILE_BYTES), str(path)


def _run(batch: Batch, total: int, batch_size: int, prints: bool) -> tuple[int, int]:
    """How many lines failed, and how many replies were cut off."""
    failed = cut = 0
    with progress_bar(total=total, initial=total - len(batch.pending), unit=" replies", disable=is_quiet()) as bar:
        for line, reply in batch.run(batch_size):
            if isinstance(reply, Exception):
                failed += 1
                bar.write(f"{printable(line.place)}: {describe(reply)}", sys.stderr)
            else:
                if reply["finish_reason"] == "length":
                    cut += 1
                if prints:
                    with bar.external_write_mode():
                        click.echo(as_line(reply), nl=False)
            bar.update()
    return failed, cut
