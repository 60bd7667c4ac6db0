"""The request fields that all protocols share. The server acts only on declared fields, and reports the others."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from ..config.sampler import MAX_CANVAS_LENGTH
from .settings import MAX_STEPS, MAX_STOP_CHARACTERS, MAX_STOPS

T = TypeVar("T")
# Validation stops at the first bad item: an error for each item of a long list would take seconds.
FailFastList = Annotated[list[T], Field(fail_fast=True)]
Tagged = Annotated[T, Field(discriminator="type")]
Stop = Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]
Stops = Annotated[FailFastList[Stop], Field(max_length=MAX_STOPS)]
TokenLimit = Annotated[int, Field(ge=-1, description="-1 for no limit.")]


class ApiModel(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)

    def extra(self, name: str) -> object:
        return (self.model_extra or {}).get(name)

    def unknown_fields(self) -> Iterator[str]:
        """The names that were sent but are not declared, here and in nested objects."""
        yield from (name for name, value in (self.model_extra or {}).items() if value is not None)
        for group in type(self).model_fields:
            if isinstance(inner := getattr(self, group), ApiModel):
                yield from (f"{group}.{name}" for name in inner.unknown_fields())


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
    text: str


class Prediction(ApiModel):
    type: Literal["content"] = "content"
    content: str | FailFastList[PredictedText]


class SchemaFields(ApiModel):
    name: str | None = None
    strict: bool | None = Field(None, description="The reply fits the schema either way.")
    given_schema: dict[str, Any] | None = Field(None, alias="schema")


class Format(SchemaFields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: SchemaFields | None = Field(None, description="Where chat completions have the schema.")


class GenerationBody(Body):
    stream: bool | None = None
    retry_empty: bool | None = None
    decoding: Literal["diffusion", "causal", "auto"] | None = None
    # Diffusion ignores these, so their ranges are checked only where they apply.
    temperature: Annotated[float, Field(strict=False, le=1e6)] | None = None
    top_p: Annotated[float, Field(strict=False)] | None = None
    top_k: Annotated[int, Field(strict=False)] | None = None
    min_p: Annotated[float, Field(strict=False)] | None = None
    speculate: bool | None = None
    prediction: str | Prediction | None = None
    json_schema: dict[str, Any] | Literal[""] | None = Field(None, description="The reply is JSON that fits it.")
    regex: str | None = Field(None, description="The whole reply matches it.")
