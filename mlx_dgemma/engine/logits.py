"""One canvas pass in the reference's terms, for comparing with it."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from ..config.sampler import MAX_CANVAS_LENGTH
from ..model.transformer import Network, softcapped
from ..sampling.conditioning import condition_on_logits
from ..sampling.step import require_finite
from ..text.prompt import prompt_from_ids, read_token_ids
from .admission import admit
from .options import as_tuple
from .prefill import prefill


def canvas_logits(
    model: Network,
    prompt_ids: Sequence[int],
    canvas_ids: Sequence[int],
    *,
    images: Sequence[object] = (),
    self_conditioning_logits: Any = None,
) -> mx.array:
    """Softcapped float32 logits, [canvas, vocab].

    `prompt_ids` are the reference's `input_ids`, with each image's placeholder tokens written out.
    `self_conditioning_logits` are used as given, with no temperature.
    """
    if not isinstance(model, Network):
        raise TypeError("The first argument must be the model that mlx_dgemma.load returns.")
    config = model.config.text
    prompt = prompt_from_ids(model.config, prompt_ids, as_tuple(images))
    canvas = read_token_ids("canvas_ids", canvas_ids, config.vocab_size)
    max_width = min(MAX_CANVAS_LENGTH, config.max_position_embeddings - len(prompt.tokens))
    if len(canvas) > max_width:
        raise ValueError(
            f"canvas_ids has {len(canvas)} tokens, and at most {max_width} fit after this prompt. Shorten it."
        )
    model.ensure_loaded()
    admit(model, prompt, len(canvas))
    with model.lock:
        conditioning = None
        if self_conditioning_logits is not None:
            conditioning = condition_on_logits(
                model, _read_logits(self_conditioning_logits, len(canvas), config.vocab_size)
            )
        logits = model.predict(prefill(model, prompt), mx.array(canvas), conditioning)
        require_finite(model, bool(mx.isfinite(logits).all()))
        logits = softcapped(logits, config.softcap)
        mx.eval(logits)
    return logits


def _read_logits(given: Any, width: int, vocab_size: int) -> mx.array:
    logits = given if isinstance(given, mx.array) else mx.array(np.asarray(given, dtype=np.float32))
    if logits.shape not in ((width, vocab_size), (1, width, vocab_size)):
        raise ValueError(f"self_conditioning_logits must have the shape {(width, vocab_size)}, not {logits.shape}.")
    if not mx.isfinite(logits.max(axis=-1)).all():
        raise ValueError("self_conditioning_logits holds NaN or infinity. Pass finite logits.")
    return logits.reshape(width, vocab_size)
