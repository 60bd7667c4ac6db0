"""A prompt cache on disk: what it gives after a restart, and the files that are refused."""

import json
import signal
import stat
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import mlx_dgemma
from mlx_dgemma import PromptCache
from mlx_dgemma.cli import main
from mlx_dgemma.engine.prompt_cache.file import PromptCacheFile

from .oracle import random_ids
from .test_adapters import write_adapter
from .test_prompt_cache import cached_tokens, first_step, turn

SAMPLES = Path(__file__).parent / "samples"
PROMPTS = [random_ids(seed, 40) for seed in range(2)]
PICTURE = [turn("user", [{"type": "image", "image": Image.new("RGB", (30, 30), "teal")}])]


def reloaded(pair, **options):
    return pair._replace(model=mlx_dgemma.load(pair.folder, **{"dtype": "float32"} | options)[0])


@pytest.fixture(scope="module")
def saved(pair, build_pair, tmp_path_factory):
    store, path = PromptCache(), tmp_path_factory.mktemp("saved") / "my prompts"
    first_step(build_pair("odd"), [5] * 40, prompt_cache=store)  # another model's, which is left out
    for prompt in (PICTURE, *PROMPTS):
        first_step(pair, prompt, prompt_cache=store)
    store.save(path, pair.model)
    return path


def test_a_saved_cache_serves_the_same_model_loaded_again(pair, saved):
    again = reloaded(pair, lazy=True)
    store = PromptCache.load(str(saved), again.model)
    assert len(store.snapshots.copy()) == 3 and list(saved.parent.iterdir()) == [saved]
    assert cached_tokens(again, [*PROMPTS[0][:35], 401], store)[0] == 35
    response = first_step(again, PICTURE, prompt_cache=store)
    assert response.cached_tokens == response.prompt_tokens


def test_the_latest_snapshots_that_fit_are_loaded(pair, saved):
    store = PromptCache.load(saved, pair.model, max_bytes=40_000)
    assert [prefix.tokens.tolist() for prefix in store.snapshots.copy()] == PROMPTS[1:]
    assert store.nbytes <= store.max_bytes == 40_000


def test_an_empty_cache_can_be_saved(pair, tmp_path):
    PromptCache().save(tmp_path / "empty", pair.model)
    assert PromptCache.load(tmp_path / "empty", pair.model).nbytes == 0


def test_other_weights_another_adapter_and_another_type_are_refused_by_name(pair, saved, tmp_path):
    def refused(path, model, cause):
        with pytest.raises(ValueError, match=f"{path.name} was saved {cause}"):
            PromptCache.load(path, model)

    refused(saved, reloaded(pair, dtype="float16").model, "in the type float32, and this model runs in float16")
    changed = reloaded(pair).model
    changed.network.decoder.layers[1].experts.down_proj.weight[3, 5, 7] += 0.001
    refused(saved, changed, "with other weights")
    changed = reloaded(pair).model
    changed.network.vision().model["encoder"]["embed_vision"]["embedding_projection"].weight *= 2
    refused(saved, changed, "with other weights than those of this model's vision tower")

    adapted = reloaded(pair, adapter_path=write_adapter(tmp_path / "adapter", pair.folder)).model
    refused(saved, adapted, "with no adapter")
    PromptCache().save(path := tmp_path / "adapted", adapted)
    PromptCache.load(path, adapted)
    refused(path, pair.model, "with an adapter, and this model has none")
    adapted.network.decoder.layers[0].mlp.up_proj.scale *= 2
    refused(path, adapted, "with another adapter")


@settings(max_examples=25)
@given(st.floats(0, 1, exclude_max=True), st.sampled_from(["cut", "header", "byte"]))
def test_a_damaged_file_is_refused_by_name_or_gives_the_same_keys(pair, saved, place, damage):
    data, path = bytearray(saved.read_bytes()), saved.parent.parent / "damaged"
    index = int(place * (8 + int.from_bytes(data[:8], "little") if damage == "header" else len(data)))
    data[index] ^= 1
    path.write_bytes(data[:index] if damage == "cut" else data)
    try:
        store = PromptCache.load(path, pair.model)
    except ValueError as error:
        assert str(path) in str(error)
    else:
        assert damage == "header"
        assert cached_tokens(pair, PROMPTS[0], store)[0] == 40


