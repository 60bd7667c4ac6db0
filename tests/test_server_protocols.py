"""What the handler does for every protocol: errors in its shape, keep-alives, and the end of an idle upload."""

import asyncio
import json
from dataclasses import replace
from itertools import count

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
from mlx_dgemma.server.protocols import ROUTES, messages, models
from mlx_dgemma.server.routes import Protocol
from mlx_dgemma.server.settings import Served
from mlx_dgemma.server.writer import Writer
from mlx_dgemma.text.reply import Text
from mlx_dgemma.text.tool_calls import ToolCall

from .test_server import HELLO
from .test_server_histories import SETTINGS, image, with_result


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
    statuses = [post(pair, path, "[]", **declared).status_code for path in ("/v1/messages", "/v1/responses")]
    assert statuses == [413, 400]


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
