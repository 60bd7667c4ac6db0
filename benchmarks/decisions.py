"""The whole chain of decisions, on a small model that `finetune` trains on a task whose true probabilities are known.

    python -m benchmarks.decisions WORK_FOLDER [chain] [passes] [memory]

A state is three of twelve words. Each word shifts the logits of two questions, and labels are drawn from the sums.
The folder keeps the trained models for the next run.
"""

import csv
import json
import re
import shutil
import subprocess
import sys
from collections import Counter
from itertools import product
from pathlib import Path

import mlx_dgemma  # before MLX, for OpenBLAS

# isort: split
import mlx.core as mx
import numpy as np
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from mlx_dgemma.engine.calibration import QuestionFit
from mlx_dgemma.engine.decisions import DECISIONS_AT_ONCE
from mlx_dgemma.engine.runner import Runner
from mlx_dgemma.measuring.calibrate.fitting import Labelled, fit
from mlx_dgemma.text import markers
from mlx_dgemma.text.forms import Form
from mlx_dgemma.text.questions import read_questions
from mlx_dgemma.text.tables import layout
from mlx_dgemma.text.tokenizer import Tokenizer as ModelTokenizer
from tests import scribe

WORDS = ("fog", "sun", "hail", "dew", "gale", "mist", "frost", "heat", "cloud", "snow", "calm", "dust")
STATES = [" ".join(words) for words in product(WORDS, repeat=3)]
QUESTIONS = {
    "rain": {"type": "noul", "instructions": "Will it rain?"},
    "wind": {"type": "choice", "instructions": "Which wind?", "criteria": dict.fromkeys(["north", "east", "west"])},
}
OPTIONS = {name: question.names for name, question in read_questions(QUESTIONS).items()}
SCHEMA = {
    "type": "object",
    "properties": {"rain": {"type": "boolean"}, "wind": {"enum": list(OPTIONS["wind"])}},
    "required": ["rain", "wind"],
    "additionalProperties": False,
}
JSON_TASK = "Will it rain? Which wind: north, east or west? Reply in JSON."
TRAINING_ROWS, CALIBRATION_ROWS, JOB_ROWS, DRAWS, MAX_ERROR, SHARPENING = 12_000, 500, 2000, 200, 0.1, 2.5
RECIPE = """--from-scratch --batch-size 12 --grad-accumulation-steps 1 --no-grad-checkpoint --mask-prompt
    --optimizer muon --learning-rate 3e-3 --warmup-steps 20"""
_WORD = r" ?[A-Za-z]+"


def true_probabilities() -> dict[str, np.ndarray]:
    """By question, [states, options]."""
    random, words = np.random.default_rng(0), np.array(list(product(range(len(WORDS)), repeat=3)))
    shifts = {name: 2 * random.standard_normal((len(WORDS), len(options))) for name, options in OPTIONS.items()}
    return {
        name: QuestionFit(1).apply(np.exp((each - each.mean(axis=0))[words].sum(axis=1)))
        for name, each in shifts.items()
    }


TRUTH = true_probabilities()


def draw(seed: int, count: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """States' numbers, and each question's labels."""
    random = np.random.default_rng(seed)
    states = random.integers(len(STATES), size=count)
    return states, {
        name: (p[states].cumsum(axis=1) < random.random((count, 1))).sum(axis=1) for name, p in TRUTH.items()
    }


def labelled_rows(seed: int, count: int) -> list[list[str]]:
    states, labels = draw(seed, count)
    return [
        [STATES[state], *(OPTIONS[name][labels[name][row]] for name in OPTIONS)] for row, state in enumerate(states)
    ]


def write_table(path: Path, rows: list[list[str]]) -> Path:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([["text", *QUESTIONS], *rows])
    return path


def write_untrained(folder: Path) -> None:
    """The scribe's shapes and template. Each word is a token, and to save time so is each paragraph of fixed text."""
    shutil.copytree(scribe.FOLDER, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    special = list(ModelTokenizer(scribe.FOLDER, 416).vocabulary.markers)
    asked = Form(ModelTokenizer(scribe.FOLDER, 416), read_questions(QUESTIONS).values()).messages("x")[0]["content"]
    text = " ".join([asked, JSON_TASK, *WORDS, "\n".join(["", *WORDS, *SCHEMA["required"], *OPTIONS["wind"]])])
    words = re.findall(_WORD, text + " true false\nsystem\nuser\nmodel\nthought")
    first, *_, last = asked.split("\n\n")
    names = dict.fromkeys([*special, first, last, *(f"<0x{byte:02X}>" for byte in range(256)), *words])
    vocabulary = {name: token for token, name in enumerate(names)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True, ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(
        Regex("|".join([re.escape(first), re.escape(last), _WORD])), "isolated"
    )
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))
    ends = {"eos_token_id": [vocabulary[name] for name in markers.ENDS], "pad_token_id": vocabulary["<pad>"]}
    (folder / "generation_config.json").write_text(json.dumps(ends))


def command(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "mlx_dgemma", *map(str, arguments)], check=True)


