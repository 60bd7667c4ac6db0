"""The scripts, on copies and with stand-ins for a Mac's tools, for Python and for pip."""

import shutil
import subprocess
import sys
import threading
import tomllib
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import mlx.core as mx
import pytest
from packaging.requirements import Requirement
from playwright.sync_api import Error

from mlx_dgemma import generate

from . import browser

ROOT = Path(__file__).parents[1]
TOOLS = ("bash", "cmp", "cp", "dirname", "grep", "ln", "mkdir", "rm")
# Its environments hold itself, a pip that fails if told to, and a command that shows how it was started.
PYTHON = """
case "$1 $2" in
  -c*) echo {machine} ;;
  "-m venv") rm -rf "$4"; mkdir -p "$4/bin"; ln -s "$0" "$4/bin/python"
    for tool in pip uv mlx-dgemma; do ln -s "$FAKES/$tool" "$4/bin/$tool"; done ;;
  *) echo "$PYTHONPATH" ;;
esac
"""


class Machine:
    def __init__(self, folder):
        self.clone, self.fakes = folder / "Mobile Documents" / "clone", folder / "bin"
        self.venv = self.clone / ".venv"
        shutil.copytree(ROOT / "scripts", self.clone / "scripts")
        shutil.copy(ROOT / "pyproject.toml", self.clone)
        setup = self.clone / "scripts/setup"
        setup.write_text(setup.read_text().replace("/opt/homebrew/bin/python3", "homebrew-python3"))
        self.fakes.mkdir()
        for tool in TOOLS:
            (self.fakes / tool).symlink_to(shutil.which(tool))
        self.fake("uname", "echo Darwin")
        self.fake("sysctl", "echo 1")
        self.fake("sw_vers", "echo 15.6.1")
        self.fake("pip", 'echo "$*" >>"$FAKES/installs"')
        self.fake("uv", "")
        self.fake("mlx-dgemma", 'echo "$PYTHONPATH"')
        self.python("python3", "arm64")

    def fake(self, name, body):
        (self.fakes / name).write_text(f"#!/bin/sh\n{body}\n")
        (self.fakes / name).chmod(0o755)

    def python(self, name, machine):
        self.fake(name, PYTHON.format(machine=machine))

    def run(self, script="run", *arguments, **variables):
        environment = {"PATH": str(self.fakes), "FAKES": str(self.fakes), **variables}
        command = [self.clone / "scripts" / script, *arguments]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    def chosen_python(self):
        return (self.venv / "bin/python").readlink().name


@pytest.fixture
def mac(tmp_path):
    return Machine(tmp_path)


@pytest.mark.parametrize(
    ("tool", "body", "words"),
    [
        ("sysctl", "exit 1", "Intel processor"),
        ("sw_vers", "echo 13.7.4", "macOS 14 or newer, and this is 13.7.4"),
        ("python3", PYTHON.format(machine="x86_64"), "python3 runs as an Intel program, under Rosetta"),
        ("python3", PYTHON.format(machine=""), "Python 3.11 or newer"),
    ],
)
def test_a_mac_that_mlx_has_no_build_for_is_named_before_anything_is_made(mac, tool, body, words):
    mac.fake(tool, body)
    result = mac.run()
    assert result.returncode == 1 and words in result.stderr and not mac.venv.exists()


def test_a_native_python_is_preferred_to_an_intel_one_that_comes_first(mac):
    mac.python("python3", "x86_64")
    mac.python("homebrew-python3", "arm64")
    assert mac.run().returncode == 0 and mac.chosen_python() == "homebrew-python3"


def test_linux_takes_an_intel_python(mac):
    mac.fake("uname", "echo Linux")
    mac.fake("sysctl", "exit 1")
    mac.python("python3", "x86_64")
    assert mac.run().returncode == 0


@pytest.mark.parametrize("trouble", ["intel", "uninstalled"])
def test_an_environment_that_cannot_work_is_built_anew(mac, trouble):
    mac.run()
    if trouble == "intel":  # as an earlier release left it
        mac.python("python3", "x86_64")
        (mac.venv / "installed-").unlink()
    else:
        (mac.fakes / "python3").unlink()
    mac.python("python3.12", "arm64")
    assert mac.run().returncode == 0 and mac.chosen_python() == "python3.12"


