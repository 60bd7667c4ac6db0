"""The chat's commands, turns and saved files, through a pipe."""

import json
import os
import shlex
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import mlx_dgemma
from mlx_dgemma.cli import main
from mlx_dgemma.cli.chat import keyboard, storage
from mlx_dgemma.cli.chat.commands import COMMANDS, is_command
from mlx_dgemma.cli.chat.conversation import Attachment, ChatState
from mlx_dgemma.cli.chat.paths import read_paths
from mlx_dgemma.text.terminal import printable

from .runners import script_replies
from .scripted import Script

HEADER = {"format": "mlx-dgemma-chat", "version": 1}


@pytest.fixture
def chat(pair, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))

    def run(*lines, flags=(), model=pair.folder):
        typed = b"".join(line if isinstance(line, bytes) else line.encode() + b"\n" for line in lines)
        return CliRunner().invoke(
            main, ["chat", "--model", str(model), "--dtype", "float32", *flags], typed, catch_exceptions=False
        )

    return run


@pytest.fixture
def script(tmp_path, monkeypatch):
    script = Script(tmp_path / "script.json")
    script.install(monkeypatch.setattr)
    script.will_say("Fine.")
    return script


def contents(name="c.json"):
    return [message["content"] for message in json.loads(Path(name).read_text())["messages"]]


def write_conversation(*turns, name="in.json"):
    messages = [{"role": "assistant" if i % 2 else "user", "content": turn} for i, turn in enumerate(turns)]
    Path(name).write_text(json.dumps(HEADER | {"messages": messages}))


