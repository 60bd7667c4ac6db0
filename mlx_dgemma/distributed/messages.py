"""A request as JSON, from which every rank builds its own. Nothing that a rank receives can run as code."""

import base64
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from ..config.sampler import SamplerConfig
from ..engine import infilling
from ..engine.base import BaseRequest
from ..engine.options import read_options
from ..engine.request import Request
from ..engine.scoring import ScoreRequest
from ..model.transformer import Network
from ..text.images import Patches
from ..text.prompt import PlacedImage, Prompt
from ..text.slots import Slot
from ..text.tokenizer import Tokenizer

Json = dict[str, Any]

# The prompt has the images by now, and each rank has its own of the others.
_NOT_SENT = ("images", "prompt_cache", "prompt_progress_callback")


def describe_request(request: BaseRequest) -> Json:
    options, prompt = request.context.options, request.prompt
    sent = {name: value for name, value in vars(options).items() if name not in _NOT_SENT}
    described = {
        "tokens": _describe_array(prompt.tokens),
        "images": [
            [start, _describe_array(each.levels), each.tokens, each.digest.hex()] for start, each in prompt.images
        ],
        "options": sent | {"sampler": options.sampler and asdict(options.sampler)},
    }
    if isinstance(request, ScoreRequest):
        return described | {"continuation": request.continuation}
    if isinstance(request, infilling.InfillRequest):
        template = [part if isinstance(part, str) else asdict(part) for part in request.template]
        return described | {"template": template, "classify": request.classify}
    assert isinstance(request, Request)
    return described | {"drafts": request.drafts}


def build_request(model: Network, tokenizer: Tokenizer, described: Json, own_options: Mapping[str, Any]) -> BaseRequest:
    images = tuple(
        PlacedImage(start, Patches(_build_array(*levels), tokens, bytes.fromhex(digest)))
        for start, levels, tokens, digest in described["images"]
    )
    prompt, options = Prompt(_build_array(*described["tokens"]), images), described["options"] | own_options
    options["sampler"] = options["sampler"] and SamplerConfig(**options["sampler"])
    if "continuation" in described:
        return ScoreRequest(model, tokenizer, prompt, read_options(options), described["continuation"])
    if "template" in described:
        template = [part if isinstance(part, str) else Slot(**part) for part in described["template"]]
        taken = {name: options.get(name) for name in infilling.OPTIONS}
        return infilling.InfillRequest(model, tokenizer, prompt, template, taken, described["classify"])
    return Request(model, tokenizer, prompt, read_options(options), described["drafts"])


def _describe_array(array: np.ndarray) -> list[Any]:
    return [array.dtype.str, array.shape, base64.b64encode(array.tobytes()).decode()]


def _build_array(dtype: str, shape: list[int], content: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(content), dtype).reshape(shape)
