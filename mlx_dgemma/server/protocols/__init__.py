"""One module for each API. Each reads its body into an `ApiRequest`, and owns its reply's framing and its errors."""

from collections.abc import Mapping

from ..errors import ErrorShape
from ..routes import Route
from . import chat, completions, infill, messages, models, ollama, ollama_models, openai, responses, systemone

ROUTES: list[Route] = [
    *chat.ROUTES,
    *completions.ROUTES,
    *responses.ROUTES,
    *messages.ROUTES,
    *infill.ROUTES,
    *systemone.ROUTES,
    *models.ROUTES,
    *ollama.ROUTES,
    *ollama_models.ROUTES,  # after Ollama's others, since its last takes every path that is left
]


def errors_for_client(headers: Mapping[str, str]) -> ErrorShape:
    """For a route that is no one protocol's."""
    return messages.error_response if "anthropic-version" in headers else openai.error_response
