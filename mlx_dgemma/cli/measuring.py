"""What `bench` and `compare` share: their prompts, their output files, and the refusal of flags that cannot apply."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ..config.sampler import SamplerConfig
from ..text.terminal import printable
from .common import Callback
from .documents import read_document

if TYPE_CHECKING:
    from ..measuring.shared.prompts import Task

# All but `fast`, which both commands run beside the default mode.
SAMPLER_FLAGS = tuple(field.name for field in fields(SamplerConfig) if field.name != "fast")
PROMPT_FLAGS = ("prompt_texts", "prompts_path")
INPUT_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
OUTPUT_FILE = click.Path(dir_okay=False, path_type=Path)

device_option = click.option("--device", help="For torch: cuda, cuda:N, mps or cpu. [default: the first at hand]")
seed_option = click.option(
    "--seed", type=click.IntRange(0, 2**62), default=0, metavar="INTEGER", help="The sampler's seed. [default: 0]"
)


def prompt_options(function: Callback) -> Callback:
    one = click.option("-p", "--prompt", "prompt_texts", multiple=True, help="A prompt. Repeat it for several.")
    many = click.option(
        "--prompts", "prompts_path", type=INPUT_FILE, help="A text or JSONL file, a prompt a line. [default: built in]"
    )
    return one(many(function))


def read_tasks(texts: Sequence[str], path: Path | None) -> list[Task]:
    from ..measuring.shared.prompts import BUILT_IN, Task, parse_tasks
    from ..text.messages import require_text

    if not all(require_text("--prompt", text).strip() for text in texts):
        raise click.UsageError("--prompt is empty. Give the model something to answer.")
    tasks = [Task.asking(f"prompt {number}", text) for number, text in enumerate(texts, 1)]
    if path is not None:
        tasks += parse_tasks(read_text(path), str(path))
    return tasks or list(BUILT_IN)


def read_text(path: Path) -> str:
    with path.open("rb") as file:
        return read_document(file, str(path))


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


def check_outputs(outputs: Mapping[str, Path | None], inputs: Collection[Path | None]) -> None:
    """Before the work, which can take an hour."""
    taken = {path.expanduser().resolve() for path in inputs if path}
    for flag, given in outputs.items():
        if given is None:
            continue
        path = given.expanduser().resolve()
        if path in taken:
            raise ValueError(f"{flag} would overwrite {given}, which this command also uses. Choose another name.")
        if path.exists() and not path.is_file():
            raise FileExistsError(f"{flag} needs the name of an ordinary file, and {path} is none.")
        if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
            raise OSError(f"{flag} cannot write in {path.parent}. Create that folder, or choose another path.")
        taken.add(path)


def require_mlx(otherwise: str) -> None:
    if find_spec("mlx") is None:
        raise OSError(f"MLX is not installed here. Install mlx-dgemma with its dependencies, or {otherwise}.")


def say(message: str) -> None:
    click.echo(printable(message), err=True)
