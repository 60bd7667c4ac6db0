"""`mlx-dgemma serve`."""

from __future__ import annotations

import logging
import os
import re
import signal
import socket
import sys
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ..config.sampler import SamplerConfig
from ..server.settings import DEFAULT_MAX_QUEUE, DEFAULT_MAX_QUEUE_GB, Served, Settings
from ..text.terminal import printable
from .chat.signals import handling
from .loading.model import load_model, wanted_model
from .shared.common import (
    Command,
    batch_size_option,
    decoding_options,
    model_options,
    sampler_options,
    say,
    shard_option,
)
from .shared.flags import INPUT_FILE, prompt_cache_file_option

if TYPE_CHECKING:
    from ..server.local.finding import WantedModel
    from ..server.local.hosting import Hosting

# All of a scheme, as in vscode-webview://*, is for desktop apps. With http it would be every web page.
_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+|(?!https?:)[a-z][a-z0-9+.-]*://\*")


class _PrintableFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


@click.command(cls=Command)
@model_options
@shard_option
@click.option("--model-name", help="The name that apps show. [default: the last part of --model]")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8080, show_default=True, help="0 takes a free one.")
@click.option("--api-key", envvar="MLX_DGEMMA_API_KEY", help="Require this key. [default: $MLX_DGEMMA_API_KEY]")
@click.option("--allowed-hosts", multiple=True, help="More names that clients reach this server by, comma-separated.")
@click.option(
    "--allowed-origins", multiple=True, help="Pages or apps that may call it: http://localhost:3000, app://*."
)
@batch_size_option
@click.option(
    "--max-queue", type=click.IntRange(0), default=DEFAULT_MAX_QUEUE, show_default=True, help="Replies that may wait."
)
@click.option(
    "--max-queue-gb",
    type=click.FloatRange(0, 1e6),
    default=DEFAULT_MAX_QUEUE_GB,
    show_default=True,
    help="Memory for the bodies and images of the requests under way.",
)
@click.option("--prompt-cache-gb", type=click.FloatRange(0, 1e6), help="0 turns the prompt cache off. [default: 6]")
@prompt_cache_file_option
@click.option(
    "--calibration",
    "calibration_files",
    type=INPUT_FILE,
    multiple=True,
    help="A file from mlx-dgemma calibrate, for the decisions that ask its questions. May be repeated.",
)
@click.option("--think/--no-think", help="Let the model think, where a request does not say.")
@click.option("-m", "--max-tokens", type=int, help="Where a request does not say; -1 for no limit. [default: 4096]")
@decoding_options
@sampler_options
def serve(
    model_path: str,
    adapter_path: str | None,
    revision: str | None,
    dtype: str | None,
    shard: bool,
    model_name: str | None,
    host: str,
    port: int,
    api_key: str | None,
    allowed_hosts: tuple[str, ...],
    allowed_origins: tuple[str, ...],
    batch_size: int,
    max_queue: int,
    max_queue_gb: float,
    prompt_cache_gb: float | None,
    prompt_cache_file: Path | None,
    calibration_files: tuple[Path, ...],
    think: bool,
    max_tokens: int | None,
    sampler: SamplerConfig,
    decoding: str | None,
    **causal_options: float | None,
) -> None:
    """Serve OpenAI's, Anthropic's and Ollama's APIs, and a chat page. The flags for decoding set requests' defaults."""
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise OSError("serve needs the 'server' extra. In mlx_dgemma's folder, run: pip install '.[server]'")
    from ..config.checks import require_number
    from ..engine.calibration import read_calibrations
    from ..engine.options import read_options
    from ..engine.prompt_cache import DEFAULT_MAX_BYTES
    from ..engine.prompt_cache.file import PromptCacheFile
    from ..server.guard import is_loopback

    read_options({"max_tokens": max_tokens, "decoding": "auto", **causal_options})  # before the download and the load
    if api_key is not None and not re.fullmatch(r"[!-~]+", api_key):
        raise click.UsageError("--api-key must be printable ASCII without spaces, and not empty. Choose another.")
    cache_gb = DEFAULT_MAX_BYTES / 1e9 if prompt_cache_gb is None else prompt_cache_gb
    cache_bytes = int(require_number("--prompt-cache-gb", cache_gb, allow_zero=True) * 1e9)
    if prompt_cache_file and not cache_bytes:
        raise click.UsageError("--prompt-cache-gb 0 leaves nothing for --prompt-cache-file to keep. Use one of them.")
    settings = Settings(
        model_name=_read_name(model_name, model_path),
        host=host,
        api_key=api_key,
        allowed_hosts=_read_hosts(allowed_hosts),
        allowed_origins=_read_origins(allowed_origins),
        batch_size=batch_size,
        max_queue=max_queue,
        max_queue_bytes=int(require_number("--max-queue-gb", max_queue_gb, allow_zero=True) * 1e9),
        max_tokens=max_tokens,
        think=think,
        decoding=decoding or "diffusion",
        causal_options=causal_options,
        sampler=sampler,
        calibrations=read_calibrations(calibration_files),
    )
    # For the load, where an exception could abort a library's import and there is nothing to tidy up. uvicorn takes
    # the signal while it runs, and raises it again once it has shut down.
    with (
        handling(signal.SIGTERM, lambda *_: os._exit(0)),
        _listen(host, port) as listener,
        PromptCacheFile(prompt_cache_file) as kept,
    ):
        if not is_loopback(host) and not api_key:
            click.echo(f"Warning: anyone who can reach {host} can use the model. Add --api-key.", err=True)
        address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        hosting = _offer_to_commands(wanted_model(model_path, adapter_path, revision, dtype), address)
        model, tokenizer = load_model(model_path, adapter_path, revision, dtype, shard)
        for path, calibration in zip(calibration_files, settings.calibrations, strict=True):
            calibration.require_weights(model.fingerprint, path)
        cache = kept.read(model, cache_bytes)

        from ..server import serving

        _log_to_stderr()
        urls = {"Chat page": address, "OpenAI base URL": f"{address}/v1"}
        urls |= {"Anthropic base URL": address, "Ollama base URL": address}
        heading = f"Serving {model_path} as {settings.model_name}, with a context of {model.context_length:,} tokens"
        lines = [heading, *(f"{name}: {url}" for name, url in urls.items())]
        ready = printable("\n".join(lines))
        served = Served(model, tokenizer, settings)
        if shard:  # by way of an exception, so that the other ranks are let go
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        serving.serve(served, cache, listener, lambda: click.echo(ready, err=True), kept.close, hosting)