def test_what_is_no_prompt_cache_is_named(pair, saved, tmp_path):
    with pytest.raises(ValueError, match="is not an mlx-dgemma prompt cache"):
        PromptCache.load(next(pair.folder.glob("*.safetensors")), pair.model)
    with pytest.raises(FileNotFoundError, match="There is no file"):
        PromptCache.load(tmp_path / "absent", pair.model)
    with pytest.raises(TypeError, match="and then the model"):
        PromptCache().save(pair.model, saved)
    newer = json.dumps({"format": "mlx-dgemma prompt cache", "format_version": 2})
    mx.save_safetensors(str(path := tmp_path / "newer.safetensors"), {}, {"mlx_dgemma": newer})
    with pytest.raises(ValueError, match="Upgrade mlx-dgemma"):
        PromptCache.load(path, pair.model)


def test_a_file_of_the_first_format_still_serves(pair):
    """Written once, by `save` after the prompt [2, 40, 41], and never to be written again."""
    model, tokenizer = mlx_dgemma.load(SAMPLES / "format-1", dtype="float32")
    store = PromptCache.load(SAMPLES / "prompt-cache-1.safetensors", model)
    assert cached_tokens(pair._replace(model=model, tokenizer=tokenizer), [2, 40, 41, 42], store)[0] == 3


@pytest.mark.parametrize("command", [["generate"], ["generate", "--prompts", "lines.txt"], ["chat"]])
def test_a_command_keeps_its_prompt_cache_in_a_file(pair, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    Path("lines.txt").write_text("a document\n")

    def run(path, *flags):
        arguments = [
            *command,
            "--model",
            pair.folder,
            "-m1",
            "--seed=0",
            "--decoding=causal",
            "--prompt-cache-file",
            path,
        ]
        return CliRunner().invoke(main, [*map(str, arguments), *flags], input="a document\n")

    path = tmp_path / "kept"
    assert run(path, "--dtype", "float32").exit_code == 0
    written = path.stat().st_ino
    assert run(path, "--dtype", "float32").exit_code == 0
    assert "was saved in the type float32" in run(path, "--dtype", "float16").stderr
    assert path.stat().st_ino == written  # a miss would have stored a snapshot, and written the file again
    assert "--prompt-cache-file cannot write in" in run(tmp_path / "absent" / "kept").stderr


def test_the_file_is_its_owners_alone_and_so_becomes_one_that_was_not(pair, tmp_path):
    with PromptCacheFile(path := tmp_path / "kept") as kept:
        first_step(pair, PROMPTS[0], prompt_cache=kept.read(pair.model))
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    path.chmod(0o644)
    with PromptCacheFile(path) as kept:
        assert kept.read(pair.model).nbytes
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


KILLED_WHILE_SAVING = """
import os, pathlib, signal, sys
from mlx_dgemma.system.files import locked, replacing
path = pathlib.Path(sys.argv[1])
with locked(path.with_name(".kept.lock"), ""), replacing(path, private=True) as partial:
    partial.write_text("a prompt")
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_what_a_killed_writer_left_is_cleared_and_stops_nobody(tmp_path):
    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING, tmp_path / "kept"], cwd=SAMPLES.parents[1])
    (part,) = tmp_path.glob(".*.kept")
    assert (killed.returncode, stat.S_IMODE(part.stat().st_mode)) == (-signal.SIGKILL, 0o600)
    PromptCacheFile(tmp_path / "kept").close()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "command", [["generate", "hi"], ["generate", "--prompts", "lines.txt"], ["chat"], ["serve", "--port", "0"]]
)
def test_a_second_writer_is_refused_before_the_model_is_looked_for(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    Path("lines.txt").write_text("a document\n")
    arguments = [*command, "--model", "absent", "--prompt-cache-file", "kept"]
    with PromptCacheFile(tmp_path / "kept"):
        assert "Another command is using" in CliRunner().invoke(main, arguments).stderr
    assert "no folder 'absent'" in CliRunner().invoke(main, arguments).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["lines.txt"]
