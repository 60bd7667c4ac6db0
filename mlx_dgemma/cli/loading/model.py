"""Reaching a running server's model, or loading it into this process."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from ...server.local.records import running_servers, starting_alone
from ...system import cpu
from ..shared.common import Callback, inform, is_quiet, say
from ..shared.durations import Duration, format_duration
from ..shared.flags import given_flags
from ..shared.memory_flags import given_memory
from .room import make_room

if TYPE_CHECKING:
    from ...engine.base import BaseEngine
    from ...engine.engine import Engine
    from ...server.local.client import RemoteEngine
    from ...server.local.finding import WantedModel
    from ...text.tokenizer import Tokenizer

# They act in the process that holds the model, so a server is used only if it was started with the same.
_LOADING_VARIABLES = ("MLX_DGEMMA_MEMORY_GB", "MLX_DGEMMA_WIRE_MEMORY", "MLX_DGEMMA_CPU_SHORTCUT")


def _remember(context: click.Context, option: click.Parameter, value: Any) -> None:
    context.meta[str(option.name)] = value


def server_options(function: Callback) -> Callback:
    """The flags that `reach_model` reads. The command does not receive them."""
    function = click.option(
        "--keep-alive",
        type=Duration(),
        expose_value=False,
        callback=_remember,
        help="Leave the model loaded for later commands, until it has been idle this long: 30s, 10m, 2h or forever.",
    )(function)
    return click.option(
        "--server/--no-server",
        "uses_server",
        default=True,
        expose_value=False,
        callback=_remember,
        help="Use the model that serve or --keep-alive has loaded, if it is the same. [default: on]",
    )(function)


def reach_model(
    model_path: str, adapter_path: str | None, revision: str | None, dtype: str | None, shard: bool = False
) -> tuple[BaseEngine, Tokenizer]:
    """A running server's, where the flags allow. That server then stays loaded until the command ends."""
    context = click.get_current_context()
    if _may_use_server(context, shard):
        wanted = wanted_model(model_path, adapter_path, revision, dtype)
        if model := _attach(wanted, context.meta.get("keep_alive")):
            context.call_on_close(model.close)
            _note_batch_size(context, model)
            return model, model.tokenizer
    return load_model(model_path, adapter_path, revision, dtype, shard)


def load_model(
    model_path: str, adapter_path: str | None, revision: str | None, dtype: str | None, shard: bool = False
) -> tuple[Engine, Tokenizer]:
    """Into this process. On a rank other than the first, it returns only once that one's command has ended."""
    from ...api import load

    if is_quiet():
        _silence_libraries(click.get_current_context())
    memory = make_room(model_path, adapter_path, revision, dtype, shard)
    with _showing_progress(model_path) as show:
        model, tokenizer = load(
            model_path,
            adapter_path=adapter_path,
            revision=revision,
            dtype=dtype,
            shard=shard,
            progress_callback=show,
            **memory,
        )
    if notice := cpu.slowness_notice():
        inform(notice)
    if shard:
        _lead_or_follow(model)
    return model, tokenizer


def wanted_model(model_path: str, adapter_path: str | None, revision: str | None, dtype: str | None) -> WantedModel:
    from ...server.local.finding import WantedModel

    settings = {name: os.environ[name] for name in _LOADING_VARIABLES if os.environ.get(name)}
    settings |= {f"--{name.replace('_', '-')}": str(value) for name, value in given_memory().items() if value}
    if "--memory-gb" in settings:  # it overrules the variable
        settings.pop("MLX_DGEMMA_MEMORY_GB", None)
    return WantedModel(model_path, adapter_path, revision, dtype, settings)


