"""Self-conditioning's product with a quantized table, a slab at a time."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

from mlx_dgemma.model.mixing import mix_slabs, slab_count


@pytest.fixture(autouse=True)
def metal_path(monkeypatch):
    monkeypatch.setenv("MLX_DGEMMA_CPU_SHORTCUT", "0")


@pytest.mark.parametrize("product", ["batched", "decoded"])
@pytest.mark.parametrize("mode", ["affine", "mxfp4", "nvfp4", "mxfp8"])
def test_slabs_give_the_product_with_the_decoded_table(product, mode):
    table = nn.Embedding(2048, 64).to_quantized(mode=mode)
    weights = mx.array(np.random.default_rng(0).random((8, 2048), np.float32))
    slabs = slab_count(table, product)
    found = mix_slabs(table, weights.reshape(8, slabs, -1).swapaxes(0, 1), product)
    assert slabs > 1 and mx.allclose(found, weights @ table(mx.arange(2048)).astype(mx.float32), atol=1e-3)


def test_a_table_that_is_not_quantized_or_does_not_divide_stays_whole():
    assert slab_count(nn.Embedding(2048, 64), "batched") == 1
    assert slab_count(nn.Embedding(576, 64).to_quantized(), "batched") == 1
