"""`mlx-dgemma chat`."""

import signal
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from ..loading.model import reach_model, server_options
from ..shared.common import (
    Command,
    decoding_options,
    image_tokens_option,
    model_options,
    sampler_options,
    shard_option,
)
from ..shared.defaults import saved_names
from ..shared.flags import given_flags, prompt_cache_file_option
from ..shared.schema_flags import schema_options


@click.command(cls=Command)
@model_options
@server_options
@shard_option
@click.option("-c", "--continue/--no-continue", "continues", help="Go on with the last conversation.")
@click.option("--system", "--system-prompt", default="", help="A system prompt.")
@click.option("--think/--no-think", help="Let the model think before it answers.")
@click.option("-m", "--max-tokens", type=int, help="For each reply; -1 for no limit. [default: 4096]")
@click.option("--seed", type=int, help="The same input gives the same replies each time.")
@click.option(
    "--history/--no-history",
    default=True,
    envvar="MLX_DGEMMA_HISTORY",
    help="Keep what you type and the last conversation, in files that only you can read. "
    "[default: $MLX_DGEMMA_HISTORY, or on]",
)
@prompt_cache_file_option
@schema_options
@image_tokens_option
@decoding_options
@sampler_options
def chat(
    model_path: str,
    adapter_path: str | None,
    revision: str | None,
    dtype: str | None,
    shard: bool,
    continues: bool,
    system: str,
    think: bool,
    history: bool,
    prompt_cache_file: Path | None,
    **options: Any,
) -> None:
    """Chat in the terminal, where /help lists the commands. From a pipe, each line is a message or a command."""
    from ...engine.applicable import without_unused
    from ...engine.options import read_options
    from ...engine.prompt_cache.file import PromptCacheFile
    from ...text.messages import require_text
    from .attachments import check_images
    from .commands import show_loaded
    from .conversation import ChatState
    from .display import open_display
    from .keyboard import history_path, piped_lines, typed_messages
    from .last import LastChat, last_path, load_last
    from .loop import converse
    from .session import Session
    from .settings import ReplySettings
    from .signals import handling

    read_options(without_unused(options, saved_names()))  # before the download and the load
    conversation = ChatState(system=require_text("--system", system).strip(), thinking=think)
    if continues and (last_path().exists() or "continues" not in saved_names()):
        earlier, typed = load_last(), given_flags()
        conversation = replace(
            earlier,
            system=conversation.system if "system" in typed else earlier.system,
            thinking=think if "think" in typed else earlier.thinking,
        )
    settings = ReplySettings(options, click.get_current_context().command)
    with PromptCacheFile(prompt_cache_file) as kept:
        model, tokenizer = reach_model(model_path, adapter_path, revision, dtype, shard)
        cache = kept.read(model)
        check_images(conversation, model.config, "the last conversation")
        session = Session(model, tokenizer, open_display(model, tokenizer), conversation, settings, cache)
        last = LastChat(conversation, session.display.note) if history else None
        if sys.stdin.isatty():
            session.display.note(f"{model_path}\n/help lists the commands. Ctrl-C stops a reply, and Ctrl-D leaves.")
        if conversation.turns:
            session.display.note(show_loaded(session))
        if not sys.stdin.isatty():
            if shard:  # mlx.launch stands between the terminal and this process, and does not pass Ctrl-D on
                session.display.note("Each line is a message. /help lists the commands, and /quit leaves.")
            sys.exit(0 if converse(session, piped_lines(sys.stdin.buffer), last, interactive=False) else 1)

        with (
            # The editor and a reply each take Ctrl-C. One that falls between them must not end the chat.
            handling(signal.SIGINT, lambda *_: None),
            # Leave by way of an exception, which gives the terminal its settings back.
            handling(signal.SIGTERM, lambda number, _: sys.exit(128 + number)),
            typed_messages(history_path() if history else None, session.display.note) as messages,
        ):
            converse(session, messages, last, interactive=True)
