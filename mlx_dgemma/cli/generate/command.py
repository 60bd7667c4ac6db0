"""`mlx-dgemma generate`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ...engine.responses import GenerationResponse, join, summarize
from ...text.documents import read_text_file
from ...text.messages import as_messages
from ...text.terminal import printable
from ..loading.model import reach_model, server_options
from ..shared.common import (
    Command,
    batch_size_option,
    decoding_options,
    image_tokens_option,
    inform,
    model_options,
    quiet_option,
    sampler_options,
    shard_option,
)
from ..shared.defaults import saved_names
from ..shared.flags import INPUT_FILE, OUTPUT_FILE, given_flags, prompt_cache_file_option, refuse
from ..shared.inputs import read_prompt, read_prompt_without_stdin
from ..shared.schema_flags import schema_options

if TYPE_CHECKING:
    from ...text.tokenizer import Tokenizer

_OPTIONS_FOR_LINES = ("continue_final_message", "tool_choice", "parallel_tool_calls")


def _read_biases(_context: click.Context, _flag: click.Parameter, pairs: tuple[str, ...]) -> dict[int, float] | None:
    try:
        return {int(token): float(bias) for token, _, bias in (pair.partition("=") for pair in pairs)} or None
    except ValueError:
        raise click.BadParameter("Write a token's id and its bias, such as 106=-100.") from None


@click.command(cls=Command)
@click.argument("words", nargs=-1, metavar="[PROMPT]")
@model_options
@server_options
@shard_option
@click.option("-p", "--prompt", help="The same as PROMPT.")
@click.option(
    "-f", "--file", "files", type=INPUT_FILE, multiple=True, help="A text file or a PDF. Repeat it for several."
)
@click.option("--system", "--system-prompt", help="A system prompt.")
@click.option("--think/--no-think", "enable_thinking", help="Let the model think first. Thoughts go to stderr.")
@click.option("--image", "images", multiple=True, help="An image file. Repeat it for several.")
@image_tokens_option
@click.option("--raw", "--ignore-chat-template", is_flag=True, help="Use the prompt as it is, markers included.")
@click.option("-m", "--max-tokens", type=int, help="-1 for no limit. [default: 4096]")
@click.option("--stop", multiple=True, help="End the reply before this string. Repeat it for several.")
@schema_options
@click.option("--seed", type=int, help="Gives the same reply each time.")
@click.option("--retry-empty/--no-retry-empty", default=True, help="Try once more after an empty reply. [default: on]")
@click.option("--json/--no-json", "as_json", help="Print the reply as one JSON object, with its counts.")
@quiet_option
@click.option(
    "--prompts",
    "prompts_path",
    type=click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path),
    help="A JSONL, CSV or text file, or - for stdin: reply to each line.",
)
@click.option("--column", help="The column or key of --prompts that holds the prompt. [default: prompt]")
@click.option("-o", "--output", type=OUTPUT_FILE, help="A JSONL file for those replies. A rerun goes on in it.")
@click.option("--continue-final-message", is_flag=True, help="Go on with each line's last message, an assistant's.")
@click.option("--tool-choice", help="For each line's tools: auto, none, required or a tool's name. [default: auto]")
@click.option("--parallel-tool-calls/--no-parallel-tool-calls", default=None, help="Allow many calls. [default: on]")
@batch_size_option
@prompt_cache_file_option
@decoding_options
@click.option("--prediction", help="Text that much of the reply will repeat, which makes causal tokens cheaper.")
@click.option("--prediction-file", type=INPUT_FILE, help="The same from a file.")
@click.option(
    "--logit-bias",
    multiple=True,
    callback=_read_biases,
    metavar="ID=BIAS",
    help="For causal tokens. Repeat it for several.",
)
@click.option("--logprobs", type=int, help="Print each token's log-probability on stderr, and this many alternatives.")
@sampler_options
def generate(
    words: tuple[str, ...],
    model_path: str,
    adapter_path: str | None,
    revision: str | None,
    dtype: str | None,
    shard: bool,
    prompt: str | None,
    files: tuple[Path, ...],
    system: str | None,
    as_json: bool,
    quiet: bool,
    prompts_path: Path | None,
    column: str | None,
    output: Path | None,
    batch_size: int,
    prompt_cache_file: Path | None,
    prediction_file: Path | None,
    **options: Any,
) -> None:
    """Print one reply on stdout, and its statistics on stderr. With --prompts, write one line of JSON for each.

    PROMPT asks about each --file and the text on stdin, if there are any. The exit status is 1 if the reply is empty
    or was cut off, unless it is free text that reached the --max-tokens that you typed.
    """
    from ...engine.applicable import without_unused
    from ...engine.options import read_options
    from ...engine.prompt_cache.file import PromptCacheFile

    question, saved = _question(words, prompt), saved_names()
    if prediction_file is not None:
        refuse(["prediction"], "--prediction-file gives the prediction.")
        options["prediction"] = read_text_file(prediction_file)
        if "prediction_file" in saved:
            saved.add("prediction")
    in_effect = without_unused(options, saved)
    read_options(in_effect)  # before the download and the load
    if system is not None and options["raw"]:
        raise click.UsageError("--system needs the chat template, which --raw turns off. Use one of them.")
    load = partial(reach_model, model_path, adapter_path, revision, dtype, shard)
    flags = {"model": model_path, "adapter_path": adapter_path, "revision": revision, "dtype": dtype, "system": system}

    if prompts_path is not None:
        reason = "with --prompts, each line has its own prompt and images."
        refuse(("prompt", "files", "images"), reason)
        if words:
            raise click.UsageError(f"A prompt does not apply: {reason} For an instruction to all, use --system.")
        if shard and str(prompts_path) == "-":
            raise click.UsageError("With --shard, stdin is not read. Give --prompts a file.")
        from .batch import generate_batch

        return generate_batch(prompts_path, column, output, load, flags, options, saved, batch_size, prompt_cache_file)

    refuse(
        ("output", "column", "batch_size", *_OPTIONS_FOR_LINES), "it is for a file of prompts, which --prompts names."
    )
    options = in_effect | dict.fromkeys(_OPTIONS_FOR_LINES)
    text = _read_text(question, files, options, shard)
    with PromptCacheFile(prompt_cache_file) as kept:
        model, tokenizer = load()

        from ...api import stream_generate

        cache = kept.read(model) if prompt_cache_file else None
        responses = stream_generate(model, tokenizer, _as_prompt(system, text, options), prompt_cache=cache, **options)
        reply = join(responses if as_json else _printing(responses, quiet))
        if as_json:
            _print_json(text, reply, tokenizer, flags, options)
        else:
            _print_logprobs(reply, tokenizer)
        inform(summarize(reply))
    _require_whole(reply, options)


def _question(words: tuple[str, ...], prompt: str | None) -> str | None:
    if len(words) > 1:
        raise click.UsageError(
            f"There is one prompt, and {words[1][:40]!r} would be a second. Put the prompt in quotes, and --file "
            "before each file."
        )
    if words:
        refuse(["prompt"], "the prompt is already given as an argument.")
    return words[0] if words else prompt


def _read_text(question: str | None, files: tuple[Path, ...], options: dict[str, Any], shard: bool) -> str:
    if options["raw"]:
        refuse(["files"], "with --raw, the prompt is used as it is.")
    for image in options["images"]:
        click.Path(exists=True, dir_okay=False).convert(image, None, None)
    has_images = bool(options["images"])
    text = read_prompt_without_stdin(question, files, has_images) if shard else read_prompt(question, files)
    if not text.strip() and not has_images:
        raise click.UsageError("There is no prompt. Give one as an argument, or on stdin.")
    return text


def _as_prompt(system: str | None, text: str, options: dict[str, Any]) -> str | list[dict[str, Any]]:
    """Chat templates trim a message, which would take its first line's indentation."""
    is_indented = bool(text.strip()) and text[0].isspace()
    if options["raw"] or (system is None and not is_indented):
        return text
    return as_messages(system, text, len(options["images"]), keep_indent=is_indented)


