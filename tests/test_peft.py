"""PEFT's adapters in both directions, against `peft` itself."""

import copy
import json
import re
import shutil
import warnings

import mlx.core as mx
import numpy as np
import peft
import pytest
import torch
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import mlx_dgemma
from mlx_dgemma.cli import main
from mlx_dgemma.model.cache import Cache
from mlx_dgemma.model.fingerprint import adapter_fingerprint, weights_fingerprint
from mlx_dgemma.model.segments import CanvasSegment, CausalSegment
from mlx_dgemma.weights.adapters import read_adapter
from mlx_dgemma.weights.layout import open_checkpoint

from .checkpoints import edit_json
from .oracle import TOLERANCE, random_ids, reference_logits
from .test_adapters import logits, write_adapter
from .test_causal import reference_logprobs
from .test_images import noise, reference_input

TEXT = r".*(language_model|decoder)\..*proj"
QUERIES = "base_model.model.model.decoder.layers.0.self_attn.q_proj"


def make_peft(pair, folder, *, untrained="", **options):
    """Saves an adapter with random factors, but for the modules with `untrained` in their name."""
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": TEXT} | options)
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(copy.deepcopy(pair.reference), config).eval()
        for name, weight in model.named_parameters():
            if "lora_B" in name and not (untrained and untrained in name):
                torch.nn.init.normal_(weight, std=0.1)
        model.save_pretrained(folder, save_embedding_layers=False)
    return model


def theirs(model):
    return reference_logits(model, random_ids(0, 12), random_ids(1, 16))


def load(pair, adapter):
    return mlx_dgemma.load(pair.folder, adapter_path=adapter, dtype="float32")[0]


def assert_same_and_adapted(ours, expected, plain):
    assert np.abs(ours - expected).max() < TOLERANCE < 0.02 < np.abs(ours - plain).max()


def convert(*arguments, error=None):
    result = CliRunner().invoke(main, ["convert", *map(str, arguments)])
    assert (result.exit_code != 0) == bool(error) and (error or "") in result.stderr, result.stderr


@pytest.fixture(scope="module")
def saved(pair, tmp_path_factory):
    make_peft(pair, folder := tmp_path_factory.mktemp("peft"))
    return folder


@pytest.fixture
def adapter(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "adapter")


@pytest.mark.parametrize(
    "options",
    [
        {"lora_dropout": 0.1, "init_lora_weights": "gaussian"},
        {"target_modules": r".*decoder\.layers\.2\..*[qk]_proj"},
        {"target_modules": r".*language_model\.layers\.[01]\..*proj"},
        {"use_rslora": True, "rank_pattern": {r"decoder\..*q_proj": 2, "proj": 3}, "alpha_pattern": {"up_proj": 1.5}},
        {"init_lora_weights": "nora"},
        {"init_lora_weights": "Gaussian"},
    ],
    ids=["both passes", "canvas", "causal", "scales", "nora", "other letter case"],
)
def test_a_peft_adapter_gives_pefts_logits(pair, tmp_path, options, request, caplog):
    expected = theirs(make_peft(pair, tmp_path, **options))
    assert_same_and_adapted(logits(load(pair, tmp_path)), expected, logits(pair.model))
    only = request.node.callspec.id
    assert re.findall(r"changes only the (\w+) pass", caplog.text) == ([only] if only in ("canvas", "causal") else [])


def test_a_start_that_trains_only_the_first_factor_loads(pair, tmp_path):
    model = make_peft(pair, tmp_path, init_lora_weights="mica", untrained="lora")
    assert not read_adapter(tmp_path, open_checkpoint(pair.folder)).paths
    for name, weight in model.named_parameters():
        if "lora_A" in name:
            torch.nn.init.normal_(weight, std=0.1)
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    assert_same_and_adapted(logits(load(pair, tmp_path)), theirs(model), logits(pair.model))


def rename_tensors(adapter, rename):
    file = adapter / "adapter_model.safetensors"
    save_file({rename(name): each.clone() for name, each in load_file(file).items() if rename(name)}, file)


def test_nemos_one_stack_adapts_both_passes(pair, tmp_path, caplog):
    def as_nemo_names_it(name):
        return None if "encoder" in name else name.replace(".decoder.", ".").replace(".router.", ".moe.gate.")

    ours, nemo = write_adapter(tmp_path / "ours", pair.folder), tmp_path / "nemo"
    mlx_dgemma.convert(pair.folder, nemo, adapter_path=ours, to_peft=True)
    rename_tensors(nemo, as_nemo_names_it)
    assert "base_model.model.model.layers.0.mlp.up_proj.lora_A.weight" in load_file(nemo / "adapter_model.safetensors")
    assert_same_and_adapted(logits(load(pair, nemo)), logits(load(pair, ours)), logits(pair.model))
    read_adapter(nemo, open_checkpoint(pair.folder)).require_fusable()
    assert caplog.text == ""


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("base_model.model.model.", "base_model.model."),
        (".weight", ".default.weight"),
        (".self_attn.", "._checkpoint_wrapped_module.self_attn."),
        ("base_model.", "_orig_mod.base_model."),
    ],
)
def test_other_spellings_of_the_same_modules_load(pair, saved, adapter, old, new):
    rename_tensors(adapter, lambda name: name.replace(old, new))
    checkpoint = open_checkpoint(pair.folder)
    renamed, plain = (read_adapter(each, checkpoint).updates for each in (adapter, saved))
    assert renamed.keys() == plain.keys() and all(mx.array_equal(renamed[path].b, plain[path].b) for path in plain)


