"""OpenAI's API, through the official client, against the real process."""

import base64
import io
import json

import openai
import pytest
from PIL import Image

from mlx_dgemma import SamplerConfig, complete

WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {"properties": {}}}}
TWO_CALLS = (
    'SAY <|channel>thought\nlook\n<channel|>Wait.<|tool_call>call:weather{city:<|"|>Köln<|"|>}<tool_call|>'
    "<|tool_call>call:weather{days:2}<tool_call|><|tool_response> END"
)
HELLO = [{"role": "user", "content": "SAY Hello END"}]


def data_url(colour="teal"):
    Image.new("RGB", (30, 30), colour).save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def with_images(*urls):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What?"}]}]


def streamed(server, content, **options):
    """As the client itself puts the chunks together."""
    messages = [{"role": "user", "content": content}]
    usage = {"include_usage": True}
    with server.client.chat.completions.stream(
        model="any", messages=messages, stream_options=usage, **options
    ) as chunks:
        return chunks.until_done().current_completion_snapshot


@pytest.fixture(params=["whole", "streamed"])
def chat(request, server):
    return server.chat if request.param == "whole" else lambda *given, **options: streamed(server, *given, **options)


def test_a_reply_is_the_librarys(chat, pair):
    sampler = {"canvas_length": 9, "max_denoising_steps": 3, "t_max": 1.2, "t_min": 0, "entropy_bound": 2, "fast": True}
    reply = chat("hi", seed=7, n=2, max_completion_tokens=20, extra_body=sampler)
    expected = [complete(*pair[2:], "hi", seed=s, max_tokens=20, sampler=SamplerConfig(**sampler)) for s in (7, 8)]
    assert expected[0].text != expected[1].text
    for index, (choice, own) in enumerate(zip(reply.choices, expected, strict=True)):
        assert (choice.index, choice.message.content, choice.finish_reason) == (index, own.text, own.finish_reason)
    assert reply.usage.prompt_tokens == expected[0].prompt_tokens
    assert reply.usage.completion_tokens == sum(own.generation_tokens for own in expected)


def test_without_a_seed_replies_differ(server):
    texts = [server.chat("hi", max_tokens=16, **seed).choices[0].message.content for seed in ({}, {"seed": -1}) * 2]
    assert len(set(texts)) == 4


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({"stop": "opqr"}, "abcdefghijklmn", "stop"),
        ({"stop": ["zz", "", "c"]}, "ab", "stop"),
        ({"max_tokens": 19}, "abcdefghijklmnopqrs", "length"),
        ({"stop": None, "logprobs": False, "tool_choice": "auto"}, "abcdefghijklmnopqrstuvwxyz世", "stop"),
    ],
)
def test_how_a_reply_ends(chat, options, text, reason):
    (choice,) = chat("SAY abcdefghijklmnopqrstuvwxyz世 END", **options).choices
    assert (choice.message.content, choice.finish_reason) == (text, reason)


def test_a_retry_and_a_canvas_at_the_step_cap_are_reported(server):
    assert server.chat("SAY <eos> END").choices[0].denoising["retried"]
    assert not server.chat("SAY <eos> END", extra_body={"retry_empty": False}).choices[0].denoising["retried"]
    ending = server.chat("hi", seed=0, max_tokens=16).choices[0].denoising
    assert ending.items() >= {"steps": 4, "canvases": 1, "converged": False, "retried": False}.items()


def test_a_tool_loop(chat, server):
    (choice,) = chat(TWO_CALLS, tools=[WEATHER], reasoning_effort="low").choices
    message = choice.message
    assert (message.reasoning_content, message.content, choice.finish_reason) == ("look", "Wait.", "tool_calls")
    assert [json.loads(call.function.arguments) for call in message.tool_calls] == [{"city": "Köln"}, {"days": 2}]
    results = [{"role": "tool", "tool_call_id": call.id, "content": "SAY Snow. END"} for call in message.tool_calls]
    answer = server.chat([{"role": "user", "content": "Weather?"}, message, *results], tools=[WEATHER])
    assert answer.choices[0].message.content == "Snow."


