"""Fingerprints of checkpoints and adapters."""

import shutil
import subprocess
import sys

import mlx_dgemma
from mlx_dgemma.weights.identity import identify_adapter, identify_checkpoint

from .checkpoints import edit_json, rewrite_tensors
from .samples.make import SAMPLES
from .test_adapters import QUERIES, edit_factors, write_adapter


def test_a_checkpoint_is_the_same_in_another_folder_and_in_other_shards(pair, folder):
    rewrite_tensors(folder, lambda _: None)
    (folder / "README.md").write_text("New words.")
    assert identify_checkpoint(folder) == identify_checkpoint(pair.folder)


def test_all_that_decides_a_reply_changes_it(folder):
    experts = "model.decoder.layers.1.experts.gate_up_proj"
    seen = {identify_checkpoint(folder)}
    rewrite_tensors(folder, lambda tensors: tensors.update({experts: tensors[experts].at[-1].add(1)}))
    seen.add(identify_checkpoint(folder))
    edit_json(folder / "config.json", lambda config: config["text_config"].update(rms_norm_eps=1e-3))
    seen.add(identify_checkpoint(folder))
    (folder / "chat_template.jinja").write_text("Other.")
    assert len(seen | {identify_checkpoint(folder)}) == 4


def test_fusing_an_adapter_into_the_same_path_changes_it(pair, tmp_path):
    adapter, output = write_adapter(tmp_path / "adapter", pair.folder), tmp_path / "model"
    edit_factors(adapter, lambda factors: [factors.pop(name) for name in list(factors) if QUERIES not in name])
    before = identify_checkpoint(mlx_dgemma.convert(pair.folder, output))
    assert before != identify_checkpoint(mlx_dgemma.convert(pair.folder, output, adapter_path=adapter, force=True))


def test_an_adapter_goes_by_its_factors_and_its_scale(pair, tmp_path):
    adapter, name = write_adapter(tmp_path / "adapter", pair.folder), f"{QUERIES}.lora_b"
    seen = {identify_adapter(adapter), identify_adapter(shutil.copytree(adapter, tmp_path / "copy"))}
    assert len(seen) == 1
    edit_factors(adapter, lambda factors: factors.update({name: factors[name].at[1, 1].add(1e-6)}))
    seen.add(identify_adapter(adapter))
    edit_json(adapter / "adapter_config.json", lambda config: config["lora_parameters"].update(scale=2))
    assert len(seen | {identify_adapter(adapter)}) == 3


def test_a_stored_fingerprint_stays_true_and_needs_no_mlx():
    program = (
        "import sys, pathlib; sys.modules['mlx'] = None\n"
        "from mlx_dgemma.weights.identity import identify_checkpoint\n"
        "print(identify_checkpoint(pathlib.Path(sys.argv[1])))"
    )
    result = subprocess.run([sys.executable, "-c", program, SAMPLES / "format-1"], capture_output=True, text=True)
    assert result.stdout == "a7062dc6a7ce6fb1\n", result.stderr
