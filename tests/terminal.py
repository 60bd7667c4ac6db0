"""A process in a pseudo-terminal, and the screen that its user would see."""

import os
import signal
import sys
import time
from pathlib import Path

import pexpect
import pyte

COMMAND = ["-m", "mlx_dgemma"]
PATIENCE = 180  # seconds; only a failing test waits this long
_PROMPT_ENDS, _PROMPT_STARTS = "\x1b[?2004l", "\x1b[6n"


class _Screen(pyte.Screen):
    def __init__(self, columns, rows):
        super().__init__(columns, rows)
        self.scrollback = []

    def row(self, number):
        return "".join(self.buffer[number][column].data for column in range(self.columns)).rstrip()

    def index(self):
        if self.cursor.y == self.lines - 1:
            self.scrollback.append(self.row(0))
        super().index()


class Terminal:
    def __init__(self, arguments, state, *, columns=80, rows=24, stdout=None, **environment):
        inherited = {name: value for name, value in os.environ.items() if not name.endswith(("_COLOR", "_HISTORY"))}
        command = [sys.executable, *map(str, arguments)]
        if stdout:
            command = ["/bin/sh", "-c", 'exec "$@" > "$0"', str(stdout), *command]
        self.process = pexpect.spawn(
            command[0],
            command[1:],
            cwd=Path(__file__).parents[1],
            env=inherited | {"TERM": "xterm-256color", "PYTHONUTF8": "1", "XDG_STATE_HOME": str(state)} | environment,
            dimensions=(rows, columns),
            encoding="utf-8",
        )
        self.process.delaybeforesend = None
        self.screen = _Screen(columns, rows)
        self.screen.write_process_input = self.process.send  # it reports the cursor's place when asked
        self._stream = pyte.Stream(self.screen)
        self.output = ""  # as it was written
        self._mark = 0
        self.wait(lambda: _PROMPT_STARTS in self.output and self._at_empty_prompt())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.isalive():  # `close` alone allows a process only 0.1 s to die
            self.process.kill(signal.SIGKILL)
            self.process.wait()
        self.process.close(force=True)

    @property
    def lines(self):
        """The scrollback and the window."""
        return [*self.screen.scrollback, *map(self.screen.row, range(self.screen.lines))]

    @property
    def text(self):
        """Without regard to where lines break."""
        return " ".join(" ".join(self.lines).split())

    def press(self, keys):
        self.process.send(keys)

    def enter(self, text):
        self._mark = len(self.output)
        self.press(text + "\r")

    def say(self, text):
        self.enter(text)
        self.wait_for_prompt()

    def wait_for_prompt(self, count=1):
        """Until so many messages have been dealt with since `enter`."""

        def dealt_with():
            after_each = self.output[self._mark :].split(_PROMPT_ENDS)[1:]
            return sum(_PROMPT_STARTS in output for output in after_each) >= count and self._at_empty_prompt()

        self.wait(dealt_with)

    def wait_for(self, text):
        self.wait(lambda: text in self.text)

    def wait(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline and self._read(), "\n".join(["Waited in vain at:", *self.lines])

    def wait_for_exit(self):
        deadline = time.monotonic() + PATIENCE
        while self._read():
            assert time.monotonic() < deadline, "\n".join(["Still running at:", *self.lines])
        return self.process.wait()

    def resize(self, columns, rows):
        self.screen.resize(rows, columns)
        self.process.setwinsize(rows, columns)

    def forget(self):
        """Clear the window, the scrollback and the record."""
        self.press("\x0c")
        self.output = ""
        self.wait(lambda: "\x1b[2J" in self.output and self.screen.cursor.y == 0 and self._at_empty_prompt())
        self.screen.scrollback.clear()

    def _at_empty_prompt(self):
        return self.screen.row(self.screen.cursor.y) == ">" and not self.screen.cursor.hidden

    def _read(self):
        """False once the process has closed the terminal."""
        try:
            data = self.process.read_nonblocking(1 << 16, timeout=0.2)
        except pexpect.TIMEOUT:
            return True
        except pexpect.EOF:
            return False
        self.output += data
        self._stream.feed(data)
        return True
