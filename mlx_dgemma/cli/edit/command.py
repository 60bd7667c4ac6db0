"""`mlx-dgemma edit`."""

from __future__ import annotations

import io
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ...engine.responses import join, summarize
from ...system.files import replacing
from ...text.documents import MAX_DOCUMENT_BYTES, is_pdf, read_document
from ...text.messages import require_text
from ...text.terminal import printable
from ..loading.model import reach_model, server_options
from ..shared.common import Command, inform, is_quiet, model_options, quiet_option
from ..shared.flags import refuse
from .rewriting import Original, as_diff

if TYPE_CHECKING:
    from ...engine.base import BaseEngine
    from ...text.tokenizer import Tokenizer

# By default the reply may have twice the file's tokens, and these for additions and thoughts.
_SPARE_TOKENS = 4096


class _EditCommand(Command):
    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        with _giving_stdin_back() if "-" in args else nullcontext():
            return super().parse_args(context, args)

    def invoke(self, context: click.Context) -> Any:
        if context.params["file"] != "-":
            return super().invoke(context)
        context.params["quiet"] = True
        with _giving_stdin_back(), redirect_stderr(io.StringIO()):  # editors paste stderr into the text too
            return super().invoke(context)


@contextmanager
def _giving_stdin_back() -> Iterator[None]:
    """What is still unread of it, after a failure: an editor replaces the selection whatever the exit status."""
    try:
        yield
    except BaseException:
        if not (sys.stdin.isatty() or sys.stdout.isatty()):
            shutil.copyfileobj(sys.stdin.buffer, sys.stdout.buffer)
            sys.stdout.buffer.flush()
        raise


@click.command(cls=_EditCommand)
@click.argument("file", type=click.Path(exists=True, dir_okay=False, allow_dash=True))
@click.argument("instruction")
@click.option("-w", "--write/--no-write", help="Apply the change to FILE, besides printing it.")
@model_options
@server_options
@click.option("--think/--no-think", "enable_thinking", help="Let the model think first.")
@click.option("--temperature", "--temp", type=float, default=0.0, help="[default: 0, the likeliest tokens]")
@click.option("--seed", type=int, help="Above temperature 0, gives the same change each time.")
@click.option("-m", "--max-tokens", type=int, help="-1 for no limit. [default: twice the file's, and 4096]")
@quiet_option
def edit(
    file: str,
    instruction: str,
    write: bool,
    model_path: str,
    adapter_path: str | None,
    revision: str | None,
    dtype: str | None,
    quiet: bool,
    **options: Any,
) -> None:
    """Change a text file as INSTRUCTION says, and print the diff.

    It decodes causally, not by diffusion: the file is the prediction, so one pass checks a whole run of what stays.
    With - for FILE it is an editor's filter, from stdin to stdout, and gives the text back unchanged if it fails.
    """
    load = partial(reach_model, model_path, adapter_path, revision, dtype)
    rewrite = partial(_rewrite, instruction=instruction, load=load, options=options | {"decoding": "causal"})
    if file == "-":
        return _filter(rewrite)
    path = Path(file)
    if write and not (path.is_file() and os.access(path, os.W_OK) and os.access(path.resolve().parent, os.W_OK)):
        raise PermissionError(f"{path} or its folder is not writable. Leave --write out to see the diff.")
    if write and path.stat().st_nlink > 1:
        raise OSError(f"{path} has other hard links, which would keep the old text. Leave --write out to see the diff.")
    with path.open("rb") as source:
        content = source.read(MAX_DOCUMENT_BYTES + 1)
    new = rewrite(content, path)
    if new == content.decode():
        return inform("The model changed nothing.")
    try:
        if write:
            _replace(path, content, new.encode())
    finally:  # a change that could not be applied is not lost
        _print(as_diff(content.decode(), new, printable(file)), is_diff=True)
    inform(f"Wrote {path}." if write else f"{path} is unchanged. --write applies the change.")


def _filter(rewrite: Callable[[bytes, None], str]) -> None:
    content = sys.stdin.buffer.read(MAX_DOCUMENT_BYTES + 1)
    try:
        refuse(["write"], "with -, the text goes to stdout.")
        new = rewrite(content, None)
    except BaseException:
        if not sys.stdout.isatty():
            sys.stdout.buffer.write(content)
        raise
    _print(new, is_diff=False)


def _rewrite(
    content: bytes,
    path: Path | None,
    instruction: str,
    load: Callable[[], tuple[BaseEngine, Tokenizer]],
    options: dict[str, Any],
) -> str:
    from ...engine.options import read_options

    name = str(path or "stdin")
    if not require_text("The instruction", instruction).strip():
        raise click.UsageError("The instruction is empty. Say what to change.")
    if is_pdf(content):
        raise ValueError(f"{name} is a PDF, and only text files can be edited. To ask about it, use generate --file.")
    if not read_document(io.BytesIO(content), name).strip():
        raise ValueError(f"{name} is empty, so there is nothing to edit. To write new text, use generate.")
    original = Original(content.decode(), path)
    options = options | {"prediction": original.prediction}
    read_options(options)  # before the download and the load
    reply = _generate(*load(), original, instruction, name, options)
    try:
        return original.rewritten(reply)
    except ValueError as error:
        raise ValueError(f"{error} Nothing was changed. Try again in other words.") from None


def _generate(
    model: BaseEngine, tokenizer: Tokenizer, original: Original, instruction: str, name: str, options: dict[str, Any]
) -> str:
    from tqdm import tqdm

    from ...api import stream_generate

    tokens, context = len(tokenizer.encode(original.body, False)), model.config.text.max_position_embeddings
    if 2 * tokens >= context:
        raise ValueError(
            f"{name} has {tokens:,} tokens, and the context of {context:,} must hold it twice. Edit a part of it, "
            "with - for the file."
        )
    limit = options["max_tokens"] or 2 * tokens + _SPARE_TOKENS
    options = options | {"max_tokens": limit}
    responses = []
    with tqdm(total=tokens, unit=" tokens", leave=False, disable=is_quiet() or None) as bar:
        for response in stream_generate(model, tokenizer, original.prompt(instruction), **options):
            responses.append(response)
            bar.update(len(response.tokens))
    reply = join(responses)
    if reply.finish_reason != "stop":
        remedy = "Give a larger --max-tokens." if reply.positions == limit else "It filled the context or the memory."
        raise ValueError(f"The reply was cut off at {reply.positions:,} tokens, so nothing was changed. {remedy}")
    inform(summarize(reply))
    return reply.text


def _replace(path: Path, old: bytes, new: bytes) -> None:
    with replacing(path) as partial_file:
        # For its owner, ACL and extended attributes, such as Finder's tags, which Python cannot read on macOS.
        copied = subprocess.run(["cp", "-a", path.resolve(), partial_file], capture_output=True, check=False)
        partial_file.write_bytes(new)
        if not path.is_file() or path.read_bytes() != old:
            raise OSError(f"{path} changed while the model was writing, so it is left alone. Run the command again.")
    if copied.returncode:
        inform(f"Warning: not all attributes of {path} could be kept. {copied.stderr.decode(errors='replace').strip()}")


def _print(text: str, is_diff: bool) -> None:
    """Exact bytes for a program, and no control characters for a terminal."""
    if not sys.stdout.isatty():
        return click.echo(text.encode(), nl=False)
    colours = {"+": "green", "-": "red", "@": "cyan"} if is_diff and not os.environ.get("NO_COLOR") else {}
    for line in printable(text).removesuffix("\n").split("\n"):
        click.echo(click.style(line, fg=colours[line[:1]]) if line[:1] in colours else line)
