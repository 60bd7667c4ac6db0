"""What `bench`, `compare` and `eval` share: the flags for their prompts, seed, device, decodings and result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ...config.sampler import DECODINGS, SAMPLER_FIELDS
from ...text.documents import read_text_file
from .common import Callback
from .flags import INPUT_FILE, OUTPUT_FILE

if TYPE_CHECKING:
    from ...measuring.shared.prompts import PromptTask

# All but `fast`, which these commands run beside the default mode.
SAMPLER_FLAGS = tuple(name for name in SAMPLER_FIELDS if name != "fast")
PROMPT_FLAGS = ("prompt_texts", "prompts_path")

device_option = click.option("--device", help="For torch: cuda, cuda:N, mps or cpu. [default: the first at hand]")
seed_option = click.option(
    "--seed", type=click.IntRange(0, 2**62), default=0, metavar="INTEGER", help="The sampler's seed. [default: 0]"
)
json_option = click.option("--json", "json_path", type=OUTPUT_FILE, help="Save the result in this file.")


def decodings_option(default: str) -> Callable[[Callback], Callback]:
    """`default` says, for the help, what the command runs without the flag."""
    return click.option(
        "--decoding",
        "decodings",
        type=click.Choice(DECODINGS, case_sensitive=False),
        multiple=True,
        help=f"Run only this. Repeat it for several. [default: {default}]",
    )


def prompt_options(function: Callback) -> Callback:
    one = click.option("-p", "--prompt", "prompt_texts", multiple=True, help="A prompt. Repeat it for several.")
    many = click.option(
        "--prompts", "prompts_path", type=INPUT_FILE, help="A text or JSONL file, a prompt a line. [default: built in]"
    )
    return one(many(function))


def read_tasks(texts: Sequence[str], path: Path | None) -> list[PromptTask]:
    from ...measuring.shared.prompts import BUILT_IN, PromptTask, parse_tasks
    from ...text.messages import require_text

    if not all(require_text("--prompt", text).strip() for text in texts):
        raise click.UsageError("--prompt is empty. Give the model something to answer.")
    tasks = [PromptTask.asking(f"prompt {number}", text) for number, text in enumerate(texts, 1)]
    if path is not None:
        tasks += parse_tasks(read_text_file(path), str(path))
    return tasks or list(BUILT_IN)


def require_mlx(otherwise: str) -> None:
    if find_spec("mlx") is None:
        raise OSError(f"MLX is not installed here. Install mlx-dgemma with its dependencies, or {otherwise}.")
