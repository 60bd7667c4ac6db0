"""`bench`, its saved results, and the prompts that it shares with `compare`."""

import json
import time
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import mlx_dgemma
from mlx_dgemma.cli.bench import bench
from mlx_dgemma.cli.shared.measuring import read_tasks
from mlx_dgemma.measuring.bench import questions
from mlx_dgemma.measuring.bench.tables import side_by_side
from mlx_dgemma.measuring.shared import prompts
from mlx_dgemma.measuring.shared.modes import choose_modes
from mlx_dgemma.measuring.shared.results import Measurement, read_results, summarize
from mlx_dgemma.model.feed_forward import Experts
from mlx_dgemma.sampling import reading

from .runners import script_replies
from .samples.make import SAMPLES

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["prompt", "messages", "role", "content", "type", "x"]), inner, max_size=3)
    ),
    max_leaves=8,
)


def run(*arguments, code=0):
    result = CliRunner().invoke(bench, list(map(str, arguments)))
    assert result.exit_code == code, result.output
    return result


@pytest.fixture(scope="module")
def saved(pair, tmp_path_factory):
    folder = tmp_path_factory.mktemp("results")
    for backend in ("mlx", "torch"):
        work = ["--model", pair.folder, "--dtype", "float32", "-p", "Hi", "--max-tokens", 32]
        run(
            "--backend",
            backend,
            *(["--device", "cpu"] if backend == "torch" else []),
            *work,
            "--json",
            folder / f"{backend}.json",
        )
    return folder / "mlx.json", folder / "torch.json"


def test_both_backends_report_the_same_fields(saved):
    (default, fast, causal, auto), (reference,) = (json.loads(path.read_text())["runs"] for path in saved)
    assert [each["mode"] for each in (default, fast, causal, auto)] == ["default", "fast", "causal", "auto"]
    assert causal["replies"][0]["steps"] == 0 < causal["replies"][0]["causal_passes"] and causal["answers"] is None
    assert min(causal["figures"]["ms_per_step"], causal["ms_per_step_by_part"]["sampler"]) > 0
    assert "mlx" in default["setup"]["versions"] and "transformers" in reference["setup"]["versions"]
    for each in (default, fast, reference):
        assert each["workload"] == default["workload"] and each["figures"]["steps_per_canvas"] == 4
        for group in ("figures", "ms_per_step_by_part"):
            assert each[group].keys() == default[group].keys() and min(each[group].values()) > 0


def test_the_counts_are_those_of_generate(pair, saved):
    expected = mlx_dgemma.complete(pair.model, pair.tokenizer, "Hi", seed=0, max_tokens=32, retry_empty=False)
    (reply,) = read_results(saved[0].read_text(), saved[0])[0].replies
    counts = (expected.prompt_tokens, expected.generation_tokens, expected.denoising_steps, expected.canvases)
    assert (reply.prompt_tokens, reply.generation_tokens, reply.steps, reply.canvases) == counts
    assert reply.prefill_seconds < reply.first_text_seconds < reply.prefill_seconds + reply.generation_seconds


def test_time_is_charged_to_the_part_that_takes_it(pair, tmp_path, monkeypatch):
    """On a clock that moves only inside the experts: a second in each of three layers, and two in a prefill."""
    now, experts, read_logits = [0.0], Experts.__call__, reading.read_logits

    def slow(*arguments):
        now[0] += 1
        return experts(*arguments)

    monkeypatch.setattr(Experts, "__call__", slow)
    monkeypatch.setattr("mlx_dgemma.model.transformer.repeats", lambda _: False)  # a compiled layer calls nothing
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    run("--model", pair.folder, "-p", "Hi", "--max-tokens", 16, "--fast", "--json", tmp_path / "out.json")
    (result,) = json.loads((tmp_path / "out.json").read_text())["runs"]
    assert {part: ms for part, ms in result["ms_per_step_by_part"].items() if ms} == {"router and experts": 3000}
    assert (result["figures"]["ms_per_step"], result["figures"]["first_text_seconds"]) == (3000, 14)
    assert reading.read_logits is read_logits


