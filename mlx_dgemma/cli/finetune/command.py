"""`mlx-dgemma finetune`."""

import shlex
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from ...config.checks import require_int
from ...text.datasets.rows import find_split
from ...training.recipe import FINE_TUNE_TYPES, OPTIMIZERS, Intervals, Recipe, flag_of
from ...weights.adapter_files import CONFIG_FILE
from ..loading.room import make_room
from ..shared.adapter_base import default_to_base
from ..shared.common import Callback, Command, model_option, revision_option
from ..shared.flags import refuse
from ..shared.memory_flags import given_memory, memory_options
from ..shared.question_flags import Questions, column_option, describe_table, label_column_option, question_options
from . import held_out

_PATH = click.Path(path_type=Path)
_TABLE_FLAGS = ("instructions", "choices", "levels", "questions", "column", "label_columns")


def _setting(name: str, text: str, choices: tuple[str, ...] = ()) -> Callable[[Callback], Callback]:
    default = getattr(Recipe if hasattr(Recipe, name) else Intervals, name)
    kind = click.Choice(choices, case_sensitive=False) if choices else type(default)
    return click.option(flag_of(name), type=kind, default=default, show_default=True, help=text)


@click.command(cls=Command)
@model_option
@revision_option
@click.option("--data", type=_PATH, required=True, help="A JSONL file, or a folder of train, valid and test.jsonl.")
@click.option("--valid-data", type=_PATH, help="A JSONL file for the validation loss.")
@click.option("--test-data", type=_PATH, help="A JSONL file whose rows are scored before and after the training.")
@click.option(
    "--test-rows", type=click.IntRange(0), default=100, show_default=True, help="The most to score; 0 for none."
)
@question_options
@column_option
@label_column_option
@click.option(
    "--output", "--adapter-path", type=_PATH, default="adapters", show_default=True, help="The folder to write."
)
@click.option("--resume", is_flag=True, help="Go on with the run in that folder. A larger --iters trains on.")
@click.option("--resume-adapter-file", type=_PATH, help="Start a new run from this adapter: its file or its folder.")
@click.option("--dry-run", is_flag=True, help="Check and count the rows, and print the first. It needs no weights.")
@_setting("fine_tune_type", "An adapter, or all weights.", FINE_TUNE_TYPES)
@click.option("--from-scratch", is_flag=True, help="Train all weights from random values; --model needs none.")
@_setting("lora_rank", "The adapter's rank.")
@_setting("lora_scale", "The factor on the adapter's output.")
@_setting("iters", "Updates of the weights.")
@_setting("batch_size", "Examples in one pass, on each rank.")
@_setting("grad_accumulation_steps", "Passes for one update.")
@_setting("optimizer", "Muon is for full training.", OPTIMIZERS)
@_setting("learning_rate", "The peak, from which a cosine falls to a tenth.")
@_setting("warmup_steps", "Updates until the peak.")
@_setting("weight_decay", "Relative to the learning rate.")
@click.option("--mask-prompt", is_flag=True, help="Leave the prompt out of the next-token loss.")
@click.option(
    "--grad-checkpoint/--no-grad-checkpoint",
    default=True,
    help="Hold one layer's temporaries at a time, for a second forward pass. [default: on]",
)
@click.option("--max-seq-length", default=4096, show_default=True, help="The most tokens of a reply with its prompt.")
@click.option(
    "--dtype",
    type=click.Choice(["float32", "bfloat16"], case_sensitive=False),
    help="[default: bfloat16 for LoRA on a GPU, else float32]",
)
@memory_options
@_setting("seed", "Decides the order, the noise and the first weights.")
@_setting("steps_per_report", "Steps between two entries of the training loss.")
@_setting("steps_per_eval", "Steps between two validations.")
@_setting("val_examples", "The most replies in a validation.")
@_setting("save_every", "Steps between two checkpoints.")
@click.pass_context
def finetune(context: click.Context, /, questions: Questions | None, **_: Any) -> None:
    """Train a LoRA adapter or a whole model. The defaults are DeepMind's recipe.

    With --column and questions, --data is a labelled CSV, TSV or JSONL table, and the model learns those decisions.
    """
    if context.params["resume"] and (context.params["output"].expanduser() / CONFIG_FILE).is_file():
        default_to_base(context, "output")
    else:
        default_to_base(context, "resume_adapter_file")
    paths = {name: value.expanduser() for name, value in context.params.items() if isinstance(value, Path)}
    arguments: dict[str, Any] = context.params | paths
    column, label_columns = arguments["column"], arguments["label_columns"]
    is_table = bool(questions or column or label_columns)
    arguments = {name: value for name, value in arguments.items() if name not in _TABLE_FLAGS}
    arguments["table"] = describe_table(questions, column, label_columns) if is_table else None
    if arguments["resume_adapter_file"]:
        from ...training.starting import read_lora_settings

        settings = read_lora_settings(arguments["resume_adapter_file"])
        arguments |= {name: value for name, value in settings.items() if not _was_given(name)}
    if arguments["from_scratch"] and not _was_given("fine_tune_type"):
        arguments["fine_tune_type"] = "full"
    recipe = Recipe(**{field.name: arguments.pop(field.name) for field in fields(Recipe)})
    intervals = Intervals(**{field.name: arguments.pop(field.name) for field in fields(Intervals)})
    require_int("--max-seq-length", arguments["max_seq_length"])
    if not recipe.is_lora and any(map(_was_given, ("lora_rank", "lora_scale", "resume_adapter_file"))):
        raise click.UsageError(
            "--lora-rank, --lora-scale and --resume-adapter-file have no effect on full training. Leave them out."
        )

    if given_memory()["resident_experts"] != 1:
        refuse(["resident_experts"], "a gradient passes through every expert in use, so training needs all in memory.")

    arguments["test_data"] = _find_test_file(arguments)
    test = held_out.read_test(arguments["test_data"], arguments["test_rows"], arguments["table"])

    from ...training import run

    if arguments.pop("dry_run"):
        del arguments["dtype"], arguments["resume_adapter_file"]
        click.echo(run.describe_dry_run(recipe=recipe, **arguments))
        return
    memory = make_room(arguments["model_path"], None, arguments["revision"], arguments["dtype"])
    if run.finetune(recipe=recipe, intervals=intervals, memory_gb=memory["memory_gb"], **arguments):
        if test:
            held_out.score_run(test, recipe, arguments)
        flag = "--adapter-path" if recipe.is_lora else "--model"
        use = "Ask it the same questions: mlx-dgemma decide" if is_table else "Chat with it: mlx-dgemma chat"
        click.echo(f"{use} {flag} {shlex.quote(str(arguments['output']))}", err=True)


def _find_test_file(arguments: dict[str, Any]) -> Path | None:
    if arguments["test_rows"] == 0:
        refuse(["test_data"], "--test-rows is 0.")
        return None
    if (path := arguments["test_data"] or find_split(arguments["data"], "test")) is None:
        refuse(["test_rows"], "there is no test.jsonl, and no --test-data.")
    return path


def _was_given(name: str) -> bool:
    return click.get_current_context().get_parameter_source(name) != ParameterSource.DEFAULT