def test_a_pipe_gets_plain_replies_on_stdout_and_all_else_on_stderr(chat, script, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    script.will_say("<|channel>thought\nHm\x07.\n<channel|>**Bold**\x1b[31m 漢字")
    result = chat("one", "", "/stats", "two", "/quit", "three", flags=["--think"])
    assert (result.exit_code, result.stdout) == (0, "**Bold**[31m 漢字\n" * 2)
    assert result.stderr.count("Hm.\n") == 2 and "of 4,096 tokens" in result.stderr


def test_saving_a_loaded_export_of_the_page_keeps_all_that_the_terminal_does_not_read(chat, script):
    exported = json.loads((Path(__file__).parent / "samples/page-1.json").read_text(encoding="utf-8"))
    exported |= {"thinking": True, "note": "cut \ud83d"}
    Path("c.json").write_text(json.dumps(exported))
    assert chat("/load c.json", "more", "/save", "/save copy.json", "/trim", "/save half.json").exit_code == 0
    for name in ("c.json", "copy.json"):
        saved = json.loads(Path(name).read_text(encoding="utf-8"))
        assert saved == exported | {"messages": [*exported["messages"], *saved["messages"][-2:]]}
        assert contents(name)[-2:] == ["more", "Fine."]
    assert "Which colour" not in Path("half.json").read_text(encoding="utf-8")


def test_a_reply_that_reaches_the_step_cap_says_so(chat, pair, monkeypatch):
    script_replies(monkeypatch, pair, "Fine.<turn|>")
    assert "step cap" in chat("one", flags=["--max-denoising-steps", "1"]).stderr
    assert "step cap" not in chat("one").stderr


def test_a_causal_reply_and_its_limit(chat, pair, monkeypatch):
    script_replies(monkeypatch, pair, "Fine.<turn|>")
    result = chat("one", "/stats", flags=["--decoding", "causal", "--top-k", "3", "--max-tokens", "3"])
    assert result.stdout == "Fine\n" and "cut off at 3 tokens" in result.stderr and "causal passes" in result.stderr


def test_a_script_saved_on_windows(chat, script):
    assert chat(b"\xef\xbb\xbf/SYSTEM Be brief.\r\n\r\none\r\n/save c.json").exit_code == 0
    assert contents() == ["Be brief.", "one", "Fine."]
    result = chat("one\n".encode("utf-16"))
    assert result.exit_code == 1 and "Line 1 of stdin is not UTF-8" in result.stderr


def test_replies_are_the_librarys_and_a_retry_differs_with_a_seed(chat, pair):
    flags = ["--seed", "3", "--max-tokens", "16", "--system", "Be brief.", "--t-max", "1.5"]
    result = chat("hi", "/retry", "/retry", "/save c.json", flags=flags)
    asked = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hi"}]
    sampler = mlx_dgemma.SamplerConfig(t_max=1.5)
    replies = [
        mlx_dgemma.generate(pair.model, pair.tokenizer, asked, seed=seed, max_tokens=16, sampler=sampler)
        for seed in (3, 4, 5)
    ]
    assert len(set(replies)) > 1
    assert result.stdout == "".join(printable(reply) + "\n" for reply in replies)
    assert len(contents()) == 3


def test_a_follow_up_and_a_retry_use_the_prompt_cache(chat, script, pair):
    result = chat("a" * 60, "b", "/stats", "/retry", "/stats", "/reset", "/stats")
    first, second = (
        len(pair.tokenizer.apply_chat_template(messages, add_generation_prompt=True))
        for messages, _ in script.requests[:2]
    )
    assert f"Prompt: {second} tokens ({first} cached)" in result.stderr
    assert f"Prompt: {second} tokens ({second} cached)" in result.stderr
    assert result.stderr.endswith("The conversation has 0 exchanges.\nPrompt cache: 0.0 MB\n")


def test_system_think_and_reset(chat, script):
    chat("/system Be brief.", "/think", "one", "/reset", "two", "/system OFF", "/think off", "three")
    assert [([each["content"] for each in sent], options["enable_thinking"]) for sent, options in script.requests] == [
        (["Be brief.", "one"], True),
        (["Be brief.", "two"], True),
        (["two", "Fine.", "three"], False),
    ]


@pytest.mark.parametrize("change", ["two", "/reset", "/trim", "/load in.json", "/system Hm.", "/file in.json"])
def test_undo(chat, script, change):
    write_conversation("other", "reply")
    assert chat("one", change, "/undo", "last", "/save c.json").exit_code == 0
    assert contents() == ["one", "Fine.", "last", "Fine."]


def test_undo_brings_back_the_reply_before_a_retry(chat, script):
    write_conversation("one", "Old.")
    chat("/load in.json", "/retry", "/save new.json", "/undo", "/save c.json")
    assert (contents("new.json"), contents()) == (["one", "Fine."], ["one", "Old."])


@pytest.mark.parametrize("text", ["/usr/bin is full", "/* a comment */", " /reset", "<turn|>", "<bos>"])
def test_text_that_is_no_command(chat, script, text):
    assert chat(text, "/save c.json").exit_code == 0
    assert contents() == [text, "Fine."]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("/rest", "Did you mean /reset?"),
        ("/reset my password", "takes nothing after it"),
        ("/think hard", "on or off"),
        ("/file", "needs a path"),
        ("/file missing.txt", "no file at missing.txt"),
        ("/file fine.txt missing.txt", "no file at missing.txt"),
        ("/file .", "is a folder"),
        ("/file empty.txt", "is empty"),
        ("/file binary", "not UTF-8"),
        ("/file long.txt", "longer than the model's context of 4,096"),
        ("/image fine.txt", "fine.txt: it is not an image"),
        ("/image ~nobody-at-all/a.png", "no file at"),
        ("/load missing.json", "no file at"),
        ("/load fine.txt", "not valid JSON"),
        ("/load script.json", "not a conversation that /save wrote"),
        ("/save nowhere/c.json", "no folder"),
        ("/save .", "not an ordinary file"),
        ("/save fine.txt", "already exists"),
    ],
)
def test_a_bad_command_is_explained_and_changes_nothing(chat, script, line, message):
    files = {"fine.txt": b"fine", "empty.txt": b"\n", "binary": b"\xff\0", "long.txt": b"x" * 5000}
    for name, content in files.items():
        Path(name).write_bytes(content)
    result = chat("one", line, "two", "/save c.json")
    assert result.exit_code == 1 and message in result.stderr
    assert contents() == ["one", "Fine.", "two", "Fine."]
    assert all(Path(name).read_bytes() == content for name, content in files.items())