def peak_bytes_of_command(*arguments: object) -> int:
    """Started by a small process, since a child's peak includes what its parent held."""
    measure = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    measure += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    peak = subprocess.check_output(
        [sys.executable, "-c", measure, sys.executable, "-m", "mlx_dgemma", *map(str, arguments)]
    )
    return int(peak) * (1 if sys.platform == "darwin" else 1024)


def table_flags(work: Path) -> list[object]:
    (work / "questions.json").write_text(json.dumps(QUESTIONS))
    return ["--column", "text", "--questions", work / "questions.json"]


def trained(work: Path, name: str, *flags: object) -> Path:
    if not (work / name / "config.json").exists():
        write_untrained(work / "untrained")
        command("finetune", "--model", work / "untrained", "--output", work / name, "--data", *flags, *RECIPE.split())
    return work / name


def decider(work: Path) -> Path:
    return trained(
        work,
        "decider",
        write_table(work / "train.csv", labelled_rows(1, TRAINING_ROWS)),
        *table_flags(work),
        "--iters=1000",
    )


def json_messages(state: str) -> list[dict[str, str]]:
    return [{"role": "system", "content": JSON_TASK}, {"role": "user", "content": state}]


def json_writer(work: Path) -> Path:
    """The same model, trained on the same rows to answer in JSON."""
    with (work / "train.jsonl").open("w") as file:
        for state, rain, wind in labelled_rows(1, TRAINING_ROWS):
            reply = {"role": "assistant", "content": json.dumps({"rain": rain == "true", "wind": wind})}
            print(json.dumps({"messages": [*json_messages(state), reply]}), file=file)
    return trained(work, "json-writer", work / "train.jsonl", "--iters=600")


def sharpened(folder: Path) -> Path:
    """Overconfident: its last norm and its softcap, and so all its logits, are scaled up."""
    copy = shutil.copytree(folder, folder.with_name("overconfident"), dirs_exist_ok=True)
    weights = mx.load(str(folder / "model.safetensors"))
    weights["model.decoder.norm.weight"] *= SHARPENING
    mx.save_safetensors(str(copy / "model.safetensors"), weights)
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["final_logit_softcapping"] *= SHARPENING
    (copy / "config.json").write_text(json.dumps(config))
    return copy


def probabilities_of(folder: Path, calibration: Path | None = None) -> dict[str, np.ndarray]:
    decisions = mlx_dgemma.batch_decide(*mlx_dgemma.load(folder), STATES, QUESTIONS, reads=1, calibration=calibration)
    return {name: np.array([[*each.answers[name].probabilities.values()] for each in decisions]) for name in QUESTIONS}


def chance_right(name: str, probabilities: np.ndarray) -> np.ndarray:
    return TRUTH[name][np.arange(len(STATES)), probabilities.argmax(axis=1)]


def bound_over_draws(name: str, probabilities: np.ndarray) -> tuple[int, float]:
    """How often the exact error over all states is within the bound, and the mean share that is answered."""
    errors, held, shares = 1 - chance_right(name, probabilities), 0, []
    for seed in range(DRAWS):
        states, labels = draw(1000 + seed, CALIBRATION_ROWS)
        fitted = fit(Labelled(probabilities[states], labels[name]), MAX_ERROR)
        is_answered = fitted.answers(fitted.apply(probabilities))
        held += int(errors[is_answered].sum() <= MAX_ERROR * is_answered.sum())
        shares.append(is_answered.mean())
    return held, float(np.mean(shares))


def best_share(name: str, probabilities: np.ndarray) -> float:
    """What a threshold could answer within the bound if the truth were known."""
    errors = 1 - chance_right(name, probabilities)[np.argsort(-probabilities.max(axis=1))]
    return float(np.mean(errors.cumsum() / np.arange(1, len(errors) + 1) <= MAX_ERROR))


