"""The one request that every protocol's body becomes. Each field is applied, reported as ignored, or refused."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from ..api import PromptLike
from ..text.slots import Slot
from .decoding import read_decoding, sampler_fields
from .errors import ApiError, unsupported
from .fields import Body, Format, GenerationBody
from .settings import MAX_IMAGES, Settings

Json = dict[str, Any]

_NO_GRAMMAR = "the server takes a schema or a pattern. Send json_schema or regex"
_LOGPROBS = "ask /v1/chat/completions for a reply's logprobs, or /v1/completions, with echo for the prompt's too"
_CONTINUING = "send continue_final_message to /v1/chat/completions, or the whole prompt to /v1/completions"
_NO_FORCING = "the sampler cannot force or ban tokens. Leave it out"
_STATELESS = "this server stores nothing. Send the whole conversation as input, with the earlier replies' output"
OLD_TOOLS = "it is the old form of tools. Send tools"
# Refused unless the protocol declares them, since ignoring one would change what the answer means.
# Each has the reason for the message, and the values that are harmless.
_UNSUPPORTED: dict[str, tuple[str, tuple[object, ...]]] = {
    **dict.fromkeys(("response_format", "output_format"), (_NO_GRAMMAR, ({"type": "text"},))),
    **dict.fromkeys(("grammar", "structured_outputs", "guided_grammar"), (_NO_GRAMMAR, ("",))),
    **dict.fromkeys(("json_schema", "regex"), ("the template fixes the reply's shape. Leave it out", ("",))),  # infill
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice"), (_NO_GRAMMAR, ())),
    **dict.fromkeys(("logprobs", "prompt_logprobs"), (_LOGPROBS, (False,))),
    "top_logprobs": (_LOGPROBS, (0,)),
    **dict.fromkeys(("logit_bias", "stop_token_ids", "ignore_eos", "min_tokens"), (_NO_FORCING, (False, 0))),
    "functions": (OLD_TOOLS, ()),
    "function_call": (OLD_TOOLS, ("none", "auto")),
    "best_of": ("the server does not rank replies. Use n", (1,)),
    "modalities": ("the model writes only text", (["text"],)),
    "audio": ("the model writes only text", ()),
    "web_search_options": ("the server fetches nothing. Offer a tool that searches", ()),
    "mcp_servers": ("the server calls no other server. Offer their tools as tools", ()),
    "suffix": ("use /v1/infill to write before fixed text", ("",)),
    "continue_final_message": (_CONTINUING, (False,)),
    "add_generation_prompt": (_CONTINUING, (True,)),
    **dict.fromkeys(("previous_response_id", "conversation"), (_STATELESS, ())),
    "background": ("this server stores nothing. Wait for the reply, or stream it", (False,)),
}


@dataclass(frozen=True, kw_only=True)
class ApiRequest:
    prompts: list[PromptLike]  # each gets `n` choices, in a row
    options: Json  # as `stream_generate` takes them
    ignored: list[str]  # fields without effect
    n: int = 1
    stream: bool = False
    drafts: bool = False
    generates: bool = True  # False if scoring the prompts gives the whole answer
    scores_prompts: bool = False  # for echo with logprobs
    template: list[str | Slot] | None = None  # to fill, in place of a free reply

    @property
    def num_choices(self) -> int:
        return self.n * len(self.prompts)

    @property
    def num_engine_requests(self) -> int:
        return self.num_choices * self.generates + len(self.prompts) * self.scores_prompts

    @property
    def images(self) -> list[Json]:
        """The parts of its messages that are images."""
        chats = (prompt for prompt in self.prompts if isinstance(prompt, list) and prompt)
        contents = (message["content"] for chat in chats if isinstance(chat[0], dict) for message in chat)
        return [part for parts in contents if isinstance(parts, list) for part in parts if part["type"] == "image"]

    def seeds(self) -> list[int | None]:
        seed = self.options.get("seed")
        return [None if seed is None else (seed + choice) % 2**64 for choice in range(self.n)]


def make_request(
    body: Body, settings: Settings, prompts: list[Any], options: Json, no_effect: Mapping[str, object], **others: Any
) -> ApiRequest:
    """Adds the shared fields to what a protocol has read. The true entries of `no_effect` are reported as ignored."""
    _refuse_unsupported(body)
    seed = None if body.seed is None or body.seed == -1 else body.seed % 2**64
    options = options | {"seed": seed, "image_tokens": body.image_tokens}
    ignored = ["model"] * bool(body.model and body.model != settings.model_name)
    ignored += [
        *(name for name in body.unknown_fields() if name not in _UNSUPPORTED),
        *filter(no_effect.get, no_effect),
    ]
    if isinstance(body, GenerationBody):
        decoding, not_applied = read_decoding(body, settings)
        options |= decoding | {
            "retry_empty": body.retry_empty,
            "max_tokens": first_not_none(options.get("max_tokens"), settings.max_tokens),
            "stop": [stop for stop in options.get("stop") or () if stop],  # some clients send an empty string
        }
        options |= _read_constraint(body, options.get("json_schema"))
        if options["stop"] and (options["json_schema"], options["regex"]) != (None, None):
            options["stop"] = []  # one could cut the reply short of what it has to fit
            ignored.append("stop_sequences" if hasattr(body, "stop_sequences") else "stop")
        others["stream"] = bool(body.stream)
        ignored += not_applied
    else:
        options["sampler"] = replace(settings.sampler, **sampler_fields(body))
    request = ApiRequest(prompts=prompts, options=options, ignored=ignored, **others)
    if (images := len(request.images)) > MAX_IMAGES:
        raise ApiError(400, f"There are {images} images, and the limit is {MAX_IMAGES}. Send fewer.", param="messages")
    return request


def format_schema(path: str, given: Format | None) -> Json | None:
    if given is None or given.type == "text":
        return None
    if given.type == "json_object":
        return {"type": "object"}
    if (schema := (given.json_schema or given).given_schema) is None:
        raise ApiError(400, f"{path} has the type json_schema, but no schema. Add one.", param=path)
    return schema


def first_not_none(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


def text_part(text: str | None) -> Json:
    return {"type": "text", "text": text}


def image_part(path: str, url: str | None) -> Json:
    """Only data URLs: the library would open any other string as a path."""
    if not (url and url.startswith("data:")):
        message = f"{path}: the server fetches no URL and reads no file. Send the image as data:image/png;base64,..."
        raise ApiError(400, message, param=path, code="invalid_image_url")
    return {"type": "image", "image": url}


def join_paragraphs(parts: list[Json]) -> list[Json]:
    """Joins neighbouring text parts with a blank line. The template would put nothing between them."""
    joined: list[Json] = []
    for kind, run in groupby(parts, key=lambda part: part["type"]):
        alike = list(run)
        joined += [text_part("\n\n".join(part["text"] for part in alike))] if kind == "text" else alike
    return joined


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None = None) -> Json:
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def named_tool(name: object) -> Json:
    return {"type": "function", "function": {"name": name}}


def tool_message(call_id: str, parts: list[Json]) -> Json:
    parts = join_paragraphs(parts)
    only_text = all(part["type"] == "text" for part in parts)  # which every template takes as a string
    content = "".join(part["text"] for part in parts) if only_text else parts
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def assistant_message(text: str = "", thought: str = "", calls: Iterable[Json] = ()) -> Json:
    return {"role": "assistant", "content": text, "reasoning_content": thought, "tool_calls": list(calls)}


def _read_constraint(body: GenerationBody, from_format: Json | None) -> Json:
    if body.json_schema and from_format is not None:
        raise ApiError(400, "json_schema and the format each give a schema. Send one of them.", param="json_schema")
    return {"json_schema": body.json_schema or from_format, "regex": body.regex or None}


def _refuse_unsupported(body: Body) -> None:
    for name, (reason, harmless) in _UNSUPPORTED.items():
        value = body.extra(name)
        # The type is compared too: 0 == False, but `logprobs: 0` asks for something.
        if not any(value == each and type(value) is type(each) for each in (None, [], {}, *harmless)):
            raise unsupported(name, reason)
