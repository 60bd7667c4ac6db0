"""Projections that share an input, joined at load."""

import gc

import mlx.core as mx
import mlx.nn as nn
import pytest

import mlx_dgemma
from mlx_dgemma.model.products import Adapted, join_products, project, project_jointly
from mlx_dgemma.weights.layout import open_checkpoint, parameters_of


class Three(nn.Module):
    joinable = ("a", "b", "c")

    def __init__(self, bits):
        super().__init__()
        for name, outputs, each in zip(self.joinable, (256, 64, 32), bits, strict=True):
            linear = nn.Linear(128, outputs, bias=False)
            self[name] = linear.to_quantized(64, each) if each else linear
        mx.eval(self.parameters())

    def agrees(self):
        x = mx.random.normal((3, 128))
        apart = mx.concatenate([project(self[name], x) for name in self.joinable], axis=-1)
        return mx.allclose(project_jointly(self, x), apart, atol=1e-5).item()


def held_bytes():
    gc.collect()
    mx.synchronize()
    return mx.get_active_memory()


@pytest.mark.parametrize(
    ("bits", "joins"), [((0, 0, 0), True), ((8, 8, 8), True), ((8, 4, 8), False), ((0, 8, 8), False)]
)
def test_products_are_joined_where_their_bits_match_in_the_same_memory(each_path, bits, joins):
    module = Three(bits)
    stored = {name: array.tolist() for name, array in parameters_of(module).items()}
    before = held_bytes()
    join_products(module, evaluate=True)
    assert held_bytes() < 1.1 * before  # MLX may reuse a slightly larger buffer
    assert {name: array.tolist() for name, array in parameters_of(module).items()} == stored
    assert module.agrees()
    assert bool(module.joined) == joins


def test_new_weights_or_an_adapter_undo_the_join():
    trained, adapted = Three((0, 0, 0)), Three((8, 8, 8))
    for module in (trained, adapted):
        join_products(module, evaluate=True)
    trained.update({"b": {"weight": trained.b.weight * 2}})
    adapted.c = Adapted(adapted.c, mx.ones((128, 2)), mx.ones((2, 32)), 1.0)
    assert trained.agrees() and adapted.agrees()


def test_a_loaded_model_has_joined_products_under_the_checkpoints_names(pair):
    assert all(layer.self_attn.joined for layer in pair.model.network.decoder.layers)
    checkpoint = open_checkpoint(pair.folder)
    for name, array in parameters_of(pair.model.network).items():
        assert mx.array_equal(array, checkpoint.read(name))


def test_each_tensor_is_read_before_anything_is_queued_on_it(folder):
    """Metal kills a command buffer that waits for a slow disk."""
    checkpoint, name = open_checkpoint(folder), "model.decoder.norm.weight"
    expected, array = mlx_dgemma.load(folder)[0].network.decoder.norm.weight.tolist(), checkpoint.read(name)
    checkpoint.tensors[name].file.write_bytes(b"")
    assert array.tolist() == expected
