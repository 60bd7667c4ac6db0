"""The chat's settings, patterns, editor and clipboard, and what it keeps for later."""

import json
import stat
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from mlx_dgemma import SamplerConfig, api
from mlx_dgemma.cli.chat import chat as command
from mlx_dgemma.cli.chat.last import last_path
from mlx_dgemma.cli.chat.settings import ReplySettings
from mlx_dgemma.engine.options import read_options

from .pdfs import pdf_of
from .runners import Watching, give_runner
from .test_chat import HEADER, chat, contents, script  # noqa: F401

# ruff: noqa: F811 (the fixtures)


def program(name, body):
    Path("bin").mkdir(exist_ok=True)
    (path := Path("bin", name).absolute()).write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


@pytest.mark.parametrize("then", [["short"], ["/reset", "short"], ["short", "/undo", "short"]])
def test_a_message_that_failed_can_be_had_back_with_its_attachments(chat, script, monkeypatch, then):
    Path("a.txt").write_text("notes")
    Image.new("RGB", (30, 30)).save("a.png")
    denoise = script._denoise

    def fail_once(state):
        monkeypatch.setattr(script, "_denoise", denoise)
        Path("a.txt").unlink()
        raise RuntimeError("Unable to allocate")

    monkeypatch.setattr(script, "_denoise", fail_once)
    result = chat("/file a.txt", "/image a.png", "first", *then, "/resend", "/save c.json", "/resend")
    short, _, (image, text), reply = contents()
    assert (short, image["type"], text["text"], reply) == (
        "short",
        "image_url",
        "a.txt:\n```\nnotes\n```\n\nfirst",
        "Fine.",
    )
    assert "/resend sends it" in result.stderr and result.stderr.endswith("answers your last one again.\n")


def test_set_changes_the_next_replies_and_keeps_what_a_decoding_does_not_use(chat, monkeypatch):
    runner = give_runner(monkeypatch, Watching())
    lines = ["/set max_tokens=2", "/set decoding Causal", "/set parameter top-k 3", "one"]
    result = chat(*lines, "/set decoding default", "/set canvas-length 4", "two", flags=["--max-denoising-steps=1"])
    assert result.exit_code == 0 and "max-denoising-steps 1 (unused by this decoding)" in result.stderr
    assert (
        "decoding diffusion, top-k 3 (unused by this decoding), max-denoising-steps 1, canvas-length 4."
        in result.stderr
    )
    assert any(work.causal_step for work in runner.works)
    assert [len(step.state.canvas.tokens) for work in runner.works if not work.causal_step for step in work.steps][
        :1
    ] == [4]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("/set decoding", "a name and a value"),
        ("/set decodin auto", "Did you mean decoding?"),
        ("/set model other", "no setting model"),
        ("/set decoding slow", "'slow' is not one of"),
        ("/set top-p 0.9", "top_p is for causal tokens"),
        ("/set t-max nan", "t_max must be"),
        ("/copy", "no reply to copy"),
        ("/file *.none", "No file matches *.none"),
        ("/file *.bin", "None of the files that match"),
        ("/file *.half", "Together they are longer"),
        ("/load a.md", "is Markdown"),
    ],
)
def test_a_bad_command_is_explained_and_changes_nothing(chat, line, message):
    for name, content in {"a.bin": "\0", "a.half": "x" * 3000, "b.half": "x" * 3000, "a.md": "# A"}.items():
        Path(name).write_text(content)
    result = chat(line, "/set", "/stats")
    assert result.exit_code == 1 and message in result.stderr
    assert "Settings: decoding diffusion.\n" in result.stderr and "The conversation has 0 exchanges.\n" in result.stderr


_KEYS = st.sampled_from(
    ["decoding", "temp", "t-min", "t-max", "fast", "speculate", "top-p", "seed", "presence-penalty"]
)


@given(st.lists(st.tuples(_KEYS, st.sampled_from(["causal", "auto", "default", "0", "1", "0.5", "-1", "on"]))))
def test_after_any_settings_the_next_reply_can_be_asked_for(changes):
    names = ("decoding", "temperature", "speculate", "top_p", "seed", "presence_penalty")
    settings = ReplySettings(dict.fromkeys(names) | {"sampler": SamplerConfig()}, command)
    for key, word in changes:
        before = settings.in_effect
        try:
            settings.set(key, word)
        except ValueError:
            assert settings.in_effect == before
        read_options(settings.in_effect)


