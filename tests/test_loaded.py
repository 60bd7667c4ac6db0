"""Commands that use a server's model through its socket. The server is a thread; test_keep_alive.py has processes."""

import json
import math
import os
import shutil
import socket
import stat
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import click
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import mlx_dgemma
from mlx_dgemma import SamplerConfig, Slot
from mlx_dgemma.cli import main
from mlx_dgemma.cli.shared.durations import Duration, format_duration
from mlx_dgemma.engine import wire
from mlx_dgemma.server.local import client, messages
from mlx_dgemma.server.local.client import RemoteEngine, ServerGoneError
from mlx_dgemma.server.local.finding import WantedModel, attach
from mlx_dgemma.server.local.records import running_servers
from mlx_dgemma.system import device
from mlx_dgemma.text.prompt import PromptTooLongError

from . import loopback_hub, scribe
from .checkpoints import rewrite_tensors
from .holding import holding
from .runners import Watching
from .served import until
from .test_adapters import QUERIES, edit_factors, write_adapter

TASK = scribe.count(60)
SHORT = ["-p", "hi", "--seed", 0, "-m", 4, "--max-denoising-steps", 1]
ENDLESS = {"raw": True, "max_tokens": -1, "drafts": True, "sampler": SamplerConfig(max_denoising_steps=1000)}


@pytest.fixture(autouse=True)
def state(tmp_path, monkeypatch):
    """Too long a path for a socket's address, on any system."""
    monkeypatch.setenv("XDG_STATE_HOME", str(state := tmp_path / ("long" * 30)))
    return state


@pytest.fixture
def held():
    with holding(scribe.FOLDER) as held:
        yield held


def run(*arguments, stdin=None, model=scribe.FOLDER, **environment):
    environment["MLX_DGEMMA_MODEL"] = str(model)
    return CliRunner().invoke(main, list(map(str, arguments)), input=stdin, env=environment)


def remote(held, folder=scribe.FOLDER):
    return closing(RemoteEngine(held.listed, folder))


def is_used(held, *flags, **settings):
    """Whether the server made the reply, and what the command said."""
    before = held.passes
    result = run("generate", *SHORT, *flags, **settings)
    assert result.exit_code == 0, result.stderr
    assert ("Using the server" in result.stderr) == (held.passes > before) != ("Loading" in result.stderr)
    return held.passes > before, result.stderr


def without_timings(response):
    return replace(response, prompt_tps=0, generation_tps=0, peak_memory=0)


class Gated(Watching):
    """No pass begins until the gate is open."""

    def __init__(self):
        super().__init__()
        self.gate = threading.Event()

    def run(self, network, works):
        assert self.gate.wait(60)
        return super().run(network, works)


# The same results


def test_every_kind_of_request_gives_what_it_gives_alone(pair):
    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}
    call = {"role": "assistant", "tool_calls": [{"id": "1", "name": "f", "arguments": {"n": 1.0, "<|turn>": None}}]}
    history = [{"role": "user", "content": " <|turn>é😀 "}, call, {"role": "tool", "content": {"a": [True]}}]
    short = {"seed": 3, "max_tokens": 12, "sampler": SamplerConfig(max_denoising_steps=2)}
    requests = [
        ("hi", {"drafts": True, "logprobs": 2, "enable_thinking": True, "images": [Image.new("RGB", (9, 6), "red")]}),
        (history, {"tools": [tool], "tool_choice": "required"}),
        ("hi", {"decoding": "causal", "sampler": None, "top_k": 9, "prediction": "ho", "logit_bias": {40: 2.0}}),
        ("hi", {"json_schema": {"enum": ["a", "b"]}}),
    ]

    def results(*loaded):
        streams = [mlx_dgemma.stream_generate(*loaded, prompt, **short | options) for prompt, options in requests]
        filled = mlx_dgemma.infill(*loaded, "hi", ["It is ", Slot(choices=["a", "b"])], seed=0)
        return [list(map(without_timings, each)) for each in streams], filled, mlx_dgemma.score(*loaded, "hi", "ho")

    with holding(pair.folder) as held, remote(held, pair.folder) as model:
        assert results(model, model.tokenizer) == results(pair.model, pair.tokenizer)
        assert held.passes > len(requests)