@pytest.mark.parametrize(("line", "message"), [("/retry", "no message"), ("/undo", "nothing"), ("/trim", "no earlier")])
def test_commands_that_need_a_conversation(chat, line, message):
    result = chat(line)
    assert result.exit_code == 1 and message in result.stderr


def test_bad_flags_are_refused_before_the_model_is_loaded(chat):
    assert "max_tokens must be" in chat(flags=["--max-tokens", "0"], model="missing").stderr


def test_a_template_without_thinking_refuses_it_at_once(chat, script, folder):
    (folder / "chat_template.jinja").write_text("{% for each in messages %}{{ each.content }}{% endfor %}")
    result = chat("/think", "one", model=folder)
    assert "does not support" in result.stderr and result.stdout == "Fine.\n"


def test_help_and_the_manual_list_every_command(chat):
    manual, listing = (Path(__file__).parents[1] / "docs/chat.md").read_text(), chat("/help").stderr
    assert all(name in listing and f"| `{name}" in manual for name in COMMANDS)


def test_the_flags_help_needs_no_engine():
    code = (
        "import sys; from mlx_dgemma.cli import main; main(['chat', '--help'], standalone_mode=False); "
        "sys.exit(bool({'mlx', 'transformers', 'rich', 'prompt_toolkit'} & sys.modules.keys()))"
    )
    assert b"--no-history" in subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout


# Attachments


