"""`mlx-dgemma tune`."""

import click

from .shared import measuring
from .shared.common import Command, revision_option, say
from .shared.flags import refuse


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
        refuse(["revision"], "it is for --model.")
    measuring.require_mlx("run this on the machine that will run the model")

    from ..measuring.tune.run import tune_and_store

    tune_and_store(model_path, revision, say, click.echo)
