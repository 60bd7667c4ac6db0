"""The app: the protocols' routes and the page, behind the guard."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

import mlx.core as mx
from fastapi import FastAPI, Request
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.routing import compile_path
from starlette.types import ASGIApp, Receive, Scope, Send

from .. import __version__
from . import page
from .errors import ApiError, json_response
from .guard import Guard, origins_pattern
from .handler import IGNORED_HEADER, Handler
from .protocols import ROUTES, errors_for_client
from .routes import Lookup, Protocol, Route, TokenCount
from .writer import StreamWriter

_SCHEMAS = "#/components/schemas/"
# Declaring "4XX" also keeps FastAPI's 422 out of the schema.
_FAILURES: dict[int | str, dict[str, Any]] = {"4XX": {"description": "An error in the protocol's shape"}}


def make_app(handler: Handler, routes: Sequence[Route] = ROUTES) -> FastAPI:
    settings = handler.served.settings
    # FastAPI's own documentation pages load scripts from elsewhere.
    app = FastAPI(title="mlx-dgemma", version=__version__, docs_url=None, redoc_url=None, responses=_FAILURES)
    for route in routes:
        _add_route(app, route, handler)

    @app.get("/health")
    async def health() -> Response:
        queue = {"preparing": handler.jobs.preparing, "queue_bytes": handler.jobs.held_bytes}
        memory = {"active_bytes": mx.get_active_memory(), "prompt_cache_bytes": handler.prompt_cache.nbytes}
        experts = {"resident_experts": handler.served.model.weights.resident_share}
        return json_response({"status": "ok", **handler.worker.counts(), **queue, **memory, **experts})

    app.include_router(page.router(settings, handler.served.model.config))
    app.openapi = partial(_with_bodies, app.openapi, routes)  # type: ignore[method-assign]
    for kind in (HTTPException, Exception):
        app.add_exception_handler(kind, partial(_error_response, routes))
    app.add_middleware(Guard, settings)
    app.add_middleware(_ErrorResponses, routes)
    if settings.allowed_origins:  # outside the guard, since a browser's preflight has no key
        app.add_middleware(
            CORSMiddleware,
            allow_origin_regex=origins_pattern(settings.allowed_origins),
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=[IGNORED_HEADER],
        )
    return app


def _add_route(app: FastAPI, route: Route, handler: Handler) -> None:
    """The handler reads the body. FastAPI would parse it on the event loop, and keep it until the reply ends."""
    described: dict[str, Any] = {"name": route.path.removeprefix("/v1").strip("/").replace("/", "_")}
    answer: Callable[[Request], Awaitable[Response]]
    if isinstance(route, Lookup):
        answer = partial(handler.look_up, route)
        described |= {"methods": list(route.methods), "include_in_schema": route.is_documented}
        names = compile_path(route.path)[2]
        parameters = [{"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in names]
        described["openapi_extra"] = {"parameters": parameters}
    else:
        if isinstance(route, TokenCount):
            answer, body = partial(handler.count_tokens, route), route.protocol.body
        else:
            answer, body = partial(handler.generate, route), route.body
            if issubclass(route.writer, StreamWriter):
                described["responses"] = {200: {"content": {route.writer.MEDIA_TYPE: {}}}}
        content = {"application/json": {"schema": {"$ref": _SCHEMAS + body.__name__}}}
        described |= {"methods": ["POST"], "openapi_extra": {"requestBody": {"required": True, "content": content}}}

    async def endpoint(request: Request) -> Response:
        return await answer(request)

    app.add_api_route(route.path, endpoint, **described)


def _with_bodies(routes_schema: Callable[[], dict[str, Any]], routes: Sequence[Route]) -> dict[str, Any]:
    bodies: Any = [(route.body, "validation") for route in routes if isinstance(route, Protocol)]
    _, definitions = models_json_schema(bodies, ref_template=_SCHEMAS + "{model}")
    return routes_schema() | {"components": {"schemas": definitions["$defs"]}}


class _ErrorResponses:
    """Answers the `ApiError`s of the guard and of the routes."""

    def __init__(self, app: ASGIApp, routes: Sequence[Route]) -> None:
        self._app, self._routes = app, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._app(scope, receive, send)
        except ApiError as error:
            response = await _error_response(self._routes, Request(scope), error)
            await response(scope, receive, send)


async def _error_response(routes: Sequence[Route], request: Request, error: Exception) -> Response:
    """In the shape that the request's route declares."""
    path = request.scope["path"]
    if isinstance(error, HTTPException):
        posts = ", ".join(route.path for route in routes if isinstance(route, Protocol))
        missing = f"There is no {request.method} {path}. The routes are POST {posts}, and GET /v1/models and /health."
        message = missing if error.status_code in (404, 405) else error.detail
        error = ApiError(error.status_code, message, headers=error.headers)
    elif not isinstance(error, ApiError):
        error = ApiError(500, f"The server failed with {type(error).__name__}. Its log has the details.")
    declared = next((route.errors for route in routes if compile_path(route.path)[0].match(path)), None)
    return (declared or errors_for_client(request.headers))(error)