def _may_use_server(context: click.Context, shard: bool) -> bool:
    """A typed --keep-alive overrules a saved --no-server, and a saved one gives way to any flag."""
    typed = given_flags()
    declines = not context.meta.get("uses_server", True) and ("uses_server" in typed or "keep_alive" not in typed)
    in_the_way = {
        "--no-server": declines,
        "--shard": shard,
        "--prompt-cache-file": context.params.get("prompt_cache_file"),
    }
    flag = next((flag for flag, is_given in in_the_way.items() if is_given), None)
    if flag is None:
        return True
    if "keep_alive" in typed:
        raise click.UsageError(f"--keep-alive starts a server, and {flag} rules one out. Use one of them.")
    if not declines and (context.meta.get("keep_alive") is not None or running_servers()):
        inform(f"{flag} cannot apply through a server, so this command loads the model itself.")
    return False


def _attach(wanted: WantedModel, keep_alive: float | None) -> RemoteEngine | None:
    from ...server.local.finding import attach

    model, refusals = attach(wanted, keep_alive, inform)
    if model is None and keep_alive is not None:
        with starting_alone(lambda: inform("Waiting for another command, which is loading a model.")):
            model, refusals = attach(wanted, keep_alive, inform)
            if model is None:
                return _start_and_attach(wanted, keep_alive, refusals)
    if model is None:
        for refusal in refusals:
            inform(refusal)
        return None
    record = model.server.record
    if record.url:
        lasting = "" if keep_alive is None else " It stays until it is stopped, whatever --keep-alive says."
        inform(f"Using the server at {record.url} (process {record.pid}).{lasting}")
    else:
        inform(f"Using the server that --keep-alive left running (process {record.pid}).")
    return model


def _start_and_attach(wanted: WantedModel, keep_alive: float, refusals: list[str]) -> RemoteEngine:
    from ...server.local.finding import attach
    from .background import start_in_background

    for refusal in refusals:
        inform(refusal)
    start_in_background(wanted, keep_alive)
    model, refusals = attach(wanted, keep_alive, inform)
    if model is None:
        cause = " ".join(refusals) or "Its files changed while they were read."
        raise OSError(f"The model that was loaded cannot be used. {cause} Run mlx-dgemma stop, and try again.")
    until = "it is stopped" if keep_alive == math.inf else f"it has been idle for {format_duration(keep_alive)}"
    inform(f"The model stays loaded in process {model.server.record.pid} until {until}. mlx-dgemma stop ends it.")
    return model


def _note_batch_size(context: click.Context, model: RemoteEngine) -> None:
    is_given = context.get_parameter_source("batch_size") not in (None, click.core.ParameterSource.DEFAULT)
    if is_given and context.params["batch_size"] > model.batch_size:
        inform(f"That server runs {model.batch_size} requests at a time. For a larger --batch-size, add --no-server.")


def _silence_libraries(context: click.Context) -> None:
    """Ours and the Hub's, until the command ends."""
    from huggingface_hub import utils

    if not utils.are_progress_bars_disabled():
        utils.disable_progress_bars()
        context.call_on_close(utils.enable_progress_bars)
    for log in map(logging.getLogger, ("mlx_dgemma", "huggingface_hub")):
        context.call_on_close(partial(log.setLevel, log.level))
        log.setLevel(logging.ERROR)


@contextmanager
def _showing_progress(model_path: str) -> Iterator[Callable[[int, int], None]]:
    """On a terminal, a bar follows the first line. It is drawn after any download, which has its own."""
    from tqdm import tqdm

    bar = None

    def show(done: int, total: int) -> None:
        nonlocal bar
        if bar is None:
            bar = tqdm(total=total, unit="B", unit_scale=True, leave=False, disable=is_quiet() or None)
        bar.update(done - bar.n)

    inform(f"Loading {model_path}")
    try:
        yield show
    finally:
        if bar is not None:
            bar.close()


def _lead_or_follow(model: Engine) -> None:
    from ...distributed.engine import ShardedEngine
    from ...distributed.watch import follow, leading

    assert isinstance(model, ShardedEngine)
    if model.ranks.leads:
        click.get_current_context().with_resource(leading(model, say))
    else:
        follow(model, say)