def test_generate_says_that_it_uses_the_server_unless_it_is_quiet(held):
    result = run("generate", "-p", TASK.prompt, "--seed", 1)
    assert result.stdout == TASK.answer + "\n" and held.passes
    assert f"Using the server at http://127.0.0.1:1 (process {os.getpid()})." in result.stderr
    assert run("generate", "-p", TASK.prompt, "--quiet").stderr == ""
    assert "whatever --keep-alive says" in is_used(held, "--keep-alive", "1m")[1]
    assert not is_used(held, "--no-server")[0]


def test_a_file_of_prompts_shares_passes_and_goes_on_without_the_server(tmp_path):
    tasks, prompts, output = [scribe.count(start) for start in range(70, 76)], tmp_path / "p.txt", tmp_path / "o.jsonl"
    command = ["generate", "--prompts", prompts, "-o", output, "--seed", 0, "--batch-size", 4]
    prompts.write_text("".join(f"{task.prompt}\n" for task in tasks[:5]))
    with holding(scribe.FOLDER, batch_size=3) as held:
        assert "runs 3 requests at a time" in run(*command).stderr
        assert 1 < max(map(len, held.engine.runner.turns)) <= 3
    prompts.write_text("".join(f"{task.prompt}\n" for task in tasks))
    assert "5 of 6 lines have their reply" in run(*command).stderr
    assert [json.loads(line)["text"] for line in output.read_text().splitlines()] == [task.answer for task in tasks]


def test_a_decision_is_the_same_and_a_calibration_fits_with_or_without_the_server(pair, tmp_path):
    rows, fitted = tmp_path / "rows.csv", tmp_path / "fitted.json"
    rows.write_text("text,gold\n" + "".join(f"{number},{'ab'[number % 2]}\n" for number in range(50)))
    calibrate = ["calibrate", rows, "--column", "text", "--label-column", "gold", "--choices", "a,b", "--reads", 1]
    with holding(pair.folder) as held:
        result = run(*calibrate, "-o", fitted, model=pair.folder)
        assert result.exit_code == 0 and (passes := held.passes), result.stderr
        decide = ["decide", "hi", "--calibration", fitted, "--json"]
        through, alone = (run(*decide, *flags, model=pair.folder).stdout for flags in ([], ["--no-server"]))
        assert json.loads(through) == json.loads(alone) and held.passes > passes


def test_commands_share_the_servers_prompt_cache_but_a_seeded_reply_is_computed_as_alone(held):
    chat = run("chat", stdin=f"{TASK.prompt}\n/stats\n/reset\n")
    assert chat.stdout == TASK.answer + "\n" and "Prompt cache: " in chat.stderr
    with remote(held) as model:
        assert model.new_prompt_cache().nbytes > 0
    assert "cached" in run("generate", "-p", TASK.prompt).stderr
    assert "cached" not in run("generate", "-p", TASK.prompt, "--seed", 1).stderr


def test_errors_keep_their_kind_and_their_words(held, monkeypatch):
    flags = ["generate", "-p", "hi", "--regex", "a", "--raw", "--canvas-length", 10**6]
    assert run(*flags).stderr.splitlines()[-1] == run(*flags, "--no-server").stderr.splitlines()[-1]
    with remote(held) as model:
        monkeypatch.setattr(held.engine.ledger, "require_fit", lambda *_: raise_(PromptTooLongError("Too long.")))
        with pytest.raises(PromptTooLongError, match=r"^Too long\.$"):
            mlx_dgemma.stream_generate(model, model.tokenizer, "hi")  # at the call
        monkeypatch.undo()
        monkeypatch.setattr(held.engine.runner, "run", lambda *_: raise_(MemoryError("No room.")))
        with pytest.raises(MemoryError, match=r"^No room\.$"):
            mlx_dgemma.generate(model, model.tokenizer, "hi")


def raise_(error):
    raise error


# The queue, and cancelling


