"""The request fields that all protocols share. The server acts only on declared fields, and reports the others."""

import operator
from collections.abc import Iterator
from functools import reduce
from typing import Annotated, Any, ClassVar, Literal, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Discriminator, Field, GetCoreSchemaHandler, GetJsonSchemaHandler, Tag
from pydantic_core import CoreSchema

from ..config.sampler import MAX_CANVAS_LENGTH
from ..text.documents import without_surrogates
from .settings import MAX_STEPS, MAX_STOP_CHARACTERS, MAX_STOPS

Json = dict[str, Any]
T = TypeVar("T")
# Validation stops at the first bad item: an error for each item of a long list would take seconds.
FailFastList = Annotated[list[T], Field(fail_fast=True)]
Tagged = Annotated[T, Field(discriminator="type")]
Stop = Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]
Stops = Annotated[FailFastList[Stop], Field(max_length=MAX_STOPS)]
TokenLimit = Annotated[int, Field(ge=-1, description="-1 for no limit.")]
# These do not bear on the reply, so they are not reported.
_BOOKKEEPING = ("id", "index", "signature", "cache_control", "prompt_cache_breakpoint")


class ApiModel(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)
    # What a body is told that has a constraint in a field that it does not declare.
    ON_CONSTRAINTS: ClassVar[str] = "the template fixes the reply's shape. Leave it out"

    def extra(self, name: str) -> object:
        return (self.model_extra or {}).get(name)

    def unknown_fields(self) -> Iterator[str]:
        """The names that were sent but are not declared, here and in nested objects and lists."""
        for name, value in (self.model_extra or {}).items():
            if value not in (None, [], "") and name not in _BOOKKEEPING and (name, value) != ("status", "completed"):
                yield name
        for group, value in vars(self).items():
            for inner in value if isinstance(value, list) else [value]:
                if isinstance(inner, ApiModel):
                    yield from (f"{group}.{name}" for name in inner.unknown_fields())


class OtherItem(ApiModel):
    """A part or an item of a type that the protocol does not declare. A note stands for it as a whole."""

    type: str

    @property
    def fields(self) -> Json:
        return dict(self.model_extra or {})

    def unknown_fields(self) -> Iterator[str]:
        yield from ()


class _ByTypeOrOther:
    """Has pydantic choose a union's member by `type`, and take `OtherItem` where none has that type."""

    def __get_pydantic_core_schema__(self, union: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        members = get_args(union)
        names = {kind: each.__name__ for each in members for kind in get_args(each.model_fields["type"].annotation)}

        def choose(item: object) -> str:
            kind = item.get("type") if isinstance(item, dict) else getattr(item, "type", None)
            return names.get(str(kind), OtherItem.__name__)

        tagged = reduce(operator.or_, (Annotated[each, Tag(each.__name__)] for each in members))
        return handler.generate_schema(Annotated[tagged, Discriminator(choose)])

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: GetJsonSchemaHandler) -> Json:
        return {"anyOf": handler(schema)["oneOf"]}  # `OtherItem` fits them all


TaggedOrOther = Annotated[T, _ByTypeOrOther()]


def is_nested_deeper(value: object, levels: int) -> bool:
    level: list[Any] = [value]
    for _ in range(levels):
        nested = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in nested for item in items if isinstance(item, dict | list)]
        if not level:
            return False
    return True


def with_whole_characters(value: Any) -> Any:
    """JSON can spell half a character, and agents that cut a long result send such halves."""
    if isinstance(value, dict):
        return {without_surrogates(key): with_whole_characters(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_whole_characters(item) for item in value]
    return without_surrogates(value) if isinstance(value, str) else value


class Body(ApiModel):
    model: str | None = Field(None, description="Any name gets the one model that is served.")
    seed: int | None = Field(None, ge=-(2**63), lt=2**64, description="-1 for a random one.")
    image_tokens: int | None = Field(None, description="For each image: 70, 140, 280, 560 or 1120.")
    canvas_length: int | None = Field(None, ge=1, le=MAX_CANVAS_LENGTH)
    max_denoising_steps: int | None = Field(None, ge=1, le=MAX_STEPS)
    # Within these, no temperature overflows or vanishes in float32.
    t_max: float | None = Field(None, ge=1e-6, le=1e6)
    t_min: float | None = Field(None, ge=0, le=1e6)
    entropy_bound: float | None = Field(None, gt=0)
    confidence_threshold: float | None = Field(None, gt=0, le=1e6)
    stability_threshold: int | None = Field(None, ge=0)
    fast: bool | None = Field(None, description="Changes the algorithm.")


class PredictedText(ApiModel):
    type: Literal["text"] = "text"
    text: str


class PredictedOutput(ApiModel):
    type: Literal["content"] = "content"
    content: str | FailFastList[PredictedText]


class SchemaFields(ApiModel):
    name: str | None = None
    description: str | None = None
    strict: bool | None = Field(None, description="The reply fits the schema either way.")
    given_schema: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(SchemaFields):
    type: Literal["text", "json_object", "json_schema"] | None = None
    json_schema: SchemaFields | None = Field(None, description="Where chat completions have the schema.")


class GenerationBody(Body):
    ON_CONSTRAINTS = "this route takes a schema or a pattern. Send json_schema or regex"

    stream: bool | None = None
    retry_empty: bool | None = None
    decoding: Literal["diffusion", "causal", "auto"] | None = None
    # Diffusion ignores these, so their ranges are checked only where they apply.
    temperature: Annotated[float, Field(strict=False, le=1e6)] | None = None
    top_p: Annotated[float, Field(strict=False)] | None = None
    top_k: Annotated[int, Field(strict=False)] | None = None
    min_p: Annotated[float, Field(strict=False)] | None = None
    repetition_penalty: Annotated[float, Field(strict=False)] | None = None
    presence_penalty: Annotated[float, Field(strict=False)] | None = None
    frequency_penalty: Annotated[float, Field(strict=False)] | None = None
    # llama.cpp's clients send an empty list.
    logit_bias: dict[str, float] | Annotated[list[Any], Field(max_length=0)] | None = None
    speculate: bool | None = None
    prediction: str | PredictedOutput | None = None
    json_schema: dict[str, Any] | None = Field(None, description="The reply is JSON that fits it.")
    regex: str | None = Field(None, description="The whole reply matches it.")
