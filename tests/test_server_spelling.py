"""Logprobs spell the reply's text, whatever else its tokens hold."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mlx_dgemma
from mlx_dgemma.engine.responses import GenerationResponse
from mlx_dgemma.sampling.logprobs import TokenLogprob
from mlx_dgemma.server.spelling import Speller
from mlx_dgemma.text.reply import ReplyParser

from . import scribe
from .test_server import WEATHER

THOUGHT = "<|channel>thought\nab\n<channel|>"
CALL = "<|tool_call>call:weather{a:1}<tool_call|>"
PIECES = [
    "a",
    " cat",
    " dog",
    "世",
    "thought\n",
    "\n",
    '<|"|>',
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<|image|>",
]


@cache
def word_tokenizer():
    return mlx_dgemma.load(scribe.FOLDER)[1]


def spelt(tokenizer, tokens, stop=(), width=3, prompt=()):
    """Each token's logprob is its place."""
    prompt = np.array(prompt, dtype=np.int32)
    parser, speller = ReplyParser(tokenizer, prompt, stop), Speller(tokenizer, ReplyParser(tokenizer, prompt))
    text, found = "", []
    for start in range(0, len(tokens), width):
        parts = parser.feed(tokens[start : start + width], last=(last := start + width >= len(tokens)))
        logprobs = [TokenLogprob(token, place, []) for place, token in enumerate(parts.tokens, start)]
        ending = "stop" if last or parser.stopped else None
        found += speller.feed(GenerationResponse(logprobs=logprobs, ordered=parts.ordered, finish_reason=ending))
        text += parts.text
        if ending:
            break
    return text, found


@pytest.mark.parametrize("by_words", [False, True])
@given(
    pieces=st.lists(st.sampled_from([*PIECES, THOUGHT, CALL]) | st.integers(5, 400), min_size=1, max_size=12),
    stop=st.sampled_from([(), ("at",), ("世a", "og\n")]),
    width=st.integers(1, 9),
)
def test_any_tokens_spell_their_text(pair, by_words, pieces, stop, width):
    tokenizer = word_tokenizer() if by_words else pair.tokenizer
    encoded = (
        [each % tokenizer.vocab_size] if isinstance(each, int) else tokenizer.encode(each, False) for each in pieces
    )
    text, found = spelt(tokenizer, [token for tokens in encoded for token in tokens], stop, width)
    assert "".join(each.text for each in found) == text == b"".join(each.data for each in found).decode()
    places = [each.scored.logprob for each in found]
    assert places == sorted(set(places))


@pytest.mark.parametrize(
    ("prompt", "before"),
    [("", THOUGHT), ("", "thought\nab\n<channel|>"), ("<|channel>thought\n", "ab<channel|>"), ("", CALL)],
)
def test_the_same_words_in_a_thought_or_a_call_are_not_taken_for_the_text(pair, prompt, before):
    prompt, before, answer = (pair.tokenizer.encode(each, False) for each in (prompt, before, "ab"))
    _, found = spelt(pair.tokenizer, before + answer, prompt=prompt)
    assert [each.scored.logprob for each in found] == [len(before), len(before) + 1]


@pytest.mark.parametrize("stream", [False, True])
def test_on_openais_routes(server, stream):
    said, asked = (
        f"SAY {THOUGHT}a世b{CALL}cde END",
        {"stop": "de", "stream": stream, "extra_body": {"decoding": "causal"}},
    )
    reply = server.chat(said, logprobs=True, tools=[WEATHER], **asked)
    chunks = [chunk.choices[0].logprobs for chunk in (reply if stream else [reply])]
    assert [each.token for chunk in chunks if chunk for each in chunk.content] == ["a", "", "", "世", "b", "c"]
    reply = server.client.completions.create(model="any", prompt=said.replace(CALL, ""), logprobs=0, **asked)
    chunks = [chunk.choices[0].logprobs for chunk in (reply if stream else [reply])]
    assert [offset for chunk in chunks if chunk for offset in chunk.text_offset] == [0, 1, 1, 1, 2, 3]


def test_an_echo_is_spelt_too(server):
    body = {"prompt": "世 SAY ab END", "echo": True, "logprobs": 0}
    (choice,) = server.http.post("/v1/completions", json=body).json()["choices"]
    assert "".join(choice["logprobs"]["tokens"]) == choice["text"] == "世 SAY ab ENDab"
    assert choice["logprobs"]["text_offset"][-2:] == [12, 13]
