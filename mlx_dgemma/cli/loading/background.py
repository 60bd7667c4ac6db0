"""Starting the process that keeps a model loaded, which is `background_server.py`."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import click

from ...server.local.finding import WantedModel
from ..shared.common import is_quiet

READY = "ready"


def start_in_background(wanted: WantedModel, seconds: float) -> None:
    """Returns once the model is loaded. Until then the process shows its progress here, and Ctrl-C ends it."""
    flags = {"--model": wanted.path, "--adapter-path": wanted.adapter_path, "--revision": wanted.revision}
    flags |= {"--dtype": wanted.dtype} | {name: value for name, value in wanted.settings.items() if name[0] == "-"}
    reading, writing = os.pipe()
    arguments = [f"{name}={value}" for name, value in flags.items() if value is not None]
    arguments += [f"--seconds={seconds}", f"--report-to={writing}"]
    with os.fdopen(reading, encoding="utf-8") as report:
        try:
            process = subprocess.Popen(
                # With this process's path and no other, it imports the same package.
                [sys.executable, "-P", "-m", f"{__package__}.background_server", *arguments],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(str(Path(each).absolute()) for each in sys.path)},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL if is_quiet() else None,
                pass_fds=[writing],
                start_new_session=True,  # so that it outlives the terminal
            )
        finally:
            os.close(writing)
        try:
            outcome = report.read()
        except BaseException:
            process.kill()
            process.wait()
            raise
    if outcome != READY:
        status = process.wait()
        raise click.ClickException(
            outcome
            or f"The process that was loading the model ended (status {status}). It was stopped, or ran out of memory."
        )
    threading.Thread(target=process.wait, daemon=True).start()  # or a long chat would leave a zombie behind
