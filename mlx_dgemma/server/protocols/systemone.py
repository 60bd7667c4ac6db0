"""`/v1/systemone`: TypeSafe's System One protocol for decisions."""

from typing import Any

from pydantic import ConfigDict, Field
from starlette.responses import Response

from ...engine.calibration import MAX_READS
from ...engine.decisions import Decider
from ...engine.responses import Answer, Decision
from ...text.questions import QuestionError, read_questions, read_state
from ..api_request import ApiRequest, AskedDecision
from ..content import IMAGE_NOT_FETCHED, Picture
from ..errors import ApiError, InvalidBodyError, error_type, json_response
from ..fields import ApiModel, FailFastList, Json
from ..jobs import Update
from ..routes import Protocol, Route
from ..settings import MAX_IMAGES, Served
from ..writer import Writer

_EXAMPLE: Json = {"state": "It snows.", "questions": {"cold": {"type": "noul", "instructions": "Is it cold?"}}}


class SystemOneBody(ApiModel):
    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})

    model: str | None = Field(None, description="Any name gets the one model that is served.")
    state: str | dict[str, Any] | list[Any]
    questions: dict[str, Any] = Field(description="By id. Each has type, and instructions or criteria.")
    # These three are not the protocol's.
    reads: int | None = Field(None, ge=1, le=MAX_READS, description="Draws of noise to average.")
    seed: int | None = Field(None, ge=0, lt=2**64)
    images: FailFastList[str] | None = Field(None, max_length=MAX_IMAGES, description="Data URLs.")


def read(body: SystemOneBody, served: Served) -> ApiRequest:
    try:
        questions = read_questions(body.questions)
    except QuestionError as error:
        raise InvalidBodyError(error.reason, "value_error", ("questions", *error.location)) from None
    pictures = []
    for index, url in enumerate(body.images or ()):
        if not url.startswith("data:"):
            raise InvalidBodyError(IMAGE_NOT_FETCHED, "value_error", ("images", index))
        pictures.append(Picture(f"images[{index}]", url, is_new=True))
    decider = Decider(served.model, served.tokenizer, questions, body.reads, body.seed or 0)
    for calibration in served.settings.calibrations:
        if calibration.fits_for(questions):
            decider.calibrate(calibration, "The server's calibration for these questions")
    ignored = list(body.unknown_fields())
    if body.model and body.model != served.settings.model_name:
        ignored.insert(0, "model")
    asked = AskedDecision(decider, pictures)
    return ApiRequest(source=[read_state(body.state)], options={"image_tokens": None}, ignored=ignored, decision=asked)


class SystemOneWriter(Writer):
    def __init__(self, body: SystemOneBody, request: ApiRequest, served: Served) -> None:
        super().__init__(body, request, served)
        self._questions = body.questions
        self._response: Json = {"model": served.settings.model_name}

    def add(self, index: int, update: Update) -> list[Json]:
        assert isinstance(update, Decision) and self.request.decision
        self._response |= {
            "answers": {name: _answer(self._questions[name], answer) for name, answer in update.answers.items()},
            "usage": {"input_tokens": update.prompt_tokens, "output_tokens": len(update.answers)},
            "x_cached_tokens": update.cached_tokens,
            "x_passes": update.passes,
            "x_calibrated": bool(self.request.decision.decider.fits),
        }
        return []

    def full_response(self) -> Json:
        return self._response


def _answer(question: Json, answer: Answer) -> Json:
    fields: Json = {"probabilities": answer.probabilities, "confidence": answer.confidence}
    if question["type"] == "noul":
        fields = {"noul": answer.probabilities["true"]}
    elif question["type"] == "choice":
        fields = {"choice": answer.choice, **fields}
    else:
        levels = (level if isinstance(level, str | dict | list) else str(level) for level in question["criteria"])
        fields = {"score": answer.score, "legend": dict(zip(answer.probabilities, levels, strict=True)), **fields}
    ours = {"x_coverage": answer.coverage, "x_spread": answer.spread, "x_abstained": answer.abstained}
    return {"type": question["type"], **fields, **ours}


def error_response(error: ApiError) -> Response:
    """A body that does not fit gets FastAPI's 422."""
    if isinstance(error, InvalidBodyError):
        fault = {"type": error.kind, "loc": ["body", *error.location], "msg": error.reason[:1000]}
        return json_response({"detail": [fault]}, 422)
    kind = error_type(error.status, "api_error")
    return json_response({"detail": {"error_type": kind, "message": error.message}}, error.status, error.headers)


ROUTES: list[Route] = [
    Protocol(path="/v1/systemone", errors=error_response, body=SystemOneBody, read=read, writer=SystemOneWriter)
]
