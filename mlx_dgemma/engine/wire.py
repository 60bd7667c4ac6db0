"""Requests and responses as JSON. Only the listed types are built from it, so nothing received can run as code."""

import base64
import hashlib
import json
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from ..config.sampler import SamplerConfig
from ..sampling.logprobs import TokenLogprob
from ..text.patches import Patches
from ..text.prompt import PlacedImage, Prompt
from ..text.questions import TypedQuestion
from ..text.reply import Text, Thought
from ..text.slots import Slot
from ..text.tool_calls import ToolCall
from .calibration import QuestionFit
from .options import OutputOptions, SamplingOptions
from .requests import DecideRequest, InfillRequest, LogitsRequest, ReplyRequest, ScoreRequest
from .responses import Answer, Decision, Draft, FilledSlot, GenerationResponse, Infill, Progress, Score

_REQUESTS = (ReplyRequest, InfillRequest, DecideRequest, ScoreRequest, LogitsRequest)
_PARTS = (Prompt, PlacedImage, Patches, SamplingOptions, OutputOptions, SamplerConfig, Slot, TypedQuestion, QuestionFit)
_RESPONSES = (Progress, GenerationResponse, Infill, Decision, Score)
_RESPONSE_PARTS = (Draft, TokenLogprob, Text, Thought, ToolCall, FilledSlot, Answer)
_TYPES: dict[str, Any] = {kind.__name__: kind for kind in (*_REQUESTS, *_PARTS, *_RESPONSES, *_RESPONSE_PARTS)}


def encode(value: object) -> str:
    return json.dumps(_tagged(value))


def decode(text: str) -> Any:
    try:
        return _built(json.loads(text))
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"The message is not one of this version of mlx-dgemma ({error!r}).") from None


def layout_digest() -> str:
    """Of the types and their fields. Two installations can differ in these and have the same version."""
    layout = {name: _field_names(kind) for name, kind in _TYPES.items()}
    return hashlib.sha256(json.dumps(layout).encode()).hexdigest()[:8]


def _field_names(kind: Any) -> list[str]:
    return [each.name for each in fields(kind)] if is_dataclass(kind) else list(kind._fields)


def _tagged(value: Any) -> Any:
    """All but scalars and lists become {tag: content}, so that no user's dict can pass for one of our types."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, np.generic):
        return value.item()
    if _TYPES.get(name := type(value).__name__) is type(value):
        return {name: {each: _tagged(getattr(value, each)) for each in _field_names(type(value))}}
    if isinstance(value, list):
        return [_tagged(each) for each in value]
    if isinstance(value, tuple):
        return {"tuple": [_tagged(each) for each in value]}
    if isinstance(value, Mapping):
        return {"dict": [[_tagged(key), _tagged(each)] for key, each in value.items()]}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, np.ndarray):
        return {"array": [value.dtype.str, value.shape, base64.b64encode(value.tobytes()).decode()]}
    raise TypeError(f"a {name} is not plain data")


def _built(value: Any) -> Any:
    if isinstance(value, list):
        return [_built(each) for each in value]
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    if tag == "tuple":
        return tuple(_built(content))
    if tag == "dict":
        return dict(_built(content))
    if tag == "bytes":
        return base64.b64decode(content)
    if tag == "array":
        dtype, shape, encoded = content
        return np.frombuffer(base64.b64decode(encoded), dtype).reshape(shape)
    return _TYPES[tag](**{name: _built(each) for name, each in content.items()})
