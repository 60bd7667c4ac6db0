"""From a request's body to what the engine is to generate, with nothing dropped unsaid."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

from ..config.sampler import SamplerConfig
from ..generation.api import PromptLike
from ..generation.options import as_tuple
from ..text import markers
from ..text.tokenizer import Tokenizer
from .bodies import Body, ChatBody, CompletionBody, Fields, ImageUrl, Message, Part
from .errors import ApiError
from .settings import MAX_CHOICES, MAX_IMAGES, Settings

_NO_GRAMMAR = "the sampler cannot hold a reply to a format. Describe the format in the prompt, or offer a tool"
_NO_LOGPROBS = "a canvas is denoised as a whole, so its tokens have no left-to-right probabilities. Leave it out"
_OLD_TOOLS = "it is the old form of tools. Send tools"
_NO_FORCING = "the sampler cannot force or ban tokens. Leave it out"
# Passing over one of these would change what the answer means. Each has its reason, and values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[str, tuple[object, ...]]] = {
    "response_format": (_NO_GRAMMAR, ({"type": "text"},)),
    **dict.fromkeys(("grammar", "json_schema", "structured_outputs", "guided_grammar"), (_NO_GRAMMAR, ("",))),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice"), (_NO_GRAMMAR, ())),
    **dict.fromkeys(("logprobs", "prompt_logprobs"), (_NO_LOGPROBS, (False,))),
    "top_logprobs": (_NO_LOGPROBS, (0,)),
    **dict.fromkeys(("logit_bias", "stop_token_ids", "ignore_eos", "min_tokens"), (_NO_FORCING, (False, 0))),
    "functions": (_OLD_TOOLS, ()),
    "function_call": (_OLD_TOOLS, ("none", "auto")),
    "best_of": ("there are no probabilities to rank replies by. Use n", (1,)),
    "modalities": ("the model writes only text", (["text"],)),
    "audio": ("the model writes only text", ()),
    "web_search_options": ("the server fetches nothing. Offer a tool that searches", ()),
    "suffix": ("only the Python function infill writes before fixed text", ("",)),
    "continue_final_message": ("every reply is a new turn. Use /v1/completions", (False,)),
    "add_generation_prompt": ("every reply is a new turn. Use /v1/completions", (True,)),
}


@dataclass(frozen=True, kw_only=True)
class Order:
    body: Body
    prompts: list[PromptLike]  # each gets `n` choices, in a row
    options: dict[str, Any]
    ignored: list[str]
    one_call: bool = False

    @property
    def n(self) -> int:
        return self.body.n or 1

    @property
    def choices(self) -> int:
        return self.n * len(self.prompts)

    @property
    def offers_tools(self) -> bool:
        return bool(self.options.get("tools"))

    def seeds(self) -> list[int | None]:
        seed = self.body.seed
        return [None if seed is None or seed == -1 else (seed + choice) % 2**64 for choice in range(self.n)]


def read_chat(body: ChatBody, settings: Settings) -> Order:
    if body.tool_choice not in (None, "auto", "none"):
        raise _unsupported("tool_choice", "the sampler cannot force a call. Use auto, and ask for it in the prompt")
    parts = [part for message in body.messages if isinstance(message.content, list) for part in message.content]
    if (images := sum(part.type == "image_url" for part in parts)) > MAX_IMAGES:
        raise ApiError(400, f"There are {images} images, and the limit is {MAX_IMAGES}. Send fewer.", param="messages")
    tools = [] if body.tool_choice == "none" else body.tools or []
    unused = {
        "tools.function.strict": any(tool.function.strict for tool in tools),
        "image_url.detail": any(getattr(part.image_url, "detail", None) not in (None, "auto") for part in parts),
        "messages.name": any(message.name and message.role != "tool" for message in body.messages),
    }
    options = _options(body, settings) | {
        "enable_thinking": _thinks(body, settings),
        "tools": [{"function": tool.function.model_dump(exclude={"strict"}, exclude_none=True)} for tool in tools],
    }
    return Order(
        body=body,
        prompts=[[_message(f"messages[{index}]", message) for index, message in enumerate(body.messages)]],
        options=options,
        ignored=[*_ignored(body, settings), *filter(unused.get, unused)],
        one_call=body.parallel_tool_calls is False,
    )


def read_completion(body: CompletionBody, settings: Settings, tokenizer: Tokenizer) -> Order:
    if len(body.prompts) * (body.n or 1) > MAX_CHOICES:
        raise ApiError(400, f"The prompts times n make more than {MAX_CHOICES} choices. Send fewer.", param="prompt")
    # Clients send plain text, and without its first token the model writes badly.
    start = markers.BOS if markers.BOS in tokenizer.vocabulary.markers else ""
    return Order(
        body=body,
        prompts=[start + each.removeprefix(start) if isinstance(each, str) else each for each in body.prompts],
        options=_options(body, settings) | {"raw": True},
        ignored=list(_ignored(body, settings)),
    )


def _options(body: Body, settings: Settings) -> dict[str, Any]:
    for name, (reason, harmless) in _UNSUPPORTED.items():
        value = (body.model_extra or {}).get(name)
        # By type too: a completion's `logprobs: 0` asks for something, and `false` does not.
        if not any(value == each and type(value) is type(each) for each in (None, [], {}, *harmless)):
            raise _unsupported(name, reason)
    if body.drafts and not body.stream:
        raise ApiError(400, "drafts are sent only in a stream. Set stream to true.", param="drafts")
    limits = {body.max_tokens, body.max_completion_tokens} - {None}
    if len(limits) > 1:
        raise ApiError(400, "max_tokens and max_completion_tokens differ. Send one of them.", param="max_tokens")
    sampler = body.model_dump(include={field.name for field in fields(SamplerConfig)}, exclude_none=True)
    return {
        "max_tokens": limits.pop() if limits else settings.max_tokens,
        "stop": [stop for stop in as_tuple(body.stop) if stop],  # a form's empty field
        "retry_empty": body.retry_empty,
        "sampler": replace(settings.sampler, **sampler),
    }


def _thinks(body: ChatBody, settings: Settings) -> bool:
    by_template = body.chat_template_kwargs.enable_thinking if body.chat_template_kwargs else None
    by_effort = None if body.reasoning_effort is None else body.reasoning_effort != "none"
    asked = (body.enable_thinking, by_template, by_effort)
    return next((each for each in asked if each is not None), settings.think)


def _ignored(body: Body, settings: Settings) -> Iterator[str]:
    if body.model and body.model != settings.model_name:
        yield "model"
    yield from (name for name in _undeclared(body) if name not in _UNSUPPORTED)
    for group in ("stream_options", "chat_template_kwargs"):
        if isinstance(inner := getattr(body, group, None), Fields):
            yield from (f"{group}.{name}" for name in _undeclared(inner))


def _undeclared(given: Fields) -> list[str]:
    return [name for name, value in (given.model_extra or {}).items() if value is not None]


def _message(place: str, message: Message) -> dict[str, Any]:
    """Of the declared fields alone: the library would take others, such as a part's `path`, for files to read."""
    if (message.model_extra or {}).get("function_call"):
        raise _unsupported(f"{place}.function_call", _OLD_TOOLS)
    read = message.model_dump(include=set(Message.model_fields) - {"content"}, exclude_none=True)
    if message.role == "developer":  # the template knows that name only in the first message
        read["role"] = "system"
    if not isinstance(message.content, list):
        return read | {"content": "" if message.content is None and message.role == "tool" else message.content}
    return read | {"content": [_part(f"{place}.content[{index}]", part) for index, part in enumerate(message.content)]}


def _part(place: str, part: Part) -> dict[str, Any]:
    if part.type == "text":
        return {"type": "text", "text": part.text}
    url = part.image_url.url if isinstance(part.image_url, ImageUrl) else part.image_url
    if not (url and url.startswith("data:")):
        message = f"{place}: the server fetches no URL and reads no file. Send the image as data:image/png;base64,..."
        raise ApiError(400, message, param=place, code="invalid_image_url")
    return {"type": "image", "image": url}


def _unsupported(name: str, reason: str) -> ApiError:
    return ApiError(400, f"{name} is not supported: {reason}.", param=name, code="unsupported_parameter")
