"""What `transformers` computes, as numpy arrays."""

import mlx.core as mx
import numpy as np
import torch
from transformers import DiffusionGemmaForBlockDiffusion

from mlx_dgemma.weights.layout import open_checkpoint

from .checkpoints import read_matrix

TOLERANCE = 2e-4


def random_ids(seed, count, vocab_size=400):
    return np.random.default_rng(seed).integers(0, vocab_size, count).tolist()


@torch.no_grad()
def reference_logits(reference, prompt, canvas, conditioning=None, **inputs):
    output = reference(
        input_ids=torch.tensor([prompt]),
        decoder_input_ids=torch.tensor([canvas]),
        self_conditioning_logits=None if conditioning is None else torch.tensor(conditioning)[None],
        **inputs,
    )
    return output.logits[0].numpy()


def dequantized_reference(config, folder):
    """The reference, holding the decoded weights of a quantized folder."""
    return load_decoded_weights(DiffusionGemmaForBlockDiffusion(config).eval(), folder)


def load_decoded_weights(reference, folder):
    checkpoint = open_checkpoint(folder)
    state = reference.state_dict()
    for name in checkpoint.tensors:
        if not name.endswith((".scales", ".biases")):
            path = name.removesuffix(".weight")
            array = read_matrix(checkpoint, path) if path in checkpoint.schemes else checkpoint.read(name)
            state[name if name in state else path].copy_(torch.from_numpy(as_numpy(array)))
    return reference


def as_numpy(array):
    return np.array(array.astype(mx.float32))


def largest_difference(ours, theirs):
    return float(np.abs(as_numpy(ours) - theirs).max())
