"""The cache as a value: whatever passes branch off it, fail or are dropped, and a token copies none of it."""

import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.launches import cost
from benchmarks.shapes import REAL_TEXT, lazy_model, raw_config
from benchmarks.step_graphs import token_graph
from benchmarks.step_peers import gemma4_token_graph
from mlx_dgemma.model import cache as cache_module
from mlx_dgemma.model.cache import Block, Cache, join
from mlx_dgemma.model.memory import cache_bytes
from mlx_dgemma.model.segments import CausalSegment
from mlx_dgemma.model.transformer import softcapped

from .lazy_passes import extend, predict
from .oracle import TOLERANCE, as_numpy, largest_difference, random_ids


def causal_pass(model, cache, tokens):
    return model.forward(model.embed(mx.array(tokens)), [CausalSegment(cache, len(tokens))])


def shrink_buffers(patch):
    for name, size in (("BLOCK_TOKENS", 12), ("SPARE_TOKENS", 5), ("GROWTH_TOKENS", 9)):
        patch.setattr(cache_module, name, size)


@pytest.mark.parametrize(("shape", "contiguous"), [("plain", True), ("odd", False)])
def test_tokens_and_partly_kept_runs_give_the_references_logits(build_pair, monkeypatch, shape, contiguous):
    reference, model = build_pair(shape).reference, build_pair(shape).model.network
    shrink_buffers(monkeypatch)
    tokens, random = random_ids(0, 60), np.random.default_rng(0)
    with torch.no_grad():
        hidden = reference.model.encoder(input_ids=torch.tensor([tokens])).last_hidden_state[0]
        expected = (torch.tanh(reference.lm_head(hidden) / 30) * 30).numpy()
    cache = replace(Cache.empty(model.config.text), contiguous=contiguous)
    while (start := cache.length) < len(tokens):
        right = tokens[start : start + random.choice([1, 1, 1, 3, 8])]
        passed = causal_pass(model, cache, right + [7] * random.choice([0, 0, 2]))
        logits = softcapped(model.head(passed.hidden[: len(right)]), 30.0)
        assert largest_difference(logits, expected[start : start + len(right)]) < TOLERANCE
        cache = passed.extended(0, len(right))
    assert (len(cache.layers[-1]) > 3) != contiguous


ACTIONS = st.tuples(
    st.sampled_from(["extend", "extend", "extend", "drop", "late", "snapshot", "cut", "layout"]),
    st.sampled_from([-1, -1, -1, -2, -3, 0]),  # which cache
    st.integers(1, 9),
    st.integers(1, 9),
)


@settings(max_examples=20)
@given(st.lists(ACTIONS, min_size=15, max_size=30))
def test_every_cache_keeps_its_rows_whatever_branches_off_it(build_pair, actions):
    """Each row holds a number of its own in place of keys, so that any wrong row shows."""
    config = build_pair("odd").model.config.text
    config = replace(config, layers=config.layers[:2])
    numbers = iter(range(1, 10_000))

    def numbered(rows):
        return [] if not rows else as_numpy(join(rows).values)[0, 0, :, 0].tolist()

    def run(cache, history, width):
        own = [next(numbers) for _ in range(width)]
        cache.reserve(config, mx.float32, width)
        blocks = []
        for index, layer in enumerate(config.layers):
            rows = mx.broadcast_to(mx.array(own, mx.float32)[:, None], (1, layer.kv_heads, width, layer.head_dim))
            blocks.append(Block(rows + 0, rows + 0))
            seen.append((cache.followed_by(layer, index, blocks[-1]), visible(history, layer) + own))
        return blocks, own

    def visible(history, layer):
        return history[1 - layer.window :] if layer.window else history

    with pytest.MonkeyPatch.context() as patch:
        shrink_buffers(patch)
        caches, seen = [(Cache.empty(config), [])], []
        for action, which, width, kept in actions:
            cache, history = caches[max(which, -len(caches))]
            if action == "layout":
                cache.contiguous, cache.lookback = width % 2 == 0, kept // 2
            elif action in ("snapshot", "cut"):
                snapshot = cache.snapshot(config, Cache.empty(config))
                length = max(snapshot.shortest_cut(config), cache.length - (width if action == "cut" else 0))
                caches.append((snapshot.cut(length), history[:length]))
            else:
                blocks, own = run(cache, history, width)
                if action == "late":  # another pass has used the spare room before this one's rows are kept
                    run(cache, history, kept)
                if action != "drop":
                    caches.append((cache.extended(config, blocks, min(kept, width)), history + own[:kept]))
            while kept % 2 and seen:  # otherwise the pass stays lazy, as a failed one does
                rows, expected = seen.pop()
                assert numbered(rows) == expected
        for cache, history in caches:
            assert cache.length == len(history)
            for index, layer in enumerate(config.layers):
                assert numbered(cache.held(layer, index)) == visible(history, layer)


