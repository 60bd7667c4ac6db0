"""`mlx-dgemma eval`."""

import itertools
import json
import re
import shutil
import stat
import time
import weakref
from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import pytest
from click.testing import CliRunner

import mlx_dgemma
from mlx_dgemma.cli import eval as eval_command
from mlx_dgemma.cli import main
from mlx_dgemma.engine.runner import Runner
from mlx_dgemma.measuring.evaluation.advice import Contender, advise
from mlx_dgemma.measuring.evaluation.asking import make_request
from mlx_dgemma.measuring.evaluation.built_in import draw_cases
from mlx_dgemma.measuring.evaluation.cases import identify_cases, make_case, read_cases
from mlx_dgemma.measuring.evaluation.results import read_evaluation
from mlx_dgemma.model.kernels import checks
from mlx_dgemma.model.kernels.kernel import Kernel
from mlx_dgemma.text.datasets.rows import read_rows
from mlx_dgemma.training.data import encode_rows

from . import scribe
from .browser import browser  # noqa: F401
from .runners import ScriptedLogits, give_runner
from .samples.make import SAMPLES
from .test_images import noise

SCRIBE = ["--model", scribe.FOLDER]
SAMPLE = SAMPLES / "evaluation-1.json"
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"x": {"type": "string"}}}}}]
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"x": "<a>"}}}]}


