"""`--keep-alive`, `serve`'s socket, `ps` and `stop`, with each in a process of its own."""

import os
import re
import signal
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import pytest
from click.testing import CliRunner
from PIL import Image

import mlx_dgemma
from mlx_dgemma.cli import main
from mlx_dgemma.server.local.client import RemoteEngine
from mlx_dgemma.server.local.records import running_servers
from mlx_dgemma.system import device
from mlx_dgemma.weights.fitting import MemoryRequest, needed_bytes

from . import scribe
from .served import ROOT, serving, until
from .terminal import COMMAND, Terminal

TASK = scribe.count(70)
HEAVY = ("mlx", "mlx_lm", "transformers")


@pytest.fixture(autouse=True)
def state(tmp_path, monkeypatch):
    """Every server that is listed in it was started by the test, and is ended with it."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    yield tmp_path / "state"
    for server in running_servers():
        with suppress(ProcessLookupError):
            os.kill(server.record.pid, signal.SIGKILL)


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def start(*arguments, python_flags=(), stdin=subprocess.DEVNULL):
    command = [sys.executable, *python_flags, *COMMAND, *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, stdin=stdin, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def has_network_socket(pid):
    if sys.platform != "linux":
        return bool(subprocess.run(["lsof", "-a", "-i", "-p", str(pid)], capture_output=True).stdout)
    links = (os.path.realpath(each) for each in Path(f"/proc/{pid}/fd").iterdir())
    own = {link.rpartition("[")[2].rstrip("]") for link in links if "socket:[" in link}
    local = {line.split()[6] for line in Path(f"/proc/{pid}/net/unix").read_text().splitlines()}
    return not own <= local


def test_two_commands_load_one_copy_which_stays_until_it_is_idle(tmp_path, monkeypatch):
    (base := tmp_path / "base_install").mkdir()
    hidden = ("torch", "fastapi", "starlette", "uvicorn")
    (base / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({hidden}))\n")
    monkeypatch.setenv("PYTHONPATH", str(base), prepend=os.pathsep)
    generate = ["generate", "--model", scribe.FOLDER, "-p", TASK.prompt]
    commands = [start(*generate, "--keep-alive", "10m") for _ in range(2)]
    outputs, errors = zip(*(each.communicate(timeout=180) for each in commands), strict=True)  # so no pipe is kept
    assert outputs == (TASK.answer + "\n",) * 2, errors
    assert sorted(("Loading" in each, "Using the server" in each) for each in errors) == [(False, True), (True, False)]
    (server,) = running_servers()
    until(lambda: not has_network_socket(server.record.pid))  # a connection that is just closing looks like one
    assert os.getsid(server.record.pid) != os.getsid(0)

    until(lambda: "idle" in run("ps").stdout)
    row = (
        rf"{server.record.pid} +{re.escape(str(scribe.FOLDER.resolve()))} +- +b?float\d\d +[\d.]+ \w?B +idle +(10m|9m)"
    )
    assert re.match(row, run("ps").stdout.splitlines()[1])
    assert f"mlx-dgemma stop {server.record.pid}" in run(*generate, "--no-server").stderr

    chat = start("chat", "--model", scribe.FOLDER, "--keep-alive", "0", stdin=subprocess.PIPE)
    with server.watching() as is_running:
        until(lambda: "in use  0s after its last use" in run("ps").stdout)
        assert run(*generate).stdout == TASK.answer + "\n"
        assert chat.communicate(TASK.prompt, timeout=180)[0] == TASK.answer + "\n"
        until(lambda: not is_running())
    assert not server.folder.exists() and run("ps").stderr == "No model is loaded.\n"


def test_an_idle_process_makes_way_for_a_model_that_does_not_fit_beside_it(tmp_path, monkeypatch):
    generate = ["generate", "--model", scribe.FOLDER, "-p", TASK.prompt]
    assert run(*generate, "--keep-alive", "10m").exit_code == 0
    (server,) = running_servers()
    until(lambda: "idle" in run("ps").stdout)
    needed = needed_bytes(mlx_dgemma.load(scribe.FOLDER)[0].weights.sizes, MemoryRequest())
    monkeypatch.setattr(device, "machine_budget", lambda: needed + server.record.weight_bytes // 2)
    assert run(*generate, "--adapter-path", tmp_path / "absent").exit_code == 1 and running_servers() == [server]

    with closing(RemoteEngine(server, scribe.FOLDER)):  # a command that is using it
        busy = run(*generate, "--no-server", "--resident-experts", 1)
    assert busy.exit_code == 1 and f"mlx-dgemma stop {server.record.pid}" in busy.stderr
    until(lambda: "idle" in run("ps").stdout)
    result = run(*generate, "--no-server")
    assert result.stdout == TASK.answer + "\n" and f"(process {server.record.pid}), which was idle" in result.stderr
    assert running_servers() == []


def test_a_failed_load_is_reported_and_leaves_nothing(state, tmp_path):
    result = run("generate", "--model", tmp_path / "absent", "-p", "hi", "--keep-alive", "1m")
    assert result.exit_code == 1 and "Error: There is no folder" in result.stderr
    assert not list((state / "mlx-dgemma/servers").iterdir())


def test_ctrl_c_during_the_load_ends_the_background_process():
    command = start("generate", "--model", scribe.FOLDER, "-p", "hi", "--keep-alive", "1m")
    until(running_servers)
    command.send_signal(signal.SIGINT)
    assert "Traceback" not in command.communicate(timeout=180)[1] and command.returncode == 130
    assert running_servers() == []


def test_commands_use_serve_without_mlx_or_transformers_until_it_is_stopped(pair, state, tmp_path):
    Image.new("RGB", (9, 6)).save(tmp_path / "a.png")
    (tmp_path / "prompts.txt").write_text("SAY one END\nSAY two END\n")
    (tmp_path / "notes.txt").write_text("old\n")
    (tmp_path / "rows.csv").write_text("text\none\ntwo\n")
    commands = {
        "-old\n+new\n": ["edit", tmp_path / "notes.txt", "SAY new END"],
        "p_ham": ["decide", tmp_path / "rows.csv", "--column", "text", "--choices", "spam,ham"],
        "Hello": ["generate", "-p", "SAY Hello END", "--image", tmp_path / "a.png", "--logprobs", 1],
        '"a"': ["generate", "-p", "hi", "--json-schema", '{"const": "a"}', "--decoding", "causal"],
        '"text": "two"': ["generate", "--prompts", tmp_path / "prompts.txt"],
    }
    with serving(pair.folder, tmp_path / "log", "--decoding", "causal", key="secret", state=state) as server:
        for expected, arguments in commands.items():
            command = start(*arguments, "--model", pair.folder, python_flags=["-X", "importtime"])
            output, errors = command.communicate(timeout=180)
            imported = set(re.findall(r"^import time:.*\| +(\w+)", errors, re.MULTILINE))
            assert expected in output and f"Using the server at {server.url}" in errors, errors[-2000:]
            assert "numpy" in imported and imported.isdisjoint(HEAVY)

        secret = "A long prompt of the owner's, which is for nobody else. " * 3 + "SAY ok END"
        first, second = (run("generate", "--model", pair.folder, secret).stderr for _ in range(2))
        over_http = server.chat(secret).usage.prompt_tokens_details
        assert "Using the server" in first and "cached" in second and over_http.cached_tokens == 0

        # They fail at once in a chat that imports one, in any phase.
        (light := tmp_path / "light").mkdir()
        (light / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({HEAVY}))\n")
        path = os.pathsep.join([str(light), os.environ["PYTHONPATH"]])
        with Terminal([*COMMAND, "chat", "--model", pair.folder], state, PYTHONPATH=path) as chat:
            chat.enter("HOLD")
            chat.wait_for("8 of 16 settled")
            assert "in use" in run("ps").stdout
            chat.press("\x03")
            chat.wait_for("Stopped.")
            until(lambda: server.http.get("/health", headers={"x-api-key": "secret"}).json()["running"] == 0)
            chat.say("/reset")
            chat.say("SAY Fine. END")
            assert chat.text.endswith("Fine. >")

            assert f"(serving {server.url})" in run("ps").stdout
            assert f"(process {server.process.pid})" in run("stop", pair.folder).stderr
            assert server.process.wait(60) == 0 and running_servers() == []
            chat.say("more")
            assert "has stopped" in chat.text


def test_loading_shows_its_progress_on_a_terminal(state):
    with Terminal([*COMMAND, "chat", "--model", scribe.FOLDER, "--keep-alive", "1m"], state) as chat:
        assert re.search(r"Loading .*\d+%\|.*B/s", chat.output, re.DOTALL) and "B/s" not in chat.text
    (server,) = running_servers()
    assert run("stop").stderr == f"Stopped {server.record.model} (process {server.record.pid}).\n"
    assert not server.folder.exists()