def _offer_to_commands(wanted: WantedModel, address: str) -> Hosting | None:
    """HTTP does not depend on it, so a home that cannot be written to is no error."""
    from ..server.local.hosting import Hosting

    try:
        return click.get_current_context().with_resource(closing(Hosting(wanted, address)))
    except OSError as error:
        say(f"Warning: commands cannot use this server, and ps does not list it. {error}")
        return None


def _read_name(given: str | None, model_path: str) -> str:
    """By default never a path, which is long and tells every client the user's name."""
    if given is not None:
        if not given.strip() or not given.isprintable():
            raise click.UsageError("--model-name must be printable text, and not empty. Choose another.")
        return given.strip()
    path = Path(os.path.normpath(Path(model_path).expanduser().absolute()))
    if path.parent.name == "snapshots":  # in the Hub's cache: models--OWNER--NAME/snapshots/COMMIT
        return path.parents[1].name.rpartition("--")[2]
    return path.name.removesuffix(".gguf") or "dgemma"


def _split(values: tuple[str, ...]) -> list[str]:
    return [item.strip().lower() for value in values for item in value.split(",") if item.strip()]


def _read_hosts(values: tuple[str, ...]) -> tuple[str, ...]:
    from ..server.guard import host_name

    names = []
    for given in _split(values):
        if (name := host_name(given)) is None:
            raise click.UsageError(f"--allowed-hosts takes names such as host.docker.internal, not {given!r}.")
        names.append(name)
    return tuple(names)


def _read_origins(values: tuple[str, ...]) -> tuple[str, ...]:
    origins = tuple(origin.removesuffix("/") for origin in _split(values))
    for origin in origins:
        if not _ORIGIN.fullmatch(origin):
            raise click.UsageError(
                f"--allowed-origins takes origins such as http://localhost:3000 or app://*, not {origin!r}."
            )
    return origins


def _listen(host: str, port: int) -> socket.socket:
    """Before the load, so that a taken port costs no wait. Early clients are answered once the model is there."""
    if not host:
        raise click.UsageError("--host is empty. Give an address, such as 127.0.0.1.")
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise OSError(f"Cannot listen on {host}, port {port}: {error.strerror}. Change --port or --host.") from None


def _log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_PrintableFormatter("%(asctime)s %(message)s", "%H:%M:%S"))
    for name, level in {"mlx_dgemma": "INFO", "uvicorn.access": "INFO", "uvicorn.error": "WARNING"}.items():
        logger = logging.getLogger(name)
        logger.addHandler(handler)
        logger.setLevel(level)
        logger.propagate = False
