"""Puts text on the clipboard of the machine that the user sits at."""

import base64
import os
import shutil
import subprocess
import sys

from ...text.terminal import printable

# Each program, with the variable that shows that its desktop is there.
_PROGRAMS = ((["pbcopy"], None), (["wl-copy"], "WAYLAND_DISPLAY"), (["xclip", "-selection", "clipboard"], "DISPLAY"))
_TIMEOUT = 10


def copy(text: str) -> str:
    """Returns what to tell the user."""
    content = printable(text).encode()
    usable = (command for command, variable in _PROGRAMS if variable is None or os.environ.get(variable))
    command = next((each for each in usable if shutil.which(each[0])), None)
    if command and not os.environ.get("SSH_CONNECTION"):
        environment = os.environ | {"LC_ALL": "en_US.UTF-8"}  # pbcopy takes its encoding from there
        quiet = subprocess.DEVNULL  # xclip stays in the background, and would hold a pipe open
        try:
            subprocess.run(
                command, input=content, stdout=quiet, stderr=quiet, env=environment, timeout=_TIMEOUT, check=True
            )
        except subprocess.SubprocessError:
            raise OSError(f"{command[0]} failed, so nothing was copied. /save NAME.md writes the text.") from None
        return "Copied the last reply."
    if not sys.stdout.isatty():
        raise OSError("There is no clipboard here. /save NAME.md writes the text.")
    sys.stdout.write(f"\x1b]52;c;{base64.b64encode(content).decode()}\x07")
    sys.stdout.flush()
    return "Sent the last reply to the terminal's clipboard. Not every terminal allows that."
