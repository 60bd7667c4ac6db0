"""A model that fits, and a request that does not fit beside it. Layers are compiled, as on a GPU."""

import shutil
import weakref

import numpy as np
import pytest

from mlx_dgemma import complete, load, stream_generate
from mlx_dgemma.measuring.bench import timing
from mlx_dgemma.model.memory import array_bytes

from .test_batching import PROMPTS, gist
from .test_compiled_layers import compiling  # noqa: F401
from .test_streaming import EXPERTS, TOKENS, logits_of
from .test_streaming_use import Noting, layers_on_disk


@pytest.fixture
def source(build_pair):
    return build_pair(num_experts=EXPERTS)


def whole_with_room_for(source, tokens, folder=None):
    sizes = source.model.weights.sizes
    return load(folder or source.folder, memory_gb=(sizes.text_bytes + sizes._request_bytes(tokens) + 8) / 1e9)


@pytest.mark.parametrize("prompt", [TOKENS[:500], PROMPTS[2]], ids=["long", "image"])
def test_a_model_that_fits_lends_experts_to_a_request_that_does_not_and_takes_them_back(source, prompt, caplog):
    (model, tokenizer), options = whole_with_room_for(source, 200), {"max_tokens": 4, "seed": 0}
    whole, experts = logits_of(model), weakref.ref(model.network.decoder.layers[0].experts.down_proj.weight)
    complete(model, tokenizer, "hi", decoding="causal", **options)
    assert not model.weights.read_counts.misses and not caplog.messages
    runner = Noting(model)
    assert gist(reply := complete(model, tokenizer, prompt, **options)) == gist(
        complete(*source[2:], prompt, **options)
    )
    assert reply.streamed_bytes and layers_on_disk(model) and experts() is None and len(caplog.messages) == 1
    assert runner.held[-1] + model.weights.sizes._request_bytes(reply.prompt_tokens) <= model.weights.memory_limit()
    assert model.weights.network_fingerprint() == source.model.weights.network_fingerprint()
    np.testing.assert_array_equal(logits_of(model), whole)
    assert not layers_on_disk(model) and not model.weights.store.reader._spare
    assert model.weights.held_bytes() == array_bytes(model.network.parameters())


def test_experts_are_lent_while_bench_times_a_steps_parts(source):
    model, tokenizer = whole_with_room_for(source, 200)
    assert timing._time_parts(model, tokenizer, TOKENS[:500], max_tokens=2, seed=0, decoding="causal")
    assert layers_on_disk(model) and model.weights.read_counts.misses


def test_a_reply_borrows_experts_only_once_it_has_outgrown_its_room(source, monkeypatch):
    monkeypatch.setattr("mlx_dgemma.engine.context.SPARE_TOKENS", 8)
    model, tokenizer = whole_with_room_for(source, 100)
    options = {"max_tokens": 24, "seed": 1, "decoding": "causal", "speculate": False}
    options["logit_bias"] = dict.fromkeys(model.config.end_tokens, -100)
    reply = stream_generate(model, tokenizer, TOKENS[:76], **options)
    parts = [(part.text, layers_on_disk(model)) for part in reply]
    assert not parts[1][1] and parts[-1][1]
    assert "".join(text for text, _ in parts) == complete(*source[2:], TOKENS[:76], **options).text


def test_a_model_that_fits_gives_up_no_expert_that_it_could_not_read_again(source, tmp_path):
    own_files = shutil.copytree(source.folder, tmp_path / "model")
    model, _ = whole_with_room_for(source, 200, own_files)
    shutil.rmtree(own_files)
    with pytest.raises(OSError, match="connect its disk"):
        logits_of(model, length=500)
    np.testing.assert_allclose(logits_of(model), logits_of(source.model), atol=2e-5)
