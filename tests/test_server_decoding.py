"""Causal decoding, probabilities and infill over HTTP give what the library gives."""

import openai
import pytest

from mlx_dgemma import Slot, complete, infill, score

from .test_server import data_url, with_images

CAUSAL = {"decoding": "causal", "temperature": 1.5, "top_p": 0.9, "top_k": 20, "min_p": 0.01, "seed": 3}
HI = [{"role": "user", "content": "hi"}]


def test_a_causal_reply_is_the_librarys_in_every_protocol(server, pair):
    own = complete(*pair[2:], "hi", max_tokens=8, **CAUSAL)
    assert own.text != complete(*pair[2:], "hi", max_tokens=8, **CAUSAL | {"top_k": 1}).text
    asked = {"model": "any", "extra_body": CAUSAL}
    (choice,) = server.chat(HI, max_tokens=8, **asked).choices
    assert (choice.message.content, choice.denoising["causal_passes"]) == (own.text, own.causal_passes)
    assert server.client.responses.create(input="hi", max_output_tokens=8, **asked).output_text == own.text
    assert server.anthropic.messages.create(messages=HI, max_tokens=8, **asked).content[0].text == own.text


def test_the_bias_and_the_penalties_are_the_librarys(server, pair):
    greedy, (z,) = {"decoding": "causal", "temperature": 0}, pair.tokenizer.encode("z", False)
    bias = greedy | {"logit_bias": {str(z): 8}}
    texts = [complete(*pair[2:], "hi", max_tokens=8, **bias).text]
    for name in ("repetition_penalty", "presence_penalty", "frequency_penalty"):
        texts.append(complete(*pair[2:], "hi", max_tokens=8, **bias, **{name: 2}).text)
        assert server.chat(HI, max_tokens=8, extra_body=bias | {name: 2}).choices[0].message.content == texts[-1]
    assert texts[0] not in texts[1:]
    body = {"messages": HI, "stream": False, "options": bias | {"repeat_penalty": 2, "num_predict": 8}}
    assert server.http.post("/api/chat", json=body).json()["message"]["content"] == texts[1]
    echo = {"prompt": "ab", "echo": True, "logprobs": 1, "max_tokens": 1, "logit_bias": {str(z): 100}} | greedy
    assert server.http.post("/v1/completions", json=echo).json()["choices"][0]["text"] == "abz"


def test_a_prediction_changes_the_cost_and_not_the_reply(server, pair):
    options = {"decoding": "causal", "temperature": 0, "max_tokens": 12}
    plain = server.chat("count", extra_body=options | {"speculate": False}).choices[0]
    prediction = {"type": "content", "content": [{"type": "text", "text": plain.message.content}]}
    guessed = server.chat("count", prediction=prediction, extra_body=options).choices[0]
    own = complete(*pair[2:], "count", prediction=plain.message.content, **options)
    assert (guessed.message.content, plain.denoising["speculated_tokens"]) == (plain.message.content, 0)
    assert guessed.denoising["speculated_tokens"] == own.speculated_tokens > 0


@pytest.mark.parametrize(
    ("fields", "ignored"),
    [
        ({"temperature": 0}, None),
        ({"temperature": 1, "top_k": -1, "top_p": 0, "prediction": "a"}, "temperature, top_p, top_k, prediction"),
        ({"decoding": "causal", "top_k": -1, "top_p": 0, "t_min": 0.2, "t_max": 1}, "t_max"),
        ({"decoding": "causal", "temperature": 1, "t_min": 0.2}, "t_min"),
        ({"decoding": "causal", "t_min": 1, "t_max": 2}, "t_max"),
        ({"decoding": "auto", "temperature": 1, "t_max": 1}, None),
    ],
)
def test_what_a_decoding_does_not_take_is_reported(server, fields, ignored):
    reply = server.http.post("/v1/chat/completions", json={"messages": HI, "max_tokens": 1} | fields)
    assert (reply.status_code, reply.headers.get("x-ignored-parameters")) == (200, ignored)


@pytest.mark.parametrize("decoding", ["diffusion", "causal"])
def test_logprobs_in_a_chat(server, pair, decoding):
    own = complete(*pair[2:], "hi", max_tokens=6, seed=1, logprobs=2, decoding=decoding).logprobs
    own = [each for each in own if each.token not in pair.tokenizer.marker_names]
    asked = {"max_tokens": 6, "seed": 1, "logprobs": True, "top_logprobs": 2, "extra_body": {"decoding": decoding}}
    whole = server.strict_client.chat.completions.create(model="any", messages=HI, **asked).choices[0].logprobs.content
    chunks = [chunk.choices[0].logprobs for chunk in server.chat(HI, stream=True, **asked)]
    for content in (whole, [token for chunk in chunks if chunk for token in chunk.content]):
        assert [token.token for token in content] == [pair.tokenizer.decode([each.token]) for each in own]
        values = [entry.logprob for token in content for entry in (token, *token.top_logprobs)]
        assert values == pytest.approx([value for t in own for value in (t.logprob, *dict(t.top).values())], abs=1e-4)


