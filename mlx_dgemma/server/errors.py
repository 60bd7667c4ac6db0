"""Failures, whatever the protocol. Each protocol gives them the shape that its clients read."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from starlette.responses import Response

_MAX_MESSAGE = 1000  # a message can quote the request
CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        if len(message) > _MAX_MESSAGE:
            message = f"{message[: _MAX_MESSAGE // 2]} ... {message[-_MAX_MESSAGE // 2 :]}"
        self.status, self.message, self.param, self.code, self.headers = status, message, param, code, headers


class InvalidBodyError(ApiError):
    """The body is not what the route declares. `kind` is pydantic's name for the fault."""

    def __init__(self, reason: str, kind: str, location: Sequence[str | int] = ()) -> None:
        param = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in location).lstrip(".")
        super().__init__(400, f"{param}: {reason}" if param else reason, param=param or None)
        self.reason, self.kind, self.location = reason, kind, tuple(location)


ErrorShape = Callable[[ApiError], "Response"]


def error_type(status: int, of_server: str) -> str:
    """OpenAI, Anthropic and TypeSafe agree on the names of a client's faults, and differ on the server's."""
    return of_server if status >= 500 else _TYPES.get(status, "invalid_request_error")


def unsupported(name: str, reason: str) -> ApiError:
    return ApiError(400, f"{name} is not supported: {reason}.", param=name, code="unsupported_parameter")


def json_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    from starlette.responses import Response  # here, since --keep-alive runs the queue without the server extra

    return Response(json.dumps(content), status, headers, "application/json")
