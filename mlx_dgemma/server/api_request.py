"""The one request that every protocol's body becomes. Each field is applied, reported as ignored, or refused."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..config.checks import require_choice
from ..engine.decisions import Decider
from ..engine.requests import PromptLike
from ..text.patches import IMAGE_TOKENS
from ..text.slots import Slot
from .constraints import CONSTRAINT_FIELDS, AskedSchema, read_constraint, refuse_stray_constraints
from .content import Picture
from .decoding import read_decoding, sampler_fields
from .errors import ApiError, unsupported
from .fields import ApiModel, Body, GenerationBody, Json
from .settings import Settings
from .transcript import Transcript

_LOGPROBS = "ask /v1/chat/completions for a reply's logprobs, or /v1/completions, with echo for the prompt's too"
_CONTINUING = "send continue_final_message to /v1/chat/completions, or the whole prompt to /v1/completions"
_NO_FORCING = "the sampler cannot force or ban tokens. Leave it out"
_STATELESS = "this server stores nothing. Send the whole conversation as input, with the earlier replies' output"
_OLD_TOOLS = "it is the old form of tools. Send tools"
# Refused unless the protocol declares them, since ignoring one would change what the answer means.
# Each has the reason for the message, and the values that ask for nothing, beside null.
_UNSUPPORTED: dict[str, tuple[str, tuple[object, ...]]] = {
    **dict.fromkeys(("logprobs", "prompt_logprobs"), (_LOGPROBS, (False,))),
    "top_logprobs": (_LOGPROBS, (0,)),
    **dict.fromkeys(("logit_bias", "stop_token_ids", "ignore_eos", "min_tokens"), (_NO_FORCING, (False, 0, [], {}))),
    "functions": (_OLD_TOOLS, ([],)),
    "function_call": (_OLD_TOOLS, ("none", "auto")),
    "best_of": ("the server does not rank replies. Use n", (1,)),
    "modalities": ("the model writes only text", (["text"], [])),
    "audio": ("the model writes only text", ()),
    "web_search_options": ("the server fetches nothing. Offer a tool that searches", ()),
    "mcp_servers": ("the server calls no other server. Offer their tools as tools", ([],)),
    "suffix": ("use /v1/infill to write before fixed text", ("",)),
    "continue_final_message": (_CONTINUING, (False,)),
    "add_generation_prompt": (_CONTINUING, (True,)),
    **dict.fromkeys(("previous_response_id", "conversation"), (_STATELESS, ())),
    "background": ("this server stores nothing. Wait for the reply, or stream it", (False,)),
}
# Where a message names an option: at its start, or by a name with an underscore.
_OPTION = re.compile(r"^\w+|(?<= )[a-z]+_\w+")


class AskedDecision(NamedTuple):
    decider: Decider
    pictures: list[Picture]


@dataclass(frozen=True, kw_only=True)
class ApiRequest:
    source: Transcript | list[PromptLike]  # a conversation, or raw prompts of which each gets `n` choices in a row
    options: Json  # as `stream_generate` takes them
    ignored: list[str]  # fields without effect
    n: int = 1
    stream: bool = False
    drafts: bool = False
    may_shorten: bool = False  # whether a conversation that is too long loses its oldest messages
    generates: bool = True  # False if scoring the prompts gives the whole answer
    scores_prompts: bool = False  # for echo with logprobs
    template: list[str | Slot] | None = None  # to fill, in place of a free reply
    decision: AskedDecision | None = None  # about the one text in `source`, in place of a reply
    field_names: Mapping[str, str] = field(default_factory=dict)  # the protocol's, for options that it calls otherwise

    @property
    def num_prompts(self) -> int:
        return 1 if isinstance(self.source, Transcript) else len(self.source)

    @property
    def num_choices(self) -> int:
        return self.n * self.num_prompts

    @property
    def num_engine_requests(self) -> int:
        return (self.num_choices if self.generates else 0) + (self.num_prompts if self.scores_prompts else 0)

    @property
    def pictures(self) -> list[Picture]:
        """These must be decoded before `prompts` and `all_ignored` are read."""
        if self.decision:
            return self.decision.pictures
        return self.source.pictures if isinstance(self.source, Transcript) else []

    @property
    def prompts(self) -> list[PromptLike]:
        return [self.source.messages()] if isinstance(self.source, Transcript) else self.source

    @property
    def all_ignored(self) -> list[str]:
        return [*self.source.ignored, *self.ignored] if isinstance(self.source, Transcript) else self.ignored

    def refusal(self, error: Exception) -> ApiError:
        """For an error of the library's, with the protocol's names for the options in it."""
        named = (self.field_names.get(word) for word in _OPTION.findall(str(error)))
        message = _OPTION.sub(lambda word: self.field_names.get(word[0], word[0]), str(error))
        return ApiError(400, message, param=next(filter(None, named), None))

    def seeds(self) -> list[int | None]:
        seed = self.options.get("seed")
        return [None if seed is None else (seed + choice) % 2**64 for choice in range(self.n)]


def make_request(
    body: Body,
    settings: Settings,
    source: Transcript | list[Any],
    options: Json,
    no_effect: Mapping[str, object],
    schema: AskedSchema | None = None,
    **others: Any,
) -> ApiRequest:
    """Adds the shared fields to what a protocol has read. The true entries of `no_effect` are reported as ignored."""
    ignored = [*undeclared_fields(body), *filter(no_effect.get, no_effect)]
    if body.model and body.model != settings.model_name:
        ignored.insert(0, "model")
    if body.image_tokens is not None:
        require_choice("image_tokens", body.image_tokens, IMAGE_TOKENS)
    seed = None if body.seed is None or body.seed == -1 else body.seed % 2**64
    options = options | {"seed": seed, "image_tokens": body.image_tokens}
    if isinstance(body, GenerationBody):
        decoding, not_applied = read_decoding(body, settings)
        options |= decoding | read_constraint(body, schema)
        options |= {
            "retry_empty": body.retry_empty,
            "max_tokens": first_not_none(options.get("max_tokens"), settings.max_tokens),
            "stop": [stop for stop in options.get("stop") or () if stop],  # some clients send an empty string
        }
        if options["stop"] and (options["json_schema"], options["regex"]) != (None, None):
            options["stop"] = []  # one could cut the reply short of what it has to fit
            ignored.append("stop_sequences" if hasattr(body, "stop_sequences") else "stop")
        others["stream"] = bool(body.stream)
        ignored += not_applied
    else:  # a template has no fast mode, so the server's --fast does not apply
        options["sampler"] = replace(settings.sampler, **{"fast": False} | sampler_fields(body))
    if schema:
        others["field_names"] = {**others.get("field_names", {}), "json_schema": schema.path}
    if isinstance(source, Transcript):
        if schema and schema.instruction:
            source.add_instruction(schema.instruction)
        source.close()
    return ApiRequest(source=source, options=options, ignored=ignored, **others)


def undeclared_fields(body: ApiModel) -> list[str]:
    """The names of those that can be ignored. Any other is refused."""
    refuse_stray_constraints(body)
    for name, (reason, harmless) in _UNSUPPORTED.items():
        value = body.extra(name)
        # The type is compared too: 0 == False, but `logprobs: 0` asks for something.
        if not any(value == each and type(value) is type(each) for each in (None, *harmless)):
            raise unsupported(name, reason)
    return [name for name in dict.fromkeys(body.unknown_fields()) if name not in (*_UNSUPPORTED, *CONSTRAINT_FIELDS)]


def first_not_none(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None = None) -> Json:
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def named_tool(name: object) -> Json:
    return {"type": "function", "function": {"name": name}}