def _printing(responses: Iterable[GenerationResponse], quiet: bool) -> Iterator[GenerationResponse]:
    thinking = False
    for response in responses:
        if response.reasoning and not quiet:
            click.echo(printable(response.reasoning), nl=False, err=True)
            thinking = True
        if thinking and (response.text or response.finish_reason):
            click.echo(err=True)
            thinking = False
        click.echo(printable(response.text), nl=bool(response.finish_reason))
        yield response


def _print_logprobs(reply: GenerationResponse, tokenizer: Tokenizer) -> None:
    for each in reply.logprobs:
        pairs = [(each.token, each.logprob), *each.top]
        click.echo("\t".join(f"{tokenizer.decode([token])!r} {value:.3f}" for token, value in pairs), err=True)


def _print_json(
    text: str, reply: GenerationResponse, tokenizer: Tokenizer, flags: dict[str, Any], options: dict[str, Any]
) -> None:
    from ...batch.replies import as_line
    from ...batch.run import describe_reply, describe_settings

    reported = describe_reply(reply, tokenizer, options)
    settings = describe_settings(flags, options)
    click.echo(as_line({"input": {"prompt": text}, **reported, "settings": settings}), nl=False)


def _require_whole(reply: GenerationResponse, options: dict[str, Any]) -> None:
    """So that `generate ... > new && mv new file` loses nothing."""
    is_constrained = options["json_schema"] is not None or options["regex"] is not None
    if reply.finish_reason != "length":
        if not reply.text.strip() and not is_constrained and reply.stop_string is None:
            raise ValueError("The reply is empty. Try again, or ask in other words.")
        return
    from ...engine.options import DEFAULT_MAX_TOKENS

    limit = options["max_tokens"] or DEFAULT_MAX_TOKENS
    if reply.positions != limit:
        raise ValueError("The reply is not whole: it filled the context or the memory. Shorten the prompt.")
    if is_constrained or "max_tokens" not in given_flags():
        raise ValueError(f"The reply is not whole: it was cut off at {limit:,} tokens. Give a larger --max-tokens.")
