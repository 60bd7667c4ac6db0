"""What the handler does for every protocol: errors in its shape, keep-alives, and the end of an idle upload."""

import asyncio
import json
from dataclasses import replace
from functools import partial
from itertools import count, pairwise

import httpx2
import pytest

from mlx_dgemma import PromptCache, load
from mlx_dgemma.engine.ledger import PassNeeds
from mlx_dgemma.engine.responses import GenerationResponse
from mlx_dgemma.server import handler
from mlx_dgemma.server.app import make_app
from mlx_dgemma.server.engine_requests import make_tasks
from mlx_dgemma.server.errors import InvalidBodyError, json_response
from mlx_dgemma.server.fields import ApiModel
from mlx_dgemma.server.protocols import ROUTES, messages, models, ollama
from mlx_dgemma.server.routes import Protocol
from mlx_dgemma.server.settings import Served
from mlx_dgemma.server.writer import Writer
from mlx_dgemma.text.prompt import PromptTooLongError
from mlx_dgemma.text.reply import Text
from mlx_dgemma.text.tool_calls import ToolCall

from .checkpoints import TEMPLATE
from .test_server import HELLO
from .test_server_histories import SETTINGS, image, with_result

WITHOUT_THINKING = TEMPLATE.replace("enable_thinking", "unused")


class Question(ApiModel):
    options: list[str]


def detail(error):
    if isinstance(error, InvalidBodyError):
        return json_response({"detail": [{"loc": ["body", *error.location], "type": error.kind}]}, 422)
    return json_response({"detail": {"message": error.message}}, error.status)


ASKING = Protocol(path="/v1/ask", errors=detail, body=Question, read=lambda body, _: {"n": 1}, writer=Writer)


def post(pair, path, content, settings=SETTINGS, **headers):
    """To an app in this process, whose model never runs. A server sets up its engine, so it gets its own."""
    handling = handler.Handler(Served(*load(pair.folder), settings), PromptCache())

    async def send():
        transport = httpx2.ASGITransport(make_app(handling, [*ROUTES, ASKING]))
        async with httpx2.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
            return await client.post(path, content=content, headers={"Content-Type": "application/json", **headers})

    reply = asyncio.run(send())
    assert handling.jobs.held_bytes == 0
    return reply


def test_one_more_protocol_shapes_all_its_errors(pair):
    assert post(pair, "/v1/ask", '{"options": []}').json() == {"n": 1}
    invalid = post(pair, "/v1/ask", '{"options": [1]}')
    assert (invalid.status_code, invalid.json()["detail"]) == (
        422,
        [{"loc": ["body", "options", 0], "type": "string_type"}],
    )
    locked = post(pair, "/v1/ask", "{}", replace(SETTINGS, api_key="secret"))
    assert locked.status_code == 401 and "--api-key" in locked.json()["detail"]["message"]


def test_a_protocol_has_its_own_limit_on_the_body(pair):
    declared = {"Content-Length": "100000000"}
    paths = ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat")
    assert [post(pair, path, "[]", **declared).status_code for path in paths] == [413, 400, 400, 400, 400]


@pytest.mark.parametrize(
    ("path", "fields", "name"),
    [
        ("/v1/chat/completions", {"enable_thinking": True}, "enable_thinking"),
        ("/v1/chat/completions", {"reasoning_effort": "low"}, "reasoning_effort"),
        ("/v1/responses", {"reasoning": {"effort": "low"}}, "reasoning.effort"),
        ("/v1/messages", {"thinking": {"type": "adaptive"}}, "thinking"),
        ("/api/chat", {"think": True}, "think"),
    ],
)
def test_an_error_names_the_field_that_was_sent(pair, folder, path, fields, name):
    (folder / "chat_template.jinja").write_text(WITHOUT_THINKING)
    reply = post(pair._replace(folder=folder), path, json.dumps({"input": "hi", "messages": HELLO} | fields))
    assert reply.status_code == 400 and f"does not support {name}. " in reply.text


def test_ollama_is_not_told_of_thinking_that_the_template_lacks(pair, folder):
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("<|think|>", ""))
    ask = partial(post, pair._replace(folder=folder))
    assert ask("/api/show", '{"model": "any"}').json()["capabilities"] == ["completion", "vision", "tools"]
    refusal = ask("/api/chat", json.dumps({"messages": HELLO, "think": True}))
    assert refusal.status_code == 400 and "does not support think. " in refusal.json()["error"]


