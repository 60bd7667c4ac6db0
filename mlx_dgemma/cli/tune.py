"""`mlx-dgemma tune`."""

import itertools

import click

from .. import cpu
from . import measuring
from .common import Command, revision_option
from .measuring import say


@click.command(cls=Command)
@click.option(
    "--model",
    "model_path",
    envvar="MLX_DGEMMA_MODEL",
    help="A folder or a Hub id. [default: $MLX_DGEMMA_MODEL, or random layers of the 26B model's shapes: no download]",
)
@revision_option
def tune(model_path: str | None, revision: str | None) -> None:
    """Find the quickest way to run a model on this machine, and store it.

    Times the ways to compute the same logits, and what a pass costs by its rows. From then on, every model of that
    shape loads with the result. Close other programs first.
    """
    if model_path is None:
        measuring.refuse(["revision"], "it is for --model.")
    measuring.require_mlx("run this on the machine that will run the model")

    from ..config.model import parse_config
    from ..config.published import FULL_SIZE_CONFIG
    from ..measuring.shared.engine import device_name
    from ..measuring.tune import layers, search, tables
    from ..tuned import tuning_path, write_tuning
    from ..weights.hub import locate
    from ..weights.layout import Checkpoint, open_checkpoint

    if model_path is None:
        checkpoint: Checkpoint = layers.RandomCheckpoint.of(parse_config(FULL_SIZE_CONFIG))
    else:
        checkpoint = open_checkpoint(locate(model_path, revision))
    text = checkpoint.config.text
    path = tuning_path(text)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OSError(f"Cannot store a tuning ({error}). Set XDG_STATE_HOME to a folder that you can write.") from None
    measuring.check_outputs({"tune": path}, [])

    timed = len(layers.first_layers(checkpoint).config.text.layers)
    name = model_path or "the 26B model, with random 4-bit weights,"
    say(f"Timing {timed} of the {len(text.layers)} layers of {name} on {device_name()}.")
    if model_path is None and cpu.is_in_use():
        say("On a CPU these shapes take hours. To try it on a small model: mlx-dgemma tune --model demo")
    stages = itertools.count(1)
    tuning, contests = search.tune(checkpoint, lambda stage: say(f"[{next(stages)}/{search.STAGES}] {stage}"))
    click.echo(tables.as_text(contests, tuning.prices))
    write_tuning(text, tuning)
    say(f"Stored in {path}. Models of this shape now load with it; delete the file to undo that.")