def test_hanging_up_cancels_the_reply(pair):
    with holding(pair.folder) as held, remote(held, pair.folder) as model:
        responses = mlx_dgemma.stream_generate(model, model.tokenizer, "hi", **ENDLESS)
        assert next(responses).draft and held.engine.scheduler.running
        responses.close()
        until(lambda: not held.engine.scheduler.tasks)
        assert held.passes < 1000 and held.worker.jobs.held_bytes == 0


def test_a_command_waits_for_a_full_queue_and_can_be_interrupted_there():
    with holding(scribe.FOLDER, batch_size=1, max_queue=0) as held, remote(held) as model, ThreadPoolExecutor() as pool:
        held.engine.runner = runner = Gated()
        loaded, reports = (model, model.tokenizer, TASK.prompt), []
        first = pool.submit(mlx_dgemma.generate, *loaded)
        until(lambda: held.engine.scheduler.running)
        with pytest.raises(KeyboardInterrupt):
            mlx_dgemma.generate(*loaded, prompt_progress_callback=lambda *_: raise_(KeyboardInterrupt()))
        second = pool.submit(
            mlx_dgemma.generate, *loaded, prompt_progress_callback=lambda done, _: reports.append(done)
        )
        until(lambda: len(reports) > 1)
        assert set(reports) == {0} and sum(job.unfinished for job in held.worker.jobs._open) == 1
        runner.gate.set()
        assert first.result() == second.result() == TASK.answer


def test_a_server_that_stops_ends_the_reply_with_a_message(pair):
    with holding(pair.folder) as held:
        model = RemoteEngine(held.listed, pair.folder)
        responses = mlx_dgemma.stream_generate(model, model.tokenizer, "hi", **ENDLESS)
        next(responses)
    with closing(model):
        for work in (lambda: list(responses), lambda: mlx_dgemma.generate(model, model.tokenizer, "hi")):
            with pytest.raises(ServerGoneError, match="has stopped"):
                work()


