"""Ollama's API, through its official client."""

import base64
import json

import ollama
import pytest

from mlx_dgemma import complete
from mlx_dgemma.cli.serve import _read_name

from .test_server import HELLO, TWO_CALLS, WEATHER, data_url, with_images
from .test_server_structured import Sky


@pytest.fixture(scope="module")
def client(server):
    with ollama.Client(server.url, trust_env=False) as opened:
        yield opened


@pytest.fixture(params=["whole", "streamed"])
def chat(request, client):
    def chat(content, **options):
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        if request.param == "whole":
            return client.chat("any", messages, **options)
        *lines, last = client.chat("any", messages, stream=True, **options)
        assert not any(line.done for line in lines) and not last.message.content
        last.message.content = "".join(line.message.content for line in lines)
        last.message.thinking = "".join(line.message.thinking or "" for line in lines)
        last.message.tool_calls = [call for line in lines for call in line.message.tool_calls or ()]
        last.logprobs = [each for line in lines for each in line.logprobs or ()]
        return last

    return chat


def test_a_reply_is_the_librarys_with_counts_and_durations(chat, pair):
    options = {"seed": 3, "decoding": "causal", "temperature": 1.5, "top_k": 20}
    reply, own = chat("hi", options=options | {"num_predict": 8.0}), complete(*pair[2:], "hi", max_tokens=8, **options)
    assert (reply.message.content, reply.done, reply.done_reason) == (own.text, True, own.finish_reason)
    assert (reply.model, reply.prompt_eval_count, reply.eval_count) == ("any", own.prompt_tokens, own.generation_tokens)
    assert reply.total_duration > reply.eval_duration > 1000 and reply.prompt_eval_duration > 0


def test_a_tool_loop_with_thinking(chat):
    first = chat(TWO_CALLS, tools=[WEATHER], think=True)
    assert (first.message.thinking, first.message.content, first.done_reason) == ("look", "Wait.", "stop")
    assert [call.function.arguments for call in first.message.tool_calls] == [{"city": "Köln"}, {"days": 2}]
    results = [{"role": "tool", "tool_name": "weather", "content": "SAY Snow. END"}] * 2
    assert chat([*HELLO, first.message, *results], tools=[WEATHER]).message.content == "Snow."


def test_a_schema_json_a_stop_string_and_logprobs(chat):
    assert Sky.model_validate_json(chat("hi", format=Sky.model_json_schema(), options={"seed": 0}).message.content)
    assert "[" not in chat("SAY [1] END", format="json", options={"num_predict": 1, "seed": 0}).message.content
    reply = chat("SAY abcdef END", options={"stop": ["de"], "decoding": "causal"}, logprobs=True, top_logprobs=2)
    assert reply.message.content == "abc" == "".join(each.token for each in reply.logprobs)


def test_generate_has_the_prompt_of_the_same_chat_and_goes_on_from_its_context(client, server):
    picture, system = base64.b64decode(data_url().partition(",")[2]), {"role": "system", "content": "Be brief."}
    seen = client.generate(
        "any", "What?", system=system["content"], images=[picture], think=True, options={"num_predict": 1}
    )
    same = server.chat([system, *with_images(data_url())], reasoning_effort="low", max_tokens=1)
    assert seen.prompt_eval_count == same.usage.prompt_tokens
    *lines, first = client.generate("any", HELLO[0]["content"], stream=True)
    assert "".join(line.response for line in lines) == "Hello"
    second = client.generate("any", "SAY More END", context=first.context)
    history = [*HELLO, {"role": "assistant", "content": "Hello"}, {"role": "user", "content": "SAY More END"}]
    assert (second.response, second.prompt_eval_count) == ("More", server.chat(history).usage.prompt_tokens)


def test_raw(client, pair):
    reply = client.generate("any", "hi", raw=True, options={"seed": 1, "num_predict": 16})
    assert (reply.response, reply.context) == (
        complete(*pair[2:], "<bos>hi", raw=True, seed=1, max_tokens=16).text,
        None,
    )


