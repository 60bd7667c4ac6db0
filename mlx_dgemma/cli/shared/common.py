"""What the commands share: their flags for the model and the sampler, and how errors reach the user."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click

from ...config.checks import DTYPE_NAMES
from ...config.sampler import DECODINGS, DEFAULT_BATCH_SIZE, SAMPLER_FIELDS, SamplerConfig
from ...text.terminal import printable
from .adapter_base import default_to_base
from .defaults import name_origin, read_defaults
from .memory_flags import memory_options

DEFAULT_MODEL = "mlx-community/diffusiongemma-26B-A4B-it-4bit"
# What the library raises for bad input.
USER_ERRORS = (ValueError, TypeError, OSError)

Callback = Callable[..., Any]


class Command(click.Command):
    """Turns the library's errors into one message, with no traceback unless MLX_DGEMMA_DEBUG is set."""

    failure_code = 1

    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        if not context.resilient_parsing and not {"-h", "--help"} & set(args):
            with self._translating_errors(context):
                context.default_map = read_defaults(context, args)
                if "--shard" in args:
                    self._follow_unless_first(context, args)
        return super().parse_args(context, args)

    def invoke(self, context: click.Context) -> Any:
        with self._translating_errors(context):
            default_to_base(context, "adapter_path")
            return super().invoke(context)

    def _follow_unless_first(self, context: click.Context, args: list[str]) -> None:
        """Before the other flags are checked, since the files that they name need only be on rank 0."""
        parsed = self.make_context(
            context.info_name, list(args), context.parent, resilient_parsing=True, default_map=context.default_map
        )
        flags = parsed.params
        if not flags.get("shard"):
            return
        from ...distributed.ranks import join_ranks
        from ...distributed.watch import read_timeout
        from ..loading.model import load_model

        read_timeout()
        if not join_ranks().leads:
            default_to_base(parsed, "adapter_path")
            load_model(*(flags[name] for name in ("model_path", "adapter_path", "revision", "dtype", "shard")))
            context.exit()

    @contextmanager
    def _translating_errors(self, context: click.Context) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            raise  # click ends quietly
        except KeyboardInterrupt:
            click.echo("\nInterrupted.", err=True)
            context.exit(130)
        except click.ClickException as error:
            error.message = name_origin(context, error.message)  # type: ignore[misc]
            raise
        except (click.exceptions.Exit, click.Abort):
            raise
        except Exception as error:
            if os.environ.get("MLX_DGEMMA_DEBUG"):
                raise
            failure = click.ClickException(name_origin(context, describe(error)))
            failure.exit_code = self.failure_code  # type: ignore[misc]
            raise failure from None


def say(message: str) -> None:
    click.echo(printable(message), err=True)


def is_quiet() -> bool:
    context = click.get_current_context(silent=True)
    return context is not None and bool(context.params.get("quiet"))


def inform(message: str) -> None:
    """For what --quiet leaves out."""
    if not is_quiet():
        say(message)


def describe(error: Exception) -> str:
    if isinstance(error, USER_ERRORS):
        return printable(str(error))
    return printable(f"{type(error).__name__}: {error} (MLX_DGEMMA_DEBUG=1 shows where)")


def _stack(*decorators: Callable[[Callback], Callback]) -> Callable[[Callback], Callback]:
    return lambda function: functools.reduce(lambda inner, decorate: decorate(inner), reversed(decorators), function)


dtype_option = click.option(
    "--dtype", type=click.Choice(DTYPE_NAMES, case_sensitive=False), help="[default: the best for this device]"
)
quiet_option = click.option("-q", "--quiet/--no-quiet", help="Print only errors on stderr.")
shard_option = click.option("--shard", is_flag=True, help="Divide the model among the machines of mlx.launch.")
revision_option = click.option("--revision", help="A branch, tag or commit on the Hub.")
batch_size_option = click.option(
    "--batch-size",
    "--decode-concurrency",
    type=click.IntRange(1),
    default=DEFAULT_BATCH_SIZE,
    show_default=True,
    help="The most replies under way at once.",
)
model_option = click.option(
    "--model",
    "model_path",
    default=DEFAULT_MODEL,
    envvar="MLX_DGEMMA_MODEL",
    help=f"A folder or a Hub id. [default: $MLX_DGEMMA_MODEL, or {DEFAULT_MODEL}, a 16.5 GB download]",
)
temperature_option = click.option(
    "--temperature", "--temp", type=float, help="For causal tokens; 0 also in diffusion. [default: t_min]"
)
model_options = _stack(
    model_option,
    click.option("--adapter-path", help="A folder with a LoRA adapter to apply. Its base model is then the default."),
    revision_option,
    dtype_option,
    memory_options,
)
decoding_options = _stack(
    click.option(
        "--decoding",
        type=click.Choice(DECODINGS, case_sensitive=False),
        help="By canvases, token by token, or whichever is cheaper. The last two change the algorithm. "
        "[default: diffusion]",
    ),
    temperature_option,
    click.option("--top-p", type=float, help="For causal tokens: keep the likeliest that hold this much probability."),
    click.option("--top-k", type=int, help="For causal tokens: keep this many of the likeliest."),
    click.option("--min-p", type=float, help="For causal tokens: drop those under this share of the top probability."),
    click.option("--repetition-penalty", type=float, help="For causal tokens: above 1, repeats are less likely."),
    click.option(
        "--presence-penalty", type=float, help="For causal tokens: lowers the logit of one that has occurred."
    ),
    click.option("--frequency-penalty", type=float, help="For causal tokens: the same for each time that it has."),
    click.option(
        "--speculate/--no-speculate", default=None, help="Check guessed causal tokens, many in a pass. [default: on]"
    ),
)
image_tokens_option = click.option(
    "--image-tokens", type=int, help="For each image: 70, 140, 280, 560 or 1120. [default: the model's]"
)
_sampler_flags = _stack(
    click.option("--max-denoising-steps", type=int, help="The most steps for one canvas."),
    click.option("--entropy-bound", type=float, help="The entropy that a step may accept, in nats."),
    click.option("--t-max", type=float, help="The temperature of a canvas's first step."),
    click.option("--t-min", type=float, help="The temperature that the schedule falls to."),
    click.option("--confidence-threshold", type=float, help="The mean entropy under which a canvas may end."),
    click.option("--stability-threshold", type=int, help="For how many steps a canvas must stay the same."),
    click.option("--canvas-length", type=int, help="The tokens in one canvas."),
    click.option("--fast/--no-fast", help="Skip settled rows and stop sooner. Changes the algorithm."),
)


def sampler_options(function: Callback) -> Callback:
    """A flag for each field of `SamplerConfig`. The command receives them as one argument, `sampler`."""

    @_sampler_flags
    @functools.wraps(function)
    def with_sampler(**arguments: Any) -> Any:
        sampler = SamplerConfig(**{name: arguments.pop(name) for name in SAMPLER_FIELDS})
        return function(sampler=sampler, **arguments)

    return with_sampler
