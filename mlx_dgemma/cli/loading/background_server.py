"""The process that `--keep-alive` leaves running. It reports its start, or why it failed, through a pipe."""

import asyncio
import os
import sys
import traceback
from contextlib import closing, suppress

import click

from ...server.local.hosting import Hosting
from ..shared.common import describe, model_options
from .background import READY
from .model import load_model, wanted_model


@click.command()
@model_options
@click.option("--seconds", type=float, required=True)
@click.option("--report-to", type=int, required=True)
def main(
    model_path: str, adapter_path: str | None, revision: str | None, dtype: str | None, seconds: float, report_to: int
) -> None:
    os.set_inheritable(report_to, False)
    pipe = os.fdopen(report_to, "w", encoding="utf-8", errors="replace")

    def report(outcome: str) -> None:
        with suppress(BrokenPipeError, ValueError), pipe:  # the command may be gone, or have its report already
            pipe.write(outcome)

    def detach() -> None:
        """A shell's pipeline waits for all that hold its pipes, and a disk cannot be ejected while it is a cwd."""
        sys.stderr.flush()
        os.dup2(sys.stdout.fileno(), sys.stderr.fileno())  # the null device
        os.chdir("/")
        report(READY)

    try:
        with closing(Hosting(wanted_model(model_path, adapter_path, revision, dtype), url=None)) as hosting:
            model, _ = load_model(model_path, adapter_path, revision, dtype)

            from ...server.local.keep_alive import serve_until_idle

            asyncio.run(serve_until_idle(model, hosting, seconds, detach))
    except Exception as error:
        report(traceback.format_exc() if os.environ.get("MLX_DGEMMA_DEBUG") else describe(error))
        sys.exit(1)


if __name__ == "__main__":
    main()
