"""A request's body, from its bytes to checked fields. Its size is measured as it arrives, before any is parsed."""

import json
from collections.abc import Mapping
from typing import TypeVar

from pydantic import ValidationError

from .errors import ApiError, InvalidBodyError
from .fields import ApiModel, is_nested_deeper, with_whole_characters
from .settings import MAX_BODY_BYTES, MAX_NESTING, MAX_VALUES

AnyBody = TypeVar("AnyBody", bound=ApiModel)

_NO_OBJECT = "The body must be a JSON object."
_NO_TYPE = "The body must be a JSON object, sent with the header Content-Type: application/json."
_TOO_DEEP = f"The body is nested more than {MAX_NESTING} levels deep. Flatten it."
_BYTES_PER_VALUE = 300  # an estimate, with the dict or pydantic model that holds it


class Upload:
    def __init__(
        self, headers: Mapping[str, str], needs_content_type: bool = True, max_bytes: int = MAX_BODY_BYTES
    ) -> None:
        self._max_bytes = max_bytes
        self._check_size(int(headers.get("content-length", 0)))
        self.size = self.values = 0
        content_type = headers.get("content-type", "").partition(";")[0].strip().lower()
        # A web page may post other types without asking first, and its browser always adds an Origin.
        may_be_untyped = not needs_content_type and "origin" not in headers
        self._is_json = may_be_untyped or content_type.endswith(("/json", "+json"))
        self._content = bytearray()
        self._in_string, self._open_escape = False, b""

    @property
    def parsed_memory(self) -> int:
        return self.size + _BYTES_PER_VALUE * self.values

    @property
    def memory(self) -> int:
        """The peak, during parsing, when the bytes and the decoded text are in memory too."""
        return self.parsed_memory + 2 * self.size

    def add(self, chunk: bytes) -> None:
        self.size += len(chunk)
        self._check_size(self.size)  # a chunked body declares no length
        self._count_values(chunk)
        if self.values > MAX_VALUES:
            raise ApiError(400, f"The body has more than {MAX_VALUES:,} values. Send less.")
        self._content += chunk

    def parse(self, kind: type[AnyBody]) -> AnyBody:
        """Can be called once: it frees the raw bytes."""
        content, self._content = self._content, bytearray()
        if not self._is_json:
            raise InvalidBodyError(_NO_TYPE, "model_attributes_type")
        if not content:
            raise InvalidBodyError(_NO_OBJECT, "missing")
        try:
            given = json.loads(content.decode("utf-8-sig"))
        except RecursionError:
            raise ApiError(400, _TOO_DEEP) from None
        except ValueError as error:
            raise InvalidBodyError(f"The body is not JSON in UTF-8: {error}.", "json_invalid") from None
        if not isinstance(given, dict):
            raise InvalidBodyError(_NO_OBJECT, "model_attributes_type")
        if is_nested_deeper(given, MAX_NESTING):
            raise ApiError(400, _TOO_DEEP)
        given = with_whole_characters(given)
        try:
            return kind.model_validate(given)
        except ValidationError as error:
            raise _explain(error, given) from None

    def _count_values(self, chunk: bytes) -> None:
        """Counts commas and opening brackets outside strings, since each value follows one. Nothing is parsed."""
        unescaped = (self._open_escape + chunk).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._open_escape = b"\\" if unescaped.endswith(b"\\") else b""
        pieces = unescaped.split(b'"')
        outside = b"".join(pieces[self._in_string :: 2])
        self._in_string ^= len(pieces) % 2 == 0
        self.values += sum(map(outside.count, b",[{"))

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise ApiError(413, f"The body is larger than {self._max_bytes // 10**6} MB. Send fewer or smaller images.")


def _explain(error: ValidationError, given: object) -> ApiError:
    # A union gives an error for each of its types. The deepest one is from the type that the client meant.
    problem = max(error.errors(), key=lambda each: (len(each["loc"]), not each["type"].endswith("_type")))
    location = []
    for depth, key in enumerate(problem["loc"], 1):  # `loc` also holds the names of a union's types
        found = isinstance(given, list) if isinstance(key, int) else isinstance(given, dict) and key in given
        if found or (problem["type"] == "missing" and depth == len(problem["loc"])):
            location.append(key)
        if found:
            given = given[key]  # type: ignore[index]
    reason = problem["msg"].replace(" after validation", "").rstrip(".")
    return InvalidBodyError(f"{reason}.", problem["type"], location)
