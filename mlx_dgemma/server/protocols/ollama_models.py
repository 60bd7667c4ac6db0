"""Ollama's routes that describe models, and those that we lack."""

import hashlib
from functools import partial
from typing import NoReturn

from ... import __version__
from ...text import markers
from ..errors import ApiError
from ..fields import Json
from ..routes import Lookup, Route
from ..settings import Served
from .ollama import error_response, tagged_name

# Apps read from this which of Ollama's features they may use.
_API_VERSION = "0.14.0"
_FAMILY = "diffusion_gemma"
_NEVER = "2262-01-01T00:00:00Z"  # the model stays loaded
_ONE_MODEL = "This server has the one model that it was started with. To change it, run: mlx-dgemma serve --model MODEL"
_NO_EMBEDDINGS = "This model does not support embeddings. Set the app to take them from another server."
_OTHERS = "There is no such route. Under /api there are POST chat, generate and show, and GET tags, ps and version."
_ALL_METHODS = ("GET", "HEAD", "POST", "DELETE")


def _details() -> Json:
    known = {"format": "safetensors", "family": _FAMILY, "families": [_FAMILY]}
    return known | dict.fromkeys(("parent_model", "parameter_size", "quantization_level"), "")


def _entry(served: Served) -> Json:
    name = tagged_name(served.settings.model_name)
    digest = hashlib.sha256(name.encode()).hexdigest()  # apps use it as a key
    return {
        "name": name,
        "model": name,
        "size": served.model.weights.held_bytes(),
        "digest": digest,
        "details": _details(),
    }


def _tags(served: Served) -> Json:
    return {"models": [_entry(served) | {"modified_at": served.settings.started.isoformat()}]}


def _running(served: Served) -> Json:
    entry = _entry(served)
    loaded = {"expires_at": _NEVER, "size_vram": entry["size"], "context_length": served.model.context_length}
    return {"models": [entry | loaded]}


def _show(served: Served) -> Json:
    config, template = served.model.config, served.tokenizer.chat_template or ""
    able = {
        "completion": True,
        "vision": config.vision is not None,
        "tools": markers.TOOL in template,
        "thinking": markers.THINK in template,
    }
    return {
        "modelfile": "",
        "parameters": "",
        "template": template,
        "details": _details(),
        "model_info": {
            "general.architecture": _FAMILY,
            "general.basename": served.settings.model_name,
            f"{_FAMILY}.context_length": served.model.context_length,
            f"{_FAMILY}.block_count": len(config.text.layers),
            f"{_FAMILY}.embedding_length": config.text.hidden_size,
        },
        "capabilities": [name for name, can in able.items() if can],
        "modified_at": served.settings.started.isoformat(),
    }


def _version(served: Served) -> Json:
    return {"version": _API_VERSION, "mlx_dgemma": __version__}


def _refuse(status: int, message: str, served: Served) -> NoReturn:
    raise ApiError(status, message)


def _lacking(name: str, status: int, message: str) -> Lookup:
    answer = partial(_refuse, status, message)
    return Lookup(path=f"/api/{name}", errors=error_response, answer=answer, methods=_ALL_METHODS, is_documented=False)


ROUTES: list[Route] = [
    Lookup(path="/api/tags", errors=error_response, answer=_tags),
    Lookup(path="/api/ps", errors=error_response, answer=_running),
    Lookup(path="/api/show", errors=error_response, answer=_show, methods=("POST",)),
    Lookup(path="/api/version", errors=error_response, answer=_version),
    # Ollama's command and apps check with these that a server is there.
    *(
        Lookup(path=path, errors=None, answer=_version, methods=("HEAD",), is_documented=False)
        for path in ("/", "/api/tags", "/api/version")
    ),
    *(_lacking(name, 400, _NO_EMBEDDINGS) for name in ("embed", "embeddings")),
    *(_lacking(name, 400, _ONE_MODEL) for name in ("pull", "push", "create", "copy", "delete")),
    _lacking("{other:path}", 404, _OTHERS),
]