def test_a_chat_whose_server_is_gone_says_how_to_go_on(held, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(RemoteEngine, "prepare", lambda *_: raise_(ServerGoneError("The server has stopped.")))
        stderr = run("chat", stdin=TASK.prompt).stderr
    assert "--continue" in stderr and "/retry" not in stderr
    assert run("chat", "--continue", "--decoding=causal", "--temp=0", stdin="/retry").stdout == TASK.answer + "\n"


def test_a_call_that_is_not_ours_is_refused_and_the_server_goes_on(held):
    def with_length(body):
        return messages.LENGTH.pack(len(body)) + body

    calls = [b"GET / HTTP/1.1\r\n\r\n", with_length(b"\x80\x04K\x01."), with_length(b'{"Popen": {}}')]
    for call in [*calls, messages.framed("run", "hi", True), messages.framed("stop")]:
        with held.listed.connect(60) as connection, connection.makefile("rb") as answer:
            connection.sendall(call)
            (size,) = messages.LENGTH.unpack(answer.read(messages.LENGTH.size))
            assert wire.decode(answer.read(size).decode())[0] == "error"
    with held.listed.connect() as connection:
        connection.sendall(messages.framed("status")[:-3])
    assert is_used(held)[0]


# Which server


def test_the_weights_and_the_adapter_go_by_their_content(pair, folder, tmp_path):
    adapter, name = write_adapter(tmp_path / "adapter", folder), f"{QUERIES}.lora_b"
    with holding(folder, adapter) as held:
        copy = shutil.copytree(adapter, tmp_path / "copy")
        assert is_used(held, "--adapter-path", copy, model=pair.folder)[0]
        assert not is_used(held, model=folder)[0]
        edit_factors(adapter, lambda factors: factors.update({name: factors[name] + 1}))
        assert not is_used(held, "--adapter-path", adapter, model=folder)[0]
        rewrite_tensors(folder, lambda tensors: tensors.update({key: 2 * each for key, each in tensors.items()}))
        assert not is_used(held, "--adapter-path", copy, model=folder)[0]


def test_files_that_change_during_the_load_are_offered_to_nobody(pair, folder):
    def change():
        rewrite_tensors(folder, lambda tensors: tensors.update({key: 2 * each for key, each in tensors.items()}))

    with holding(folder, before_loading=change) as held:
        assert not is_used(held, model=pair.folder)[0]


def test_the_type_must_be_the_one_that_the_command_would_use(held):
    default = held.listed.record.dtype
    other = "bfloat16" if default == "float32" else "float32"
    assert is_used(held, "--dtype", default)[0]
    used, said = is_used(held, "--dtype", other)
    assert not used and f"--dtype {default}" in said
    for dtype in (default, other):
        with holding(scribe.FOLDER, dtype=dtype) as second:
            assert second.listed.record.has_default_dtype == (dtype == default)


def test_what_cannot_apply_through_a_server_is_not_ignored(held, tmp_path):
    used, said = is_used(held, "--prompt-cache-file", tmp_path / "cache")
    assert not used and "--prompt-cache-file cannot apply" in said and (tmp_path / "cache").exists()
    for flags, variables, name in [
        ([], {"MLX_DGEMMA_MEMORY_GB": "3"}, "MLX_DGEMMA_MEMORY_GB"),
        (["--memory-gb", 3], {}, "--memory-gb"),
        (["--resident-experts", 0.5], {}, "--resident-experts"),
    ]:
        used, said = is_used(held, *flags, **variables)
        assert not used and f"not started with {name}" in said
    with holding(scribe.FOLDER, settings={"--memory-gb": "3.0"}) as limited:
        assert is_used(limited, "--memory-gb", 3, MLX_DGEMMA_MEMORY_GB="5")[0]
    for flags in (["--no-server"], ["--prompt-cache-file", tmp_path / "cache"]):
        result = run("generate", *SHORT, "--keep-alive", "1m", *flags)
        assert result.exit_code == 2 and flags[0] in result.stderr


def test_a_typed_flag_overrules_a_saved_one(held, tmp_path):
    (config := tmp_path / "mlx-dgemma/config.toml").parent.mkdir()
    config.write_text('keep-alive = "10m"')
    assert not is_used(held, "--no-server", XDG_CONFIG_HOME=str(tmp_path))[0]
    assert "cannot apply" in is_used(held, "--prompt-cache-file", tmp_path / "cache", XDG_CONFIG_HOME=str(tmp_path))[1]
    config.write_text("no-server = true")
    used = [is_used(held, *flags, XDG_CONFIG_HOME=str(tmp_path))[0] for flags in ([], ["--server"], ["--keep-alive=1"])]
    assert used == [False, True, True]


def test_a_hub_id_is_matched_without_the_hub(tmp_path, monkeypatch):
    asked = []
    for hub in loopback_hub.serve({"owner/scribe": scribe.FOLDER}, tmp_path, monkeypatch):
        with holding("owner/scribe") as held:
            monkeypatch.setattr(hub, "verify_request", lambda *_: asked.append(1))
            assert is_used(held, model="owner/scribe")[0] and not asked


def test_a_command_waits_for_a_server_that_is_loading():
    wanted, said, attaching = WantedModel(str(scribe.FOLDER), None, None, None, {}), [], []

    def start_command():
        attaching.append(pool.submit(attach, wanted, None, said.append))
        until(lambda: said)
        assert "loading" in run("ps").stdout

    with ThreadPoolExecutor() as pool, holding(scribe.FOLDER, before_loading=start_command) as held:
        model, _ = attaching[0].result()
        model.close()
        assert model.server == held.listed and len(said) == 1


def test_another_version_a_damaged_record_and_a_silent_server_do_no_harm(held, monkeypatch):
    path = held.listed.folder / "record.json"
    record = json.loads(path.read_text())
    path.write_text(json.dumps(record | {"release": "9.0"}))
    used, said = is_used(held)
    assert not used and "another version" in said and "another version" in run("ps").stdout
    for text in (json.dumps(record | {"format_version": 2}), "{"):
        path.write_text(text)
        assert not is_used(held)[0] and path.exists()
    path.write_text(json.dumps(record))
    monkeypatch.setattr(client, "GREETING_SECONDS", 0.05)
    (held.listed.folder / "socket").unlink()
    monkeypatch.chdir(held.listed.folder)
    with socket.create_server("socket", family=socket.AF_UNIX):
        assert "does not answer" in is_used(held)[1] and "not answering" in run("ps").stdout


def test_serve_is_never_stopped_for_room_and_its_memory_is_not_planned_on(held, monkeypatch):
    path, limits = held.listed.folder / "record.json", []
    record = json.loads(path.read_text()) | {"pid": os.getpid() + 1}  # or it would be taken for the command itself
    path.write_text(json.dumps(record))
    monkeypatch.setattr(os, "kill", lambda *_: pytest.fail("It signalled a process."))
    monkeypatch.setattr("mlx_dgemma.weights.loading.configure_memory", lambda limit, _: limits.append(limit))
    monkeypatch.setattr("mlx.core.get_active_memory", lambda: 15 * 10**9)
    monkeypatch.setattr(device, "machine_budget", lambda: 17 * 10**9)
    said = is_used(held, "--no-server")[1]
    assert "(serve) holds 15.0 GB" in said and "leaves 2.0 GB" in said and limits == [2 * 10**9]
    is_used(held, "--no-server", "--memory-gb", 1)
    assert limits[-1] == 10**9

    monkeypatch.setattr(device, "machine_budget", lambda: 15 * 10**9 + 1000)
    for changes in ({}, {"release": "9.0", "weight_bytes": 15 * 10**9}):
        path.write_text(json.dumps(record | changes))
        result = run("generate", *SHORT, "--no-server")
        assert result.exit_code == 1 and "not enough memory" in result.stderr
        assert result.stderr.endswith(f"mlx-dgemma stop {record['pid']}\n")


def test_a_stale_record_is_deleted_and_its_process_id_is_never_used(held, monkeypatch):
    stale = held.listed.folder.with_name("stale")
    stale.mkdir(0o700)
    record = json.loads((held.listed.folder / "record.json").read_text())
    (stale / "record.json").write_text(json.dumps(record | {"model": "gone"}))
    monkeypatch.setattr(os, "kill", lambda *_: pytest.fail("It signalled a process."))
    assert "gone is not loaded" in run("stop", "gone").stderr and not stale.exists()


@pytest.mark.parametrize("is_short", [True, False])
def test_only_its_owner_can_open_the_socket(is_short, monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as short:
        if is_short:
            monkeypatch.setenv("XDG_STATE_HOME", short)
        mask = os.umask(0)
        try:
            with holding(scribe.FOLDER) as held:
                folder = held.listed.folder
                modes = [stat.S_IMODE(each.stat().st_mode) for each in (folder.parent, folder, folder / "socket")]
                assert modes == [0o700, 0o700, 0o600] and is_used(held)[0]
                folder.chmod(0o777)
                assert running_servers() == []
        finally:
            os.umask(mask)
        assert not Path(folder).exists()


def test_a_load_reports_the_bytes_that_it_has_read():
    reports = []
    model, _ = mlx_dgemma.load(scribe.FOLDER, progress_callback=lambda *report: reports.append(report))
    done, totals = zip(*reports, strict=True)
    assert len(done) > 10 and list(done) == sorted(done) and set(totals) == {done[-1]} == {model.weights.held_bytes()}


# Lengths of time


@given(st.integers(0, 10**9), st.sampled_from([str, str.upper, " {} ".format]))
def test_a_duration_is_read_as_it_is_written(seconds, spell):
    assert Duration().convert(spell(format_duration(seconds)), None, None) == seconds


@given(st.text("0123456789.dhms -+e٣", max_size=12))
def test_any_text_is_a_duration_or_is_refused(text):
    try:
        assert Duration().convert(text, None, None) >= 0
    except click.BadParameter as error:
        assert "10m" in error.message


def test_durations_as_people_type_them():
    expected = {"10m": 600, "1.5h": 5400, "1h 30m": 5400, "90": 90, 0: 0, "-1": math.inf, "Forever": math.inf}
    assert {text: Duration().convert(text, None, None) for text in expected} == expected
    for text in ("", "m", "10x", "-5m", "nan", "10ms"):
        assert run("generate", *SHORT, "--keep-alive", text).exit_code == 2
