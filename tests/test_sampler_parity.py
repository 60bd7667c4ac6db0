"""Whole replies against `transformers`, with its sampled and re-noised tokens injected."""

import numpy as np
import pytest
import torch
from transformers.models.diffusion_gemma import generation_diffusion_gemma as theirs

import mlx_dgemma
from mlx_dgemma.engine.writing import canvases
from mlx_dgemma.sampling.canvas import Noise

from .checkpoints import END_TOKENS
from .oracle import random_ids


def run_reference(monkeypatch, reference, prompt, max_tokens, entropy_bound, **settings):
    """Its reply, the uniform tokens in the order drawn, and each step's (sampled, accepted, entropy)."""
    uniform, steps = [], []
    draw, accept = theirs.EntropyBoundSampler.initialize_canvas, theirs.EntropyBoundSampler.accept_canvas

    def record_draw(self, *arguments, **keywords):
        uniform.append(draw(self, *arguments, **keywords))
        return uniform[-1]

    def record_accept(self, current, sampled, logits, step):
        result = accept(self, current, sampled, logits, step)
        entropy = torch.distributions.Categorical(logits=logits).entropy()
        steps.append((sampled[0].numpy(), self.accepted_token_mask[0].tolist(), entropy[0].numpy()))
        return result

    monkeypatch.setattr(theirs.EntropyBoundSampler, "initialize_canvas", record_draw)
    monkeypatch.setattr(theirs.EntropyBoundSampler, "accept_canvas", record_accept)
    config = theirs.DiffusionGemmaGenerationConfig(
        sampler_config=theirs.EntropyBoundSamplerConfig(entropy_bound),
        max_new_tokens=max_tokens,
        eos_token_id=END_TOKENS,
        pad_token_id=0,
        **settings,
    )
    torch.manual_seed(0)
    reply = reference.generate(torch.tensor([prompt]), generation_config=config).sequences[0, len(prompt) :].tolist()
    return reply, [tokens[0].numpy().astype(np.int32) for tokens in uniform], steps


@pytest.mark.parametrize(
    ("shape", "weights", "changes", "converges"),
    [
        ("odd", {"embedding_std": 0.6}, {"entropy_bound": 1.5}, False),
        ("wide", {"embedding_std": 0.7}, {"entropy_bound": 0.5}, False),
        ("odd", {"embedding_std": 0.6}, {"stability_threshold": 0, "confidence_threshold": 1.0}, True),
        ("plain", {"embedding_std": 0.35, "update_scale": 0.2}, {}, True),
        ("plain", {"embedding_std": 0.35, "update_scale": 0.2}, {"stability_threshold": 2}, True),
    ],
)
def test_each_step_accepts_and_stops_as_the_reference(build_pair, monkeypatch, shape, weights, changes, converges):
    _, reference, model, tokenizer = build_pair(shape, **weights)
    settings = {"max_denoising_steps": 6, "entropy_bound": 0.1, "t_max": 0.8, "t_min": 0.4}
    settings |= {"stability_threshold": 1, "confidence_threshold": 0.005} | changes
    prompt = random_ids(0, 21)
    reply, uniform, steps = run_reference(monkeypatch, reference, prompt, 48, **settings)

    drawn, sampled = iter(uniform), (step[0] for step in steps)
    monkeypatch.setattr(canvases, "draw_tokens", lambda *_: next(drawn))
    monkeypatch.setattr(canvases, "draw_noise", lambda *_: Noise(np.zeros((16, 2), "f4"), next(drawn), next(sampled)))
    options = {"sampler": mlx_dgemma.SamplerConfig(**settings), "max_tokens": 48, "retry_empty": False}
    responses = list(mlx_dgemma.stream_generate(model, tokenizer, prompt, drafts=True, **options))

    drafts = [response.draft for response in responses if response.draft]
    assert [draft.accepted for draft in drafts] == [accepted for _, accepted, _ in steps]
    np.testing.assert_allclose([draft.entropy for draft in drafts], [step[2] for step in steps], atol=5e-3)
    assert next(drawn, None) is None
    assert [token for response in responses for token in response.tokens] == [
        token for token in reply if token not in (0, *END_TOKENS)
    ]
    # The cases must exercise both ways for a canvas to end.
    assert (responses[-1].denoising_steps < 6 * responses[-1].canvases) == converges
