"""The errors of OpenAI's routes."""

from starlette.responses import Response

from ..errors import CONTEXT_LENGTH_EXCEEDED, ApiError, error_type, json_response
from ..fields import Json


def error_body(error: ApiError) -> Json:
    kind = error_type(error.status, "server_error")
    message = error.message
    if error.code == CONTEXT_LENGTH_EXCEEDED:  # some agents look for these words, and not for the code
        message = f"Your input exceeds the context window. {message}"
    return {"error": {"message": message, "type": kind, "param": error.param, "code": error.code}}


def error_response(error: ApiError) -> Response:
    return json_response(error_body(error), error.status, error.headers)
