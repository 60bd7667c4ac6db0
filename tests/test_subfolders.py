"""Checkpoints whose weights are not all beside the config."""

import json
import os
import shutil

import mlx.core as mx
import numpy as np
import pytest

import mlx_dgemma
from mlx_dgemma.weights.checkpoint import INDEX_FILE, read_headers
from mlx_dgemma.weights.identity import identify_weights

from .checkpoints import rewrite_tensors
from .oracle import random_ids
from .test_images import noise, reference_input

TOWER = "optiq/optiq_vision.safetensors"


def move_tower_out(folder, index_says, prefix="", file=TOWER):
    """As OptiQ does, whose names lack `model.encoder.`. `index_says` is where the index puts the tower, if at all."""
    tower, places = {}, {}

    def split(tensors):
        for name in [name for name in tensors if "vision" in name]:
            tower[prefix + name.removeprefix("model.encoder.")] = tensors.pop(name)
        places.update(dict.fromkeys(tensors, "model.safetensors"))

    (folder / "model.old.safetensors").unlink(missing_ok=True)
    rewrite_tensors(folder, split)
    (folder / "optiq").mkdir()
    mx.save_safetensors(str(folder / file), tower)
    mx.save_safetensors(str(folder / "optiq/mtp.safetensors"), {"mtp.weight": mx.ones(2)})
    places |= dict.fromkeys(tower, index_says) if index_says else {}
    (folder / INDEX_FILE).write_text(json.dumps({"weight_map": places}))


def weights_of(folder):
    return identify_weights(read_headers(folder))


def test_images_work_with_the_tower_in_a_subfolder_and_after_converting_it(pair, folder, tmp_path):
    move_tower_out(folder, None)
    pictures = [noise(90, 60)]
    ours, expected = (
        mlx_dgemma.canvas_logits(model, reference_input(pictures)[0], random_ids(1, 16), images=pictures)
        for model in (mlx_dgemma.load(folder, dtype="float32")[0], pair.model)
    )
    assert np.array_equal(ours, expected)
    assert weights_of(mlx_dgemma.convert(folder, tmp_path / "converted")) == weights_of(pair.folder)


@pytest.mark.parametrize("prefix", ["", "encoder.", "model.encoder."])
@pytest.mark.parametrize("index_says", [None, TOWER, "optiq_vision.safetensors", "model.safetensors"])
def test_the_tower_is_found_whatever_the_index_says(pair, folder, index_says, prefix):
    move_tower_out(folder, index_says, prefix)
    assert weights_of(folder) == weights_of(pair.folder)
    (folder / INDEX_FILE).unlink()
    assert weights_of(folder) == weights_of(pair.folder)


def test_other_models_and_spare_towers_are_passed_over(pair, folder, tmp_path):
    whole = shutil.copytree(folder, tmp_path / "whole")
    move_tower_out(folder, None, file="tower.safetensors")
    shutil.copytree(shutil.copytree(folder, tmp_path / "copy"), folder / "backup")
    (folder / "optiq/._optiq_vision.safetensors").write_text("What macOS leaves on other disks.")
    shutil.copy(folder / "tower.safetensors", whole)
    assert weights_of(folder) == weights_of(whole) == weights_of(pair.folder)


def test_a_tower_that_is_cut_off_does_not_make_the_model_text_only(folder):
    move_tower_out(folder, None)
    os.truncate(folder / TOWER, 1000)
    with pytest.raises(ValueError, match="optiq_vision.safetensors is cut off"):
        mlx_dgemma.load(folder)
