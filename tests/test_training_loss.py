"""The loss and its gradients, against the same recipe computed through `transformers`."""

import copy
import json
from collections import Counter

import mlx.core as mx
import numpy as np
import PIL.Image
import pytest
import torch

import mlx_dgemma
from mlx_dgemma.text.datasets.rows import read_rows
from mlx_dgemma.training import loss
from mlx_dgemma.training.base import open_base
from mlx_dgemma.training.batches import add_noise, draw_training, make_batch
from mlx_dgemma.training.data import Example, encode_rows
from mlx_dgemma.training.gradients import in_one_graph, layer_by_layer, set_weights, trainable
from mlx_dgemma.training.optimizer import Optimizer
from mlx_dgemma.training.recipe import Recipe

from .oracle import dequantized_reference, random_ids
from .test_images import noise, reference_input

CANVAS = 16


def example(seed, prompt_length, canvases):
    return Example(np.array(random_ids(seed, prompt_length + canvases * CANVAS), np.int32), prompt_length)


@pytest.fixture(scope="module")
def noised(pair):
    """Two that stack, a later canvas past the window, and examples with and without self-conditioning."""
    shapes = [(9, 1, True), (9, 1, True), (30, 1, False), (11, 3, True)]
    random = np.random.default_rng(1)
    examples = [
        add_noise(example(seed, length, canvases), pair.model.config, random, 0.5, conditioned=conditioned)
        for seed, (length, canvases, conditioned) in enumerate(shapes)
    ]
    examples[-1] = examples[-1]._replace(start=11 + 2 * CANVAS)
    assert [stack.size for stack in make_batch(examples).stacks] == [2, 1, 1]
    return examples


def reference_recipe(reference, examples, mask_prompt=False):
    """The two losses, and the gradient of their sum by the name of each weight in our tree."""
    for module in reference.modules():
        if isinstance(module, torch.nn.Embedding):
            module.padding_idx = None  # in the recipe, the padding token's embedding learns like any other
    losses = torch.zeros(2)
    for each in examples:
        tokens, canvas = torch.tensor(each.tokens).long(), torch.tensor(each.canvas).long()
        is_image = tokens == reference.config.image_token_id if each.images else torch.zeros_like(tokens).bool()
        pictures = [PIL.Image.open(image.source) for image in each.images]
        seen = reference_input(pictures)[1] | {"mm_token_type_ids": is_image[None].long()} if pictures else {}
        hidden = reference.model.encoder(input_ids=tokens[None], **seen).last_hidden_state[0]
        logits = 30 * torch.tanh(reference.lm_head(hidden) / 30)
        first, targets = each.prompt_length if mask_prompt else 1, tokens.masked_fill(is_image, -100)
        next_token = torch.nn.functional.cross_entropy(logits[first - 1 : -1], targets[first:])
        inputs = {"input_ids": tokens[None, : each.start], "decoder_input_ids": canvas[None]}
        inputs |= seen and seen | {"mm_token_type_ids": is_image[None, : each.start].long()}
        conditioning = reference(**inputs).logits.detach() if each.conditioned else None
        logits = reference(**inputs, self_conditioning_logits=conditioning).logits[0]
        denoising = torch.nn.functional.cross_entropy(logits, tokens[each.start :][:CANVAS])
        losses = losses + torch.stack([next_token, denoising]) / len(examples)
    losses.sum().backward()
    return losses.detach().numpy(), {
        (f"{name}.weight" if ".experts." in name else name): weight.grad.numpy()
        for name, weight in reference.named_parameters(remove_duplicate=False)
        if name.startswith("model.decoder.")
    }


def assert_same(ours, theirs):
    assert ours[1].keys() == theirs[1].keys()
    np.testing.assert_allclose(ours[0], theirs[0], rtol=1e-5)
    for name, expected in theirs[1].items():
        assert np.abs(np.array(ours[1][name]) - expected).max() < 1e-3 * np.abs(expected).max(), name


@pytest.fixture(scope="module")
def full(pair, noised):
    model = open_base(str(pair.folder), None, "float32", Recipe(fine_tune_type="full")).build()
    return model, reference_recipe(copy.deepcopy(pair.reference), noised)


@pytest.fixture(scope="module")
def lora(pair, noised, tmp_path_factory):
    """Over a 4-bit base. The reference holds the decoded weights plus the update; the chain rule gives the rest."""
    folder = mlx_dgemma.convert(pair.folder, tmp_path_factory.mktemp("lora") / "4bit", quantize=True)
    model = open_base(str(folder), None, "float32", Recipe(lora_scale=0.5)).build()
    random = np.random.default_rng(0)
    factors = {name: random.normal(0, 0.1, each.shape).astype(np.float32) for name, each in trainable(model).items()}
    set_weights(model, {name: mx.array(each) for name, each in factors.items()})
    paths = {name.rpartition(".")[0] for name in factors}
    reference = dequantized_reference(pair.reference.config, folder)
    for path in paths:
        update = 0.5 * factors[f"{path}.lora_a"] @ factors[f"{path}.lora_b"]
        reference.state_dict()[f"{path}.weight"].add_(torch.tensor(update.T))
    losses, of_weights = reference_recipe(reference, noised)
    gradients = {}
    for path in paths:
        gradients[f"{path}.lora_a"] = 0.5 * of_weights[f"{path}.weight"].T @ factors[f"{path}.lora_b"].T
        gradients[f"{path}.lora_b"] = 0.5 * factors[f"{path}.lora_a"].T @ of_weights[f"{path}.weight"].T
    return model, (losses, gradients)


