"""`mlx-dgemma generate --prompts`."""

import json
import math
import os
import shutil
import stat

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from mlx_dgemma import SamplerConfig, generate
from mlx_dgemma.batch.lines import read_lines
from mlx_dgemma.batch.replies import ReplyFile, as_line
from mlx_dgemma.cli import main
from mlx_dgemma.config.sampler import SamplerSettings
from mlx_dgemma.engine.writing.reply import Reply
from mlx_dgemma.system.files import locked
from mlx_dgemma.text.prompt import build_prompt
from mlx_dgemma.text.terminal import printable

from . import scribe
from .checkpoints import rewrite_tensors
from .samples.make import SAMPLES
from .test_adapters import edit_factors, write_adapter

QUICK = {"seed": 3, "max_tokens": 8, "sampler": SamplerConfig(max_denoising_steps=1)}


@pytest.fixture
def run(pair, tmp_path, monkeypatch):
    """Its result's `made` counts the replies that were generated."""
    monkeypatch.chdir(tmp_path)
    made, finish = [], Reply.write
    monkeypatch.setattr(Reply, "write", lambda *given: made.append(1) or finish(*given))

    def run(records, *flags, output=("-o", "out.jsonl"), stdin=None):
        made.clear()
        content = records if isinstance(records, bytes) else "\n".join(map(json.dumps, records)).encode()
        (tmp_path / "in.jsonl").write_bytes(content)
        quick = ["--seed=3", "-m8", "--max-denoising-steps=1", "--no-retry-empty"]
        arguments = ["generate", f"--model={pair.folder}", "--dtype=float32", "--prompts=in.jsonl", *quick]
        result = CliRunner().invoke(main, [*arguments, *output, *flags], input=stdin)
        assert isinstance(result.exception, SystemExit | None)
        result.made = len(made)
        return result

    return run


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