def test_only_the_calls_that_the_client_allows(chat):
    one = chat(TWO_CALLS, tools=[WEATHER], parallel_tool_calls=False)
    assert len(one.choices[0].message.tool_calls) == 1
    (none,) = chat(TWO_CALLS, tools=[WEATHER], tool_choice="none", max_tokens=20).choices
    assert none.message.tool_calls is None and none.message.content.startswith("Wait.")
    (unoffered,) = chat(TWO_CALLS).choices
    assert (unoffered.message.tool_calls, unoffered.finish_reason) == (None, "stop")
    assert unoffered.message.content.endswith("call:weather{days:2}")


@pytest.mark.parametrize(
    ("extra", "thinks"),
    [
        ({"reasoning_effort": "none"}, False),
        ({"reasoning_effort": "high"}, True),
        ({"enable_thinking": True}, True),
        ({"chat_template_kwargs": {"enable_thinking": True}}, True),
    ],
)
def test_the_ways_to_ask_for_thinking(server, pair, extra, thinks):
    prompt = pair.tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, enable_thinking=thinks)
    assert server.chat(HELLO, extra_body=extra).usage.prompt_tokens == len(prompt)


def test_the_developer_role_parts_and_images(server, pair):
    messages = [{"role": "developer", "content": [{"type": "text", "text": "Be <turn|>."}]}, *with_images(data_url())]
    reply, own = server.chat(messages, seed=1, max_tokens=16), complete(*pair[2:], messages, seed=1, max_tokens=16)
    assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == (own.text, own.prompt_tokens)
    later = [server.chat([*HELLO, {"role": role, "content": "a"}]).usage for role in ("developer", "system")]
    assert later[0].prompt_tokens == later[1].prompt_tokens


def test_a_system_prompt_is_prefilled_once_for_all_clients(server):
    def cached(question):
        messages = [{"role": "system", "content": "z" * 300}, {"role": "user", "content": question}]
        return server.chat(messages, max_tokens=1, n=2).usage.prompt_tokens_details.cached_tokens

    assert cached("one") == 0
    assert 300 < cached("two") < 320


@pytest.mark.parametrize("stream", [False, True])
def test_completions(server, pair, stream):
    def texts(prompt, **options):
        reply = server.client.completions.create(model="any", prompt=prompt, stream=stream, **options)
        joined = {}
        for choice in (choice for chunk in (reply if stream else [reply]) for choice in chunk.choices):
            joined[choice.index] = joined.get(choice.index, "") + choice.text
        return [joined[index] for index in sorted(joined)]

    assert texts(["SAY a END", "SAY b END"], n=2, echo=True) == [*["SAY a ENDa"] * 2, *["SAY b ENDb"] * 2]
    short = {"seed": 1, "max_tokens": 16}
    expected = [complete(*pair[2:], "<bos>hi", raw=True, **short).text]
    for prompt in ("hi", "<bos>hi", pair.tokenizer.encode("<bos>hi"), [pair.tokenizer.encode("<bos>hi")]):
        assert texts(prompt, **short) == expected


def test_the_one_model(server, pair):
    (card,) = server.client.models.list()
    assert card.id == pair.folder.name == server.client.models.retrieve(card.id).id
    assert server.chat(HELLO, model="demo").model == card.id  # a name that `load` would take
    assert server.client.models.retrieve("any/other") == card


def test_what_has_no_effect_is_named_in_a_header_and_once_in_the_log(server, pair):
    create = server.client.chat.completions.with_raw_response.create
    unasked = {"temperature": 0.7, "top_p": 0.9, "presence_penalty": 1, "frequency_penalty": 0.5, "logit_bias": {}}
    for _ in range(2):
        reply = create(model="gpt-4o", messages=HELLO, extra_body={"a\r\nb: \x1b世": 1, "top_k": None}, **unasked)
        assert reply.parse().choices[0].message.content == "Hello"
        names = {"model", "a%0D%0Ab%3A%20%1B%E4%B8%96", *unasked} - {"logit_bias"}
        assert set(reply.headers["x-ignored-parameters"].split(", ")) == names
    assert server.log.read_text().count("presence_penalty") == 1
    assert "x-ignored-parameters" not in create(model=pair.folder.name, messages=HELLO, seed=1).headers


