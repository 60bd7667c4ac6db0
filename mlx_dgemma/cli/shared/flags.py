"""Flags that name files, and the refusal of flags that cannot apply."""

from collections.abc import Collection
from pathlib import Path

import click

from ...system.files import check_outputs

INPUT_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
OUTPUT_FILE = click.Path(dir_okay=False, path_type=Path)


def given_flags() -> dict[str, str]:
    """The options that the user typed, from each one's name to its flag."""
    context = click.get_current_context()
    return {
        str(option.name): max(option.opts, key=len)
        for option in context.command.params
        if isinstance(option, click.Option)
        and context.get_parameter_source(str(option.name)) == click.core.ParameterSource.COMMANDLINE
    }


def refuse(names: Collection[str], reason: str) -> None:
    for name, flag in given_flags().items():
        if name in names:
            raise click.UsageError(f"{flag} does not apply: {reason} Leave it out.")


def _checked_cache_file(_context: click.Context, _option: click.Parameter, path: Path | None) -> Path | None:
    """Before the load, so that a long prefill is not lost for want of a folder."""
    path = path and path.expanduser()
    try:
        check_outputs({"--prompt-cache-file": path}, [])
    except OSError as error:
        raise click.UsageError(str(error)) from None
    return path


prompt_cache_file_option = click.option(
    "--prompt-cache-file",
    type=OUTPUT_FILE,
    callback=_checked_cache_file,
    help="Read the prompt cache from this file if it exists, and write it there at the end.",
)
