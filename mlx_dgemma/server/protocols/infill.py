"""`/v1/infill`: a reply whose text is fixed but for its slots."""

from dataclasses import asdict

from pydantic import ConfigDict, Field

from ...engine.responses import Infill
from ...text.slots import Slot
from ..api_request import ApiRequest, make_request
from ..errors import unsupported
from ..fields import ApiModel, Body, FailFastList, Json
from ..jobs import Update
from ..routes import Protocol, Route
from ..settings import MAX_TEMPLATE_PARTS, Served
from ..writer import Writer, new_id
from .chat import ChatMessages, read_messages
from .openai import error_response


class TemplateSlot(ApiModel):
    model_config = ConfigDict(extra="forbid")  # or a misspelt `choices` would make a free slot

    max_tokens: int | None = Field(None, ge=1)
    choices: FailFastList[str] | None = None


class InfillBody(Body):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"messages": [{"role": "user", "content": "Snow?"}], "template": [{"choices": ["y", "n"]}]}]
        }
    )

    messages: ChatMessages
    template: FailFastList[str | TemplateSlot] = Field(min_length=1, max_length=MAX_TEMPLATE_PARTS)


def read(body: InfillBody, served: Served) -> ApiRequest:
    if body.extra("stream"):
        raise unsupported("stream", "a template's slots are filled together. Leave it out")
    template = [part if isinstance(part, str) else Slot(**part.model_dump()) for part in body.template]
    return make_request(body, served.settings, read_messages(body.messages), {}, {}, template=template)


class InfillWriter(Writer):
    def __init__(self, body: InfillBody, request: ApiRequest, served: Served) -> None:
        super().__init__(body, request, served)
        self._response: Json = {"id": new_id("infill-"), "object": "infill", "model": served.settings.model_name}

    def opening(self, prompt_tokens: int) -> list[Json]:
        self._response["usage"] = {"prompt_tokens": prompt_tokens}
        return []

    def add(self, index: int, update: Update) -> list[Json]:
        assert isinstance(update, Infill)
        slots = [{key: value for key, value in asdict(slot).items() if value is not None} for slot in update.slots]
        denoising = {"steps": update.denoising_steps, "converged": update.converged}
        self._response |= {"text": update.text, "slots": slots, "denoising": denoising}
        return []

    def full_response(self) -> Json:
        return self._response


ROUTES: list[Route] = [
    Protocol(path="/v1/infill", errors=error_response, body=InfillBody, read=read, writer=InfillWriter)
]