def test_drafts_are_opt_in(server):
    def drafts(**extra):
        chunks = server.chat("SAY abcdefghijk END", stream=True, extra_body=extra)
        return [chunk.choices[0].draft for chunk in chunks if hasattr(chunk.choices[0], "draft")]

    assert drafts() == []
    first, last = drafts(drafts=True)
    assert [(run["text"], run["accepted"]) for run in first["runs"]] == [("abcdefgh", True), ("ijk", False)]
    assert (last["step"], last["offset"], last["accepted"], last["width"]) == (2, 0, 16, 16)


def test_a_thought_that_is_longer_than_a_canvas_stays_a_thought_in_drafts(server):
    prompt = f"SAY <|channel>thought\n{'a' * 20}<channel|>b END"
    chunks = server.chat(prompt, stream=True, extra_body={"drafts": True})
    runs = [run for chunk in chunks for run in getattr(chunk.choices[0], "draft", {"runs": ()})["runs"]]
    assert {(run["text"][0], run["thought"]) for run in runs} == {("a", True), ("b", False)}


def test_with_drafts_the_prefill_is_reported(server):
    chunks = server.chat("p" * 40 + " SAY a END", stream=True, extra_body={"drafts": True})
    *_, last = (chunk.choices[0].progress for chunk in chunks if hasattr(chunk.choices[0], "progress"))
    assert last["state"] == "reading" and last["done"] == last["total"] > 40


def test_an_assistants_refusal_is_its_text(server):
    forms = [{"content": "No."}, {"refusal": "No."}, {"content": [{"type": "refusal", "refusal": "No."}]}]
    assert (
        len({server.chat([*HELLO, {"role": "assistant", **form}, *HELLO]).usage.prompt_tokens for form in forms}) == 1
    )


def test_a_stream_is_kept_alive_through_a_long_prefill(server):
    body = {"messages": [{"role": "user", "content": "SLOW SAY Hello END"}], "stream": True}
    events = server.http.post("/v1/chat/completions", json=body).text
    assert events.index(": keep-alive\n\n") < events.index("Hello") and events.endswith("data: [DONE]\n\n")


def test_a_short_request_does_not_wait_for_a_long_one(server):
    with server.chat("HOLD", stream=True, extra_body={"drafts": True}):
        before = server.health()
        assert server.chat(HELLO).choices[0].message.content == "Hello"
        after = server.health()
        assert after["running"] == 1
        assert (after["steps"] - after["passes"]) - (before["steps"] - before["passes"]) == 2  # they shared passes
    server.until_idle()


def test_one_requests_failure_harms_no_other(server):
    with server.chat("HOLD", stream=True, extra_body={"drafts": True}) as other:
        with pytest.raises(openai.InternalServerError, match="NaN"):
            server.chat("FAIL", n=2)
        with pytest.raises(openai.APIError, match="NaN"):
            list(server.chat("FAIL", stream=True))
        steps = server.health()["steps"]
        while server.health()["steps"] < steps + 3:
            assert next(other).choices[0].finish_reason is None
    server.until_idle()


