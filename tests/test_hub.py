"""Hub ids, through `huggingface_hub` against a server on loopback."""

import errno
import logging
import os
import shutil
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner
from huggingface_hub import constants, hf_hub_download

import mlx_dgemma
from mlx_dgemma import convert, load
from mlx_dgemma.cli import main
from mlx_dgemma.cli.shared.common import DEFAULT_MODEL
from mlx_dgemma.text.terminal import printable
from mlx_dgemma.weights.hub import find, locate
from mlx_dgemma.weights.identity import identify_checkpoint
from mlx_dgemma.weights.layout import open_checkpoint

from .checkpoints import edit_json, rewrite_tensors
from .loopback_hub import COMMIT, serve
from .terminal import COMMAND
from .test_subfolders import move_tower_out

SHORT = {"seed": 0, "max_tokens": 16}
NEXT_COMMIT = "beef" * 10
FULL = os.strerror(errno.ENOSPC)


@pytest.fixture(autouse=True)
def notices_on_stderr(monkeypatch):
    """As in a program that has not set up logging, which pytest has."""
    monkeypatch.setattr(logging.getLogger("mlx_dgemma"), "handlers", [logging.lastResort])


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


def test_a_quiet_command_downloads_in_silence(hub):
    result = CliRunner().invoke(main, ["generate", "hi", "--seed=0", "-m16", "--quiet"])
    assert (result.exit_code, result.stderr) == (0, "") and weights_among(hub.downloads)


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


@pytest.fixture
def updated(hub, capsys):
    """The folder of a downloaded model, whose repository has since had a commit."""
    first = locate("owner/model")
    hub.commit = NEXT_COMMIT
    hub.downloads.clear()
    capsys.readouterr()
    return first


def leave_little_disk(monkeypatch, free=50_000):
    usage = shutil.disk_usage(".")._replace(free=free)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)


def locate_offline(monkeypatch, revision=None):
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        return locate("owner/model", revision)


def retrain(folder):
    (folder / "model.old.safetensors").unlink()
    name = "model.decoder.norm.weight"
    rewrite_tensors(folder, lambda tensors: tensors.update({name: tensors[name] * 2}))


def test_a_commit_that_changes_only_the_readme_needs_no_disk(hub, updated, folder, monkeypatch, capsys):
    (folder / "README.md").write_text("New words.")
    leave_little_disk(monkeypatch)
    load("owner/model")
    assert (hub.downloads, capsys.readouterr().err) == ([], "")
    assert (now := locate_offline(monkeypatch)).name == NEXT_COMMIT
    assert identify_checkpoint(now) == identify_checkpoint(updated)


def test_an_update_announces_only_what_it_fetches(hub, updated, folder, monkeypatch, capsys):
    (folder / "chat_template.jinja").write_text("x" * 200_000)
    leave_little_disk(monkeypatch, 300_000)
    assert locate("owner/model").name == NEXT_COMMIT
    assert hub.downloads == ["chat_template.jinja"] and "Downloading owner/model (0.2 MB)" in capsys.readouterr().err


@pytest.mark.parametrize("trouble", ["Not enough disk space", "transfer of model.safetensors", "llama", "memory"])
def test_an_update_that_fails_leaves_the_last_whole_copy_in_use(hub, updated, folder, monkeypatch, capsys, trouble):
    def refuse(_):
        if trouble == "memory":
            raise ValueError("It needs too much memory.")

    retrain(folder)
    with monkeypatch.context() as patch:
        if "disk" in trouble:
            leave_little_disk(patch)
        elif "transfer" in trouble:
            patch.setattr("huggingface_hub.file_download.http_get", break_off)
        elif trouble == "llama":
            edit_json(folder / "config.json", lambda config: config.update(model_type="llama"))
        assert locate("owner/model", None, refuse) == updated
    said = capsys.readouterr().err
    assert f"the last whole copy (commit {COMMIT[:7]}) stays in use" in said and trouble in said
    assert locate_offline(monkeypatch) == updated and capsys.readouterr().err == ""
    edit_json(folder / "config.json", lambda config: config.update(model_type="diffusion_gemma"))
    hub.commit = "f00d" * 10
    assert locate("owner/model").name == locate_offline(monkeypatch).name == hub.commit


def break_off(*_, **__):
    raise ConnectionError("reset by peer")


def test_a_conversion_takes_the_last_whole_copy_too(hub, updated, folder, tmp_path, monkeypatch, capsys):
    retrain(folder)
    monkeypatch.setattr("huggingface_hub.file_download.http_get", break_off)
    name = "model.decoder.norm.weight"
    written = open_checkpoint(convert("owner/model", tmp_path / "out")).read(name)
    assert written.tolist() == open_checkpoint(updated).read(name).tolist()
    assert "stays in use" in capsys.readouterr().err


def test_the_whole_copy_is_found_after_another_program_moved_the_branch(hub, updated, monkeypatch, capsys):
    hf_hub_download("owner/model", "config.json")
    assert locate_offline(monkeypatch) == updated and "stays in use" in capsys.readouterr().err
    with pytest.raises(OSError, match="not in the cache"):
        locate_offline(monkeypatch, "v2")


def test_a_commit_that_was_asked_for_is_never_replaced_by_another(hub, updated, folder, monkeypatch):
    retrain(folder)
    leave_little_disk(monkeypatch)
    with pytest.raises(OSError, match="Not enough disk space"):
        locate("owner/model", NEXT_COMMIT)


def test_a_tower_in_a_subfolder_is_downloaded_and_no_other_file_there(hub, folder, monkeypatch):
    move_tower_out(folder, index_says=None)
    assert open_checkpoint(locate("owner/model")).config.vision
    assert sorted(weights_among(hub.downloads)) == ["model.safetensors", "optiq_vision.safetensors"]
    assert open_checkpoint(locate_offline(monkeypatch)).config.vision
