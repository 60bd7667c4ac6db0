"""Every failure, in OpenAI's shape."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from starlette.responses import Response

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_MAX_MESSAGE = 1000  # a message can quote the request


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
        self.status, self.headers = status, headers
        kind = "server_error" if status >= 500 else _TYPES.get(status, "invalid_request_error")
        if len(message) > _MAX_MESSAGE:
            message = f"{message[: _MAX_MESSAGE // 2]} ... {message[-_MAX_MESSAGE // 2 :]}"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> Response:
        return json_response(self.body, self.status, self.headers)


def json_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """In ASCII: a request's JSON can hold lone surrogates, which UTF-8 cannot."""
    return Response(json.dumps(content), status, headers, "application/json")


def from_validation(problems: Sequence[Mapping[str, Any]]) -> ApiError:
    # A field that takes several types has a problem for each. The deepest is the one that was meant.
    problem = max(problems, key=lambda each: len(each["loc"]))
    if problem["type"] == "json_invalid":
        return ApiError(400, f"The body is not JSON: {problem['ctx']['error']} at character {problem['loc'][-1]}.")
    message = problem["msg"].removeprefix("Value error, ").rstrip(".")
    place = [part for part in problem["loc"][1:] if isinstance(part, int) or _is_field(part)]
    if place:
        param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place).lstrip(".")
        return ApiError(400, f"{param}: {message}.", param=param)
    if not isinstance(problem["input"], dict | str):
        message = "The body must be a JSON object, sent with the header Content-Type: application/json"
    return ApiError(400, f"{message}.")


def _is_field(name: str) -> bool:
    """Pydantic also lists the type that it tried."""
    return name.isidentifier() and name.islower() and name not in ("str", "int", "bool")