def test_a_failed_install_drops_a_new_environment_and_keeps_one_that_worked(mac):
    mac.fake("pip", '[ -z "$OFFLINE" ]')
    assert mac.run(OFFLINE="1").returncode == 1 and not mac.venv.exists()
    mac.python("other python", "arm64")
    assert mac.run(PYTHON=str(mac.fakes / "other python")).returncode == 0
    assert mac.run("test", OFFLINE="1").returncode == 1 and mac.chosen_python() == "other python"


@pytest.mark.parametrize(
    ("arguments", "extras"),
    [
        (["generate", "hi"], ""),
        (["generate", "-f", "a.pdf", "--file=B.PDF", "--image", "c.HEIC"], "[pdf,heic]"),
        (["chat"], "[pdf]"),
        (["serve"], "[server,pdf]"),
    ],
)
def test_a_command_gets_the_extras_that_it_needs(mac, arguments, extras):
    assert mac.run("run", *arguments).returncode == 0
    assert (mac.fakes / "installs").read_text().endswith(f"--editable {mac.clone}{extras}\n")


@pytest.mark.parametrize("script", ["run", "test"])
def test_the_package_is_found_without_a_pth_file_and_installed_once(mac, script):
    assert mac.run(script).stdout == f"{mac.clone}\n"
    assert mac.run(script, PYTHONPATH="/theirs").stdout == f"{mac.clone}:/theirs\n"
    assert len((mac.fakes / "installs").read_text().splitlines()) == 1


@pytest.mark.parametrize("name", ["mlx", "mlx-lm"])
def test_a_minor_release_that_we_never_ran_on_is_not_installed(name):
    listed = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    allowed = next(each.specifier for each in listed if each.name == name)
    major, minor, *_ = version(name).split(".")
    assert version(name) in allowed and f"{major}.{int(minor) + 1}.0" not in allowed


@pytest.fixture
def fetched_only(tmp_path, monkeypatch):
    """A machine with no browser but the one that the installer would write."""

    def launch(**options):
        if options or not (tmp_path / "browser").exists():
            raise Error("Executable doesn't exist")
        return "a browser"

    monkeypatch.setattr(browser, "INSTALL", ["touch", tmp_path / "browser"])
    return SimpleNamespace(launch=launch)


def test_a_browser_is_fetched_where_there_is_none(fetched_only):
    assert browser.launch(fetched_only) == "a browser"


@pytest.mark.parametrize(("required", "outcome"), [("", pytest.skip.Exception), ("1", pytest.fail.Exception)])
def test_without_a_browser_its_tests_are_skipped_but_never_in_ci(fetched_only, monkeypatch, required, outcome):
    monkeypatch.setattr(browser, "INSTALL", ["false"])
    monkeypatch.setenv("MLX_DGEMMA_REQUIRE_BROWSER", required)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="Install Chrome") as raised:
        browser.launch(fetched_only)
    assert raised.type is outcome
    assert "MLX_DGEMMA_REQUIRE_BROWSER=1 scripts/test" in (ROOT / ".ci/run").read_text()


THREAD = """
import threading
from mlx_dgemma.system.threads import clean_up_at_thread_exit, mx

compiled = mx.compile(lambda x: (x @ x, {"sum": x.sum()}))
thread = threading.Thread(target=lambda: (clean_up_at_thread_exit(), mx.eval(compiled(mx.ones((4, 4))))))
thread.start()
thread.join()
"""


def test_a_thread_that_compiled_may_end_just_before_the_process():
    """Without the clean-up, about nine runs in ten abort."""
    for _ in range(2):
        subprocess.run([sys.executable, "-c", THREAD], cwd=ROOT, check=True)


def test_a_thread_that_generated_is_cleaned_up_once_as_it_ends(pair, monkeypatch):
    events = []
    monkeypatch.setattr(mx, "clear_streams", lambda: events.append(threading.get_ident()))

    def work():
        for _ in range(2):
            generate(pair.model, pair.tokenizer, "hi", max_tokens=1)
        events.append("done")

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert events == ["done", thread.ident]