@pytest.mark.parametrize(("decoding", "passes"), [("diffusion", "20"), ("causal", "70")])
def test_the_built_in_questions_are_asked_and_checked(pair, tmp_path, monkeypatch, decoding, passes):
    """A model that answers everything alike, in six tokens and an end token."""
    monkeypatch.setattr(prompts, "BUILT_IN", [prompts.PromptTask.asking("only", "Hi")])
    script_replies(monkeypatch, pair, "Ottawa<eos>")
    output = run("--model", pair.folder, "--decoding", decoding, "--json", tmp_path / "out.json").stdout
    rows = {line.split("  ")[0]: line.split("  ")[-1].strip() for line in output.splitlines()}
    assert (rows["- right answers"], rows["- passes"]) == ("1 of 10", passes) and "1 of 2" in rows["-- short"]
    assert run(tmp_path / "out.json").stdout == output


def test_each_question_takes_its_answer_and_no_other():
    code, notice = (question.text.partition("\n\n")[2] for question in questions.QUESTIONS[6:8])
    filler = " ".join(f"w{number}" for number in range(150))
    answers = [
        ("**Ottawa**.", "Toronto"),
        ("Mercury", "Venus"),
        ("47 x 83 = 3,901.", "3901 is wrong: it is 3911"),
        ("504 - 137 = **367**", "367.5"),
        ('```json\n{"euros": 34, "item": "lamp", "in_stock": true}\n```', '{"item":"lamp","euros":34,"in_stock":1}'),
        (json.dumps([{"n": n, "square": n**2} for n in range(1, 7)], indent=2), '[{"n": 1, "square": 1}'),
        (f"```python\n{code.replace('acc', 'totals')}\n```", code.replace("acc", "totals", 1)),
        (notice.replace("Tuesday", "Friday") + "\n", notice),
        (f"Nectar {filler} honeycomb.", "Nectar goes into the comb. " * 40),
        (f"The tilt {filler} of each hemisphere.", f"The tilt of each hemisphere {filler} and"),
    ]
    for question, (right, wrong) in zip(questions.QUESTIONS, answers, strict=True):
        assert question.is_right(right) and not question.is_right(wrong) and not question.is_right(""), question.text
    assert prompts.fingerprint([question.task for question in questions.QUESTIONS]) == "fd18f17e"


def test_flags_choose_the_modes_and_reach_those_that_take_them():
    def modes(decodings, **sampler):
        chosen = choose_modes(decodings, mlx_dgemma.SamplerConfig(**sampler))
        return {mode.name: mode.sampler.canvas_length for mode in chosen}

    assert modes((), canvas_length=8) == {"default": 8, "fast": 8, "causal": None, "auto": 8}
    assert list(modes((), fast=True)) == ["fast"]
    assert list(modes(("auto", "causal", "auto"), fast=True)) == ["auto, fast", "causal"]


def test_a_result_from_the_first_release_stands_beside_a_new_one(saved):
    rows = {line.split("  ")[0]: line.split() for line in run(SAMPLES / "bench-1.json", saved[0]).stdout.splitlines()}
    assert rows["Passes"][1:4] == ["4", "4", "8"] and rows["ms per step"][3:5] == ["26.8", "22.7"]


def test_figures_are_totals_over_totals():
    common = {"name": "", "prompt_tokens": 30, "prefill_seconds": 2.0, "canvases": 1}
    figures = summarize(
        [
            Measurement(generation_seconds=1.0, generation_tokens=0, steps=2, first_text_seconds=None, **common),
            Measurement(generation_seconds=3.0, generation_tokens=100, steps=8, first_text_seconds=5.0, **common),
        ]
    )
    assert list(vars(figures).values()) == [15, 400, 5, 25, 5]


def test_saved_results_stand_side_by_side(saved, tmp_path):
    output = run(*saved).stdout
    assert output.splitlines()[0].split()[-4:] == ["[4]", "mlx-dgemma", "[5]", "transformers"]
    assert output.splitlines()[1].split() == ["diffusion", "fast", "causal", "auto", "diffusion"]
    assert "different work" not in output
    other = json.loads(saved[1].read_text())
    other["runs"][0]["workload"] = "other\x1b[2J"
    (tmp_path / "other.json").write_text(json.dumps(other), encoding="utf-8-sig")
    output = run(saved[0], tmp_path / "other.json").stdout
    assert "different work" in output and "\x1b" not in output
    (tmp_path / "other.json").write_text(json.dumps(other | {"format_version": 2}))
    assert "Upgrade mlx-dgemma" in run(tmp_path / "other.json", code=1).output


