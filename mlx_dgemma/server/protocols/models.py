"""`/v1/models`, with OpenAI's fields, Anthropic's and System One's."""

from ..fields import Json
from ..routes import Lookup, Route
from ..settings import Served


def model_card(served: Served) -> Json:
    name, started, length = served.settings.model_name, served.settings.started, served.model.context_length
    openai = {"object": "model", "created": int(started.timestamp()), "owned_by": "mlx-dgemma"}
    anthropic = {"type": "model", "created_at": started.isoformat(), "display_name": name, "lifecycle": "active"}
    return {"id": name, **openai, **anthropic, "context_length": length, "max_input_tokens": length}


def model_list(served: Served) -> Json:
    card = model_card(served)
    page = {"object": "list", "data": [card], "has_more": False, "first_id": card["id"], "last_id": card["id"]}
    released = served.settings.started.date().isoformat()
    return page | {"models": [{"name": card["id"], "description": "Served by mlx-dgemma", "release_date": released}]}


ROUTES: list[Route] = [
    Lookup(path="/v1/models", errors=None, answer=model_list),
    Lookup(path="/v1/models/{name:path}", errors=None, answer=model_card),  # any name gets the one model
]
