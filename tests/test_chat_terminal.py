"""`mlx-dgemma chat` as a process in a pseudo-terminal."""

import json
import re
import signal
import stat
import termios

import pytest

from .checkpoints import SHARED, needs_shared
from .scripted import Script
from .terminal import COMMAND, Terminal

CTRL_C, CTRL_D, UP, LEFT = "\x03", "\x04", "\x1b[A", "\x1b[D"
COLOUR = re.compile(r"\x1b\[(?:\d+;)*(?:[349][0-8]|10[0-7])[;m]")
CODE = "Use **this**:\n\n```python\ndef double(x):\n    return 2 * x\n```\n"


def start(pair, folder, *flags, **settings):
    script = Script(folder / "script.json")
    command = ["-m", "tests.scripted", script.path, "chat", "--model", pair.folder, "--canvas-length", 32, *flags]
    terminal = Terminal(command, folder / "state", **settings)
    terminal.script, terminal.history = script, folder / "state/mlx-dgemma/history-v1"
    return terminal


def pasted(text):
    return f"\x1b[200~{text}\x1b[201~"


def saved_turns(chat, folder):
    chat.say(f"/save {folder}/turns.json")
    return [message["content"] for message in json.loads((folder / "turns.json").read_text())["messages"]]


@pytest.fixture(scope="module")
def running(pair, tmp_path_factory):
    """One process serves most tests, as it would serve a user's day."""
    folder = tmp_path_factory.mktemp("chat")
    history = folder / "state/mlx-dgemma/history-v1"
    history.parent.mkdir(parents=True)
    history.write_text("\n# an earlier chat\n+from yesterday\n")
    history.chmod(0o644)
    editor = """sh -c 'printf "Your line: "; head -n 1 > "$0"'"""
    with start(pair, folder, COLUMNS="200", VISUAL=editor, SSH_CONNECTION="yes") as terminal:
        yield terminal


@pytest.fixture
def chat(running):
    running.say("/reset")
    running.forget()
    running.script.will_say("Fine.")
    yield running
    running.script.release()


def test_finished_text_becomes_markdown_and_leaves_no_draft_behind(chat):
    chat.script.will_say(CODE)
    chat.say("code, please")
    shown = "\n".join(chat.lines).rstrip()
    assert shown == "> code, please\n\nUse this:\n\npython\ndef double(x):\n    return 2 * x\n\n>"
    assert chat.screen.buffer[2][4].bold
    assert chat.screen.buffer[5][0].fg != "default"


def test_a_line_editor_gets_the_terminal_and_gives_it_back(chat):
    chat.enter("/edit")
    chat.wait_for("Your line:")
    chat.press("typed there\r")
    chat.wait_for_prompt()
    assert chat.text == "> /edit Your line: typed there > typed there Fine. >"


def test_over_ssh_copy_asks_the_terminal(chat):
    chat.say("hi")
    chat.say("/copy")
    assert "\x1b]52;c;RmluZS4=\x07" in chat.output


def test_the_canvas_is_drawn_in_place_with_unsettled_tokens_dimmed(chat):
    chat.script.will_say("A" * 16 + "B" * 16, hold=0)
    chat.enter("go")
    chat.wait(lambda: chat.output.count("16 of 32 settled") >= 3 and chat.text.endswith("Ctrl-C stops"))
    assert chat.text.count("A" * 16 + "B" * 16) == 1
    assert f"\x1b[2K{'A' * 16}\x1b[2m{'B' * 16}\x1b[0m" in chat.output
    chat.script.release()
    chat.wait_for_prompt()
    assert chat.text == f"> go {'A' * 16}{'B' * 16} >"


def test_thinking_is_set_apart(chat):
    chat.say("/think on")
    chat.script.will_say("<|channel>thought\nLet me see, this takes more than one canvas.\n<channel|>Four.")
    chat.say("two and two")
    chat.say("/think off")
    row = chat.lines.index("Thinking")
    assert chat.lines[row + 1 : row + 4] == ["Let me see, this takes more than one canvas.", "", "Four."]
    assert chat.screen.buffer[row + 1][0].italics and not chat.screen.buffer[row + 3][0].italics


