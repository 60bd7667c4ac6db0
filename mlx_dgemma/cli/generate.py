"""`mlx-dgemma generate`."""

from __future__ import annotations

import select
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..engine.responses import GenerationResponse, summarize
from ..text.documents import read_document
from ..text.messages import as_messages
from ..text.terminal import printable
from .common import (
    Command,
    batch_size_option,
    decoding_options,
    image_tokens_option,
    model_options,
    sampler_options,
    shard_option,
)
from .flags import INPUT_FILE, OUTPUT_FILE, prompt_cache_file_option, refuse
from .loading import load_model
from .schema_flags import schema_options

if TYPE_CHECKING:
    from ..text.tokenizer import Tokenizer


@click.command(cls=Command)
@model_options
@shard_option
@click.option("-p", "--prompt", help="The prompt. With text on stdin too, it asks about that text.")
@click.option("--system", "--system-prompt", help="A system prompt.")
@click.option("--think", "enable_thinking", is_flag=True, help="Let the model think first. Thoughts go to stderr.")
@click.option("--image", "images", multiple=True, help="An image file. Repeat it for several.")
@image_tokens_option
@click.option("--raw", "--ignore-chat-template", is_flag=True, help="Use the prompt as it is, markers included.")
@click.option("-m", "--max-tokens", type=int, help="-1 for no limit. [default: 4096]")
@click.option("--stop", multiple=True, help="End the reply before this string. Repeat it for several.")
@schema_options
@click.option("--seed", type=int, help="Gives the same reply each time.")
@click.option("--retry-empty/--no-retry-empty", default=True, help="Try once more after an empty reply. [default: on]")
@click.option("--prompts", "prompts_path", type=INPUT_FILE, help="A JSONL or text file: reply to each of its lines.")
@click.option("-o", "--output", type=OUTPUT_FILE, help="A JSONL file for those replies. A rerun goes on in it.")
@click.option("--continue-final-message", is_flag=True, help="Go on with each line's last message, an assistant's.")
@click.option("--tool-choice", help="For each line's tools: auto, none, required or a tool's name. [default: auto]")
@click.option("--parallel-tool-calls/--no-parallel-tool-calls", default=None, help="Allow many calls. [default: on]")
@batch_size_option
@prompt_cache_file_option
@decoding_options
@click.option("--prediction", help="Text that much of the reply will repeat, which makes causal tokens cheaper.")
@click.option("--logprobs", type=int, help="Print each token's log-probability on stderr, and this many alternatives.")
@sampler_options
def generate(
    model_path: str,
    adapter_path: str | None,
    revision: str | None,
    dtype: str | None,
    shard: bool,
    prompt: str | None,
    system: str | None,
    prompts_path: Path | None,
    output: Path | None,
    batch_size: int,
    prompt_cache_file: Path | None,
    **options: Any,
) -> None:
    """Print one reply on stdout, and its statistics on stderr. With --prompts, write one line of JSON for each."""
    from ..engine.options import read_options

    read_options(options)  # before the download and the load
    if system is not None and options["raw"]:
        raise click.UsageError("--system needs the chat template, which --raw turns off. Use one of them.")
    load = partial(load_model, model_path, adapter_path, revision, dtype, shard)
    if prompts_path is not None:
        refuse(("prompt", "images"), "with --prompts, each line has its own prompt and images.")
        from .batch import generate_batch

        model_flags = {"model": model_path, "adapter_path": adapter_path, "revision": revision, "dtype": dtype}
        return generate_batch(prompts_path, output, load, model_flags, system, options, batch_size, prompt_cache_file)
    for_lines = ("output", "batch_size", "continue_final_message", "tool_choice", "parallel_tool_calls")
    refuse(for_lines, "it is for a file of prompts, which --prompts names.")
    for image in options["images"]:
        click.Path(exists=True, dir_okay=False).convert(image, None, None)
    text = _prompt_without_stdin(prompt, bool(options["images"])) if shard else _read_prompt(prompt)
    if not text.strip() and not options["images"]:
        raise click.UsageError("There is no prompt. Give one with --prompt, or on stdin.")
    model, tokenizer = load()

    from ..api import stream_generate
    from ..engine.prompt_cache.file import PromptCacheFile

    request = text if system is None else as_messages(system, text, len(options["images"]))
    with PromptCacheFile(prompt_cache_file, model) as cache:
        options["prompt_cache"] = cache if prompt_cache_file else None
        _print_reply(stream_generate(model, tokenizer, request, **options), tokenizer)


def _print_reply(responses: Iterable[GenerationResponse], tokenizer: Tokenizer) -> None:
    thinking, logprobs = False, []
    for response in responses:
        click.echo(printable(response.reasoning), nl=False, err=True)
        thinking = thinking or bool(response.reasoning)
        if thinking and (response.text or response.finish_reason):
            click.echo(err=True)
            thinking = False
        click.echo(printable(response.text), nl=bool(response.finish_reason))
        logprobs += response.logprobs
    for each in logprobs:
        cells = (
            f"{tokenizer.decode([token])!r} {value:.3f}" for token, value in [(each.token, each.logprob), *each.top]
        )
        click.echo("\t".join(cells), err=True)
    click.echo(summarize(response), err=True)


def _read_prompt(prompt: str | None) -> str:
    piped = sys.stdin is not None and (prompt == "-" or not sys.stdin.isatty())
    if piped and prompt not in (None, "-"):
        _say_if_waiting()
    document = read_document(sys.stdin.buffer, "stdin") if piped else ""
    if prompt in (None, "-"):
        return document
    return f"{document.strip()}\n\n{prompt}" if document.strip() else prompt


def _prompt_without_stdin(prompt: str | None, has_images: bool) -> str:
    """mlx.launch passes stdin on, but never its end, so there is no telling when a document is whole."""
    piped = sys.stdin is not None and not sys.stdin.isatty() and select.select([sys.stdin], [], [], 0)[0]
    if prompt == "-" or not (prompt or has_images) or (piped and sys.stdin.buffer.read(1)):
        raise click.UsageError('With --shard, stdin is not read. Use --prompt "$(cat FILE)", or --prompts FILE.')
    return prompt or ""


def _say_if_waiting() -> None:
    """A script can hand down a pipe that nothing writes to, which would look like a hang."""
    with suppress(OSError):  # stdin need not be a real file
        if not select.select([sys.stdin], [], [], 2)[0]:
            click.echo("Waiting for text on stdin. If there is none, add < /dev/null to the command.", err=True)