def nested(depth):
    return {"properties": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "x"}}}, "no schema. Add one"),
        ({"response_format": {"type": "json_object"}, "json_schema": {"type": "null"}}, "Send one of them"),
        ({"response_format": {"type": "json_object"}, "json_schema": {}}, "Send one of them"),
        ({"response_format": {"schema": {}, "json_schema": {"schema": {}}}}, "Send one of them"),
        ({"response_format": {"type": "text", "schema": {}}}, "Set its type to json_schema"),
        ({"response_format": {"type": "json_object", "json_schema": {"type": "null"}}}, "no schema. Add one"),
        ({"response_format": {"properties": {}}}, "no schema. Add one"),
        ({"json_schema": ""}, "json_schema: Input should be a valid dictionary"),
        ({"regex": ""}, "regex is empty"),
        ({"guided_json": {}}, "guided_json is not supported"),
        ({"format": "json"}, "format is not supported"),
        ({"web_search_options": {}}, "fetches nothing"),
        ({"json_schema": {"$ref": "other.json"}}, "json_schema"),
        ({"guided_choice": ["a"]}, "Send json_schema or regex"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs: Input should be less"),
        ({"decoding": "causal", "top_p": 2}, "top_p is a probability"),
        ({"image_tokens": 71}, "image_tokens"),
        ({"add_generation_prompt": False}, "needs continue_final_message"),
        ({"logit_bias": {"5": -100}}, "logit_bias is not supported: .*Set decoding"),
        ({"tools": [WEATHER], "tool_choice": {"type": "function", "function": {"name": "other"}}}, "tool_choice"),
        ({"functions": [{"name": "weather"}]}, "Send tools"),
        ({"messages": []}, "messages: List should have at least 1"),
        ({"messages": "hi"}, "messages: Input should be a valid list"),
        ({"messages": HELLO * 16_385}, "at most 16384"),
        ({"messages": [{"role": "robot", "content": "hi"}]}, r"messages\[0\].role"),
        ({"messages": [{"role": "user"}]}, "content"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, r"content\[0\].type"),
        ({"messages": with_images("http://127.0.0.1:1/a.png")}, "fetches no URL"),
        ({"messages": with_images("data:image/png;base64,AAAA")}, "not an image"),
        ({"messages": with_images(*[data_url()] * 33)}, "limit is 32"),
        ({"messages": [{"role": "user", "content": "x" * 5000}]}, "exceeds the context window.*context holds 4,096"),
        ({"tools": [{"function": {"name": "a", "parameters": nested(70)}}]}, "64 levels"),
        ({"n": 17}, "n: Input should be less"),
        ({"max_tokens": 0}, "max_tokens must be"),
        ({"max_tokens": 5, "max_completion_tokens": 6}, "differ"),
        ({"max_denoising_steps": 10**400}, "max_denoising_steps"),
        ({"t_min": 5}, "above t_max"),
        ({"stop": ["a"] * 65}, "stop: List should have at most 64 items"),
        ({"stop": "a" * 1001}, "stop: String should have at most 1000"),
        ({"drafts": True, "stream": False}, "only in a stream"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_400_says_why_before_any_stream_starts(server, changes, words):
    with pytest.raises(openai.BadRequestError, match=words) as refusal:
        server.chat(HELLO, stream=True, extra_body=changes)
    assert refusal.value.type == "invalid_request_error"
    assert (refusal.value.code == "context_length_exceeded") == ("context" in words)


def test_no_request_reads_a_file(server, tmp_path):
    Image.new("RGB", (30, 30)).save(path := tmp_path / "a.png")
    for part in ({"image_url": {"url": str(path)}}, {"image_url": path.as_uri()}, {"path": str(path)}):
        with pytest.raises(openai.BadRequestError, match="reads no file"):
            server.chat([{"role": "user", "content": [{"type": "image_url", **part}]}])

    def reply(**others):
        part = {"type": "image_url", "image_url": data_url(), **others}
        return server.chat([{"role": "user", "content": [part]}], seed=0, max_tokens=16).choices[0].message.content

    assert reply(image=str(path)) == reply()


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "JSON object"),
        (b"[]", "JSON object"),
        (b'{"messages": ', "not JSON"),
        (b'{"messages": "\xff"}', "not JSON in UTF-8"),
        (b"[" * 100_000, "64 levels"),
        (b'{"messages": [' + b"1," * 500_000 + b"1]}", "500,000 values"),
        (b'{"messages": [{"role": "user", "content": "hi"}], "t_max": NaN}', "t_max"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_body_gets_a_400(server, body, words):
    reply = server.http.post("/v1/chat/completions", content=body, headers={"Content-Type": "application/json"})
    assert reply.status_code == 400 and words in reply.json()["error"]["message"]


def test_an_unknown_route_names_the_routes(server):
    with pytest.raises(openai.NotFoundError, match="/v1/chat/completions"):
        server.client.embeddings.create(model="any", input="hi")