def test_ctrl_c_stops_the_reply_and_keeps_the_conversation(chat, tmp_path):
    chat.say("first")
    chat.script.will_say("A" * 32 + "B" * 32, hold=1)
    chat.enter("second")
    chat.wait_for("BBB")
    chat.press(CTRL_C)
    chat.wait_for_prompt()
    assert chat.text == f"> first Fine. > second {'A' * 32} Stopped. >"
    assert saved_turns(chat, tmp_path) == ["first", "Fine.", "second", "A" * 32]


def test_ctrl_c_at_the_prompt_drops_the_line_only(chat, tmp_path):
    chat.say("first")
    chat.press("never mind")
    chat.wait_for("never mind")
    chat.press(CTRL_C)
    chat.wait_for("never mind >")
    assert saved_turns(chat, tmp_path) == ["first", "Fine."]


def test_save_and_load(chat, tmp_path):
    chat.say("remember me")
    chat.say(f"/save {tmp_path}/kept.json")
    chat.say("/reset")
    chat.forget()
    chat.say(f"/load {tmp_path}/kept.json")
    assert "> remember me Fine. Loaded" in chat.text
    chat.say("next")
    assert saved_turns(chat, tmp_path) == ["remember me", "Fine.", "next", "Fine."]


def test_editing_recall_and_new_lines(chat, tmp_path):
    chat.say(f"helo{LEFT}l")
    chat.press(UP)
    chat.wait_for("Fine. > hello")
    chat.say("\nagain\x1b\rand again")
    assert saved_turns(chat, tmp_path)[::2] == ["hello", "hello\nagain\nand again"]


def test_a_pasted_block_is_one_message_also_during_a_reply(chat, tmp_path):
    chat.script.will_say("Wait.", hold=0)
    chat.enter(pasted("one\r\n\r\n/reset\rtwo"))
    chat.wait_for("settled")
    assert chat.output.rfind("\x1b[?2004h") > chat.output.rfind("\x1b[?2004l")  # the terminal would mark a paste
    chat.press(pasted("three\rfour") + "\r")
    drawn = chat.output.count("settled")
    chat.wait(lambda: chat.output.count("settled") > drawn + 1)
    assert "three" not in chat.output
    chat.script.release()
    chat.wait_for_prompt(2)
    assert saved_turns(chat, tmp_path)[::2] == ["one\n\n/reset\ntwo", "three\nfour"]


def test_tab_completes_commands_and_paths(chat, tmp_path):
    (tmp_path / "minutes.txt").write_text("text")
    chat.press("/fi\t")
    chat.wait_for("/file")
    chat.press(f" {tmp_path}/min\t")
    chat.wait(lambda: "minutes.txt" in chat.text.replace(" ", ""))
    chat.say("")
    assert "Attached to your next message: minutes.txt" in chat.text


def test_history_comes_from_earlier_chats_and_is_private(chat):
    chat.press("\x12yesterd")
    chat.wait_for("from yesterday")
    chat.say("\r, and today")
    assert re.search(r"^\+from.*, and today", chat.history.read_text(), re.MULTILINE)
    assert stat.S_IMODE(chat.history.stat().st_mode) == 0o600
    chat.history.unlink()
    chat.say("a secret")
    assert stat.S_IMODE(chat.history.stat().st_mode) == 0o600


def test_a_long_prompt_shows_progress(chat, tmp_path):
    (tmp_path / "long.txt").write_text("word " * 500)
    chat.say(f"/file {tmp_path}/long.txt")
    chat.say("sum it up")
    progress = re.findall(r"Reading [█░]+ ([\d,]+) of ([\d,]+) tokens", chat.output)
    assert len(set(progress)) >= 3 and progress[0][0] == "0" and progress[-1][0] == progress[-1][1]
    assert "Reading" not in chat.text


@pytest.mark.parametrize("form", ["```\n{}\n```", "{}"], ids=["code", "paragraph"])
def test_a_reply_taller_than_the_window_is_shown_once(chat, form):
    lines = [f"row {number}" for number in range(60)]
    chat.script.will_say(form.format("\n".join(lines)))
    chat.say("many")
    assert [line for line in chat.lines if line] == ["> many", *lines, ">"]


