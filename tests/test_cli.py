"""`generate` and `convert` on the command line, and what importing the package does."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from PIL import Image

import mlx_dgemma
from mlx_dgemma import SamplerConfig, api
from mlx_dgemma.cli import main

from .pdfs import pdf_of
from .runners import script_replies

ROOT = Path(__file__).parents[1]


@pytest.fixture
def run(pair):
    def run(*arguments, stdin=None):
        return CliRunner().invoke(
            main, list(map(str, arguments)), input=stdin, env={"MLX_DGEMMA_MODEL": str(pair.folder)}
        )

    return run


@pytest.fixture
def requests(pair, monkeypatch):
    """The (prompt as text, options) of each request."""
    seen, make_request = [], api.make_reply_request

    def watched(config, tokenizer, prompt, options, drafts):
        request = make_request(config, tokenizer, prompt, options, drafts)
        flat = SimpleNamespace(**vars(options.prompt), **vars(options.sampling), **vars(options.output))
        seen.append((tokenizer.decode(request.prompt.tokens), flat))
        return request

    monkeypatch.setattr(api, "make_reply_request", watched)
    script_replies(monkeypatch, pair, "<|channel>thought\nhm\x07\n<channel|>Hello\x1b[2J, 世界<turn|>")
    return seen


def test_the_reply_goes_to_stdout_and_all_else_to_stderr(run, requests):
    result = run("generate", "--prompt", "hi", "--think")
    assert (result.exit_code, result.stdout) == (0, "Hello[2J, 世界\n")
    assert "hm\nPrompt: " in result.stderr
    for figure in ("tokens per second", "2.0 steps per canvas", "Peak memory"):
        assert figure in result.stderr
    assert "<|think|>" in requests[0][0]


def test_the_flags_for_causal_tokens_reach_the_request(run, requests):
    given = {"decoding": "causal", "temperature": 0.5, "top_p": 0.9, "top_k": 7, "min_p": 0.1, "prediction": "Hello"}
    given |= {"repetition_penalty": 1.1, "presence_penalty": 0.2, "frequency_penalty": 0.3}
    flags = [word for name, value in given.items() for word in (f"--{name.replace('_', '-')}", value)]
    result = run("generate", "-p", "hi", "--logprobs", 1, "--logit-bias", "7=-1.5", *flags)
    assert (result.exit_code, result.stdout) == (0, "Hello[2J, 世界\n")
    assert given.items() <= vars(requests[0][1]).items() and requests[0][1].logit_bias == {7: -1.5}
    assert "causal passes" in result.stderr and "'\\x1b' " in result.stderr


def test_every_flag_reaches_the_request(run, requests):
    sampler = SamplerConfig(
        max_denoising_steps=2,
        entropy_bound=0.3,
        t_max=0.7,
        t_min=0.2,
        confidence_threshold=0.5,
        stability_threshold=0,
        canvas_length=6,
        fast=True,
    )
    flags = [
        f"--{name.replace('_', '-')}={value}".removesuffix("=True")
        for name, value in dataclasses.asdict(sampler).items()
    ]
    run(
        "generate",
        "-p",
        "<bos>x",
        "--raw",
        "--seed=4",
        "--max-tokens=9",
        "--stop=a",
        "--stop=b",
        "--no-retry-empty",
        *flags,
    )
    ((prompt, options),) = requests
    assert (prompt, options.sampler, options.seed, options.max_tokens) == ("<bos>x", sampler, 4, 9)
    assert (options.stop, options.retry_empty) == (("a", "b"), False)


@pytest.mark.parametrize(
    ("flags", "stdin", "message"),
    [
        ([], b"one\ntwo\n", "one\ntwo"),
        (["-p", "-"], b"\xef\xbb\xbfone\r\ntwo\r\n\r\n", "one\ntwo"),
        (["-p", "Why?"], b"one\n", "one\n\nWhy?"),
        (["-p", "Why?"], b"", "Why?"),
        (["Why?"], b"one\n", "one\n\nWhy?"),
        (["-p", "Why?"], b"    if x:\n        y()\n \n", "    if x:\n        y()\n \n\nWhy?"),
        ([], b"\tif x:\n\t\ty()\n", "\tif x:\n\t\ty()"),
    ],
)
def test_stdin_is_the_prompt_or_the_document_that_it_asks_about(run, requests, flags, stdin, message):
    assert run("generate", *flags, stdin=stdin).exit_code == 0
    assert requests[0][0] == f"<bos><|turn>user\n{message}<turn|>\n<|turn>model\n"


def test_files_and_pdfs_come_before_stdin_and_the_question(run, requests, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.md").write_bytes(b"\xef\xbb\xbf  a\r\n```\r\n")
    Path("b.pdf").write_bytes(pdf_of("One", "Two"))
    flags = ["--file", "a.md", "-f", tmp_path / "b.pdf", "--prediction-file", "a.md", "--decoding", "causal"]
    assert run("generate", "Why?", *flags, stdin="c\n").exit_code == 0
    ((prompt, options),) = requests
    assert "user\na.md:\n````\n  a\n```\n````\n\nb.pdf:\n```\nOne\n\nTwo\n```\n\nc\n\nWhy?<turn|>" in prompt
    assert options.prediction == "  a\n```\n"


def test_json_is_one_object_and_quiet_leaves_stderr_empty(run, requests):
    result = run("generate", "hi", "--json", "--quiet", "--think", "--logprobs", 0)
    reply = json.loads(result.stdout)
    assert (reply["text"], reply["reasoning"], reply["finish_reason"]) == ("Hello\x1b[2J, 世界", "hm\x07", "stop")
    assert len(reply["logprobs"]) == reply["generation_tokens"] and "\x1b" not in result.stdout
    assert result.stderr == run("generate", "hi", "-q", "--think").stderr == ""


@pytest.mark.parametrize(
    ("reply", "flags", "error"),
    [
        ("x" * 30, ["-m", 5], None),
        ("x" * 30, ["-m", 5, "--regex", "x{30}"], "cut off at 5 tokens"),
        ("x" * 30, ["-m", 5, "--regex", "x{30}", "--json", "-q"], "cut off at 5 tokens"),
        ("x" * 64, ["-m", 100], "filled the context"),
        ("x" * 64, ["-m", -1], "filled the context"),
        ("<turn|>", [], "is empty"),
        ("x<turn|>", ["--stop", "x"], None),
    ],
)
def test_the_exit_status_says_whether_the_reply_is_whole(run, pair, folder, monkeypatch, reply, flags, error):
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["max_position_embeddings"] = 48
    (folder / "config.json").write_text(json.dumps(config))
    script_replies(monkeypatch, pair, reply)
    result = run("generate", "hi", "--model", folder, *flags)
    assert result.exit_code == (1 if error else 0) and (error or "Generation") in result.stderr


def test_a_system_prompt_with_images(run, requests, tmp_path):
    Image.new("RGB", (30, 30)).save(path := tmp_path / "a.png")
    assert run("generate", "-p", "What?", "--system", "Be brief.", "--image", path, "--image", path).exit_code == 0
    assert requests[0][0].startswith("<bos><|turn>system\nBe brief.<turn|>\n<|turn>user\n<|image>")
    assert requests[0][0].count("<image|>") == 2


@pytest.mark.parametrize(
    ("arguments", "stdin", "words"),
    [
        (["generate"], b"", "no prompt"),
        (["generate"], "hi".encode("utf-16"), "UTF-8"),
        (["generate"], "café".encode("latin-1"), "UTF-8"),
        (["generate", "-p", "hi", "--max-denoising-steps", "0"], b"", "max_denoising_steps"),
        (["generate", "-p", "hi", "--t-max", "nan"], b"", "t_max"),
        (["generate", "-p", "hi", "--max-tokens", "0", "--model", "absent"], b"", "max_tokens"),
        (["generate", "-p", "hi", "--top-p", "0.9"], b"", "top_p is for causal tokens"),
        (["generate", "-p", "hi", "--model", "absent"], b"", "no folder 'absent'"),
        (["generate", "-p", "hi", "--image", "absent.png", "--model", "absent"], b"", "absent.png"),
        (["generate", "-p", "hi", "--raw", "--system", "x"], b"", "--raw"),
        (["generate", "why", "not"], b"", "in quotes"),
        (["generate", "hi", "-p", "ho"], b"", "--prompt does not apply"),
        (["generate", "hi", "--file", "absent.md"], b"", "absent.md"),
        (["generate", "hi", "--column", "text"], b"", "--column does not apply"),
        (["generate", "hi", "--logit-bias", "the=1"], b"", "106=-100"),
        (["convert", "--hf-path", "absent", "--q-bits", "4"], b"", "-q"),
    ],
)
def test_bad_input_gets_a_message_and_no_traceback(run, arguments, stdin, words):
    result = run(*arguments, stdin=stdin)
    assert isinstance(result.exception, SystemExit) and result.exit_code in (1, 2)
    assert words in result.stderr
    assert result.stdout == ""


def test_convert_ends_with_the_command_that_chats(run, pair, tmp_path):
    result = run("convert", "--hf-path", pair.folder, "--mlx-path", tmp_path / "my model", "-q", "--q-bits", 8)
    assert "100%" in result.stderr
    assert result.stderr.endswith(f"mlx-dgemma chat --model '{tmp_path / 'my model'}'\n")
    assert run("generate", "--model", tmp_path / "my model", "hi", "-m4", "--seed=0", "--dtype=Float16").exit_code == 0


def test_the_convert_script_is_the_convert_command():
    output = subprocess.run([sys.executable, ROOT / "convert.py", "--help"], capture_output=True, text=True, check=True)
    assert "--q-group-size" in output.stdout


def test_help_imports_no_engine(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))  # with torch at hand
    code = "import sys; from mlx_dgemma.cli import main; main(['--help'], standalone_mode=False); print(*sys.modules)"
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "generate" in output
    assert not {"mlx", "mlx_lm", "torch", "transformers"} & set(output.splitlines()[-1].split())


def test_the_public_names():
    functions = {"load", "generate", "complete", "stream_generate", "infill", "canvas_logits", "convert"}
    functions |= {"batch_generate", "score", "decide", "batch_decide"}
    types = {"SamplerConfig", "PromptCache", "GenerationResponse", "Draft", "ToolCall", "Infill", "Slot"}
    types |= {"BatchResponse", "Score", "TokenLogprob", "Decision", "Answer"}
    assert set(dir(mlx_dgemma)) == functions | types | {"__version__"}
    assert all(getattr(mlx_dgemma, name).__name__ == name for name in functions | types)