@given(st.data(), JSON)
def test_a_changed_result_is_shown_or_refused_by_name(saved, data, value):
    parent = content = json.loads(saved[1].read_text())
    while True:
        key = data.draw(st.sampled_from(list(parent) if isinstance(parent, dict) else range(len(parent))))
        if not (isinstance(parent[key], dict | list) and data.draw(st.integers(0, 4))):
            break
        parent = parent[key]
    parent[key] = value
    try:
        runs = read_results(json.dumps(content), Path("saved.json"))
    except ValueError as error:
        assert str(error).startswith("saved.json ")
    else:
        assert "ms per step" in side_by_side(runs)


def test_a_compiler_that_fails_is_an_error_with_the_remedy(pair, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("no C++ compiler")

    monkeypatch.setattr(torch, "compile", fail)
    result = run("--backend", "torch", "--model", pair.folder, "-p", "Hi", "-m", 16, "--compile", code=1)
    assert "no C++ compiler" in result.output and "--no-compile" in result.output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--device cuda", "it is for --backend torch"),
        ("--random-weights", "it is for --backend torch"),
        ("--decoding causal --fast", "--fast does not apply"),
        ("--decoding causal --t-max 0.5", "causal decoding has none"),
        ("--backend torch --model m --decoding auto", "--decoding does not apply"),
        ("--backend torch", "needs --model"),
        ("--backend torch --model m --fast", "--fast does not apply"),
        ("--backend torch --model m --adapter-path a", "--adapter-path does not apply"),
        ("--backend torch --model m --steps 3", "it is for --random-weights"),
        ("--backend torch --random-weights --model m", "from --config"),
        ("--backend torch --random-weights -p Hi", "write no text"),
        (f"{Path(__file__).name} --model m", "only shown"),
    ],
)
def test_no_flag_is_ignored(arguments, message, monkeypatch):
    monkeypatch.chdir(Path(__file__).parent)
    assert message in run(*arguments.split(), code=2).output


def test_the_built_in_prompts_never_change_and_one_passes_the_real_window():
    assert prompts.fingerprint(read_tasks((), None)) == "03141394"
    assert sum(not character.isalpha() for character in prompts.BUILT_IN[-1].messages[0]["content"]) > 1024


@given(
    st.lists(st.text(min_size=1).filter(str.strip), min_size=1, max_size=4), st.sampled_from(["\n", "\r\n", "\n \n"])
)
def test_jsonl_gives_back_its_prompts_however_it_is_saved(tmp_path_factory, texts, ending):
    path = tmp_path_factory.getbasetemp() / "prompts.JSONL"
    records = [[{"Prompt": t, "id": 1}, t, {"messages": [{"role": "user", "content": t}]}] for t in texts]
    lines = [json.dumps(forms[index % 3], ensure_ascii=False) + ending for index, forms in enumerate(records)]
    path.write_bytes("".join(lines).encode("utf-8-sig"))
    assert [task.messages[0]["content"] for task in read_tasks((), path)] == texts


@given(JSON)
def test_any_json_line_is_a_prompt_or_an_error_with_its_line(value):
    try:
        _, task = prompts.parse_tasks(f'"Hi"\n{json.dumps(value)}', "p.jsonl")
    except ValueError as error:
        assert str(error).startswith("p.jsonl, line 2: ")
    else:
        assert task.messages[0]["role"]


def test_a_text_file_has_a_prompt_on_each_line():
    tasks = prompts.parse_tasks('One\n\n {"prompt": 2} \n', "p.txt")
    assert tasks == [prompts.PromptTask.asking("line 1", "One"), prompts.PromptTask.asking("line 3", '{"prompt": 2}')]
    with pytest.raises(ValueError, match="has no prompts"):
        prompts.parse_tasks(" \n", "p.txt")
    with pytest.raises(ValueError, match="'system' is not supported"):
        prompts.parse_tasks('{"prompt": "Hi", "system": "Be brief."}', "p.jsonl")
