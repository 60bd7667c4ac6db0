"""The reference's passes outside `generate`: its causal logits, and every row of every layer in two short passes."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from ..shared import trace
from .loading import Reference


@torch.no_grad()
def record_causal(reference: Reference, prompt: Sequence[int], tokens: np.ndarray) -> trace.CausalRecord:
    """The causal logits of `tokens` after the prompt: the encoder's output through `lm_head`."""
    model = reference.model
    ids = torch.tensor([[*prompt, *tokens.tolist()]], device=reference.device)
    hidden = model.model.encoder.language_model(input_ids=ids).last_hidden_state[0, len(prompt) :]
    logits = torch.tanh(model.lm_head(hidden).float() / model.final_logit_softcapping) * model.final_logit_softcapping
    require_finite(reference, logits)
    summary = summarize_logits(logits, logits)
    return trace.CausalRecord(tokens, **{name: as_stored(tensor) for name, tensor in summary.items()})


@torch.no_grad()
def record_layers(reference: Reference, prompt: Sequence[int], canvas: np.ndarray) -> trace.LayersRecord:
    model = reference.model
    found: dict[str, list[torch.Tensor]] = {"causal": [], "canvas": []}
    with ExitStack() as hooks:
        for kind, stack in (("causal", model.model.encoder.language_model), ("canvas", model.model.decoder)):

            def keep(_: object, inputs: Any, output: torch.Tensor, kept: list[torch.Tensor] = found[kind]) -> None:
                if not kept:  # the first layer's input is the stack's
                    kept.append(inputs[0][0])
                kept.append(output[0])

            for module in (*stack.layers, stack.norm):
                hooks.enter_context(module.register_forward_hook(keep))
        inputs = {"input_ids": list(prompt), "decoder_input_ids": canvas.tolist()}
        model(
            **{name: torch.tensor([ids[: trace.LAYER_ROWS]], device=reference.device) for name, ids in inputs.items()}
        )
    return trace.LayersRecord(*(as_stored(torch.stack(kept)) for kept in found.values()))


def summarize_logits(logits: torch.Tensor, tempered: torch.Tensor) -> dict[str, torch.Tensor]:
    """The top-k logits, and the log-probability of all other tokens after the temperature."""
    top_logits, top_tokens = logits.topk(trace.top_count(logits.shape[-1]))
    inside = tempered.gather(-1, top_tokens).logsumexp(-1).cpu().double()
    outside = tempered.scatter(-1, top_tokens, -torch.inf).logsumexp(-1).cpu().double()
    share = outside - torch.logaddexp(inside, outside)
    return {"top_tokens": top_tokens, "top_logits": top_logits, "log_outside_mass": share}


def as_stored(tensor: torch.Tensor) -> np.ndarray:
    """As a trace stores it: int64 as int32, and bfloat16 as its bits."""
    stored = tensor.int() if tensor.dtype == torch.int64 else tensor
    return stored.cpu().view(torch.uint16 if tensor.dtype == torch.bfloat16 else stored.dtype).numpy().copy()


def require_finite(reference: Reference, logits: torch.Tensor) -> None:
    if not logits.isfinite().all():
        raise ValueError(
            f"The reference gave NaN or infinite logits in {reference.dtype}. Use --dtype bfloat16 or float32. If that "
            "fails too, its weights are damaged."
        )