@pytest.fixture(autouse=True)
def kept(tmp_path, monkeypatch):
    """The folder of the replies that a run goes on from."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "state/mlx-dgemma/eval"


def run(*arguments, code=0, command="eval"):
    result = CliRunner().invoke(main, [command, *map(str, arguments)])
    assert result.exit_code == code and "MLX_DGEMMA_DEBUG" not in result.stderr, result.output
    return result


def evaluated(*arguments):
    output = run(*arguments, "--json", "out.json").stdout
    return json.loads(Path("out.json").read_text()), output


def write_rows(rows, name="test.jsonl"):
    rows = [{"prompt": row[0], "completion": row[1]} if isinstance(row, tuple) else row for row in rows]
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path(name)


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


class Answering(ScriptedLogits):
    """Each prompt gets the reply that `reply_to` makes of its text."""

    def __init__(self, tokenizer, reply_to):
        super().__init__([])
        self._tokenizer, self._reply_to, self._asked = tokenizer, reply_to, None

    def run(self, network, works):
        if works[0].prompt is not self._asked:
            self._asked = works[0].prompt
            reply = self._reply_to(self._tokenizer.decode(self._asked.tokens))
            self._scripts = None if reply is None else [self._tokenizer.encode(f"{reply}<eos>", False)]
        return Runner.run(self, network, works) if self._scripts is None else super().run(network, works)


def answer_with(monkeypatch, pair, replies):
    """`replies` are by a part of the prompt."""
    reply_to = lambda prompt: next((reply for part, reply in replies.items() if part in prompt), None)  # noqa: E731
    return give_runner(monkeypatch, Answering(pair.tokenizer, reply_to))


def test_the_scribe_gets_full_marks_in_each_decoding(monkeypatch):
    write_rows(scribe.draw(kind, seed) for seed in range(12) for kind in ("count", "replace", "describe"))
    result, output = evaluated(*SCRIBE, "--data", ".", "--batch-size", 36)
    assert [(each["decoding"], each["fast"], each["right"], each["rows"]) for each in result["results"]] == [
        (decoding, fast, 36, 36)
        for decoding, fast in (("diffusion", False), ("diffusion", True), ("causal", False), ("auto", False))
    ]
    chosen = result["results"][result["advice"]["setting"]]
    assert f'\n    decoding = "{chosen["decoding"]}"\n' in output and not result["missed"]
    monkeypatch.setenv("XDG_CONFIG_HOME", str(Path.cwd()))
    Path("mlx-dgemma").mkdir()
    Path("mlx-dgemma/config.toml").write_text(output.partition("In config.toml:")[2])
    assert scribe.count(77).answer in run(*SCRIBE, "-p", scribe.count(77).prompt, "--seed=0", command="generate").stdout


def test_a_damaged_copy_is_shown_as_worse_and_no_path_is_told(tmp_path, monkeypatch):
    damaged = shutil.copytree(scribe.FOLDER, tmp_path / "private/scribe")
    tensors = mx.load(str(scribe.FOLDER / "model.safetensors"))
    name = next(name for name in tensors if name.endswith("layers.0.self_attn.o_proj.weight"))
    mx.save_safetensors(str(damaged / "model.safetensors"), tensors | {name: -tensors[name]}, {"format": "mlx"})
    data = write_rows((scribe.count(start) for start in range(70, 78)), tmp_path / "private/rows.jsonl")
    loaded, load_model = [], eval_command.load_model

    def load_alone(*arguments):
        assert not any(each() for each in loaded)
        model, tokenizer = load_model(*arguments)
        loaded.append(weakref.ref(model.network))
        return model, tokenizer

    monkeypatch.setattr(eval_command, "load_model", load_alone)
    flags = ["--data", data, "--batch-size", 8, "--max-denoising-steps", 12, "-m", 16, "--html", "out.html"]
    result, output = evaluated(*SCRIBE, "--model", damaged, *flags)
    sound, worse = result["results"]
    assert (sound["right"], worse["right"], worse["model"], len(loaded)) == (8, 0, "scribe (2)", 2)
    assert not worse["difference"]["could_be_chance"] and "worse\n" in output
    assert result["advice"]["config"] == [
        'model = "/path/to/scribe"',
        'decoding = "diffusion"',
        "max-denoising-steps = 12",
    ]
    for report in map(Path, ("out.json", "out.html")):
        assert stat.S_IMODE(report.stat().st_mode) == 0o600 and "count 70" in report.read_text()
        assert not any(path in output + report.read_text() for path in ("private", str(scribe.FOLDER.parent)))
    assert "count 70" not in output


def test_every_shape_of_row_is_asked_as_it_would_be_trained(pair):
    noise(40, 40).save("a.png")
    result = {"role": "tool", "content": "7"}
    picture = [{"type": "image", "image": "a.png"}, {"type": "text", "text": "What?"}]
    rows = {
        ("text", "<b>Hi</b>"): {"system": "Be <bos>.", "prompt": "Say <turn|>", "completion": "<b>Hi</b>"},
        ("number", "2"): {"instruction": "Add.", "input": "1 1", "output": "2", "history": [["a", "b"]]},
        ("json", "[1]"): {"conversations": [{"from": "human", "value": "List"}, {"from": "gpt", "value": "[1]"}]},
        ("text", "c"): {"messages": [user("a"), assistant("b"), user("again"), assistant("c", reasoning="Hm")]},
        ("text", "b"): {"messages": [user("a"), assistant("b"), user(picture), assistant("c", weight=0)]},
        ("calls", ""): {"messages": [user("Call"), CALL], "tools": TOOLS},
        ("number", "7"): {"messages": [user("Call"), CALL, result, assistant("7")], "tools": TOOLS},
        ("text", "Noise"): {"prompt": "What?", "completion": "Noise", "image": "a.png"},
    }
    path = write_rows(rows.values())
    cases = read_cases(path, None, None).cases
    assert [(case.match, case.answer) for case in cases] == list(rows)
    for case, row in zip(cases, read_rows(path), strict=True):
        trained = encode_rows([row], pair.model.config, pair.tokenizer, 4096).examples[-1]
        request = make_request(pair.model.config, pair.tokenizer, case, {})
        assert request.prompt.tokens.tolist() == trained.tokens[: trained.prompt_length].tolist()
        assert len(request.prompt.images) == len(trained.images) and request.thinking == (case.answer == "c")
    untidy = "\ufeff" + path.read_text().replace("\n", "\r\n\r\n").replace('"prompt"', '"Prompt"')
    path.write_text(untidy, newline="")
    assert identify_cases(read_cases(path, None, None).cases) == identify_cases(cases)


@pytest.mark.parametrize("is_right", [True, False])
def test_each_scorer_marks_a_scripted_reply(pair, monkeypatch, is_right):
    call = '<|tool_call>call:f{x:<|"|>%s<|"|>}<tool_call|>'
    with_tools = {"prompt": "Q1", "completion": "Paris", "tools": TOOLS}
    rows = {
        "Q1": (with_tools, "<|channel>thought\nLyon?<channel|>Paris", f"Paris{call % 'a'}"),
        "Q2": (("Q2", "So #\n#### 1200"), "It is 1,200.", "1200 or 12"),
        "Q3": (("Q3", '{"a": true}'), '```json\n{ "a":true }\n```', '{"a": 1}'),
        "Q4": ({"messages": [user("Q4"), CALL], "tools": TOOLS}, call % "<a>", call % "a"),
        "Q5": ({"messages": [user("Q5"), CALL]}, call % "<a>", "f"),
        "Q6": ({"text": "Q6 one\ntwo three\n"}, "two three\nfour", "two"),
        "Q7": ({"text": "Q7 one two"}, " two", " one"),
        "Q8": (("Q8", "5"), "5", "5 " * 40),
    }
    runner = answer_with(monkeypatch, pair, {part: row[1 if is_right else 2] for part, row in rows.items()})
    data = write_rows(row[0] for row in rows.values())
    result, output = evaluated("--model", pair.folder, "--data", data, "--decoding", "diffusion", "-m", 48)
    (scored,) = result["results"]
    assert (scored["right"], scored["cut_off"]) == ((8, 0) if is_right else (0, 1))
    assert ("No reply was right" in output) == (not is_right)
    assert {"<bos>Q6 one\n", "<bos>Q7 one"} < {pair.tokenizer.decode(work.prompt.tokens) for work in runner.works}


def test_saved_defaults_name_the_model_but_do_not_narrow_the_comparison(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    Path("mlx-dgemma").mkdir()
    saved = f'model = "{scribe.FOLDER}"\ndecoding = "auto"\njson = true\n[eval]\nrows = 1'
    Path("mlx-dgemma/config.toml").write_text(saved)
    results = evaluated("--data", write_rows([scribe.count(78)] * 2))[0]["results"]
    assert [(each["model"], each["rows"]) for each in results] == [("scribe", 1)] * 4
    monkeypatch.setenv("MLX_DGEMMA_MODEL", "./no such folder")
    assert "./no such folder" in run("--data", "test.jsonl", code=1).stderr


def test_a_flag_says_how_to_match(pair, monkeypatch):
    answer_with(monkeypatch, pair, {"Q": "That makes 18"})
    data = write_rows([{"prompt": "Q", "completion": "It costs 18 euros.", "tools": TOOLS}])
    flags = ["--model", pair.folder, "--data", data, "--decoding", "diffusion", "--match"]
    assert [evaluated(*flags, match)[0]["results"][0]["right"] for match in ("text", "Number", "calls")] == [0, 1, 1]


def test_a_labelled_table_is_scored_as_decide_answers_it(pair):
    questions = {"pet": {"type": "choice", "criteria": {"cat": None, "dog": None}}, "big": {"type": "noul"}}
    Path("q.json").write_text(json.dumps(questions))
    lines, flipped = ["text,pet,big"], {"cat": "dog", "dog": "cat"}
    for seed, state in enumerate("abc"):
        pet, big = mlx_dgemma.decide(pair.model, pair.tokenizer, state, questions, seed=seed).answers.values()
        lines.append(f"{state},{flipped[pet.choice] if state == 'b' else pet.choice},{'' if seed else big.choice}")
    Path("rows.csv").write_text("\n".join(lines))
    flags = ["--data", "rows.csv", "--questions", "q.json", "--column", "text"]
    result, _ = evaluated("--model", pair.folder, "--dtype", "float32", *flags)
    assert [(each["right"], each["rows"]) for each in result["results"]] == [(2, 3)]
    assert [(row["place"], row["question"]) for row in result["missed"]] == [("line 3", "b")]


def test_a_fine_tunes_gain_shows_at_its_end_and_in_eval():
    """The scribe learns to answer with the name alone."""
    Path("data").mkdir()
    tasks = [scribe.draw("describe", seed) for seed in range(108)]
    rows = [(task.prompt, json.loads(task.answer)["name"]) for task in tasks]
    write_rows(rows[9:], "data/train.jsonl")
    write_rows(rows[:9], "data/Test.jsonl")
    flags = "--data data --test-rows 8 --iters 60 --learning-rate 1e-2 --warmup-steps 5 --mask-prompt --batch-size 4"
    flags += " --grad-accumulation-steps 1 --no-grad-checkpoint"
    told = run(*SCRIBE, *flags.split(), command="finetune").stderr
    assert "The first 8 of 9 rows" in told and re.search("Right +0 of 8 +8 of 8", told) and "better" in told
    log = map(json.loads, Path("adapters/log.jsonl").read_text().splitlines())
    before, after = (entry["loss"] for entry in log if entry["split"] == "test")
    assert after < before / 10
    result, _ = evaluated("--data", "data", "--rows", 8, "--adapter-path", "adapters", "--with-base", "--batch-size", 8)
    assert [(each["adapter"], each["right"]) for each in result["results"]] == [(None, 0), ("adapters", 8)]
    assert 'adapter-path = "/path/to/adapters"' in result["advice"]["config"]


def test_a_bad_test_row_stops_a_fine_tune_before_it_trains():
    write_rows([("a", "b")], "train.jsonl")
    write_rows([{"messages": [user("a")]}])
    assert "test.jsonl, line 1" in run(*SCRIBE, "--data", ".", command="finetune", code=1).stderr
    assert "Test:" not in run(*SCRIBE, "--data", ".", "--dry-run", "--test-rows", 0, command="finetune").stdout
    told = run(*SCRIBE, "--data", ".", "--dry-run", "--test-data", "train.jsonl", command="finetune").stdout
    assert "Test: 1 row" in told and not Path("adapters").exists()


def test_the_built_in_rows_run_from_end_to_end(build_pair, monkeypatch):
    """A model that knows the first row of each kind. Its random weights make the decision, as `decide` does."""
    pair = build_pair(max_position_embeddings=8192, canvas_length=256)
    *cases, decision = draw_cases(8, seed=0).cases
    replies = {case.question.removeprefix("[image] ")[-60:]: case.answer for case in cases}
    ((name, arguments),) = (call.values() for case in cases for call in case.calls)
    written = ",".join(f"{key}:{json.dumps(value)}" for key, value in arguments.items()).replace('"', '<|"|>')
    replies[cases[4].question[-60:]] = f"<|tool_call>call:{name}{{{written}}}<tool_call|>"
    question = {"q": decision.asked.questions["team"].as_json()}
    choice = mlx_dgemma.decide(pair.model, pair.tokenizer, decision.question, question, seed=7).answers["q"].choice
    answer_with(monkeypatch, pair, replies)
    result, output = evaluated("--model", pair.folder, "--rows", 8, "--decoding", "diffusion")
    expected = dict.fromkeys((case.kind for case in cases), 1) | {"decision": int(choice == decision.answer)}
    assert result["results"][0]["right_by_kind"] == expected and len(expected) == 8
    assert [row["replies"][0]["text"] for row in result["missed"]] == ([] if expected["decision"] else [choice])
    assert "8 built-in rows" in output and "kernels " in output


def test_the_built_in_rows_are_fixed_by_the_seed_and_take_no_wrong_answer():
    cases, others = (draw_cases(None, seed).cases for seed in (0, 1))
    assert identify_cases(cases) == "e51736a5" != identify_cases(others) and len(cases) == 48
    assert len({(case.question, case.answer) for case in cases}) > 44
    for case, other in zip(cases, others, strict=True):
        assert case.is_right(case.answer, case.calls) and not case.is_right("", [])
        if (case.answer, case.calls) != (other.answer, other.calls):
            assert not case.is_right(other.answer, other.calls)


def test_a_model_that_cannot_take_a_built_in_kind_is_asked_the_others():
    result, output = evaluated(*SCRIBE, "--rows", 8, "--decoding", "causal", "-m", 2)
    assert result["data"]["left_out"] == ["image", "recall"] and result["results"][0]["rows"] == 6
    assert "something is wrong here" in output


def test_an_interrupted_run_goes_on_and_its_seconds_add_up(pair, monkeypatch, kept):
    """On a clock that moves by a second for each reply that begins."""
    asked, now, stop_at = [], [0.0], ["Q3"]

    def reply_to(prompt):
        question = prompt.partition("user\n")[2][:2]
        if [question] == stop_at:
            raise KeyboardInterrupt
        asked.append(question)
        now[0] += 1
        return question[1]

    give_runner(monkeypatch, Answering(pair.tokenizer, reply_to))
    ticks = itertools.count()
    monkeypatch.setattr(time, "perf_counter", lambda: now[0] + 1e-9 * next(ticks))
    flags = ["--model", pair.folder, "--data", write_rows((f"Q{n}", f"{n}") for n in (1, 2, 3)), "--decoding", "causal"]
    run(*flags, code=130)
    (file,) = kept.iterdir()
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    with file.open("a") as torn:
        torn.write('{"format_version": 1, "li')
    stop_at.clear()
    asked.clear()
    run(*flags, "--seed", 1)
    assert set(asked) == {"Q1", "Q2", "Q3"} and list(kept.iterdir()) == [file]
    asked.clear()
    (result,) = evaluated(*flags)[0]["results"]
    assert set(asked) == {"Q3"} and not list(kept.iterdir())
    assert (result["right"], result["passes"], round(result["seconds"], 2)) == (3, 6, 3)


def test_a_row_that_fails_is_wrong_and_the_others_go_on(pair, monkeypatch):
    def reply_to(prompt):
        if "Q1" in prompt:
            raise RuntimeError("[metal::malloc] Unable to allocate")
        return "a"

    give_runner(monkeypatch, Answering(pair.tokenizer, reply_to))
    data = write_rows([("Q1", "a"), ("Q2", "a")])
    (result,) = evaluated("--model", pair.folder, "--data", data, "--decoding", "diffusion")[0]["results"]
    assert (result["right"], result["failed"]) == (1, 1)


@pytest.mark.parametrize(
    ("settings", "chosen", "words"),
    [
        ([("1" * 35, 9), ("1" * 35, 5)], 1, "in 5.00 s against 9.00 s"),
        ([("1" * 34, 9), ("1" * 34, 5)], None, "too few to tell.*at least 35 rows"),
        ([("1" * 35, 9), ("1" * 35, 8.8)], 0, "is 0"),  # a saving within the noise
        ([("1" * 48, 9), ("1" * 46 + "00", 2), ("1" * 48, 5)], 2, "too few to tell whether they are worse: 1.*is 2"),
        ([("1" * 1000, 9), ("1" * 990 + "0" * 10, 5)], 0, "^The quickest"),  # within the margin, but surely worse
        ([("0" * 13, 5), ("1" * 13, 9)], 1, "^The quickest"),  # the first is quicker, and worse
        ([("011", 5), ("111", 9)], None, "too few to tell"),
        ([("0" * 50, 9), ("0" * 50, 5)], None, "No reply was right"),
    ],
)
def test_the_advice_is_the_quickest_setting_that_is_shown_no_worse(settings, chosen, words):
    stored = read_evaluation(SAMPLE).results[0]
    contenders = [
        Contender(
            replace(stored, name=str(index), rows=len(marks), right=marks.count("1"), seconds=seconds),
            [mark == "1" for mark in marks],
            {"fast": True},
        )
        for index, (marks, seconds) in enumerate(settings)
    ]
    advice = advise(contenders, 0.1)
    assert advice.setting == chosen and re.search(words, " ".join(advice.sentences))
    assert advice.config == ([] if chosen is None else ["fast = true"])


@pytest.mark.parametrize("row", [{"prompt": "a", "completion": 3901}, {"instruction": "a", "output": 3901}])
def test_an_answer_may_be_a_number_without_quotes(row):
    case = make_case(row, Path(), "")
    assert (case.answer, case.match) == ("3901", "number")


def test_each_kernels_check_is_reported(monkeypatch):
    monkeypatch.setattr(checks, "are_on", lambda: True)
    monkeypatch.setattr(Kernel, "is_usable", lambda kernel, _: kernel.name != "vocabulary")
    found = checks.check_kernels(mx.float16)
    sources = Path(checks.__file__).parent.glob("*.py")
    assert len(found) == sum(source.read_text().count(" = Kernel(") for source in sources)
    assert found.pop("vocabulary") == "failed" and set(found.values()) == {"passed"}


def test_a_result_of_format_1_opens_whole_and_its_page_keeps_replies_as_text(browser):  # noqa: F811
    stored = json.loads(SAMPLE.read_text())
    assert evaluated(SAMPLE)[0] == stored
    markup = "</pre><script>alert(1)</script><img src=x>"
    stored["missed"][0] |= {"question": markup, "answer": f"a {markup} b"}
    next(filter(None, stored["missed"][0]["replies"]))["text"] = f"a {markup} c"
    Path("saved.json").write_text(json.dumps(stored))
    run("saved.json", "--html", "out.html")
    with browser.new_page(viewport={"width": 360, "height": 800}) as page:
        page.goto(Path("out.html").resolve().as_uri())
        assert page.locator("script, img").count() == 0 and page.get_by_text(markup).count() == 3
        assert page.locator("mark").first.text_content() == "c"
        assert page.locator("circle").count() == len(stored["results"])
        assert page.evaluate("document.documentElement.scrollWidth") == 360


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--data nowhere.jsonl", "no file nowhere.jsonl"),
        ("--data state", "no test.jsonl or valid.jsonl"),
        ("--data bad.jsonl", "bad.jsonl, line 1: it has no answer.*\n.*line 2: its answer is empty"),
        ("--data long.jsonl", "rows of long.jsonl:\nline 1: The prompt has"),
        ("--data test.jsonl --match number", "line 1: its answer has no number"),
        ("--data test.jsonl --match json", "line 1: its answer is not JSON"),
        ("--data test.jsonl --match calls", "neither tools nor calls"),
        ("--data test.jsonl --json test.jsonl", "would overwrite"),
        ("--data rows.csv", "is a table"),
        ("--data test.jsonl --column a --label-column b --choices x,y --fast", "--fast does not apply"),
        ("--match text", "--match does not apply"),
        ("--with-base", "no --adapter-path"),
        ("--model other --revision v1", "belongs to one model"),
        ("--model ./nowhere", "nowhere"),
        ("--decoding causal --fast", "--fast does not apply"),
        ("--decoding causal --canvas-length 8", "--canvas-length does not apply"),
        ("--fast --temperature 1", "--temperature does not apply"),
        ("--max-tokens 0", "at least 1"),
        ("--margin nan", "--margin must be a finite number"),
        ("--rows 10001", "at most 10,000"),
        ("test.jsonl", "a saved result is only shown"),
    ],
)
def test_bad_input_is_refused_before_any_reply(flags, words, monkeypatch):
    Path("state").mkdir()
    write_rows([("a", "b")])
    write_rows([{"messages": [user("a")]}, ("a", " ")], "bad.jsonl")
    write_rows([("a" * 5000, "b")], "long.jsonl")
    monkeypatch.delattr(eval_command, "load_model")
    result = CliRunner().invoke(main, ["eval", *map(str, SCRIBE), *flags.split()])
    assert result.exit_code in (1, 2) and re.search(words, result.stderr), result.stderr
