"""One module for each API. Each reads its body into an `ApiRequest`, and writes the reply's parts in its own shapes."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..api_request import ApiRequest
from ..fields import Body
from ..settings import Served
from ..writer import Writer
from . import chat, completions, infill, messages, responses


class Protocol(NamedTuple):
    body: type[Body]
    read: Callable[[Any, Served], ApiRequest]
    writer: Callable[[Any, ApiRequest, Served], Writer]


PROTOCOLS = {
    "/v1/chat/completions": Protocol(chat.ChatBody, chat.read, chat.ChatWriter),
    "/v1/completions": Protocol(completions.CompletionBody, completions.read, completions.CompletionWriter),
    "/v1/responses": Protocol(responses.ResponsesBody, responses.read, responses.ResponsesWriter),
    "/v1/messages": Protocol(messages.MessagesBody, messages.read, messages.MessagesWriter),
    "/v1/infill": Protocol(infill.InfillBody, infill.read, infill.InfillWriter),
}
# These take a protocol's body, and answer only with the length of its prompt.
TOKEN_COUNTS = {
    "/v1/responses/input_tokens": PROTOCOLS["/v1/responses"],
    "/v1/messages/count_tokens": PROTOCOLS["/v1/messages"],
}
