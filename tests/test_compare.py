"""`compare` passes a correct engine, and names the place of each planted fault."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser

import mlx.core as mx
import numpy as np
import pytest
from click.testing import CliRunner

import mlx_dgemma
from mlx_dgemma.cli.compare import compare
from mlx_dgemma.config.sampler import SamplerSettings
from mlx_dgemma.model import attention, feed_forward, transformer
from mlx_dgemma.model.segments import CanvasSegment
from mlx_dgemma.sampling import canvas, reading
from mlx_dgemma.text.tables import number

from .browser import browser  # noqa: F401
from .checkpoints import SHARED, edit_json, needs_shared, rewrite_tensors
from .samples.make import SAMPLES
from .served import ROOT
from .test_adapters import write_adapter

COUNTER = SHARED / "counter"
# Longer than the window of both models, with the first canvas.
PROMPT = "count from 42"
# The second step is the first with self-conditioning.
TWO_STEPS = ("-p", PROMPT, "--canvases", 1, "--max-denoising-steps", 2)


def run(*arguments, code=0):
    if "--reference" in arguments:
        arguments = ("--device", "cpu", *arguments)
    result = CliRunner().invoke(compare, list(map(str, arguments)))
    assert result.exit_code == code, result.output
    return result


def report_of(tmp_path, *arguments, code=0):
    run(*arguments, "--json", tmp_path / "report.json", code=code)
    return json.loads((tmp_path / "report.json").read_text())


def recorded(tmp_path_factory, folder, *flags, dtype="float32", canvases=1):
    path = tmp_path_factory.mktemp("trace") / "trace.safetensors"
    run("--reference", folder, "--record", path, "--dtype", dtype, "-p", PROMPT, "--canvases", canvases, *flags)
    return path


@pytest.fixture(scope="module")
def trace(pair, tmp_path_factory):
    return recorded(tmp_path_factory, pair.folder)


@pytest.fixture(scope="module")
def trace_with_a_commit(pair, tmp_path_factory):
    return recorded(tmp_path_factory, pair.folder, canvases=2)


@pytest.fixture(scope="module", params=["random", pytest.param("counter", marks=needs_shared)])
def subject(request, pair, trace, tmp_path_factory):
    return (pair.folder, trace) if request.param == "random" else (COUNTER, recorded(tmp_path_factory, COUNTER))


@pytest.fixture(scope="module")
def four_bits(pair, tmp_path_factory):
    return mlx_dgemma.convert(pair.folder, tmp_path_factory.mktemp("quantized") / "four", quantize=True)


def test_float32_agrees_on_each_path(pair, trace_with_a_commit, tmp_path, each_path):
    report = report_of(tmp_path, "--trace", trace_with_a_commit, "--model", pair.folder, "--dtype", "float32")
    (model,) = report["models"]
    assert report["agrees"] and report["format_version"] == 1 and model["findings"] == []
    assert 0 < model["summary"]["logit_difference"] < 2e-4 and model["summary"]["first_divergent_layer"] is None
    assert [len(each["steps"]) for each in model["prompts"][0]["canvases"]] == [4, 4]
    assert not report["reference_runs"][0]["other_seed"]["same"]
    assert "not calibrated on the real weights" in " ".join(report["notes"])


def test_a_trace_replays_with_experts_on_disk(pair, trace, tmp_path):
    report = report_of(tmp_path, "--trace", trace, "--model", pair.folder, "--resident-experts", 0.25)
    (model,) = report["models"]
    assert report["agrees"] and model["setup"]["settings"]["resident experts"] == "25%"


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bits_agree_in_one_go(subject, tmp_path, dtype):
    folder = subject[0]
    report = report_of(tmp_path, "--reference", folder, "--model", folder, "--dtype", dtype, *TWO_STEPS)
    (model,) = report["models"]
    assert report["reference"]["dtype"] == model["setup"]["dtype"] == model["thresholds_for"] == dtype


@needs_shared
def test_the_counter_agrees_in_float32_and_four_bits_and_counts_alike(tmp_path):
    four = mlx_dgemma.convert(COUNTER, tmp_path / "four", quantize=True)
    models = ["--model", COUNTER, "--model", four]
    report = report_of(tmp_path, "--reference", COUNTER, *models, "--dtype", "float32", "-p", "count from 80")
    assert report["reference_runs"][0]["text"] == " ".join(map(str, range(80, 100)))
    assert [model["prompts"][0]["free_run"]["same"] for model in report["models"]] == [True, True]


def test_models_give_size_against_fidelity_and_fast_is_not_judged(
    pair, trace_with_a_commit, four_bits, tmp_path, monkeypatch
):
    # Random weights settle no row, so fast mode would skip none.
    monkeypatch.setattr("mlx_dgemma.sampling.fast._rounded_up", lambda rows, width: width // 2)
    models = ["--model", pair.folder, "--model", four_bits]
    report = report_of(tmp_path, "--trace", trace_with_a_commit, *models, "--dtype", "float32", "--fast")
    plain, fast, quantized, _ = report["models"]
    assert (quantized["thresholds_for"], fast["mode"]) == ("4 or 5 bits", "fast")
    assert quantized["weight_bytes"] < plain["weight_bytes"] / 3
    assert min(quantized["summary"]["kl"], fast["summary"]["kl"]) > 1e-3 > 1e-8 > plain["summary"]["kl"]
    assert report["agrees"] and not fast["agrees"]


def test_dequantized_weights_take_quantization_out_of_the_comparison(four_bits, tmp_path):
    report = report_of(tmp_path, "--reference", four_bits, "--model", four_bits, "--dtype", "float32", *TWO_STEPS)
    assert report["reference"]["model"].endswith("(dequantized)")
    assert report["models"][0]["thresholds_for"] == "float32"


def test_sampler_flags_reach_both_sides(pair, tmp_path):
    flags = ["--canvas-length", 9, "--max-denoising-steps", 3, "--t-max", 0.5, "--entropy-bound", 9, "--canvases", 1]
    both = ["--reference", pair.folder, "--model", pair.folder, "--dtype", "float32"]
    (only,) = report_of(tmp_path, *both, "-p", PROMPT, *flags)["models"][0]["prompts"][0]["canvases"]
    assert len(only["steps"]) == 3 and 1 < only["steps"][0]["accepted"] <= 9


def scale(name, factor):
    def plant(folder, monkeypatch):
        rewrite_tensors(folder, lambda tensors: tensors.update({name: tensors[name] * factor}))

    return plant


def patch(owner, name, wrap):
    return lambda folder, monkeypatch: monkeypatch.setattr(owner, name, wrap(getattr(owner, name)))


def one_less_in_the_window(attend):
    def for_canvases(self, segment, queries, blocks, *rest):
        if self.layer.window and isinstance(segment, CanvasSegment) and segment.start >= self.layer.window - 1:
            blocks = [blocks[0].view(1, None)]
        return attend(self, segment, queries, blocks, *rest)

    return for_canvases


def other_base(periods):
    return lambda layer: periods(replace(layer, rope_theta=2e4) if layer.window else layer)


def fed_a_higher_temperature(read):
    return lambda logits, softcap, heat, *rest, **named: read(logits, softcap, heat * 2, *rest, **named)


FAULTS = {
    "causal scalar": (
        scale("model.encoder.language_model.layers.1.layer_scalar", 1.05),
        "layer 1 of the causal pass",
    ),
    "window": (patch(attention.Attention, "_attend", one_less_in_the_window), "layer 0 of the canvas pass"),
    "canvas scalar": (scale("model.decoder.layers.2.layer_scalar", 1.05), "layer 2 of the canvas pass"),
    "gate and up": (patch(feed_forward, "geglu", lambda geglu: lambda a, b: geglu(b, a)), "layer 0 of the causal pass"),
    "RoPE base": (patch(attention, "rope_periods", other_base), "layer 0 of the causal pass"),
    "self-conditioning unused": (
        patch(transformer.SelfConditioning, "apply_to", lambda apply: lambda self, x, _: apply(self, x, None)),
        "the self-conditioning block",
    ),
    "self-conditioning zero": (
        patch(reading, "condition", lambda condition: lambda *given: mx.zeros_like(condition(*given))),
        "step 1: the error of the self-conditioning signal",
    ),
    "temperature schedule": (
        patch(SamplerSettings, "temperature", lambda schedule: lambda self, done: schedule(self, done + 1)),
        "the temperature schedule",
    ),
    "entropy": (patch(reading, "read_logits", fed_a_higher_temperature), "the sampler's entropy"),
    "acceptance": (
        patch(canvas, "accept", lambda accept: lambda *given: accept(*given) & (np.arange(len(given[0])) % 2 == 0)),
        "the sampler's rules",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found_and_placed(subject, tmp_path, monkeypatch, fault):
    plant, place = FAULTS[fault]
    folder = tmp_path / "faulty"
    folder.mkdir()
    for path in subject[0].iterdir():
        shutil.copyfile(path, folder / path.name)
    plant(folder, monkeypatch)
    result = run("--trace", subject[1], "--model", folder, "--dtype", "float32", code=1)
    findings = [line for line in result.stdout.splitlines() if line.startswith("Differs at")]
    assert any(place in line for line in findings), findings
    if "layer" in place:
        assert f"First layer that diverges: {place}" in result.stdout


def swap_gate_and_up(folder, monkeypatch):
    gate, up = (f"model.decoder.layers.1.mlp.{name}_proj.weight" for name in ("gate", "up"))
    rewrite_tensors(folder, lambda tensors: tensors.update({gate: tensors[up], up: tensors[gate]}))


ONE_LAYER_FAULTS = {
    "causal scalar": FAULTS["causal scalar"],
    "canvas scalar": FAULTS["canvas scalar"],
    "gate and up": (swap_gate_and_up, "layer 1 of the causal pass"),
    "attention's norm": (
        scale("model.decoder.layers.2.post_attention_layernorm.weight", 1.2),
        "layer 2 of the causal pass",
    ),
    "final norm": (scale("model.decoder.norm.weight", 1.05), "the final norm of the causal pass"),
}


@pytest.fixture(scope="module")
def coarse_trace(pair, tmp_path_factory):
    return recorded(tmp_path_factory, pair.folder, "--max-denoising-steps", 2, dtype="bfloat16")


@pytest.mark.parametrize("fault", ONE_LAYER_FAULTS)
def test_bfloat16_finds_a_fault_in_one_layer(coarse_trace, folder, tmp_path, monkeypatch, fault):
    plant, place = ONE_LAYER_FAULTS[fault]
    plant(folder, monkeypatch)
    report = report_of(tmp_path, "--trace", coarse_trace, "--model", folder, "--dtype", "bfloat16", code=1)
    (model,) = report["models"]
    assert report["headline"].startswith("Differs") and model["summary"]["first_divergent_layer"] == place
    failing = {index for errors in model["own_layer_errors"].values() for index, e in enumerate(errors) if e > 0.03}
    assert report["caveat"] is None and len(failing) == 1  # the error does not pass on to later layers


def test_the_headline_says_what_bfloat16_cannot_find(coarse_trace, folder, monkeypatch):
    scale("model.decoder.layers.2.layer_scalar", 1.01)(folder, monkeypatch)
    output = run("--trace", coarse_trace, "--model", folder, "--dtype", "bfloat16").stdout
    assert output.splitlines()[-1].startswith("Agrees with the reference, but a fault under 3% of a layer's output")


def test_a_fault_in_passes_of_one_token_alone_is_found(pair, trace, tmp_path, monkeypatch):
    head = transformer.Network.head
    monkeypatch.setattr(transformer.Network, "head", lambda self, x: head(self, x) * (1.01 if len(x) == 1 else 1))
    (model,) = report_of(tmp_path, "--trace", trace, "--model", pair.folder, "--dtype", "float32", code=1)["models"]
    assert [(each["check"], each["place"]) for each in model["findings"]] == [
        ("causal_median_logit_difference", "'prompt 1', a token a pass")
    ]


def test_each_judged_figure_stands_beside_its_limit_and_failing_steps_are_marked(pair, coarse_trace, tmp_path):
    arguments = ("--trace", coarse_trace, "--model", pair.folder, "--dtype", "bfloat16")
    (canvas,) = report_of(tmp_path, *arguments)["models"][0]["prompts"][0]["canvases"]
    low, high = sorted(canvas["steps"], key=lambda step: step["kl"])
    output = run(*arguments, "--max-kl", low["kl"], "--html", tmp_path / "page.html", code=1).stdout
    rows = {line.split("  ")[0]: line.split() for line in output.splitlines()}
    assert "FAILS" in rows[str(high["step"])] and "FAILS" not in rows[str(low["step"])]
    assert " ".join(rows["KL divergence"][2:]) == f"{number(high['kl'])} <= {low['kl']:g} FAILS 1 of 2"
    assert "may be rounding that piled up" in output.splitlines()[-1]
    page = (tmp_path / "page.html").read_text()
    assert f'<tr class="failing"><td>prompt 1, canvas 1, step {high["step"]}<' in page
    assert f"<tr><td>prompt 1, canvas 1, step {low['step']}<" in page


def test_on_a_phone_the_verdict_and_its_figures_are_on_the_first_screen(pair, coarse_trace, tmp_path, browser):  # noqa: F811
    arguments = ("--trace", coarse_trace, "--model", pair.folder, "--dtype", "bfloat16", "--max-own-layer-error", 0)
    run(*arguments, "--html", tmp_path / "page.html", code=1)
    with browser.new_page(viewport={"width": 375, "height": 667}) as page:
        page.goto((tmp_path / "page.html").as_uri())
        for shown in (page.locator("h1"), page.locator(".checks td.differs")):
            box = shown.bounding_box()
            assert box["x"] + box["width"] <= 375 and box["y"] + box["height"] <= 667


def test_of_four_models_the_one_that_differs_is_named_and_comes_first(pair, trace, folder, tmp_path, browser):  # noqa: F811
    edit_json(folder / "generation_config.json", lambda config: config.update(t_min=0.2))
    copies = [shutil.copytree(pair.folder, tmp_path / name) for name in ("second", "last")]
    models = [word for each in (pair.folder, copies[0], folder, copies[1]) for word in ("--model", each)]
    output = run("--trace", trace, *models, "--dtype", "float32", "--html", tmp_path / "page.html", code=1).stdout
    headline = f"Differs from the reference: {folder} (1 of 4 models)"
    assert headline in output.splitlines()[-1]
    with browser.new_page(viewport={"width": 375, "height": 667}) as page:
        page.goto((tmp_path / "page.html").as_uri())
        assert page.locator("h1").text_content() == headline
        assert page.locator("h3").first.text_content() == f"Differs: {folder}"
        assert page.locator("h3").first.bounding_box()["y"] < 667


def test_a_trace_from_the_first_release_replays_and_says_what_it_lacks(tmp_path):
    arguments = ("--trace", SAMPLES / "trace-1.safetensors", "--model", SAMPLES / "format-1", "--dtype")
    report = report_of(tmp_path, *arguments, "float32")
    assert report["headline"] == "Agrees with the reference" and "causal logits are not checked" in report["notes"][-1]
    assert 0 < report["models"][0]["summary"]["logit_difference"] < 2e-4
    assert "only gross faults" in run(*arguments, "bfloat16", "--html", tmp_path / "page.html").stdout


def test_with_no_model_the_reference_runs_on_both_sides(pair, monkeypatch):
    monkeypatch.delenv("MLX_DGEMMA_MODEL", raising=False)
    result = run("--reference", pair.folder, "--dtype", "float32", *TWO_STEPS)
    assert f"MLX runs {pair.folder}, the reference's own" in result.stderr and f"Model: {pair.folder}" in result.stdout


def test_a_wrong_config_is_named_even_where_thresholds_are_wide(trace, folder):
    edit_json(folder / "config.json", lambda config: config["text_config"].update(sliding_window=25))
    edit_json(folder / "generation_config.json", lambda config: config.update(t_min=0.2))
    output = run("--trace", trace, "--model", folder, "--dtype", "bfloat16", code=1).stdout
    assert "sliding_window of layer 0 is 25, not 24" in output and "t_min is 0.2, not 0.3" in output


def test_flags_set_thresholds(pair, trace):
    result = run("--trace", trace, "--model", pair.folder, "--dtype", "float32", "--max-logit-difference", 0, code=1)
    assert "the largest logit difference is" in result.stdout


def test_on_the_page_prompts_stay_text_and_nothing_is_fetched(pair, tmp_path):
    prompt = "</pre><script>alert(1)</script><img src=x>&amp;"
    model = shutil.copytree(pair.folder, tmp_path / "<b>model\x1b[2J")
    both = ["--reference", model, "--model", model, "--dtype", "float32"]
    result = run(*both, "--canvases", 1, "--max-denoising-steps", 1, "-p", prompt, "--html", tmp_path / "page.html")
    tags, attributes, texts = [], [], []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, pairs: (tags.append(tag), attributes.extend(dict(pairs)))
    parser.handle_data = texts.append
    parser.feed((tmp_path / "page.html").read_text())
    assert not {"script", "img", "link", "b"} & set(tags) and not {"src", "href"} & set(attributes)
    assert tags.count("figure") == 6 and any(prompt in text for text in texts)
    assert "\x1b" not in result.stdout


def test_a_trace_is_recorded_without_mlx_and_replayed_without_torch(pair, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))

    def without(packages, *arguments):
        program = f"import sys; sys.modules.update(dict.fromkeys({packages})); from mlx_dgemma.cli import main; main()"
        command = [sys.executable, "-c", program, "compare", "--dtype", "float32", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)

    short = ["-p", "Hi", "--canvases", 1, "--max-denoising-steps", 2, "--device", "cpu"]
    done = without(["mlx", "mlx_lm"], "--reference", pair.folder, "--record", "t.safetensors", *short)
    assert done.returncode == 0, done.stderr
    done = without(["torch"], "--model", pair.folder, "--trace", "t.safetensors")
    assert done.returncode == 0 and "agrees" in done.stdout, done.stderr
    done = without(["torch"], "--reference", pair.folder, "--record", "t.safetensors")
    assert done.returncode == 2 and "needs torch" in done.stderr
    done = without(["mlx"], "--model", pair.folder, "--trace", "t.safetensors")
    assert done.returncode == 2 and "MLX is not installed" in done.stderr


def test_another_models_shapes_or_tokenizer_are_an_error(build_pair, trace, folder):
    result = run("--trace", trace, "--model", build_pair("odd").folder, code=2)
    assert "other shapes than the reference: vocab_size is 401, not 512" in result.output

    def swap(tokenizer):
        vocab = tokenizer["model"]["vocab"]
        vocab["Q"], vocab["Z"] = vocab["Z"], vocab["Q"]

    edit_json(folder / "tokenizer.json", swap)
    assert "another tokenizer" in run("--trace", trace, "--model", folder, code=2).output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model M", "either --reference"),
        ("--reference M --trace T", "either --reference"),
        ("--trace T --model M --adapter-path a", "adapter"),
        ("--trace T --model M --seed 1", "--seed does not apply"),
        ("--trace T --model M --t-max 0.5", "--t-max does not apply"),
        ("--trace T --model M --json T", "would overwrite"),
        ("--trace T --model M --html nowhere/page.html", "cannot write"),
        ("--trace T --model M --max-kl nan", "--max-kl must be a finite number"),
        ("--trace T --model M --min-top1-agreement 90", "from 0 to 1"),
        ("--reference M --record new --html page.html", "nothing is compared"),
        ("--reference M --record W", "which is no trace"),
        ("--reference M --record new --device tpu", "--device must be"),
        ("--reference M --record new --device cuda:99", "finds no cuda:99"),
        ("--reference M --record new --canvases 100", "that a trace holds"),
        ("--reference M --record new -p Hi --canvases 256", "leaves no room"),
        ("--reference M --record new -p Hi --t-min 0.9", "t_max above t_min"),
    ],
)
def test_bad_input_exits_with_2_and_writes_nothing(folder, trace, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    paths = {"M": folder, "T": trace, "W": next(folder.glob("*.safetensors"))}
    assert message in run(*(paths.get(word, word) for word in arguments.split()), code=2).output
    assert list(tmp_path.iterdir()) == [folder]


def test_an_adapter_agrees_with_the_reference_on_its_fused_weights(pair, trace, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", pair.folder)
    fused = mlx_dgemma.convert(pair.folder, tmp_path / "fused", adapter_path=adapter)
    adapted = ("--model", pair.folder, "--adapter-path", adapter, "--dtype", "float32")
    run(*adapted, "--reference", fused, *TWO_STEPS)
    run(*adapted, "--trace", trace, code=1)
