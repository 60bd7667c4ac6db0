"""The `mlx-dgemma` command. Commands import the engine only when they run, so `--help` is instant."""

import click

from .. import __version__
from .convert import convert
from .generate import generate


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="mlx-dgemma")
def main() -> None:
    """Run Google's DiffusionGemma with MLX."""


main.add_command(convert)
main.add_command(generate)