def test_it_streams_lines_by_default_and_needs_no_content_type_but_from_a_page(server):
    messages = [{"role": "user", "content": "SLOW SAY Hello END"}]
    body = json.dumps({"messages": messages, "keep_alive": "5m", "options": {"num_ctx": 9, "top_k": 4}})
    form = {"Content-Type": "application/x-www-form-urlencoded"}  # as curl -d sends
    reply = server.http.post("/api/chat", content=body, headers=form)
    assert reply.headers["content-type"] == "application/x-ndjson"
    assert reply.headers["x-ignored-parameters"] == "keep_alive, options.num_ctx, options.top_k"
    texts = [json.loads(line)["message"]["content"] for line in reply.text.splitlines()]
    assert texts[0] == "" and "".join(texts) == "Hello"  # the first keeps the stream alive
    for origin, status in (("http://other.test", 403), ("null", 403), (server.url, 400)):
        refusal = server.http.post("/api/chat", content=body, headers=form | {"Origin": origin})
        assert refusal.status_code == status and isinstance(refusal.json()["error"], str)
    assert server.http.post("/v1/chat/completions", content=body, headers=form).status_code == 400


def test_an_empty_request_is_answered_without_a_pass(client, server):
    before = server.until_idle()["passes"]
    replies = [client.generate("any"), client.chat("any", keep_alive="0.5s"), *client.chat("any", [], stream=True)]
    assert [(reply.done, reply.done_reason) for reply in replies] == [(True, "load")] * 3
    assert server.health()["passes"] == before


def test_the_one_model(client, server, pair):
    (listed,), (running,), shown = client.list().models, client.ps().models, client.show("any")
    assert listed.model == running.model == f"{pair.folder.name}:latest" and listed.size > 0
    assert running.context_length == shown.modelinfo[f"{shown.details.family}.context_length"] == 4096
    assert shown.capabilities == ["completion", "vision", "tools", "thinking"]
    assert server.http.get("/api/version").json()["version"]
    assert all(server.http.head(path).is_success for path in ("/", "/api/tags", "/api/version"))


def test_what_gos_client_sends_for_fields_that_are_not_set(server):
    parameters = {"type": "object", "required": None, "properties": None}
    tools = [{"type": "", "function": {"name": "f", "description": "", "parameters": parameters}}]
    body = {"messages": HELLO, "tools": tools, "options": None, "format": None, "stream": False}
    assert server.http.post("/api/chat", json=body).json()["message"]["content"] == "Hello"


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("mlx-community/diffusiongemma-4bit", "diffusiongemma-4bit"),
        ("~/models/tuned/", "tuned"),
        ("models/tuned/../a.gguf", "a"),
        ("/hub/models--google--dgemma/snapshots/0123abc", "dgemma"),
    ],
)
def test_the_default_name_is_no_path(model, name):
    assert (_read_name(None, model), _read_name("org/mine:8b", model)) == (name, "org/mine:8b")


@pytest.mark.parametrize(
    ("ask", "status", "words"),
    [
        (lambda client: client.embed("any", "hi"), 400, "does not support embeddings"),
        (lambda client: client.generate("any", keep_alive=0), 400, "cannot unload"),
        (lambda client: client.chat("any", keep_alive="0s"), 400, "cannot unload"),
        (lambda client: client.pull("other"), 400, "serve --model"),
        (lambda client: client.delete("any"), 400, "serve --model"),
        (lambda client: client.generate("any", "a", suffix="b"), 400, "suffix is not supported"),
        (lambda client: client.generate("any", "a", template="{{ .Prompt }}"), 400, "with raw"),
        (lambda client: client.generate("any", "a", system="b", raw=True), 400, "raw takes"),
        (lambda client: client.generate("any", "a", context=[50, 60]), 400, "not from a reply of this server"),
        (lambda client: client.generate("any", "a", options={"seed": "x"}), 400, "options.seed"),
        (lambda client: client.generate("any", "a", options={"decoding": "auto", "top_p": 2}), 400, "options.top_p is"),
        (lambda client: client.generate("any", "x" * 5000), 400, "context holds"),
        (lambda client: client.generate("any", "FAIL"), 500, "NaN"),
        (lambda client: list(client.generate("any", "FAIL", stream=True)), -1, "NaN"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_have_ollamas_shape(client, ask, status, words):
    with pytest.raises(ollama.ResponseError) as refusal:
        ask(client)
    assert refusal.value.status_code == status and isinstance(refusal.value.error, str) and words in refusal.value.error