@pytest.mark.parametrize("typed", ["my notes.md", "my\\ notes.md ", "'my notes.md'", "~/my notes.md"])
def test_a_file_goes_with_the_next_message_only(chat, script, typed, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("my notes.md").write_bytes(b"\xef\xbb\xbf  a\r\n```\r\nb\r\n")
    chat(f"/file {typed}", "one", "two", "/save c.json")
    assert contents()[::2] == ["my notes.md:\n````\n  a\n```\nb\n````\n\none", "two"]


def test_a_saved_conversation_keeps_its_images_and_works_from_python(chat, pair):
    Image.effect_mandelbrot((60, 40), (-2, -1, 1, 1), 20).save("a.png")
    Image.new("RGB", (30, 50), "red").save("b.jpg")
    flags = ["--seed", "1", "--max-tokens", "16"]
    chat("/image a.png b.jpg", "what are these", "/save c.json", flags=flags)
    expected = mlx_dgemma.generate(
        pair.model, pair.tokenizer, "what are these", images=["a.png", "b.jpg"], seed=1, max_tokens=16
    )
    assert contents()[1] == expected
    Path("a.png").unlink()
    Path("b.jpg").unlink()

    messages = [*json.loads(Path("c.json").read_text())["messages"], {"role": "user", "content": "and now"}]
    from_python = mlx_dgemma.generate(pair.model, pair.tokenizer, messages, seed=1, max_tokens=16)
    assert chat("/load c.json", "and now", flags=flags).stdout == printable(from_python) + "\n"


# Turns that go wrong


def test_outgrowing_the_context_keeps_the_conversation_and_trim_makes_room(chat, script):
    write_conversation("a" * 3900, "Fine.", "short", "Fine.")
    result = chat("/load in.json", "b" * 300, "/save c.json", "/trim", "/retry", "/save c.json", "/save half.json")
    assert "context holds 4,096" in result.stderr and "is kept" in result.stderr and "/trim" in result.stderr
    assert contents() == ["a" * 3900, "Fine.", "short", "Fine.", "b" * 300]
    assert contents("half.json") == ["short", "Fine.", "b" * 300, "Fine."]


def test_outgrowing_the_memory_keeps_the_conversation(chat, script, pair, monkeypatch):
    from mlx_dgemma.model.memory import cache_bytes, workspace_bytes

    text, dtype = pair.model.config.text, pair.model.network.dtype
    budget = pair.model.weights.text_bytes
    budget += workspace_bytes(text, dtype, 16) + cache_bytes(text, dtype, 200)
    monkeypatch.setenv("MLX_DGEMMA_MEMORY_GB", str(budget / 1e9))
    result = chat("one", "b" * 400, "shorter", "/save c.json", flags=["--resident-experts", "1"])
    assert "memory at hand" in result.stderr and "/trim" in result.stderr and "set aside" in result.stderr
    assert contents() == ["one", "Fine.", "shorter", "Fine."]


def test_a_reply_that_is_cut_off_names_its_limit(chat, script, folder):
    script.will_say("x" * 300)
    assert "cut off at 20 tokens" in chat("one", flags=["--max-tokens", "20"]).stderr
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["max_position_embeddings"] = 64
    (folder / "config.json").write_text(json.dumps(config))
    assert "fills the context" in chat("one", "/save c.json", model=folder).stderr
    assert contents()[1].startswith("xxx")


@pytest.mark.parametrize(("canvas", "kept"), [(0, "Old."), (1, "x" * 16)])
def test_an_error_keeps_what_was_finished(chat, script, canvas, kept):
    write_conversation("one", "Old.")
    script.will_say("x" * 40, fail=canvas)
    result = chat("/load in.json", "/retry", "/save c.json")
    assert result.exit_code == 1 and "Unable to allocate" in result.stderr and "is kept" in result.stderr
    assert contents() == ["one", kept]


def test_a_reply_without_text_is_reported_and_not_kept(chat, script):
    script.will_say("")
    assert "The reply is empty" in chat("one", "/save c.json").stderr
    assert contents() == ["one"]


def test_a_call_is_shown_and_kept_as_text(chat, script):
    script.will_say("<|tool_call>call:f{a:1}<tool_call|>")
    assert "call:f{a:1}" in chat("one", "/save c.json").stdout
    assert contents() == ["one", "call:f{a:1}"]


def test_ctrl_c_takes_effect_after_the_step_that_it_falls_in(chat, script):
    script.will_say("x" * 100, interrupt=1)
    result = chat("one", "two")
    assert (result.exit_code, result.stdout, script.steps, len(script.requests)) == (130, "x" * 16 + "\n", 3, 1)


def test_ctrl_c_takes_effect_between_prefill_chunks(chat, script, pair, monkeypatch):
    forward, chunks = type(pair.model.network).forward, []

    def interrupted(*arguments):
        chunks.append(signal.raise_signal(signal.SIGINT))
        return forward(*arguments)

    monkeypatch.setattr(type(pair.model.network), "forward", interrupted)
    assert (chat("x" * 3000).exit_code, len(chunks), script.steps) == (130, 1, 0)


# Saved files


def test_save_replaces_its_own_file_and_no_other(chat, script):
    assert chat("one", "/save c.json", "two", "/save", "three", "/save ./c.json").exit_code == 0
    assert chat("/load c.json", "four", "/save").exit_code == 0
    for lines in (["new"], ["/load c.json", "/reset", "new"]):
        assert "already exists" in chat(*lines, "/save c.json").stderr
    assert contents()[::2] == ["one", "two", "three", "four"]
    assert stat.S_IMODE(Path("c.json").stat().st_mode) == 0o600


def test_save_without_a_name_and_load_with_its_settings(chat, script):
    chat("one", "/save", flags=["--system", "Be brief.", "--think"])
    (path,) = Path().glob("chat-*.json")
    chat(f"/load {path}", "two")
    messages, options = script.requests[-1]
    assert [each["content"] for each in messages] == ["Be brief.", "one", "Fine.", "two"] and options["enable_thinking"]


def test_save_spares_a_file_that_another_chat_has_changed(tmp_path):
    storage.save(mine := ChatState(), path := tmp_path / "c.json")
    storage.save(storage.load(path).with_message("theirs"), path)
    with pytest.raises(FileExistsError, match="changed by something else"):
        storage.save(mine, path)
    assert contents(path) == ["theirs"]


def test_a_failed_save_leaves_the_old_file_whole(tmp_path, monkeypatch):
    storage.save(conversation := ChatState().with_message("old"), path := tmp_path / "c.json")

    def full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        storage.save(conversation.with_message("new"), path)
    assert contents(path) == ["old"] and list(tmp_path.iterdir()) == [path]


def image_message(url):
    return {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]}


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({"version": 2}, "version 2, from a newer mlx-dgemma"),
        ({"version": "1"}, "version cannot be '1'"),
        ({"messages": {}}, "messages must be a list"),
        ({"messages": [{"role": "assistant", "content": ""}]}, "messages[0].role must be 'user'"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "not valid Unicode"),
        ({"messages": [{"role": "user", "content": "", "tool_calls": []}]}, "'tool_calls'"),
        (image_message("a.png"), "data URL"),
        (image_message("data:image/png;base64,AAAA"), "because of an image in it"),
    ],
)
def test_a_bad_saved_file_is_refused_and_the_conversation_kept(chat, script, saved, message):
    Path("in.json").write_text(json.dumps(HEADER | saved))
    assert message in chat("one", "/load in.json", "/save c.json").stderr
    assert contents() == ["one", "Fine."]


