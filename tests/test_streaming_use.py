"""Experts from disk as users meet them: limits on memory, files that fail, and the commands."""

import gc
import json
import logging
import os
import shutil
import threading
import weakref

import mlx.core as mx
import numpy as np
import pytest
from click.testing import CliRunner

from mlx_dgemma import PromptCache, batch_generate, complete, load, stream_generate
from mlx_dgemma.cli import main
from mlx_dgemma.engine.ledger import MAX_PASS_ROWS, PassNeeds
from mlx_dgemma.model.memory import PREFILL_TOKENS, long_pass_bytes
from mlx_dgemma.model.streaming.reads import Reader
from mlx_dgemma.system.tuned import read_tuning, write_tuning

from .loopback_hub import serve
from .runners import Watching
from .served import serving
from .test_batching import PROMPTS, gist
from .test_streaming import EXPERTS, TOKENS, logits_of, streamed


@pytest.fixture
def source(build_pair):
    return build_pair(num_experts=EXPERTS)


@pytest.fixture
def own_files(source, tmp_path):
    return shutil.copytree(source.folder, tmp_path / "model")


def limit_for(source, slots, tokens=4096):
    """In GB: what so many slots take beside a context."""
    sizes = source.model.weights.sizes
    return (sizes.streamed_bytes(slots) + sizes._request_bytes(tokens) + 8) / 1e9


def slots_of(model):
    return [layer.allowed for layer in model.weights.store.layers]


def layers_on_disk(model):
    return sum(layer.experts.reads_from_disk for layer in model.network.decoder.layers)


def test_a_model_that_fits_is_resident_and_one_that_does_not_streams_and_says_so(source, caplog):
    sizes = source.model.weights.sizes
    needed = sizes.text_bytes + sizes.short_request_bytes
    with caplog.at_level(logging.WARNING):
        whole, _ = load(source.folder, memory_gb=(needed + 8) / 1e9)
        assert not layers_on_disk(whole) and whole.weights.resident_share == 1 and not caplog.messages
        model, _ = load(source.folder, memory_gb=(needed - 8) / 1e9)
    (notice,) = caplog.messages
    assert f"{model.weights.resident_share:.0%} of the experts stay" in notice and "slower" in notice
    assert 0.5 <= model.weights.resident_share < 1
    np.testing.assert_allclose(logits_of(model, 0, 16), logits_of(whole, 0, 16), atol=2e-5)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"resident_experts": 0}, "above 0"),
        ({"resident_experts": 50}, "For half, give 0.5"),
        ({"resident_experts": "all"}, "must be a number"),
        ({"memory_gb": float("nan")}, "memory_gb must be a finite number"),
        ({"memory_gb": True}, "must be a number"),
        ({"resident_experts": 0.5, "shard": True}, "does not work with shard: each rank"),
    ],
)
def test_bad_settings_are_refused_before_the_model_is_looked_for(options, error):
    with pytest.raises((ValueError, TypeError), match=error):
        load("no/such-model", **options)


@pytest.fixture
def hub(source, tmp_path, monkeypatch):
    yield from serve({"owner/model": source.folder}, tmp_path, monkeypatch)


def test_the_floor_is_checked_before_the_download_and_its_advice_works(source, hub):
    with pytest.raises(ValueError, match="With 1 of a layer's 16 experts.*convert -q --hf-path owner/model") as refusal:
        load("owner/model", memory_gb=0.0001)
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]
    advised = float(str(refusal.value).split("--memory-gb ")[1].split(". ")[0])
    assert complete(*load("owner/model", memory_gb=advised), "hi", max_tokens=4, seed=0).generation_tokens


class Noting(Watching):
    """Keeps what the weights hold in each pass."""

    def __init__(self, model):
        super().__init__()
        self.model, self.held, self.slots = model, [], []
        model.runner = self

    def run(self, network, works):
        outcomes = super().run(network, works)
        layers = self.model.weights.store.layers
        self.slots.append(sum(layer.table.size for layer in layers))
        self.held.append(self.model.weights.held_bytes())
        assert all(layer.table.size <= layer.allowed for layer in layers)
        return outcomes


@pytest.mark.parametrize("prompt", [TOKENS[:900], PROMPTS[2]], ids=["long", "image"])
def test_slots_give_way_to_a_context_or_the_tower_and_return(source, prompt):
    limit = limit_for(source, 14, tokens=400)
    model, tokenizer = load(source.folder, memory_gb=limit, resident_experts=14 / EXPERTS)
    runner, options = Noting(model), {"max_tokens": 4, "seed": 0}
    complete(model, tokenizer, "hi", **options)
    assert runner.slots[-1] == 3 * 14
    assert gist(complete(model, tokenizer, prompt, **options)) == gist(complete(*source[2:], prompt, **options))
    assert runner.slots[-1] < 3 * 14
    assert runner.held[-1] + model.weights.sizes._request_bytes(len(runner.works[-1].prompt.tokens)) <= limit * 1e9
    assert slots_of(model) == [14] * 3 and not model.network.holds_vision
    complete(model, tokenizer, "hi", **options)
    assert runner.slots[-1] == 3 * 14