def chain(work: Path) -> None:
    folder = decider(work)
    overconfident, file = sharpened(folder), work / "calibration.json"
    table = write_table(work / "labelled.csv", labelled_rows(2, CALIBRATION_ROWS))
    flags = ["--model", overconfident, "--max-error", MAX_ERROR, "--reads", 1, "-o", file, "--no-server"]
    command("calibrate", table, *table_flags(work), *flags)
    stages = {"Trained": probabilities_of(folder), "Made overconfident": probabilities_of(overconfident)}
    stages["Then calibrated"] = probabilities_of(overconfident, file)
    rows, misses = [["", "Question", "Mean miss of a probability", "Correlation", "Top probability", "Right"]], []
    for (stage, own), name in product(stages.items(), QUESTIONS):
        error, correlation = abs(own[name] - TRUTH[name]).mean(), np.corrcoef(own[name].flat, TRUTH[name].flat)[0, 1]
        top, right = own[name].max(axis=1).mean(), chance_right(name, own[name]).mean()
        rows.append([stage, name, *(f"{figure:.3f}" for figure in (error, correlation, top, right))])
        if (top - right > 0.05) != (stage == "Made overconfident") or correlation < 0.9:
            misses.append(f"{stage}, {name}")
    print(layout(rows))
    for name in QUESTIONS:
        held, share = bound_over_draws(name, stages["Made overconfident"][name])
        answered = f"{share:.0%} answered, of a possible {best_share(name, stages['Then calibrated'][name]):.0%}"
        print(f"{name}: the error is at most {MAX_ERROR} in {held} of {DRAWS} draws, with {answered}.")
        if held < 0.95 * DRAWS or share < 0.1:  # abstaining always would keep any bound
            misses.append(f"the bound for {name}")
    if misses:
        raise SystemExit(f"Missed: {'; '.join(misses)}")


class Counting(Runner):
    queues_ahead = False  # a pass that was queued ahead would not show

    def __init__(self) -> None:
        self.counts = Counter[str]()

    def run(self, network, works):
        prompt_rows = sum(min(len(each.tokens), max(0, len(each.prompt.tokens) - each.cache.length)) for each in works)
        other_rows = sum(each.rows for each in works) - prompt_rows
        self.counts.update(passes=1, shares=len(works), prompt=prompt_rows, other=other_rows)
        return super().run(network, works)


def passes(work: Path) -> None:
    states = [state for state, *_ in labelled_rows(3, JOB_ROWS)]
    prompts, at_once = list(map(json_messages, states)), DECISIONS_AT_ONCE

    def by_schema(decoding: str):
        options = {"json_schema": SCHEMA, "decoding": decoding, "seed": 0, "max_tokens": 64, "batch_size": at_once}
        return lambda *pair: mlx_dgemma.batch_generate(*pair, prompts, prompt_cache=mlx_dgemma.PromptCache(), **options)

    jobs = {
        "decide": (decider, lambda *pair: mlx_dgemma.batch_decide(*pair, states, QUESTIONS)),
        "decide, reads=1": (decider, lambda *pair: mlx_dgemma.batch_decide(*pair, states, QUESTIONS, reads=1)),
        "json_schema, diffusion": (json_writer, by_schema("diffusion")),
        "json_schema, causal": (json_writer, by_schema("causal")),
    }
    rows = [[f"{JOB_ROWS:,} rows, {at_once} at once", "Passes", "Passes that a row is in", "Prompt rows", "Other rows"]]
    for name, (folder, job) in jobs.items():
        model, tokenizer = mlx_dgemma.load(folder(work))
        model.runner = runner = Counting()
        job(model, tokenizer)
        counts = runner.counts
        rows.append(
            [
                name,
                f"{counts['passes']:,}",
                f"{counts['shares'] / JOB_ROWS:.1f}",
                f"{counts['prompt']:,}",
                f"{counts['other']:,}",
            ]
        )
    print(layout(rows))


def memory(work: Path) -> None:
    for count in (2_000, 20_000):
        (work / "out.csv.progress").unlink(missing_ok=True)  # a killed run's answers would be taken up
        rows = [[f"{state} {number}", *labels] for number, (state, *labels) in enumerate(labelled_rows(4, count))]
        flags = ["--model", decider(work), "--reads", 1, "-o", work / "out.csv", "--no-server", "--quiet"]
        peak = peak_bytes_of_command("decide", write_table(work / "rows.csv", rows), *table_flags(work), *flags)
        print(f"{count:,} rows: {peak / 1e6:.1f} MB at the peak")


def main(work: str, *parts: str) -> None:
    Path(work).mkdir(parents=True, exist_ok=True)
    for part in parts or ("chain", "passes", "memory"):
        {"chain": chain, "passes": passes, "memory": memory}[part](Path(work))


if __name__ == "__main__":
    main(*sys.argv[1:])
