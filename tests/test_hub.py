"""Hub ids, through `huggingface_hub` against a server on loopback."""

import errno
import os
import shutil
import signal
import subprocess
import sys

import pytest
from huggingface_hub import constants

import mlx_dgemma
from mlx_dgemma import convert, load
from mlx_dgemma.cli.common import DEFAULT_MODEL
from mlx_dgemma.text.terminal import printable
from mlx_dgemma.weights.hub import find, locate

from .checkpoints import edit_json
from .loopback_hub import COMMIT, serve
from .terminal import COMMAND

SHORT = {"seed": 0, "max_tokens": 16}
FULL = os.strerror(errno.ENOSPC)


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    for name in ("README.md", "pytorch_model.bin", "modeling.py", "model.old.safetensors", "tokenizer.model"):
        (folder / name).write_text(f"not needed: {name}")
    yield from serve({"owner/model": folder, "owner/gated": folder, DEFAULT_MODEL: folder}, tmp_path, monkeypatch)


def weights_among(names):
    return [name for name in names if name.endswith(".safetensors")]


def environment_for(hub, tmp_path):
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "MLX_DGEMMA_"))}
    return kept | {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "HF_HUB_DISABLE_TELEMETRY": "1"}


def test_the_command_downloads_its_default_model_and_says_the_size_first(hub, pair, tmp_path):
    environment = environment_for(hub, tmp_path)
    command = [sys.executable, *COMMAND, "generate", "-p", "hi", "--seed=0", "-m16", "--dtype=float32"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert result.returncode == 0, result.stderr
    assert result.stdout == printable(mlx_dgemma.generate(*pair[2:], "hi", **SHORT)) + "\n"
    size = sum(path.stat().st_size for path in pair.folder.iterdir()) / 1e6
    assert "100%" in result.stderr.partition(f"Downloading {DEFAULT_MODEL} ({size:.1f} MB)")[2]
    assert sorted(hub.downloads) == sorted(path.name for path in pair.folder.iterdir())


@pytest.mark.parametrize("trouble", ["none", "server gone", "server stalls", "offline mode"])
def test_the_second_load_needs_no_download(hub, pair, monkeypatch, trouble):
    load("owner/model")
    hub.downloads.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", trouble == "offline mode")
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.3 if trouble == "server stalls" else 10)
    hub.stalled = trouble == "server stalls"
    if trouble == "server gone":
        hub.stop()
    for revision in (None, COMMIT):
        loaded = load("owner/model", revision=revision, dtype="float32")
    assert mlx_dgemma.generate(*loaded, "hi", **SHORT) == mlx_dgemma.generate(*pair[2:], "hi", **SHORT)
    assert hub.downloads == []


def test_a_download_that_was_cut_short_goes_on_and_offline_says_what_is_missing(hub, tmp_path, monkeypatch):
    load("owner/model")
    shard = next((tmp_path / "cache").glob("*/snapshots/*/*.safetensors"))
    shard.resolve().unlink()
    shard.unlink()
    hub.downloads.clear()
    with monkeypatch.context() as offline, pytest.raises(OSError, match=f"{shard.name} is missing"):
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        load("owner/model")
    load("owner/model")
    assert hub.downloads == [shard.name]


@pytest.mark.parametrize(
    ("repo", "revision", "words"),
    [
        ("owner/modle", None, "'owner/modle' is neither a folder nor a model on the Hub"),
        ("owner/gated", None, "gated.*hf auth login"),
        ("owner/model", "v9", "no revision 'v9'"),
    ],
)
def test_an_id_that_cannot_be_had(hub, repo, revision, words):
    with pytest.raises(OSError, match=words):
        load(repo, revision=revision)


def test_no_server_and_no_cache(hub):
    hub.stop()
    with pytest.raises(ConnectionError, match="Check the connection"):
        load("owner/model")


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, FULL), RuntimeError(f"I/O error: {FULL} (os error 28)")])
def test_a_disk_that_fills_during_the_download(hub, monkeypatch, error):
    def full(*_, **__):
        raise error

    location = find("owner/model")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", full)
    with pytest.raises(OSError, match="disk filled up.*HF_HOME"):
        location.download()


@pytest.mark.parametrize("trouble", ["503", "dropped"])
def test_a_transfer_over_xet_that_fails_is_named_and_the_next_try_goes_on(hub, tmp_path, monkeypatch, trouble):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "xet"))
    monkeypatch.setenv("HF_XET_CLIENT_RETRY_MAX_ATTEMPTS", "1")
    monkeypatch.setenv("HF_XET_CLIENT_RETRY_BASE_DELAY", "1ms")
    hub.xet, hub.trouble = True, trouble
    with pytest.raises(
        ConnectionError, match="transfer of model.*safetensors from owner/model failed.*/cas/.*Try again"
    ):
        locate("owner/model")
    hub.xet, hub.trouble = False, None
    hub.downloads.clear()
    locate("owner/model")
    assert hub.downloads == weights_among(hub.downloads) != []


@pytest.mark.parametrize("xet", [True, False])
def test_ctrl_c_ends_a_stalled_download(hub, tmp_path, xet):
    hub.xet, hub.trouble = xet, "stalled"
    command = [sys.executable, "-m", "mlx_dgemma", "generate", "-p", "hi"]
    with subprocess.Popen(command, env=environment_for(hub, tmp_path), stdin=subprocess.DEVNULL) as process:
        try:
            assert hub.in_trouble.wait(120)
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 130  # the Hub stays silent for ten times as long
        finally:
            process.kill()
    assert list(tmp_path.rglob("*.incomplete")) == []


def test_what_cannot_work_is_refused_before_any_weights_are_fetched(hub, folder, tmp_path, monkeypatch):
    with monkeypatch.context() as small, pytest.raises(ValueError, match="convert -q"):
        small.setenv("MLX_DGEMMA_MEMORY_GB", "0.0001")
        load("owner/model")
    usage = shutil.disk_usage(tmp_path)._replace(free=50_000)
    with monkeypatch.context() as full, pytest.raises(OSError, match="Not enough disk space for downloading.*HF_HOME"):
        full.setattr(shutil, "disk_usage", lambda _: usage)
        load("owner/model")
    edit_json(folder / "config.json", lambda config: config.update(model_type="llama"))
    with pytest.raises(ValueError, match="llama"):
        load(DEFAULT_MODEL)
    assert weights_among(hub.downloads) == []


def test_convert_warns_of_a_result_too_large_to_run_before_the_download(hub, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MLX_DGEMMA_MEMORY_GB", "0.0008")
    convert("owner/model", tmp_path / "plain")
    messages = capsys.readouterr().err
    assert messages.count("Warning") == 1
    assert messages.index("convert with -q") < messages.index("Downloading owner/model")
    convert(DEFAULT_MODEL, tmp_path / "small", quantize=True)
    assert "Warning" not in capsys.readouterr().err
