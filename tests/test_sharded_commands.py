"""`--shard`: rank 0 has the terminal or the port, and the other ranks follow it."""

import base64
import io
import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from click.testing import CliRunner
from PIL import Image

from mlx_dgemma.cli import main

from . import ranked, scribe
from .served import Server, until
from .test_sharding import approximately

SCRIBE = ["--model", scribe.FOLDER, "--seed", 1, "--max-denoising-steps", 2, "--max-tokens", 8]
ENDLESS = {"max_denoising_steps": 1024, "stability_threshold": 1024}
ENDLESS_FLAGS = ["--max-denoising-steps", 100_000, "--stability-threshold", 100_000]


def alone(*arguments, stdin=""):
    result = CliRunner().invoke(main, list(map(str, arguments)), input=stdin)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def say(process, text):
    process.stdin.write(text.encode())
    process.stdin.flush()


def ask_everything(server):
    """Each kind of request, all at once."""
    Image.new("RGB", (48, 48), "red").save(picture := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"
    seeing = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    hello = [{"role": "user", "content": "Hello"}]
    schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": ["ab", "cd"]}}}
    bodies = [
        ("chat/completions", {"messages": seeing, "max_tokens": 4, "n": 2}),
        ("chat/completions", {"messages": hello, "response_format": schema, "decoding": "causal"}),
        ("completions", {"prompt": "Hello", "max_tokens": 0, "echo": True, "logprobs": 1}),
        ("infill", {"messages": hello, "template": ["It is", {"choices": [" so", " not"]}]}),
    ]

    def ask(route, body):
        reply = server.http.post(f"/v1/{route}", json=body | {"seed": 3})
        assert reply.status_code == 200, reply.text
        return [
            each | {"denoising": None} for each in reply.json().get("choices") or reply.json()["slots"]
        ]  # its speeds

    with ThreadPoolExecutor(len(bodies)) as pool:
        replies = list(pool.map(lambda each: ask(*each), bodies))
    return replies, server.chat(seeing, max_tokens=1).usage.prompt_tokens_details.cached_tokens


def test_a_server_answers_as_one_machine_does_until_a_rank_dies(pair, server, tmp_path):
    command = ["serve", "--shard", "--model", pair.folder, "--port", 0]
    with ranked.ranks(tmp_path, command, command) as (leader, follower):
        sharded = Server(leader, leader.log, "unused")
        replies, cached = ask_everything(sharded)
        assert replies == approximately(ask_everything(server)[0]) and cached > 70

        generate = ["generate", "hi", "--model", pair.folder, "--seed", 1, "--max-denoising-steps", 2, "-m", 8]
        passes = sharded.health()["passes"]
        assert alone(*generate) == alone(*generate, "--no-server") and sharded.health()["passes"] > passes

        with sharded.chat("This client leaves.", stream=True, extra_body=ENDLESS):
            until(lambda: sharded.health()["running"] == 1)
        sharded.until_idle()

        stream = sharded.chat("This one waits.", stream=True, extra_body=ENDLESS)
        until(lambda: sharded.health()["running"] == 1)
        follower.kill()
        with pytest.raises(openai.APIError, match="lost another rank"):
            list(stream)
        assert leader.wait(30) == 1 and "Error: Rank 0 has lost another rank" in leader.log.read_text()
        assert "Serving" not in follower.log.read_text()


def test_a_chat_answers_as_one_machine_does_and_ctrl_c_ends_every_rank(tmp_path):
    lines, file = "count 50 to 80\n/reset\ncount 20 to 80\n", tmp_path / "cache"
    expected = alone("chat", *SCRIBE, stdin=lines)
    command = ["chat", "--shard", *SCRIBE, "--prompt-cache-file"]
    with ranked.ranks(tmp_path, [*command, file], [*command, "/no/such/folder/is/needed/here"]) as processes:
        say(processes[0], lines)
        until(lambda: processes[0].out.read_text().count("\n") == expected.count("\n"))
        for process in processes:
            process.send_signal(signal.SIGINT)
        assert ranked.statuses(processes) == [130, 0]
        assert [each.out.read_text() for each in processes] == [expected, ""]
    assert file.is_file() and (tmp_path / "cache.rank1").is_file()


@pytest.mark.parametrize("command", ["generate", "chat", "serve", "bench"])
def test_without_ranks_the_flag_says_how_to_start_them(command):
    result = CliRunner().invoke(main, [command, "--shard", "--model", str(scribe.FOLDER)])
    assert result.exit_code == 1 and "Start it with: mlx.launch" in result.stderr


@pytest.mark.slow
def test_generate_under_mlx_launch_does_not_wait_for_stdin():
    launch = [*ranked.launcher(), *ranked.PROGRAM]
    command = ["generate", *SCRIBE, "--prompt", "count 50 to 80"]

    def launched(stdin):
        arguments = list(map(str, [*launch, *command, "--shard"]))
        options = {"capture_output": True, "text": True, "cwd": ranked.ROOT, "timeout": ranked.PATIENCE}
        return subprocess.run(arguments, input=stdin, **options)

    assert launched("").stdout == alone(*command)
    assert "With --shard, stdin is not read" in launched("A document").stderr


@pytest.mark.slow
def test_a_file_of_prompts_need_only_be_on_rank_0_and_a_saved_cache_is_read_again(tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("count 50 to 80\ncount 20 to 80\n")
    command = ["generate", *SCRIBE, "--shard", "--prompt-cache-file", tmp_path / "cache"]
    with ranked.ranks(tmp_path, [*command, "--prompts", prompts], [*command, "--prompts", "absent"]) as processes:
        assert ranked.statuses(processes) == [0, 0]
        assert processes[0].out.read_text() == alone("generate", *SCRIBE, "--prompts", prompts)
    command += ["--prompt", "count 50 to 80"]
    with ranked.ranks(tmp_path, command, command) as processes:
        assert ranked.statuses(processes) == [0, 0] and "cache" in processes[0].log.read_text()
    (tmp_path / "cache.rank1").unlink()
    with ranked.ranks(tmp_path, command, command) as processes:
        assert ranked.statuses(processes)[0] == 1 and "On rank 1: There is no file" in processes[0].log.read_text()


def test_bench_records_the_ranks(tmp_path):
    command = ["bench", "--shard", *SCRIBE, "-p", "count 70 to 80", "--json", tmp_path / "result.json"]
    with ranked.ranks(tmp_path, command, command) as processes:
        assert ranked.statuses(processes) == [0, 0], processes[0].log.read_text()
    runs = json.loads((tmp_path / "result.json").read_text())["runs"]
    assert [run["setup"]["settings"]["ranks"] for run in runs] == ["2"] * 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "victim", "number", "expected", "message"),
    [
        (2, 0, signal.SIGINT, [130, 0], "Interrupted"),
        (4, 2, signal.SIGKILL, [1, 1, -9, 1], "lost another rank"),
        (2, 0, signal.SIGKILL, [-9, 1], "lost another rank"),
        (2, 1, signal.SIGSTOP, [1], "heard nothing from the others for 5 s"),
    ],
)
def test_a_signal_in_the_middle_of_a_reply_ends_every_rank(tmp_path, count, victim, number, expected, message):
    command = ["generate", "--shard", "--model", scribe.FOLDER, "-p", "count 5 to 80", *ENDLESS_FLAGS]
    with ranked.ranks(tmp_path, *[command] * count, MLX_DGEMMA_SHARD_TIMEOUT="5") as processes:
        until(lambda: "divided among" in processes[0].log.read_text())
        with pytest.raises(subprocess.TimeoutExpired):
            processes[0].wait(2)
        os.kill(processes[victim].pid, number)
        assert [each.wait(30) for each in processes[: len(expected)]] == expected
        logs = [each.log.read_text() for each, status in zip(processes, expected, strict=False) if status > 0]
        assert all(message in log and "Traceback" not in log for log in logs), logs


@pytest.mark.slow
def test_sigterm_stops_a_server_and_its_follower_cleanly(pair, tmp_path):
    command = ["serve", "--shard", "--model", pair.folder, "--port", 0, "--prompt-cache-file", tmp_path / "cache"]
    with ranked.ranks(tmp_path, command, command) as processes:
        Server(processes[0], processes[0].log, "unused").chat("Hello", max_tokens=1)
        processes[0].terminate()
        assert ranked.statuses(processes) == [0, 0] and (tmp_path / "cache.rank1").is_file()
