"""Every failure, in the shape that its client reads."""

import json
from collections.abc import Mapping
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Scope

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {404: "not_found_error", 413: "request_too_large", 500: "api_error", 503: "api_error"}
_OPENAI_TYPES = _TYPES | {500: "server_error", 503: "server_error"}
_MAX_MESSAGE = 1000  # a message can quote the request
CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"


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

    def for_openai(self) -> dict[str, Any]:
        kind = _OPENAI_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def for_anthropic(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        # Anthropic's errors have no code. Its agents compact their conversation when they see these words.
        message = "prompt is too long: " * (self.code == CONTEXT_LENGTH_EXCEEDED) + self.message
        return {"type": "error", "error": {"type": kind, "message": message}}

    def response(self, scope: Scope) -> Response:
        anthropic = scope["path"].startswith("/v1/messages") or "anthropic-version" in Headers(scope=scope)
        return json_response(self.for_anthropic() if anthropic else self.for_openai(), self.status, self.headers)


def unsupported(name: str, reason: str) -> ApiError:
    return ApiError(400, f"{name} is not supported: {reason}.", param=name, code="unsupported_parameter")


def json_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """In ASCII: a request's JSON can hold lone surrogates, which UTF-8 cannot."""
    return Response(json.dumps(content), status, headers, "application/json")