def test_snapshots_and_slots_share_what_is_free(source):
    model, tokenizer = load(source.folder, memory_gb=limit_for(source, 5, 32), resident_experts=5 / EXPERTS)
    cache, free = PromptCache(), model.ledger.for_caches(PassNeeds(16)) - model.ledger.cache_bytes(50)
    runner = Noting(model)
    for start in range(0, 600, 50):
        complete(model, tokenizer, TOKENS[start : start + 50], max_tokens=1, prompt_cache=cache, decoding="causal")
    assert free / 4 < cache.nbytes < free * 0.6 and 3 < runner.slots[-1] < runner.slots[0]
    assert complete(model, tokenizer, TOKENS[550:610], max_tokens=1, prompt_cache=cache).cached_tokens == 49


def test_a_prefills_chunks_are_as_large_as_memory_allows(source, monkeypatch):
    monkeypatch.setattr("mlx_dgemma.engine.ledger.MAX_PASS_ROWS", 1536)
    prompt, options = TOKENS[:1600], {"max_tokens": 2, "seed": 0, "decoding": "causal"}
    expected = gist(complete(*source[2:], prompt, **options))
    for rows in (PREFILL_TOKENS, 1280, MAX_PASS_ROWS):
        limit = limit_for(source, 8) + long_pass_bytes(source.model.config.text, mx.float32, 16, rows) / 1e9
        model, tokenizer = streamed(source.folder, 8, memory_gb=limit)
        model.runner = Watching()
        assert gist(complete(model, tokenizer, prompt, **options)) == expected
        assert len(model.runner.works[0].tokens) == min(rows, 1536)
        assert model.ledger.pass_rows == PREFILL_TOKENS


def shards_of(folder):
    return sorted(folder.glob("*.safetensors"))


def cut(path):
    os.truncate(path, 100)


def overwritten(path):
    content = path.read_bytes()
    path.write_bytes(content[:-8] + bytes(8))


def replaced_with_its_time(path):
    before, other = path.stat(), path.with_suffix(".new")
    other.write_bytes(bytes(before.st_size))
    os.utime(other, ns=(before.st_atime_ns, before.st_mtime_ns))
    other.replace(path)


@pytest.mark.parametrize(
    ("damage", "error"),
    [(cut, "cut off"), (overwritten, "changed"), (replaced_with_its_time, "changed"), (os.remove, "connect its disk")],
)
def test_a_damaged_file_fails_the_requests_under_way(own_files, damage, error):
    model, tokenizer = streamed(own_files, 1)
    replies = [stream_generate(model, tokenizer, "hi", decoding="causal", seed=seed, max_tokens=40) for seed in (0, 1)]
    for reply in replies:
        next(reply)
    for path in shards_of(own_files):
        damage(path)
    for reply in replies:
        with pytest.raises(OSError, match=rf"model.*\.safetensors.*{error}"):
            list(reply)
    with pytest.raises(OSError, match=error):
        batch_generate(model, tokenizer, ["a", "b"])
    assert not model.scheduler.tasks


@pytest.mark.parametrize("damage", [overwritten, replaced_with_its_time])
def test_a_tower_is_not_read_from_a_file_that_has_changed(own_files, damage):
    model, tokenizer = load(own_files)
    for path in shards_of(own_files):
        damage(path)
    with pytest.raises(OSError, match="was changed after the model was loaded.*the vision tower"):
        complete(model, tokenizer, PROMPTS[2], max_tokens=1)


def test_a_file_that_comes_back_works_again(source, own_files, tmp_path):
    model, _ = streamed(own_files, 4)
    logits_of(model, 100)
    for path in shards_of(own_files):
        path.rename(tmp_path / path.name)
    with pytest.raises(OSError, match="No such file"):
        logits_of(model)
    for path in shards_of(tmp_path):
        path.rename(own_files / path.name)
    np.testing.assert_allclose(logits_of(model), logits_of(source.model), atol=2e-5)


def test_a_file_that_changes_before_a_lazy_load_is_refused(own_files):
    model, _ = streamed(own_files, 4, lazy=True)
    for path in shards_of(own_files):
        overwritten(path)
    with pytest.raises(OSError, match="changed"):
        logits_of(model)


