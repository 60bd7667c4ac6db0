"""Each protocol's way to ask for a schema or a call. The weights are random, so only the constraint makes them fit."""

import json
from typing import Literal

import pydantic
import pytest

HI = [{"role": "user", "content": "hi"}]
ASKED = {"model": "any", "extra_body": {"seed": 0}}


class Sky(pydantic.BaseModel, extra="forbid"):
    snow: bool


class Wind(pydantic.BaseModel, extra="forbid"):
    side: Literal["N", "S"]


def test_the_clients_parse_typed_replies(server):
    chat = server.strict_client.chat.completions.parse(messages=HI, response_format=Sky, **ASKED)
    response = server.strict_client.responses.parse(input="hi", text_format=Sky, **ASKED)
    message = server.anthropic.messages.parse(messages=HI, max_tokens=500, output_format=Sky, **ASKED)
    assert chat.choices[0].message.parsed == response.output_parsed == message.parsed_output
    assert isinstance(response.output_parsed, Sky) and chat.choices[0].denoising["repairs"]


def test_json_object_leaves_a_fitting_reply_alone(server):
    (choice,) = server.chat('SAY {"a": [1]} END', response_format={"type": "json_object"}).choices
    assert (choice.message.content, choice.denoising["repairs"]) == ('{"a": [1]}', 0)
    assert (
        server.chat("SAY [1] END", response_format={"type": "json_object"}, max_tokens=2)
        .choices[0]
        .denoising["repairs"]
    )


def test_stop_strings_beside_a_regex_are_reported(server):
    reply = server.http.post("/v1/completions", json={"prompt": "hi", "regex": "abc", "stop": "b"})
    assert (reply.json()["choices"][0]["text"], reply.headers["x-ignored-parameters"]) == ("abc", "stop")


def chat_calls(server, schemas, name):
    tools = [{"type": "function", "function": {"name": n, "parameters": s, "strict": True}} for n, s in schemas.items()]
    choice = {"type": "function", "function": {"name": name}} if name else "required"
    message = server.chat(HI, tools=tools, tool_choice=choice, parallel_tool_calls=False, **ASKED).choices[0].message
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]


def responses_calls(server, schemas, name):
    tools = [{"type": "function", "name": n, "parameters": s, "strict": True} for n, s in schemas.items()]
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": n} for n in schemas]}
    asked = {"tools": tools, "tool_choice": {"type": "function", "name": name} if name else allowed} | ASKED
    response = server.strict_client.responses.create(input="hi", parallel_tool_calls=False, **asked)
    return [(item.name, json.loads(item.arguments)) for item in response.output]


def messages_calls(server, schemas, name):
    tools = [{"name": n, "input_schema": s, "strict": True} for n, s in schemas.items()]
    choice = ({"type": "tool", "name": name} if name else {"type": "any"}) | {"disable_parallel_tool_use": True}
    message = server.anthropic.messages.create(messages=HI, max_tokens=500, tools=tools, tool_choice=choice, **ASKED)
    return [(block.name, block.input) for block in message.content]


@pytest.mark.parametrize("calls", [chat_calls, responses_calls, messages_calls])
@pytest.mark.parametrize("name", [None, "wind"])
def test_a_forced_call_fits_its_strict_tool(server, calls, name):
    kinds = {"sky": Sky, "wind": Wind}
    ((called, arguments),) = calls(server, {key: kind.model_json_schema() for key, kind in kinds.items()}, name)
    assert called == (name or called) and kinds[called].model_validate(arguments, strict=True)
