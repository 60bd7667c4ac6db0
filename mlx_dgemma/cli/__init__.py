"""The `mlx-dgemma` command. Commands import the engine only when they run, so `--help` is instant."""

from importlib import import_module

import click

from .. import __version__

# Each is a module or a folder of this package, with a command of the same name.
_COMMANDS = (
    "chat",
    "generate",
    "edit",
    "decide",
    "calibrate",
    "serve",
    "ps",
    "stop",
    "convert",
    "compare",
    "bench",
    "eval",
    "tune",
    "finetune",
    "demo",
)


class _Commands(click.Group):
    def list_commands(self, context: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, context: click.Context, name: str) -> click.Command | None:
        return getattr(import_module(f".{name}", __name__), name) if name in _COMMANDS else None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="mlx-dgemma")
def main() -> None:
    """Run Google's DiffusionGemma with MLX."""