def test_a_chat_that_outgrows_the_context_goes_on_with_ollama_and_mostly_keeps_its_start(pair):
    served = Served(*pair[2:], SETTINGS)

    def prepare(turns, **fields):
        history = [{"role": "system", "content": "Be brief."}, *turns]
        request = ollama.read_chat(ollama.OllamaChatBody.model_validate({"messages": history} | fields), served)
        tokens = make_tasks(request, served, PromptCache())[0].request.prompt.tokens
        return len(tokens), pair.tokenizer.decode(tokens.tolist()), request.all_ignored

    turns = [{"role": ("user", "assistant")[index % 2], "content": f"{index}:" + "x" * 150} for index in range(61)]
    lengths, prompts, reports = zip(*(prepare(turns[:count]) for count in range(1, 62, 2)), strict=True)
    assert reports[0] == reports[8] == [] and reports[-1] == ["messages.earlier_messages"]
    assert 2500 < max(lengths) <= 4096 * 3 / 4  # the rest is the reply's
    assert all("Be brief." in prompt and f"{2 * index}:x" in prompt for index, prompt in enumerate(prompts))
    assert "earlier_messages left out" in prompts[-1] and "\n0:x" not in prompts[-1]
    assert sum(now[:500] != before[:500] for before, now in pairwise(prompts[2:])) <= 4

    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
    _, loop, _ = prepare([*HELLO, *[call, {"role": "tool", "content": "y" * 900}] * 9])
    assert HELLO[0]["content"] in loop and 0 < loop.count("call:f") == loop.count("y" * 900) < 9
    assert prepare([*turns[:2], {"role": "user", "content": "z" * 3500}])[2] == []  # no cut would make room
    for too_long, fields in ((turns, {"truncate": False}), ([{"role": "user", "content": "z" * 5000}], {})):
        with pytest.raises(PromptTooLongError):
            prepare(too_long, **fields)


def test_in_little_memory_the_context_is_what_fits_and_a_screenshot_ends_no_session(pair, monkeypatch):
    model, tokenizer = load(pair.folder)  # whose vision tower no other test has read in
    served = Served(model, tokenizer, SETTINGS)
    spare = model.ledger.for_caches(PassNeeds(model.config.sampler.canvas_length)) - model.ledger.cache_bytes(200)
    monkeypatch.setenv("MLX_DGEMMA_MEMORY_GB", str((model.weights.memory_limit() - spare) / 1e9))
    card = models.model_card(served)
    assert 190 < card["context_length"] == card["max_input_tokens"] < 1000

    def prepare(turns):
        request = messages.read(messages.MessagesBody.model_validate({"messages": turns}), served)
        for picture in request.pictures:
            picture.decode(model.config, None)
        return make_tasks(request, served, PromptCache())[0].request.prompt.images, request.all_ignored

    assert prepare(with_result(image())) == ((), ["messages.image"])
    with pytest.raises(ValueError, match="memory"):
        prepare([{"role": "user", "content": [image()]}])


@pytest.mark.parametrize("trickles", [False, True])
def test_an_idle_upload_is_cut_off(pair, monkeypatch, trickles):
    async def body():
        yield b" " * 100_000
        while True:
            await asyncio.sleep(0.01 if trickles else 60)
            yield b" "

    monkeypatch.setattr(handler, "UPLOAD_IDLE_SECONDS", 0.1)
    reply = post(pair, "/v1/messages", body())
    assert (reply.status_code, reply.headers["connection"], reply.json()["type"]) == (408, "close", "error")


@pytest.mark.parametrize(
    "before", [None, Text("a"), ToolCall(id="1", name="f", arguments={})], ids=["start", "text", "call"]
)
@pytest.mark.parametrize("path", ["/v1/responses", "/v1/messages", "/api/chat"])
def test_a_long_call_does_not_silence_a_stream(pair, monkeypatch, path, before):
    """While the model writes a call, its canvases come one after another and give no event."""
    (protocol,), served = (route for route in ROUTES if route.path == path), Served(*pair[2:], SETTINGS)
    body = protocol.body.model_validate({"input": "hi", "messages": HELLO, "stream": True})
    request = protocol.read(body, served)
    writer = protocol.writer(body, replace(request, options=request.options | {"tools": [{}]}), served)

    class Canvases:
        numbers = count()

        async def next(self):
            number = next(self.numbers)
            assert number < 500, "the stream is silent"
            if number:
                await asyncio.sleep(0.002)
            return 0, GenerationResponse(ordered=[before] if before and not number else [])

    async def third_write():
        stream = handler._stream(Canvases(), writer, [])
        return [await anext(stream) for _ in range(3)][-1]

    monkeypatch.setattr(handler, "KEEP_ALIVE_SECONDS", 0.02)
    event = json.loads(asyncio.run(third_write()).strip().rpartition("data: ")[2])
    expected = {
        "/v1/responses": "response.output_text.delta" if isinstance(before, Text) else "response.in_progress",
        "/v1/messages": "content_block_delta" if isinstance(before, Text) else "ping",
        "/api/chat": None,
    }
    assert event.get("type") == expected[path]