@settings(max_examples=25)
@given(st.text(), st.booleans(), st.lists(st.tuples(st.text(), st.booleans(), st.text(), st.text()), max_size=4))
def test_any_conversation_survives_saving(tmp_path_factory, system, thinking, exchanges):
    conversation = ChatState(system=system, thinking=thinking)
    for question, has_image, reply, thought in exchanges:
        images = (Attachment("a.png", image_url="data:image/png;base64,AAAA"),) if has_image else ()
        conversation = ChatState(**vars(conversation) | {"attachments": images}).with_message(question)
        conversation = conversation.with_reply(reply, thought) if reply else conversation
    storage.save(conversation, path := tmp_path_factory.mktemp("saved") / "c.json")
    assert storage.load(path) == conversation
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert storage.load(path) == conversation


_WORDS = st.sampled_from(["role", "content", "type", "text", "image_url", "url", "user", "system", "data:"])
_JSON = st.recursive(
    st.none() | st.integers() | _WORDS, lambda inner: st.lists(inner) | st.dictionaries(_WORDS, inner), max_leaves=8
)


@given(st.lists(st.fixed_dictionaries({"role": st.sampled_from(["user", "system"]), "content": _JSON}) | _JSON))
def test_any_messages_load_or_are_refused_by_name(tmp_path_factory, messages):
    (path := tmp_path_factory.getbasetemp() / "any.json").write_text(json.dumps(HEADER | {"messages": messages}))
    try:
        assert len(storage.load(path).messages) == len(messages)
    except ValueError as error:
        assert "any.json: messages" in str(error)


# What is typed


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0/~"), min_size=1))
def test_any_quoted_name_is_one_path(name):
    assert read_paths(shlex.quote(name)) == [Path(name)]


@given(st.text())
def test_a_leading_space_makes_any_line_a_message(text):
    assert not is_command(f" /help {text}") and is_command(f"/help {text}")


def test_history_that_cannot_be_kept_is_reported_and_still_works(tmp_path):
    (tmp_path / "file").touch()
    history = keyboard._open_history(tmp_path / "file" / "history", (notes := []).append)
    history.append_string("hello")
    assert history.get_strings() == ["hello"] and "will not be kept" in notes[0]


def test_a_pasted_document_stays_out_of_the_history_file(tmp_path):
    history = keyboard._open_history(tmp_path / "history", pytest.fail)
    for text in ("short", "x" * (keyboard.MAX_STORED_CHARACTERS + 1)):
        history.append_string(text)
    assert list(history.load_history_strings()) == ["short"]
