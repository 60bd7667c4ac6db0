"""The routes."""

from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from functools import partial
from typing import Any

import mlx.core as mx
from fastapi import FastAPI, Request
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

from .. import __version__
from . import page
from .errors import ApiError, json_response
from .guard import Guard
from .handler import IGNORED_HEADER, Handler
from .protocols import PROTOCOLS, TOKEN_COUNTS, Protocol
from .settings import Served

_SCHEMAS = "#/components/schemas/"
# Declaring "4XX" also keeps FastAPI's 422 out of the schema.
_FAILURES: dict[int | str, dict[str, Any]] = {"4XX": {"description": "An error in the protocol's shape"}}
_STREAMS: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}


def make_app(handler: Handler) -> FastAPI:
    settings, card = handler.served.settings, _model_card(handler.served)
    # FastAPI's own documentation pages load scripts from elsewhere.
    app = FastAPI(title="mlx-dgemma", version=__version__, docs_url=None, redoc_url=None, responses=_FAILURES)

    async def count_tokens(protocol: Protocol, request: Request) -> Response:
        count = {"input_tokens": await handler.count_tokens(protocol, request)}
        return json_response(count | {"object": "response.input_tokens"} if "responses" in request.url.path else count)

    for path, protocol in PROTOCOLS.items():
        _add_post(app, path, protocol, handler.generate, responses=_STREAMS)
    for path, protocol in TOKEN_COUNTS.items():
        _add_post(app, path, protocol, count_tokens)

    @app.get("/v1/models")
    async def models() -> Response:
        paging = {"has_more": False, "first_id": card["id"], "last_id": card["id"]}
        return json_response({"object": "list", "data": [card], **paging})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        if name != settings.model_name:
            raise ApiError(404, f"The only model here is {settings.model_name!r}.", code="model_not_found")
        return json_response(card)

    @app.get("/health")
    async def health() -> Response:
        queue = {"preparing": handler.jobs.preparing, "queue_bytes": handler.jobs.held_bytes}
        memory = {"active_bytes": mx.get_active_memory(), "prompt_cache_bytes": handler.prompt_cache.nbytes}
        return json_response({"status": "ok", **handler.worker.counts(), **queue, **memory})

    app.include_router(page.router(settings, handler.served.model.config))
    app.openapi = partial(_with_bodies, app.openapi)  # type: ignore[method-assign]
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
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


def _add_post(
    app: FastAPI, path: str, protocol: Protocol, answer: Callable[[Protocol, Request], Awaitable[Response]], **more: Any
) -> None:
    """The handler reads the body. FastAPI would parse it on the event loop, and keep it until the reply ends."""

    async def route(request: Request) -> Response:
        return await answer(protocol, request)

    content = {"application/json": {"schema": {"$ref": _SCHEMAS + protocol.body.__name__}}}
    name = path.removeprefix("/v1/").replace("/", "_")
    app.post(path, name=name, openapi_extra={"requestBody": {"required": True, "content": content}}, **more)(route)


def _with_bodies(routes_schema: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    bodies: Any = [(protocol.body, "validation") for protocol in PROTOCOLS.values()]
    _, definitions = models_json_schema(bodies, ref_template=_SCHEMAS + "{model}")
    return routes_schema() | {"components": {"schemas": definitions["$defs"]}}


def _model_card(served: Served) -> dict[str, Any]:
    """With OpenAI's fields and Anthropic's."""
    name, length = served.settings.model_name, served.model.config.text.max_position_embeddings
    now = datetime.now(UTC).replace(microsecond=0)
    openai = {"object": "model", "created": int(now.timestamp()), "owned_by": "mlx-dgemma", "context_length": length}
    anthropic = {"type": "model", "created_at": now.isoformat(), "display_name": name, "max_input_tokens": length}
    return {"id": name, **openai, **anthropic, "lifecycle": "active"}


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        routes = f"The routes are POST {', '.join(PROTOCOLS)}, and GET /v1/models and /health."
        missing = f"There is no {request.method} {request.scope['path']}. {routes}"
        message = missing if error.status_code in (404, 405) else error.detail
        error = ApiError(error.status_code, message, headers=error.headers)
    elif not isinstance(error, ApiError):
        error = ApiError(500, f"The server failed with {type(error).__name__}. Its log has the details.")
    return error.response(request.scope)