def test_wide_characters_wrap_and_survive_the_edge_of_a_canvas(chat):
    chat.script.will_say("漢字🙂" * 20)
    chat.say("你好")
    assert [line for line in chat.lines if line] == ["> 你好", "漢字🙂" * 13 + "漢", "字🙂" + "漢字🙂" * 6, ">"]
    assert "\ufffd" not in "".join(chat.lines)


def test_a_resize_during_a_reply(chat):
    words = [f"w{number:03}" for number in range(24)]
    chat.script.will_say(" ".join(words), hold=2)
    chat.enter("go")
    chat.wait_for("w017")
    chat.resize(50, 24)
    try:
        chat.wait(lambda: any(line.startswith("w010") for line in chat.lines))
        chat.script.release()
        chat.wait_for_prompt()
        rows = [" ".join(words[start : start + 10]) for start in (0, 10, 20)]
        assert [line for line in chat.lines if line] == ["> go", *rows, ">"]
    finally:
        chat.resize(80, 24)


def test_control_characters_never_reach_the_terminal(chat, tmp_path):
    controls = "\x1b]0;title\x07 \x9b31m \u202e \x08"
    chat.script.will_say(f"<|channel>thought\n{controls}<channel|>{controls} &#x202e; `{controls}` [red]end")
    chat.say("go")
    messages = [{"role": role, "content": controls} for role in ("system", "user", "assistant")]
    (tmp_path / "odd.json").write_text(json.dumps({"format": "mlx-dgemma-chat", "version": 1, "messages": messages}))
    chat.say(f"/load {tmp_path}/odd.json")
    chat.say("/system")
    chat.say("/system off")
    assert "[red]end" in chat.text and "System prompt: ]0;title" in chat.text
    assert not re.search("\x1b]|[\x07\x9b\u202e]", chat.output)


def test_an_error_in_a_turn_leaves_a_working_prompt(chat, tmp_path):
    chat.script.will_say("Never.", fail=0)
    chat.say("question")
    assert "Unable to allocate" in chat.text and "Traceback" not in chat.text
    chat.script.will_say("Answer.")
    chat.say("/retry")
    assert saved_turns(chat, tmp_path) == ["question", "Answer."]


def test_no_color_no_history_and_being_ended_during_a_reply(pair, tmp_path):
    with start(pair, tmp_path, NO_COLOR="1", MLX_DGEMMA_HISTORY="0") as chat:
        chat.script.will_say(CODE + "\n`more` " * 9, hold=3)
        chat.enter("code")
        chat.wait(lambda: "return 2 * x" in chat.text and "step 3" in chat.text)
        chat.process.kill(signal.SIGTERM)
        assert chat.wait_for_exit() == 128 + signal.SIGTERM
        assert not COLOUR.search(chat.output)
        assert not chat.screen.cursor.hidden and "settled" not in chat.text
        assert termios.tcgetattr(chat.process.child_fd)[3] & termios.ECHO
        assert not chat.history.parent.exists()


def test_the_unscripted_command_with_its_replies_in_a_file_and_ctrl_d(pair, tmp_path):
    command = [*COMMAND, "chat", "--model", pair.folder, "--dtype", "float32", "--max-tokens", 20, "--seed", 0]
    with Terminal(command, tmp_path, stdout=tmp_path / "replies") as chat:
        chat.say("hello")
        turns = saved_turns(chat, tmp_path)
        chat.press(CTRL_D)
        assert chat.wait_for_exit() == 0
        assert termios.tcgetattr(chat.process.child_fd)[3] & termios.ECHO
    visible = re.sub("[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", turns[1])
    assert visible and (tmp_path / "replies").read_text() == visible + "\n"
    assert stat.S_IMODE((tmp_path / "mlx-dgemma").stat().st_mode) == 0o700


@needs_shared
def test_two_turns_and_thinking_on_a_trained_model(tmp_path):
    with Terminal([*COMMAND, "chat", "--model", SHARED / "counter"], tmp_path) as chat:
        for line in ("count from 95", "count from 42", "/reset", "/think", "count from 90"):
            chat.say(line)
        numbers = {start: " ".join(map(str, range(start, 100))) for start in (95, 42, 90)}
        assert f"> count from 95 {numbers[95]} > count from 42 {numbers[42]} > /reset" in chat.text
        assert chat.text.endswith(f"> count from 90 Thinking count {numbers[90]} >")
