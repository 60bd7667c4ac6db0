"""Requests as JSON. Only the listed types are built from it, so nothing that is received can run as code."""

import base64
import json
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from ..config.sampler import SamplerConfig
from ..text.images import Patches
from ..text.prompt import PlacedImage, Prompt
from ..text.slots import Slot
from .options import OutputOptions, SamplingOptions
from .requests import InfillRequest, LogitsRequest, ReplyRequest, ScoreRequest

_REQUESTS = (ReplyRequest, InfillRequest, ScoreRequest, LogitsRequest)
_PARTS = (Prompt, PlacedImage, Patches, SamplingOptions, OutputOptions, SamplerConfig, Slot)
_TYPES: dict[str, Any] = {kind.__name__: kind for kind in (*_REQUESTS, *_PARTS)}


def encode(value: object) -> str:
    return json.dumps(_tagged(value))


def decode(text: str) -> Any:
    try:
        return _built(json.loads(text))
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"The message is not one of this version of mlx-dgemma ({error!r}).") from None


def _tagged(value: Any) -> Any:
    """All but scalars and lists become {tag: content}, so that no user's dict can pass for one of our types."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, np.generic):
        return value.item()
    if _TYPES.get(name := type(value).__name__) is type(value):
        names = [each.name for each in fields(value)] if is_dataclass(value) else value._fields
        return {name: {each: _tagged(getattr(value, each)) for each in names}}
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