def test_a_cache_outlasts_a_failed_pass_and_goes_on_in_another_thread(pair, monkeypatch):
    model = pair.model.network
    cache = extend(model, Cache.empty(model.config.text), mx.array(random_ids(0, 40)))
    expected = as_numpy(causal_pass(model, cache, [5, 6]).hidden)
    with monkeypatch.context() as failing, pytest.raises(AttributeError):
        failing.delitem(model.decoder.layers[2], "experts")
        causal_pass(model, cache, [8, 9, 10])
    longer = extend(model, cache, mx.array([11]))
    mx.eval(longer.arrays)
    with ThreadPoolExecutor(1) as pool:
        found = pool.submit(lambda: as_numpy(causal_pass(model, cache, [5, 6]).hidden)).result()
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.fixture
def long_cache(pair):
    """Of a model with a long window, so that a copy of any layer's keys outweighs a token's temporaries."""
    model, config = pair.model.network, pair.model.network.config.text
    layers = [replace(layer, window=layer.window and 20_000) for layer in config.layers]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model, "config", replace(model.config, text=replace(config, layers=tuple(layers))))
        for own, layer in zip(model.decoder.layers, layers, strict=True):
            patch.setattr(own.self_attn, "layer", layer)
        shapes = [(1, layer.kv_heads, 19_999, layer.head_dim) for layer in layers]
        cache = Cache(19_999, tuple((Block(mx.zeros(shape), mx.zeros(shape)),) for shape in shapes))
        cache = extend(model, cache, mx.array([5]))
        mx.eval(cache.arrays)
        yield cache


def addresses(cache):
    mx.synchronize()
    return [np.asarray(array).ctypes.data for array in cache.arrays]


def test_mlx_writes_tokens_runs_and_canvases_in_place(pair, each_path, long_cache):
    model, caches, before = pair.model.network, [long_cache], addresses(long_cache)
    for tokens, kept in (([5], 1), ([6, 7, 8], 2), ([9], 1)):
        passed = causal_pass(model, caches[-1], tokens)
        mx.eval(passed.hidden)
        caches.append(passed.extended(0, kept))
        assert addresses(caches[-1]) == before
    mx.eval(predict(model, caches[-1], mx.array([1, 2, 3, 4])))
    assert addresses(caches[-1]) == before
    branch = extend(model, caches[1], mx.array([3]))
    mx.eval(branch.arrays)
    assert not set(addresses(branch)) & set(before)


def test_a_cache_holds_no_more_memory_than_is_counted_for_it(pair, request):
    limit = mx.set_cache_limit(0)  # or MLX reuses larger buffers
    request.addfinalizer(lambda: mx.set_cache_limit(limit))
    model, config = pair.model.network, pair.model.network.config.text
    for contiguous in (True, False):
        gc.collect()
        mx.synchronize()
        mx.clear_cache()
        before, cache = mx.get_active_memory(), replace(Cache.empty(config), contiguous=contiguous)
        for width in (300, 1, 256, 16):
            cache = extend(model, cache, mx.array([5] * width))
            mx.eval(cache.arrays)
            mx.synchronize()
            counted = cache_bytes(config, model.dtype, cache.length)
            assert mx.get_active_memory() - before < 1.02 * counted
        del cache


def test_an_eager_pass_writes_in_place_too(pair, long_cache):
    before, segment = addresses(long_cache), CausalSegment(long_cache, 1)
    passed = pair.model.network.forward(pair.model.network.embed(mx.array([5])), [segment], eager=True)
    mx.eval(passed.hidden)
    assert addresses(passed.extended(0)) == before


def test_a_token_costs_no_more_than_mlx_lms_and_its_kernels_do_not_grow():
    """Counted at the real widths, on five sliding layers and a global one."""
    text = REAL_TEXT | {"num_hidden_layers": 6}
    model = lazy_model(raw_config(text))
    short, long = (cost(token_graph(model, context)) for context in (1024, 32_768))
    theirs = cost(gemma4_token_graph(text, 32_768))
    assert short.kernels == long.kernels <= theirs.kernels
    assert long.weights + long.not_weights <= theirs.weights + theirs.not_weights