def replies(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def assert_answers(pair, out, prompts):
    expected = [(line, prompt, generate(*pair[2:], prompt, **QUICK)) for line, prompt in enumerate(prompts, 1)]
    assert [(reply["line"], reply["input"]["prompt"], reply["text"]) for reply in replies(out)] == expected


def test_a_line_has_its_own_constraint_and_decoding(run, out):
    tools = [{"type": "function", "function": {"name": "go"}}]
    records = [
        {"prompt": "one", "temperature": 36.6, "prediction": "flu"},
        {"prompt": "two", "json_schema": '{"const": 7}', "logprobs": 1},
        {"prompt": "three", "json_schema": {"const": 8}, "decoding": "auto", "top_k": 50},
        {"prompt": "four", "tools": tools, "tool_choice": "go"},
    ]
    result = run(records, "--regex", "yes", "--t-min=20", "--t-max=20", "-m60")
    assert "only copied to them: prediction, temperature\n" in result.stderr
    first, second, third, fourth = replies(out)
    assert (first["text"], first["repairs"], "logprobs" in first) == ("yes", 1, False)
    assert (json.loads(second["text"]), len(second["logprobs"])) == (7, second["generation_tokens"])
    assert (json.loads(third["text"]), third["denoising_steps"]) == (8, 0)
    assert [call["name"] for call in fourth["tool_calls"]] == ["go"]
    assert "line 1: json_schema is not JSON" in run([{"prompt": "one", "json_schema": "{"}], output=()).stderr


def test_a_lines_own_options_go_before_the_flags(run, pair, out):
    records = [
        {"id": "a", "prompt": "one", "seed": 5, "max_tokens": 20.0, "canvas_length": 9, "label": [1], "stop": None},
        {"messages": [{"role": "user", "content": "two"}], "prompt": None, "system": "Be kind."},
    ]
    result = run(records, "--system", "Be brief.")
    assert (result.exit_code, result.stdout) == (0, "")
    assert "only copied to them: label\n" in result.stderr
    first, second = replies(out)  # in the input's order, though the second ended first

    def expected(system, user, **options):
        messages = [{"role": "system", "content": system}, {"role": "user", "content": user}]
        return generate(*pair[2:], messages, **QUICK | options)

    narrow = SamplerConfig(max_denoising_steps=1, canvas_length=9)
    assert first["text"] == expected("Be brief.", "one", seed=5, max_tokens=20, sampler=narrow)
    assert (first["input"], second["text"]) == (records[0], expected("Be kind.", "two"))


@pytest.mark.parametrize("indent", [None, 2])
def test_one_json_array_gives_the_replies_of_its_lines(run, out, indent):
    records = [{"prompt": "one"}, "two"]
    assert run(records).made == 2
    from_lines = out.read_text()
    out.unlink()
    assert run(json.dumps(records, indent=indent).encode()).made == 2
    assert out.read_text() == from_lines
    assert ", item 3: max_tokens" in run(json.dumps([*records, {"prompt": "a", "max_tokens": 0}]).encode()).stderr


def test_without_an_output_file_replies_go_to_stdout_as_they_finish(run):
    result = run([{"prompt": "long", "max_tokens": 40}, "short"], output=())
    assert [json.loads(line)["line"] for line in result.stdout.splitlines()] == [2, 1]


def test_a_file_as_windows_saves_it(run, pair, out):
    run(b'\xef\xbb\xbf{"Prompt": "one"}\r\n"two"\r\n\r\n')
    assert_answers(pair, out, ["one", "two"])
    out.write_bytes(b"\xef\xbb\xbf" + out.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert run(["one", "two"]).made == 0
    assert_answers(pair, out, ["one", "two"])


def test_a_rerun_makes_a_torn_reply_again(run, pair, out):
    prompts = ["one", "two", "two"]
    run(prompts)
    out.write_bytes(out.read_bytes()[:-30])
    assert run(prompts).made == 1
    assert_answers(pair, out, prompts)


def test_a_rerun_with_an_edited_input_pairs_no_reply_with_the_wrong_prompt(run, pair, out, tmp_path):
    run(["one", "two", "three"])
    (two,) = [reply for reply in replies(out) if reply["line"] == 2]
    result = run(edited := ["new", "three", "TWO", "one"])
    assert result.made == 2 and "out.stale.jsonl" in result.stderr
    assert_answers(pair, out, edited)
    assert replies(tmp_path / "out.stale.jsonl") == [two]


def test_a_changed_image_is_a_changed_prompt(run, tmp_path):
    made = []
    for colour in ("red", "red", "blue"):
        Image.new("RGB", (30, 30), colour).save(tmp_path / "a.png")
        made.append(run([{"prompt": "What?", "image": "a.png"}]).made)
    assert made == [1, 0, 1]


def test_ctrl_c_keeps_the_finished_replies(run, pair, out, monkeypatch):
    append = ReplyFile.append

    def interrupted(file, reply):
        append(file, reply)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(ReplyFile, "append", interrupted)
        assert run(["one", "two"]).exit_code == 130
    assert run(["one", "two"], "--batch-size=1").made == 1
    assert_answers(pair, out, ["one", "two"])


def test_a_line_that_fails_costs_no_other_its_reply(run, out, monkeypatch):
    schedule = SamplerSettings.temperature
    monkeypatch.setattr(SamplerSettings, "temperature", lambda s, done: math.nan if s.t_max == 2 else schedule(s, done))
    result = run([{"prompt": "one", "t_max": 2}, "two"])
    assert result.exit_code == 1 and "line 1: The model gave NaN" in result.stderr
    assert [reply["line"] for reply in replies(out)] == [2]


def test_weights_or_an_adapter_replaced_at_the_same_path_are_refused(run, out, folder, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", folder)
    flags = [f"--model={folder}", f"--adapter-path={adapter}"]
    assert run(["one"], *flags).made == 1
    before, factors = out.read_bytes(), (adapter / "adapters.safetensors").read_bytes()

    def double(tensors):
        tensors[min(tensors)] = tensors[min(tensors)] * 2

    edit_factors(adapter, double)
    assert "made with other weights" in run(["one", "two"], *flags).stderr
    (adapter / "adapters.safetensors").write_bytes(factors)
    assert run(["one"], *flags).exit_code == 0
    rewrite_tensors(folder, lambda tensors: tensors.update({name: -each for name, each in tensors.items()}))
    assert "made with other weights" in run(["one", "two"], *flags).stderr
    assert out.read_bytes() == before


def test_replies_of_the_release_before_fingerprints_go_on_and_become_private(out, tmp_path):
    """The sample was written by that release, and is never to be written again."""
    earlier = (SAMPLES / "replies-1.jsonl").read_text().replace('"scribe"', json.dumps(str(scribe.FOLDER.resolve())))
    out.write_text(earlier)
    out.chmod(0o644)
    shutil.copy(out, stale := tmp_path / "out.stale.jsonl")
    asked = [*(reply["input"] for reply in replies(out)), scribe.count(77).prompt]
    (tmp_path / "in.jsonl").write_text(json.dumps(asked))
    flags = [f"--model={scribe.FOLDER}", "--dtype=float32", "--seed=3", f"--prompts={tmp_path}/in.jsonl", f"-o{out}"]
    assert "2 of 3 lines have their reply" in CliRunner().invoke(main, ["generate", *flags]).stderr
    assert out.read_text().startswith(earlier) and replies(out)[2]["text"] == scribe.count(77).answer
    assert [stat.S_IMODE(path.stat().st_mode) for path in (out, stale)] == [0o600, 0o600]


def test_new_replies_and_stale_ones_are_private(run, out, tmp_path):
    run(["one"])
    run(["two"])
    assert [stat.S_IMODE(path.stat().st_mode) for path in (out, tmp_path / "out.stale.jsonl")] == [0o600, 0o600]


def test_a_tables_column_from_a_pipe_and_logprobs_that_spell_the_reply():
    read, write = os.pipe()
    os.write(write, f"seed,Question,\r\nrye,{scribe.count(77).prompt},x\r\n".encode())
    os.close(write)
    flags = [f"--model={scribe.FOLDER}", "--seed=0", f"--prompts=/dev/fd/{read}", "--column=question", "--logprobs=2"]
    result = CliRunner().invoke(main, ["generate", *flags])
    os.close(read)
    reply = json.loads(result.stdout)
    assert reply["input"] == {"seed": "rye", "Question": scribe.count(77).prompt, "column 3": "x"}
    assert "only copied to them: column 3, seed\n" in result.stderr
    assert "".join(each["text"] for each in reply["logprobs"]) == reply["text"] == scribe.count(77).answer
    assert all(each["top_texts"][0] == each["text"] and len(each["top"]) == 2 for each in reply["logprobs"])


def test_a_row_that_ends_in_a_reply_goes_on_where_that_is_asked_for(run):
    messages = [{"role": "user", "content": "one"}, {"role": "assistant", "content": "It"}]
    assert run([{"messages": messages}], "--continue-final-message").made == 1
    assert run([{"messages": messages, "continue_final_message": True}], output=()).made == 1


def test_other_settings_a_second_writer_and_a_strangers_file_are_refused(run, out, tmp_path):
    run(["one"])
    before = out.read_bytes()
    assert "seed was 3, and is 4 now" in run(["one"], "--seed=4").stderr
    with locked(tmp_path / ".out.jsonl.lock", ""):
        assert "Another run" in run(["two"]).stderr
    assert out.read_bytes() == before
    newer = before.replace(b'version": 1', b'version": 2')
    for content, words in ((b"my notes", "left alone"), (b'{"text": "mine"}\n', "left alone"), (newer, "Upgrade")):
        out.write_bytes(content)
        assert words in run(["one"]).stderr
        assert out.read_bytes() == content
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl"]


@pytest.mark.parametrize(
    ("records", "flags", "words"),
    [
        (b'"one"\n{"prompt": ', [], "line 2: this is not JSON"),
        (["one", {"prompt": "two", "max_tokens": 0}], [], "line 2: max_tokens"),
        (["one", {"prompt": "two", "image": "absent.png"}], [], "line 2: There is no image"),
        (["one", {"messages": "two"}], [], "line 2: messages"),
        (["one", "x" * 5000], [], "line 2: The prompt has"),
        ([{"messages": [{"role": "system", "content": "a"}]}], ["--system=b"], "own system prompt"),
        ([{"messages": [{"role": "assistant", "content": "a"}]}], [], "add --continue-final-message"),
        (["one"], ["two"], "A prompt does not apply"),
        (["one"], ["--prompt=two"], "--prompt does not apply"),
        (["one"], ["-o", "in.jsonl"], "would overwrite"),
    ],
)
def test_bad_input_is_placed_before_anything_runs(run, out, records, flags, words):
    result = run(records, *flags)
    assert result.exit_code in (1, 2) and words in result.stderr
    assert (result.made, out.exists()) == (0, False)


def test_the_batchs_flags_need_a_file():
    assert "--output does not apply" in CliRunner().invoke(main, ["generate", "-p", "hi", "-o", "x"]).stderr


@given(texts=st.lists(st.text(st.characters()), min_size=1, max_size=3), cut=st.integers(0, 400))
def test_a_file_cut_anywhere_keeps_exactly_its_whole_replies(tmp_path_factory, texts, cut):
    made = [{"line": line, "text": text, "key": str(line), "settings": {}} for line, text in enumerate(texts)]
    lines = [as_line(reply) for reply in made]
    assert all(printable(line) == line and len(line.splitlines()) == 1 for line in lines)
    (path := tmp_path_factory.getbasetemp() / "cut.jsonl").write_bytes("".join(lines).encode()[:cut])
    whole = sum(len("".join(lines[: line + 1]).encode()) - 1 <= cut for line in range(len(lines)))
    assert ReplyFile(path, {}).match({line: str(line) for line in range(3)}) == (set(range(whole)), 0)
    assert path.read_text() == "".join(lines[:whole])


@pytest.mark.parametrize(
    ("name", "content"),
    [("in.jsonl", '{"prompt": "    if x:\\n        y()\\n"}'), ("in.csv", 'prompt\n"    if x:\n        y()"\n')],
)
@pytest.mark.parametrize("system", [None, "Be brief."])
def test_a_prompt_of_several_lines_keeps_its_indentation(pair, name, content, system):
    (line,) = read_lines(content, name, system, {"raw": False, "images": (), "sampler": SamplerConfig()}, print)
    prompt = pair.tokenizer.decode(build_prompt(pair.model.config, pair.tokenizer, line.prompt).tokens)
    assert "<|turn>user\n    if x:\n        y()<turn|>" in prompt


def test_the_prompts_may_come_from_stdin(run, out):
    assert run([], "--prompts=-", stdin="one\ntwo\n").made == 2
    assert sorted(reply["input"]["prompt"] for reply in replies(out)) == ["one", "two"]
    assert run([], "--prompts=-", stdin="one\ntwo\nthree\n").made == 1
    assert "stdin has no prompts" in run([], "--prompts=-", stdin="").stderr
