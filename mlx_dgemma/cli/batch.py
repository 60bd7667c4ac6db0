"""`mlx-dgemma generate --prompts`."""

import sys
from collections.abc import Callable
from pathlib import Path

import click
from tqdm import tqdm

from ..batch.lines import read_lines
from ..batch.replies import Json, as_line
from ..batch.run import Batch, describe_settings, open_replies
from ..engine.engine import Engine
from ..engine.prompt_cache.file import PromptCacheFile
from ..system.files import check_outputs
from ..text.terminal import printable
from ..text.tokenizer import Tokenizer
from .common import describe, say


def generate_batch(
    path: Path,
    output: Path | None,
    load: Callable[[], tuple[Engine, Tokenizer]],
    model_flags: Json,
    system: str | None,
    options: Json,
    batch_size: int,
    prompt_cache_file: Path | None,
) -> None:
    lines = read_lines(path, system, options, say)
    check_outputs({"--output": output, "--prompt-cache-file": prompt_cache_file}, [path])
    settings = describe_settings(model_flags | {"system": system}, options)
    with open_replies(output, settings) as file:
        model, tokenizer = load()
        with PromptCacheFile(prompt_cache_file, model) as cache:
            batch, failures = Batch(model, tokenizer, cache, lines, file, say), 0
            with tqdm(total=len(lines), initial=len(lines) - len(batch.pending), unit=" replies", disable=None) as bar:
                for line, reply in batch.run(batch_size, settings):
                    if isinstance(reply, Exception):
                        failures += 1
                        bar.write(f"{printable(line.place)}: {describe(reply)}", sys.stderr)
                    elif not file:
                        with bar.external_write_mode():
                            click.echo(as_line(reply), nl=False)
                    bar.update()
    if failures:
        raise click.ClickException(f"{failures:,} of {len(lines):,} lines got no reply, for the reasons above.")
    say(f"Wrote {len(batch.pending):,} replies" + (f" to {output}." if output else "."))