def test_patterns_attach_each_readable_file_once_and_name_those_that_they_skip(chat, script):
    Path("src/deep").mkdir(parents=True)
    files = {"src/a.py": b"one", "src/deep/a.py": b"two", "src/empty.py": b"", "src/.env.py": b"key", "[x].md": b"3"}
    for name, content in (files | {"b.pdf": pdf_of("four")}).items():
        Path(name).write_bytes(content)
    result = chat("/file src/**/*.py src/a.* *.pdf", "/file [x].md", "go", "/save c.json")
    assert result.exit_code == 0 and "Skipped: src/empty.py is empty" in result.stderr
    quoted = [("src/a.py", "one"), ("src/deep/a.py", "two"), ("b.pdf", "four"), ("[x].md", "3")]
    assert contents()[0] == "".join(f"{name}:\n```\n{text}\n```\n\n" for name, text in quoted) + "go"


@pytest.mark.parametrize(
    ("body", "sent", "note"),
    [
        ('printf "/reset\\n\\n" >> "$1"', ["Start\n/reset", "Fine."], ""),
        ("true", [], "nothing was sent"),
        ('echo more >> "$1"; exit 1', [], "Editing failed"),
    ],
)
def test_edit_sends_what_the_editor_saves(chat, script, monkeypatch, body, sent, note):
    monkeypatch.setenv("VISUAL", str(program("editor", body)))
    assert note in chat("/edit Start", "/save c.json").stderr
    assert contents() == sent


def test_copy_gives_the_last_reply_to_the_systems_program(chat, script, monkeypatch):
    monkeypatch.setenv("PATH", str(program("pbcopy", "cat > copied").parent), prepend=":")
    monkeypatch.delenv("SSH_CONNECTION", raising=False)
    script.will_say("<|channel>thought\nHm.\n<channel|>\t**漢**\x1b")
    assert "Copied" in chat("one", "/copy").stderr
    assert Path("copied").read_text(encoding="utf-8") == "\t**漢**"
    program("pbcopy", "exit 1")
    assert "nothing was copied" in chat("one", "/copy").stderr


def test_continue_goes_on_with_the_last_conversation_that_had_messages(chat, script):
    assert "no conversation to continue" in chat(flags=["--continue"], model="absent").stderr
    chat("one", flags=["--system", "Be brief.", "--think"])
    chat("/help")
    chat("secret", flags=["--no-history"])
    chat("two", "/save", flags=["--continue"])
    chat("three", flags=["-c", "--no-think"])
    (sent, _), (saved,) = script.requests[-1], Path().glob("chat-*.json")
    assert [each["content"] for each in sent] == ["Be brief.", "one", "Fine.", "two", "Fine.", "three"]
    assert [each["enable_thinking"] for _, each in script.requests[-2:]] == [True, False]
    assert len(contents(saved)) == 5 and stat.S_IMODE(last_path().stat().st_mode) == 0o600


def test_a_conversation_that_cannot_be_kept_goes_on_with_one_notice(chat, script):
    Path("state").touch()
    result = chat("one", "two")
    assert (result.exit_code, result.stdout, result.stderr.count("not kept")) == (0, "Fine.\n" * 2, 1)


def test_save_as_markdown(chat, script):
    Image.new("RGB", (30, 30)).save("a.png")
    script.will_say("<|channel>thought\nHm.\n\nSo.\n<channel|>**Fine.**")
    assert chat("/system Be brief.", "/image a.png", "one", "/save c.md", "/save").exit_code == 0
    before, after = Path("c.md").read_text().split("![image](data:image/png;base64,")
    assert before == "## System\n\nBe brief.\n\n## User\n\n"
    assert after.endswith(")\n\none\n\n## Assistant\n\n> Hm.\n>\n> So.\n\n**Fine.**\n")
    assert stat.S_IMODE(Path("c.md").stat().st_mode) == 0o600
    assert "already exists" in chat("two", "/save c.md").stderr


def test_json_that_was_saved_under_a_markdown_name_stays_json(chat, script):
    Path("old.md").write_text(json.dumps(HEADER | {"messages": []}))
    assert chat("/load old.md", "one", "/save").exit_code == 0
    assert contents("old.md") == ["one", "Fine."]


@pytest.mark.parametrize("before", [[], ["/image a.png"]])
def test_a_block_of_code_keeps_its_first_lines_indentation(chat, script, pair, monkeypatch, before):
    Image.new("RGB", (30, 30)).save("a.png")
    monkeypatch.setenv("VISUAL", str(program("editor", r'printf "    if x:\n        y()\n" > "$1"')))
    prompts, make_request = [], api.make_reply_request
    monkeypatch.setattr(api, "make_reply_request", lambda *given: prompts.append(make_request(*given)) or prompts[-1])
    assert chat(*before, "/edit", "/save c.json", "/load c.json", " /help").exit_code == 0
    prompt = pair.tokenizer.decode(prompts[-1].prompt.tokens)
    assert "    if x:\n        y()<turn|>" in prompt and "<|turn>user\n/help<turn|>" in prompt
    assert "keep_indent" not in Path("c.json").read_text()