def test_an_adapter_saved_by_transformers_loads(pair, tmp_path):
    model = copy.deepcopy(pair.reference)
    torch.manual_seed(0)
    model.add_adapter(peft.LoraConfig(r=2, lora_alpha=1, target_modules=TEXT, init_lora_weights=False))
    model.eval().save_pretrained(tmp_path)
    assert_same_and_adapted(logits(load(pair, tmp_path)), theirs(model), logits(pair.model))


def test_all_linear_adapts_the_tower_too(pair, tmp_path):
    pictures, canvas = [noise(90, 60)], random_ids(1, 16)
    ids, inputs = reference_input(pictures)
    both, text = (tmp_path / name for name in ("both", "text"))
    expected = reference_logits(make_peft(pair, both, target_modules="all-linear"), ids, canvas, **inputs)
    make_peft(pair, text, target_modules="all-linear", untrained="vision")
    assert not any("vision" in path for path in read_adapter(text, open_checkpoint(pair.folder)).paths)
    ours = np.array(mlx_dgemma.canvas_logits(load(pair, both), ids, canvas, images=pictures))
    assert np.abs(ours - expected).max() < TOLERANCE


def test_rows_of_both_kinds_in_one_pass_each_get_their_own_update(pair, saved):
    model = load(pair, saved).network
    x, text = model.embed(mx.array(random_ids(0, 9))), model.config.text
    together = model.forward(x, [CausalSegment(Cache.empty(text), 5), CanvasSegment(Cache.empty(text), 4)]).hidden
    apart = [model.forward(x[:5], [CausalSegment(Cache.empty(text), 5)]).hidden]
    apart += [model.forward(x[5:], [CanvasSegment(Cache.empty(text), 4)]).hidden]
    np.testing.assert_allclose(together, mx.concatenate(apart), atol=TOLERANCE)


def test_a_prompt_cache_can_tell_which_pass_is_adapted(pair, saved, adapter):
    tensors, prints = load_file(saved / "adapter_model.safetensors"), set()
    for stack in ("decoder", "encoder.language_model"):
        moved = {name.replace("decoder", stack): each for name, each in tensors.items() if name.startswith(QUERIES)}
        save_file(moved, adapter / "adapter_model.safetensors")
        prints.add(adapter_fingerprint(model := load(pair, adapter).network))
        assert weights_fingerprint(model) == weights_fingerprint(pair.model.network)
    assert len(prints) == 2


def test_ours_export_to_peft_and_come_back_fused(pair, tmp_path):
    ours, exported = write_adapter(tmp_path / "ours", pair.folder), tmp_path / "exported"
    convert("--hf-path", pair.folder, "--adapter-path", ours, "--to-peft", "--mlx-path", exported)
    with warnings.catch_warnings(action="error"):  # peft only warns of a missing tensor or an unknown key
        model = peft.PeftModel.from_pretrained(copy.deepcopy(pair.reference), exported).eval()
    expected = theirs(model)
    assert_same_and_adapted(logits(load(pair, ours)), expected, logits(pair.model))

    model.save_pretrained(tmp_path / "saved", save_embedding_layers=False)
    convert("--hf-path", pair.folder, "--adapter-path", tmp_path / "saved", "--mlx-path", tmp_path / "fused")
    fused, _ = mlx_dgemma.load(tmp_path / "fused", dtype="float32")
    assert np.abs(logits(fused) - expected).max() < TOLERANCE
    # What the export warns of.
    assert np.abs(theirs(model.merge_and_unload()) - expected).max() > 0.1


def test_an_adapter_of_what_only_one_pass_uses_fuses(pair, tmp_path):
    pictures, canvas = [noise(90, 60)], random_ids(1, 16)
    ids, inputs = reference_input(pictures)
    model = make_peft(pair, tmp_path / "peft", target_modules=r".*(q_proj\.linear|embedding_projection)")
    fused = mlx_dgemma.convert(pair.folder, tmp_path / "fused", adapter_path=tmp_path / "peft")
    ours, plain = (
        np.array(mlx_dgemma.canvas_logits(each, ids, canvas, images=pictures))
        for each in (mlx_dgemma.load(fused, dtype="float32")[0], pair.model)
    )
    assert_same_and_adapted(ours, reference_logits(model, ids, canvas, **inputs), plain)