@pytest.mark.parametrize("after", [0, 1, 5, 9])
def test_ctrl_c_during_reads_leaves_no_wrong_expert(source, monkeypatch, after):
    model, _ = streamed(source.folder, 4)
    logits_of(model, 100)
    reader, start, calls, late = model.weights.store.reader, Reader.start, iter(range(100)), threading.Event()
    read = reader.read

    def stalled(*arguments):
        late.wait(0.05)  # until the next request is under way, unless that waits for it
        return read(*arguments)

    def interrupted(*arguments):
        if next(calls) == after:
            reader.read = stalled
            start(*arguments)  # its reads are left without an owner
            raise KeyboardInterrupt
        return start(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Reader, "start", interrupted)
        logits_of(model, 200)
    reader.read = lambda *arguments: (read(*arguments), late.set(), late.wait(), threading.Event().wait(0.002))[0]
    for first in (0, 200):
        np.testing.assert_allclose(logits_of(model, first), logits_of(source.model, first), atol=2e-5)


def test_a_request_that_is_cancelled_during_a_read_leaves_and_spoils_no_other(source):
    model, tokenizer = streamed(source.folder, 2)
    leaving = stream_generate(model, tokenizer, "bye", decoding="causal", seed=0, max_tokens=50)
    next(leaving)
    reader, (task,) = model.weights.store.reader, model.scheduler.tasks
    read = reader.read
    reader.read = lambda *arguments: (model.cancel([task]), read(*arguments))[1]
    options = {"seed": 0, "max_tokens": 16}
    assert gist(complete(model, tokenizer, "hi", **options)) == gist(complete(*source[2:], "hi", **options))
    assert task.cancelled and not model.scheduler.tasks


def test_dropping_the_model_frees_its_slots_and_ends_its_threads(source):
    model, _ = streamed(source.folder, 4)
    logits_of(model)
    store, threads = weakref.ref(model.weights.store), list(model.weights.store.reader._threads._threads)
    gc.disable()
    try:
        del model
        assert store() is None
    finally:
        gc.enable()
    for thread in threads:
        thread.join(30)
    assert threads and not any(thread.is_alive() for thread in threads)


def test_the_stored_speed_of_the_disk_sets_the_latencies(source, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    text, reading = source.model.config.text, []
    for speed in (0.001, 0.002):
        write_tuning(text, read_tuning(text)._replace(dtype="float32", disk_gbps=speed))
        reading.append(streamed(source.folder, 2)[0].latencies.of(1) - source.model.latencies.with_host(1))
    assert reading[0] == pytest.approx(2 * reading[1]) and reading[1] > 1


def run(*arguments, code=0):
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == code, result.output
    return result


def test_the_commands_take_the_flags(source, tmp_path, caplog):
    generate = ["generate", "--model", source.folder, "-p", "hi", "--seed", 0, "-m", 8]
    run(*generate, "--resident-experts", 0.5, "--quiet")
    assert not caplog.messages
    whole, half = run(*generate), run(*generate, "--resident-experts", 0.5)
    assert whole.stdout == half.stdout and "read from disk" not in whole.stderr
    assert "Experts read from disk: " in half.stderr
    assert "use --memory-gb" in run(*generate, "--memory-gb", 0.0001, code=1).output
    for flag, value in (("--memory-gb", "nan"), ("--memory-gb", 0), ("--resident-experts", 1.5)):
        assert flag in run(*generate, flag, value, code=2).output
    assert "use --memory-gb" in run("demo", "--memory-gb", 0.0001, code=1).output
    (data := tmp_path / "rows.jsonl").write_text('{"prompt": "a", "completion": "b"}\n')
    finetune = ["finetune", "--model", source.folder, "--data", data, "--output", tmp_path / "out"]
    assert "training needs all in memory" in run(*finetune, "--resident-experts", 0.5, code=2).output
    assert "cannot read experts from disk" in run(*finetune, "--memory-gb", 0.001, code=1).output


def test_bench_reports_hits_bytes_and_waiting(source, tmp_path):
    bench = ["bench", "--model", source.folder, "-p", "Hi", "-m", 4, "--decoding", "causal"]
    shown = run(*bench, "--resident-experts", 0.5, "--json", tmp_path / "out.json").stdout
    reads = json.loads((tmp_path / "out.json").read_text())["runs"][0]["reads"]
    assert 0 < reads["hit_rate"] < 1 and reads["mb_per_token"] > 0 and 0 < reads["waiting_share"] < 1
    assert "Experts from disk" in shown and "resident experts" in shown
    assert "Experts from disk" not in run(*bench).stdout


@pytest.mark.slow
def test_the_server_reports_its_share_and_outlives_its_disk(own_files, tmp_path):
    with serving(own_files, tmp_path / "log", "--resident-experts", 0.25) as server:
        assert server.health()["resident_experts"] == 0.25
        body = {"model": "any", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 4, "seed": 0}
        assert server.http.post("/v1/chat/completions", json=body).status_code == 200
        own_files.rename(tmp_path / "away")
        failed = server.http.post("/v1/chat/completions", json=body)
        assert failed.status_code >= 500 and "connect its disk" in failed.text
        (tmp_path / "away").rename(own_files)
        assert server.http.post("/v1/chat/completions", json=body).status_code == 200
