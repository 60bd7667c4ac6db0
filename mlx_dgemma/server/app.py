"""The routes."""

import base64
import hashlib
import re
import time
from importlib.resources import files
from typing import Any

import mlx.core as mx
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import HTMLResponse, Response

from .. import __version__
from .answering import IGNORED_HEADER, Answerer
from .bodies import ChatBody, CompletionBody
from .errors import ApiError, from_validation, json_response
from .guard import Guard
from .settings import MAX_NESTING, Settings

_ROUTES = "POST /v1/chat/completions, POST /v1/completions, GET /v1/models and GET /health"
# Declaring "4XX" also keeps FastAPI's 422 out of the schema.
_FAILURES: dict[int | str, dict[str, Any]] = {"4XX": {"description": "An error in OpenAI's shape"}}
_STREAMS: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}


def make_app(answerer: Answerer, settings: Settings, context_length: int) -> FastAPI:
    # FastAPI's own documentation pages load scripts from elsewhere.
    app = FastAPI(title="mlx-dgemma", version=__version__, docs_url=None, redoc_url=None, responses=_FAILURES)
    card = {
        "id": settings.model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "mlx-dgemma",
        "context_length": context_length,
    }
    page = (files(__package__) / "page.html").read_text(encoding="utf-8")

    @app.post("/v1/chat/completions", responses=_STREAMS)
    async def chat_completions(body: ChatBody, request: Request) -> Response:
        return await answerer.answer(body, request)

    @app.post("/v1/completions", responses=_STREAMS)
    async def completions(body: CompletionBody, request: Request) -> Response:
        return await answerer.answer(body, request)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        if name != settings.model_name:
            raise ApiError(404, f"The only model here is {settings.model_name!r}.", code="model_not_found")
        return json_response(card)

    @app.get("/health")
    async def health() -> Response:
        memory = {"active_bytes": mx.get_active_memory(), "prompt_cache_bytes": answerer.prompt_cache.nbytes}
        return json_response({"status": "ok", **answerer.worker.counts(), **memory})

    @app.get("/", response_class=HTMLResponse)
    async def chat_page() -> Response:
        return HTMLResponse(page, headers={"Content-Security-Policy": _policy_for(page)})

    for kind in (ApiError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _answer_failure)
    app.add_middleware(Guard, settings)
    if settings.allowed_origins:  # outside the guard, since a browser's preflight has no key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=[IGNORED_HEADER],
        )
    return app


async def _answer_failure(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        error = from_validation(error.errors())
    elif isinstance(error, HTTPException):
        error = ApiError(error.status_code, _explain(request, error), headers=error.headers)
    elif not isinstance(error, ApiError):
        error = ApiError(500, f"The server failed with {type(error).__name__}. Its log has the details.")
    return error.response()


def _explain(request: Request, error: HTTPException) -> str:
    if error.status_code in (404, 405):
        return f"There is no {request.method} {request.scope['path']}. The routes are {_ROUTES}."
    if isinstance(error.__cause__, RecursionError):
        return f"The body is nested more than {MAX_NESTING} levels deep. Flatten it."
    if isinstance(error.__cause__, ValueError):
        return f"The body is not JSON in UTF-8: {error.__cause__}"
    return error.detail


def _policy_for(page: str) -> str:
    """The browser runs the page's own script and style, and loads nothing else."""
    rules = ["default-src 'none'", "connect-src 'self'", "img-src data:", "base-uri 'none'", "frame-ancestors 'none'"]
    for tag, content in re.findall(r"<(script|style)>(.*?)</\1>", page, re.DOTALL):
        rules.append(f"{tag}-src 'sha256-{base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()}'")
    return "; ".join(rules)