def test_two_updates_of_one_weight_are_not_fused(pair, saved, tmp_path):
    command = ["--hf-path", pair.folder, "--adapter-path", saved, "--mlx-path", tmp_path / "fused"]
    convert(*command, error="in 23 projections it adapts the causal pass")
    assert not any(tmp_path.iterdir())


def test_an_export_replaces_only_an_earlier_export(pair, adapter, tmp_path):
    ours = write_adapter(tmp_path / "ours", pair.folder)
    command = ["--hf-path", pair.folder, "--to-peft", "--adapter-path", ours, "--mlx-path", tmp_path / "out"]
    convert(*command, "-q", error="leave out -q")
    convert(*command[:3], error="--adapter-path")
    convert(*command, "--adapter-path", adapter, error="in PEFT's format already")
    for other in (ours, adapter):
        convert(*command, "--mlx-path", other, "--force", error="leaves it alone")
    convert(*command)
    convert(*command, error="already exists")
    convert(*command, "--force")
    (tmp_path / "out/notes.txt").touch()
    convert(*command, "--force", error="also holds notes.txt")


@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True},
        {"lora_bias": True},
        {"bias": "all"},
        {"init_lora_weights": "pissa"},
        {"modules_to_save": ["post_norm"]},
        {"target_parameters": ["decoder.layers.0.experts.down_proj"]},
        {"trainable_token_indices": {"decoder.embed_tokens": [5]}},
    ],
    ids=lambda options: next(iter(options)),
)
def test_an_option_that_we_do_not_compute_is_refused_by_name(pair, tmp_path, options):
    make_peft(pair, tmp_path, **options)
    with pytest.raises(ValueError, match=f"does not compute PEFT's {next(iter(options))}="):
        mlx_dgemma.load(pair.folder, adapter_path=tmp_path, lazy=True)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"peft_type": "IA3"}, "peft_type must be 'LORA', not 'IA3'"),
        ({"a_later_option": 3}, "a_later_option=3"),
        ({"r": 8}, "at rank 8"),
        ({"lora_alpha": "6"}, "lora_alpha must be a number"),
        ({"rank_pattern": {"(": 2}}, "rank_pattern is not a regular expression"),
    ],
)
def test_bad_settings_are_refused(pair, adapter, change, cause):
    edit_json(adapter / "adapter_config.json", lambda config: config.update(change))
    with pytest.raises(ValueError, match=cause):
        read_adapter(adapter, open_checkpoint(pair.folder))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: tensors.pop(f"{QUERIES}.lora_B.weight"), "only one of the two factors of .*q_proj"),
        (
            lambda tensors: tensors.update({"base_model.model.lm_head.lora_A.weight": torch.ones(4, 64)}),
            "holds .*lm_head",
        ),
        (lambda tensors: tensors[f"{QUERIES}.lora_A.weight"].fill_(torch.nan), "NaN"),
        (lambda tensors: tensors.clear(), "no tensors"),
        (lambda tensors: tensors.update({f"{QUERIES}.lora_A.second.weight": torch.ones(4, 64)}), "two updates"),
    ],
)
def test_bad_tensors_are_refused(pair, saved, adapter, change, cause):
    tensors = {name: each.clone() for name, each in load_file(saved / "adapter_model.safetensors").items()}
    change(tensors)
    save_file(tensors, adapter / "adapter_model.safetensors")
    with pytest.raises(ValueError, match=cause):
        read_adapter(adapter, open_checkpoint(pair.folder))


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=4), inner, max_size=2),
    max_leaves=3,
)
OPTIONS = ["peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "bias", "init_lora_weights"]


@given(st.dictionaries(st.sampled_from(OPTIONS), VALUES, max_size=2))
@settings(max_examples=30)
def test_any_config_is_read_or_named(pair, saved, tmp_path_factory, change):
    folder = shutil.copytree(saved, tmp_path_factory.getbasetemp() / "any-config", dirs_exist_ok=True)
    config = json.loads((saved / "adapter_config.json").read_text()) | change
    (folder / "adapter_config.json").write_text(json.dumps(config))
    try:
        assert len(read_adapter(folder, pair.model).paths) == 26
    except ValueError as error:
        assert str(folder) in str(error)


def test_causal_tokens_take_the_encoders_update(pair, tmp_path):
    reference, prompt = make_peft(pair, tmp_path).base_model.model, random_ids(0, 12)
    options = {"decoding": "causal", "temperature": 0, "max_tokens": 6, "logprobs": 0}
    reply = mlx_dgemma.complete(load(pair, tmp_path), pair.tokenizer, prompt, **options)
    expected = reference_logprobs(reference, [*prompt, *reply.tokens])[len(prompt) - 1 : -1].max(axis=-1)
    assert len(expected) == 6 and [each.logprob for each in reply.logprobs] == pytest.approx(expected, abs=TOLERANCE)
