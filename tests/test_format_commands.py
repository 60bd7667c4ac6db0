"""What the formats share: `load`'s advice, the Hub, dry runs, the way back to transformers, and earlier releases."""

import json
import shlex
import shutil

import mlx.core as mx
import numpy as np
import pytest
import torch
from click.testing import CliRunner
from huggingface_hub import constants
from PIL import Image
from safetensors import safe_open
from transformers import AutoTokenizer, DiffusionGemmaForBlockDiffusion

from mlx_dgemma import complete, convert, load
from mlx_dgemma.cli import main
from mlx_dgemma.weights.checkpoint import VISION_PREFIXES, read_headers
from mlx_dgemma.weights.layout import open_checkpoint

from .checkpoints import edit_json, rewrite_tensors
from .foreign import assert_same_weights, logits_of, read_weights, relative_errors, write_compressed, write_gguf
from .loopback_hub import COMMIT, serve
from .oracle import TOLERANCE, reference_logits
from .samples.make import CANVAS, PROMPT, SAMPLES
from .test_adapters import write_adapter

FORMAT_1 = SAMPLES / "format-1"


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A folder for each format, and the decoded weights of the Q8_0 file."""
    home = tmp_path_factory.mktemp("sources")
    (home / "gguf/BF16").mkdir(parents=True)
    decoded = write_gguf(FORMAT_1, home / "gguf/tiny-Q8_0.gguf", "Q8_0")
    write_gguf(FORMAT_1, home / "gguf/BF16/tiny-BF16.gguf", "BF16", split_max_tensors=30)
    (home / "gguf/mmproj-F16.gguf").write_text("no model")
    write_compressed(FORMAT_1, home / "fp8", "FP8_DYNAMIC")
    shutil.copytree(SAMPLES / "modelopt", home / "nvfp4")
    return home, decoded


@pytest.fixture
def hub(sources, tmp_path, monkeypatch):
    repositories = {f"owner/{folder.name}": folder for folder in sources[0].iterdir()}
    yield from serve(repositories | {"owner/mlx": FORMAT_1}, tmp_path, monkeypatch)


def run(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == 0, result.stderr
    return result


def weights_among(names):
    return sorted(name for name in names if name.endswith((".safetensors", ".gguf")))


@pytest.mark.parametrize(("name", "form"), [("fp8", "FP8"), ("nvfp4", "NVFP4"), ("gguf/tiny-Q8_0.gguf", "GGUF")])
def test_load_gives_a_command_that_works(sources, tmp_path, monkeypatch, name, form):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "Ann's models").symlink_to(sources[0])
    with pytest.raises(ValueError, match=form) as refusal:
        load(f"Ann's models/{name}")
    program, *arguments = shlex.split(str(refusal.value).splitlines()[-1])
    assert (program, arguments[2]) == ("mlx-dgemma", f"Ann's models/{name}")
    assert run(*arguments).stdout == ""
    assert open_checkpoint(tmp_path / arguments[-1]).schemes


def test_load_gives_the_command_for_a_hub_id_before_any_weights_are_fetched(hub):
    for name, revision, command in [
        ("owner/fp8", None, "owner/fp8 --mlx-path fp8-mlx"),
        ("owner/nvfp4", COMMIT, f"owner/nvfp4 --revision {COMMIT} --mlx-path nvfp4-mlx"),
        ("owner/gguf:q8_0", None, "owner/gguf:q8_0 --mlx-path tiny-Q8_0-mlx"),
        ("owner/gguf", None, "owner/gguf:BF16"),
    ]:
        with pytest.raises(ValueError, match=f"mlx-dgemma convert --hf-path {command}$"):
            load(name, revision=revision)
    assert weights_among(hub.downloads) == []


def test_only_the_chosen_gguf_model_is_downloaded_and_it_is_found_again_offline(hub, sources, tmp_path, monkeypatch):
    assert_same_weights(convert("owner/gguf:Q8_0", tmp_path / "8", dtype="float32"), sources[1])
    assert hub.downloads == ["tiny-Q8_0.gguf"]
    convert("owner/gguf:bf16", tmp_path / "16")
    assert weights_among(hub.downloads[1:]) == sorted(path.name for path in (sources[0] / "gguf/BF16").iterdir())
    with pytest.raises(FileNotFoundError, match="no GGUF model Q4_K_M, only: BF16, Q8_0"):
        convert("owner/gguf:Q4_K_M", tmp_path / "4")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_same_weights(convert("owner/gguf:Q8_0", tmp_path / "again", dtype="float32"), sources[1])


@pytest.mark.parametrize("name", ["owner/fp8", "owner/nvfp4", "owner/gguf:BF16", "owner/mlx"])
def test_a_dry_run_fetches_and_writes_nothing_and_foretells_the_real_one(hub, tmp_path, name):
    command = ["convert", "--hf-path", name, "--mlx-path", tmp_path / "new/out", "-q"]
    forecast = run(*command, "--dry-run")
    assert (weights_among(hub.downloads), list(tmp_path.iterdir()), forecast.stderr.count("Chat")) == ([], [], 0)
    assert "fits Macs with 8 GB or more" in forecast.stdout
    run(*command)
    checkpoint = open_checkpoint(tmp_path / "new/out")
    size = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
    weights = sum(array.size for array in read_weights(checkpoint.folder).values())
    assert next(row for row in forecast.stdout.splitlines() if row.startswith("All")).endswith(
        f" {8 * size / weights:.2f}"
    )
    assert "would be refused" in run(*command, "--dry-run").stdout
    assert "would be refused" not in run(*command, "--dry-run", "--force").stdout


def test_a_damaged_file_on_the_hub_is_refused_from_its_header(hub, sources, tmp_path):
    for repo, file in (("owner/gguf", "tiny-Q8_0.gguf"), ("owner/fp8", "model.safetensors")):
        hub.repositories[repo] = copy = shutil.copytree(hub.repositories[repo], tmp_path / repo)
        (copy / file).write_bytes((copy / file).read_bytes()[:50_000])
        with pytest.raises(ValueError, match="cut off or damaged"):
            convert(repo + ":Q8_0" * file.endswith("gguf"), tmp_path / "out")
    assert weights_among(hub.downloads) == []


def load_in_transformers(folder):
    model, info = DiffusionGemmaForBlockDiffusion.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager", output_loading_info=True
    )
    assert not info["unexpected_keys"] and not info["mismatched_keys"]
    assert np.abs(reference_logits(model, PROMPT, CANVAS) - logits_of(folder)).max() < TOLERANCE
    return model, info["missing_keys"]


def test_a_quantized_model_and_its_adapter_go_back_to_googles_layout(pair, tmp_path):
    base = convert(pair.folder, tmp_path / "base", quantize=True)
    generation = json.loads((base / "generation_config.json").read_text())
    (base / "generation_config.json").unlink()
    edit_json(base / "config.json", lambda config: config.update(generation_config=generation))
    adapter = write_adapter(tmp_path / "adapter", base)
    run("convert", "--hf-path", base, "--adapter-path", adapter, "--mlx-path", tmp_path / "back", "--dequantize")
    tensors = read_headers(tmp_path / "back")
    assert {each.stored_name for each in tensors.values()} == {
        each.stored_name for each in read_headers(pair.folder).values()
    }
    assert {each.dtype for each in tensors.values()} == {"BF16"}
    assert safe_open(next((tmp_path / "back").glob("*.safetensors")), "pt").metadata() == {"format": "pt"}
    model, missing = load_in_transformers(tmp_path / "back")
    assert not missing and model.generation_config.max_denoising_steps == generation["max_denoising_steps"]
    exact = convert(base, tmp_path / "exact", adapter_path=adapter, dequantize=True, dtype="float32")
    assert np.abs(logits_of(exact) - logits_of(base, adapter_path=adapter)).max() < TOLERANCE
    assert max(relative_errors(read_weights(tmp_path / "back"), read_weights(exact)).values()) < 2**-8


def test_transformers_runs_what_comes_back_from_a_text_only_source(sources, tmp_path):
    back = convert(sources[0] / "gguf/tiny-Q8_0.gguf", tmp_path / "back", dequantize=True)
    model, missing = load_in_transformers(back)
    assert all(name.startswith(VISION_PREFIXES) for name in missing)
    messages = [{"role": "user", "content": "the <b>"}]
    ids = AutoTokenizer.from_pretrained(back).apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert ids == load(back, lazy=True)[1].apply_chat_template(messages, add_generation_prompt=True)
    reply = model.generate(input_ids=torch.tensor([ids]), max_new_tokens=16, max_denoising_steps=2)
    assert reply.sequences.shape == (1, len(ids) + 16)
    assert open_checkpoint(back).config.vision is None


def test_options_that_exclude_each_other_are_refused(pair, tmp_path):
    for options, words in [({"quantize": True}, "opposites"), ({"q_bits": 8}, "only when quantizing")]:
        with pytest.raises(ValueError, match=words):
            convert(pair.folder, tmp_path / "out", dequantize=True, **options)


@pytest.mark.parametrize(("value", "words"), [(1e6, "too large for float16"), (np.nan, "NaN or infinite")])
def test_weights_that_would_not_be_finite_are_refused(folder, tmp_path, value, words):
    rewrite_tensors(folder, lambda tensors: tensors.update({"model.decoder.norm.weight": mx.full(64, value)}))
    with pytest.raises(ValueError, match=f"model.decoder.norm.weight holds .*{words}"):
        convert(folder, tmp_path / "out", dtype="float16")
    assert list(tmp_path.iterdir()) == [folder]


def test_a_folder_from_the_first_release_opens_whole(tmp_path):
    expected = json.loads((FORMAT_1 / "logits.json").read_text())
    for folder in (FORMAT_1, convert(FORMAT_1, tmp_path / "again")):
        assert json.loads((folder / "config.json").read_text())["mlx_dgemma"] == {"format_version": 1}
        assert np.abs(logits_of(folder)[-1] - expected).max() < TOLERANCE
    reply = complete(*load(FORMAT_1), "hi", images=[Image.new("RGB", (24, 24))], max_tokens=8, seed=0)
    assert reply.prompt_tokens > 64  # the tokenizer, the template and the tower