@pytest.mark.parametrize("differentiate", [in_one_graph, layer_by_layer])
@pytest.mark.parametrize("kind", ["full", "lora"])
def test_loss_and_gradients_match_the_reference(kind, differentiate, noised, each_path, request, monkeypatch):
    monkeypatch.setattr(loss, "CHUNK_LOGITS", 40 * 512)  # several chunks, the last one short
    model, expected = request.getfixturevalue(kind)
    assert_same(differentiate(model, make_batch(noised)), expected)


def test_loss_and_gradients_with_images_match_the_reference(full, pair, noised, tmp_path):
    noise(90, 60).save(tmp_path / "a.png")
    noise(90, 60).rotate(180).save(tmp_path / "b.png")
    rows = [{"prompt": "What?", "completion": "Noise.", "image": name} for name in ("a.png", "b.png")]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    model, config, random = full[0], pair.model.config, np.random.default_rng(0)
    examples = encode_rows(read_rows(tmp_path / "rows.json"), config, pair.tokenizer, 1024).examples
    mixed = [noised[0], *(add_noise(each, config, random, 0.5, conditioned=True) for each in examples)]
    batch, expected = make_batch(mixed, network=model), reference_recipe(copy.deepcopy(pair.reference), mixed)
    assert [stack.size for stack in batch.stacks] == [1, 2]
    for differentiate in (in_one_graph, layer_by_layer):
        assert_same(differentiate(model, batch), expected)  # which holds that the tower gets no gradient


def test_validation_measures_the_same_loss(full, noised):
    model, (losses, _) = full
    np.testing.assert_allclose(loss.measure(model, make_batch(noised)), losses, rtol=1e-5)


def test_mask_prompt_counts_the_reply_alone(full, pair, noised):
    expected, _ = reference_recipe(copy.deepcopy(pair.reference), noised[1:3], mask_prompt=True)
    np.testing.assert_allclose(loss.measure(full[0], make_batch(noised[1:3], True)), expected, rtol=1e-5)


def test_lora_trains_the_recipes_modules_and_not_the_experts(lora):
    owners = {name.split(".")[-3] for name in trainable(lora[0])}
    assert owners == {"self_attn", "mlp", "router", "self_conditioning"}
    assert {name.rpartition(".")[2] for name in trainable(lora[0])} == {"lora_a", "lora_b"}


def test_lora_in_bfloat16_points_the_same_way(build_pair, noised, each_path):
    pair = build_pair("wide")  # every expert is in use, so rounding cannot change the routing
    gradients = []
    for dtype in ("float32", "bfloat16"):
        model = open_base(str(pair.folder), None, dtype, Recipe()).build()
        _, by_name = layer_by_layer(model, make_batch(noised[:1]))
        assert {each.dtype for each in by_name.values()} == {mx.float32}
        gradients.append(np.concatenate([np.array(each).ravel() for each in by_name.values()]))
    assert np.corrcoef(gradients)[0, 1] > 0.9


def test_updates_match_torchs_adamw_with_the_recipes_constants():
    recipe = Recipe(iters=6, warmup_steps=2, learning_rate=0.1, weight_decay=0.05)
    random = np.random.default_rng(0)
    theirs = torch.tensor(random.normal(size=(3, 5)).astype(np.float32), requires_grad=True)
    ours = {"layer.lora_a": mx.array(theirs.detach().numpy())}
    optimizer, reference = (
        Optimizer(recipe, ours, 5),
        torch.optim.AdamW([theirs], betas=(0.95, 0.99), weight_decay=0.05),
    )
    for step in range(6):
        gradient = random.normal(size=(3, 5)).astype(np.float32) * (0.01 if step % 2 else 10)
        ours = optimizer.step(ours, {"layer.lora_a": mx.array(gradient)}, step)
        theirs.grad, reference.param_groups[0]["lr"] = torch.tensor(gradient), recipe.rate(step)
        torch.nn.utils.clip_grad_norm_([theirs], 1.0)
        reference.step()
    np.testing.assert_allclose(ours["layer.lora_a"], theirs.detach(), atol=1e-5)


def test_the_rate_warms_up_and_falls_to_a_tenth():
    rates = [Recipe().rate(step) for step in (0, 99, 1050, 1999)]
    np.testing.assert_allclose(rates, [1.5e-6, 1.5e-4, 0.55 * 1.5e-4, 1.5e-5], rtol=1e-3)


def test_noise_follows_the_recipe(pair):
    examples = [example(seed, 5, 3) for seed in range(10)]
    drawn = [draw_training(examples, pair.model.config, 0, place) for place in range(1500)]
    corrupted = [each.canvas != each.tokens[each.start :][:CANVAS] for each in drawn]
    # Under a uniform level, every count of corrupted tokens is equally likely.
    counts = np.bincount(np.sum(corrupted, axis=1), minlength=CANVAS + 1)
    assert counts.min() > 55 and counts.max() < 125
    assert len({*np.concatenate([each.canvas[mask] for each, mask in zip(drawn, corrupted, strict=True)])}) == 512
    assert sum(each.conditioned for each in drawn) == 750
    starts = Counter(each.start for each in drawn)
    assert starts.keys() == {5, 21, 37} and min(starts.values()) > 430
    epochs = [[each.tokens[0] for each in drawn[start : start + 10]] for start in (0, 10)]
    assert epochs[0] != epochs[1] and sorted(epochs[0]) == sorted(each.tokens[0] for each in examples)