@pytest.mark.parametrize("seed", range(12))  # with some, the reply opens with an empty thought
def test_the_bytes_of_a_characters_tokens_spell_it(server, seed):
    (choice,) = server.chat("hi", seed=seed, logprobs=True, extra_body={"decoding": "causal", "regex": "世"}).choices
    assert [token.bytes for token in choice.logprobs.content] == [[byte] for byte in "世".encode()]


def test_echo_scores_the_prompt_as_an_evaluation_harness_asks(server, pair):
    prompts = [pair.tokenizer.encode(text) for text in ("<bos>abc", "<bos>de")]
    asked = {"model": "any", "prompt": prompts, "echo": True, "logprobs": 1, "temperature": 0}
    before = server.until_idle()["steps"]
    one, none, two = (server.client.completions.create(**asked, max_tokens=limit) for limit in (1, 0, 2))
    for index, ids in enumerate(prompts):
        scored = score(*pair[2:], ids[:1], ids[1:]).logprobs
        after = complete(*pair[2:], ids, decoding="causal", temperature=0, max_tokens=2, logprobs=1).logprobs
        for count, reply in enumerate((none, one, two)):
            logprobs = reply.choices[index].logprobs
            assert logprobs.token_logprobs[0] is logprobs.top_logprobs[0] is None
            expected = [*scored, *(token.logprob for token in after[:count])]
            assert logprobs.token_logprobs[1:] == pytest.approx(expected, abs=1e-4)
            assert logprobs.text_offset[:3] == [0, 5, 6] and logprobs.tokens[0] == "<bos>"
    assert (one.usage.prompt_tokens, one.usage.completion_tokens, none.usage.completion_tokens) == (7, 2, 0)
    assert server.health()["steps"] - before <= 2 * (1 + 1 + 3)  # one pass for each prompt, unless more is generated


def test_echo_leaves_out_the_first_token_that_the_server_adds(server, pair):
    (choice,) = server.client.completions.create(model="any", prompt="ab", echo=True, logprobs=0, max_tokens=0).choices
    assert (choice.text, choice.logprobs.tokens, choice.logprobs.top_logprobs) == ("ab", ["a", "b"], [{}, {}])
    assert choice.logprobs.token_logprobs == pytest.approx(score(*pair[2:], "<bos>", "ab", raw=True).logprobs, abs=1e-4)
    with pytest.raises(openai.BadRequestError, match="all at once"):
        server.client.completions.create(model="any", prompt="ab", echo=True, logprobs=0, stream=True)


def test_the_one_token_after_an_echo_is_held_to_a_regex(server):
    asked = {"prompt": "ab", "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0, "regex": "7"}
    assert server.http.post("/v1/completions", json=asked).json()["choices"][0]["text"] == "ab7"


def test_image_tokens(server, pair):
    messages = with_images(data_url())
    reply = server.http.post("/v1/chat/completions", json={"messages": messages, "image_tokens": 140, "max_tokens": 1})
    expected = complete(*pair[2:], messages, image_tokens=140, max_tokens=1).prompt_tokens
    assert reply.json()["usage"]["prompt_tokens"] == expected != server.chat(messages, max_tokens=1).usage.prompt_tokens


def test_infill_is_the_librarys_and_runs_beside_other_requests(server, pair):
    own = infill(*pair[2:], "hi", ["A: ", Slot(max_tokens=3), ", ", Slot(choices=["y", "n"])], seed=2)
    body = {"messages": HI, "template": ["A: ", {"max_tokens": 3}, ", ", {"choices": ["y", "n"]}], "seed": 2}
    with server.chat("HOLD", stream=True):
        filled = server.http.post("/v1/infill", json=body).json()
    assert (filled["text"], filled["slots"][0]) == (own.text, {"text": own.slots[0].text})
    assert filled["slots"][1]["probabilities"] == pytest.approx(own.slots[1].probabilities, abs=1e-3)
    server.until_idle()


def test_a_template_of_choices_is_read_as_in_the_library(server, pair):
    before = server.until_idle()["passes"]
    body = {"messages": HI, "template": [{"choices": ["y", "n"]}]}
    (slot,) = server.http.post("/v1/infill", json=body).json()["slots"]
    (own,) = infill(*pair[2:], "hi", [Slot(choices=["y", "n"])]).slots
    assert slot["probabilities"] == pytest.approx(own.probabilities, abs=1e-3)
    assert slot["coverage"] == pytest.approx(own.coverage, rel=1e-2)
    assert server.health()["passes"] == before + 2  # the random model is unsure, so it is read again


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"template": ["a"]}, "no Slot"),
        ({"template": [{"choises": ["a"]}]}, "template[0].choises"),
        ({"template": [{"max_tokens": 9999}]}, "Shorten it"),
        ({"template": [{}], "regex": "a"}, "the template fixes"),
    ],
)
def test_a_bad_template_gets_a_400(server, fields, words):
    reply = server.http.post("/v1/infill", json={"messages": HI} | fields)
    assert reply.status_code == 400 and words in reply.json()["error"]["message"]
