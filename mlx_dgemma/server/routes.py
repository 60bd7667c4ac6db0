"""The kinds of route. Each module in `protocols` lists its own, with the shape of their errors."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .api_request import ApiRequest
from .errors import ErrorShape
from .fields import ApiModel, Json
from .settings import MAX_BODY_BYTES, Served
from .writer import Writer


@dataclass(frozen=True, kw_only=True)
class Protocol:
    """A POST that runs the model."""

    path: str
    errors: ErrorShape
    body: type[ApiModel]
    read: Callable[[Any, Served], ApiRequest | Json]  # or the whole answer, where that needs no pass
    writer: type[Writer]
    needs_content_type: bool = True  # a web page's request needs it anyway
    max_body_bytes: int = MAX_BODY_BYTES


@dataclass(frozen=True, kw_only=True)
class TokenCount:
    """A POST that takes a protocol's body, and answers only with the length of its prompt."""

    path: str
    protocol: Protocol
    other_fields: Json = field(default_factory=dict)

    @property
    def errors(self) -> ErrorShape:
        return self.protocol.errors


@dataclass(frozen=True, kw_only=True)
class Lookup:
    """A route whose answer does not depend on the request."""

    path: str
    errors: ErrorShape | None  # None if the clients of several protocols call it
    answer: Callable[[Served], Json]
    methods: tuple[str, ...] = ("GET",)
    is_documented: bool = True


Route = Protocol | TokenCount | Lookup
