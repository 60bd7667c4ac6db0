"""Schemas, regexes and tool choices through the public calls and the commands."""

import itertools
import json
import random
import re
import subprocess
import sys

import jsonschema
import pytest
from click.testing import CliRunner

import mlx_dgemma
from mlx_dgemma import SamplerConfig, batch_generate, complete, stream_generate
from mlx_dgemma.cli import main
from mlx_dgemma.engine.responses import join

from . import scribe
from .random_schemas import random_schema
from .runners import script_replies
from .test_guide import BAD, END, FOLDER, GOOD, PERSON, call, pytestmark, tool  # noqa: F401

DECODINGS = ["diffusion", "causal", "auto"]
FLAG = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"], "additionalProperties": False}


def quick(decoding):
    """Hot, since a random model repeats its last token, and would fill every gap with whitespace."""
    steps = {} if decoding == "causal" else {"max_denoising_steps": 1}
    return {"decoding": decoding, "sampler": SamplerConfig(t_max=20, t_min=20, **steps)}


def guessing(decoding, said):
    """A prediction saves passes."""
    prediction = None if decoding == "diffusion" else said
    return {"decoding": decoding, "seed": 0, "max_tokens": 100, "prediction": prediction}


@pytest.mark.parametrize("count", [3, pytest.param(60, marks=pytest.mark.slow)])
@pytest.mark.parametrize("decoding", DECODINGS)
def test_random_schemas_on_random_weights_validate_beside_other_requests(pair, decoding, count):
    rng = random.Random(decoding)
    drawn = (random_schema(rng) for _ in itertools.count())
    schemas = list(itertools.islice((schema for schema, value in drawn if 2 < len(str(value)) < 8 * count), count))
    *replies, matched, free = batch_generate(
        pair.model,
        pair.tokenizer,
        ["Write"] * (count + 2),
        json_schema=[*schemas, None, None],
        regex=[None] * count + [r"[a-f]{20}\d", None],
        max_tokens=[300] * count + [40, 4],
        seed=list(range(count + 2)),
        **quick(decoding),
    ).responses
    finished = [
        (reply, schema) for reply, schema in zip(replies, schemas, strict=True) if reply.finish_reason == "stop"
    ]
    assert len(finished) >= count / 2
    for reply, schema in finished:
        jsonschema.validate(json.loads(reply.text), schema)
    assert re.fullmatch(r"[a-f]{20}\d", matched.text) and matched.finish_reason == "stop"
    assert matched.repairs == (2 if decoding == "diffusion" else 0)
    alone = complete(pair.model, pair.tokenizer, "Write", max_tokens=4, seed=count + 1, **quick(decoding))
    assert free.tokens == alone.tokens


@pytest.mark.parametrize("decoding", ["diffusion", pytest.param("causal", marks=pytest.mark.slow)])
def test_a_call_that_is_asked_for_is_made_on_random_weights(pair, decoding):
    options = {
        "tools": [tool(), tool("set", FLAG)],
        "tool_choice": "set",
        "max_tokens": 80,
        "seed": 1,
        **quick(decoding),
    }
    reply = complete(pair.model, pair.tokenizer, "Go", **options)
    assert (reply.finish_reason, reply.text, [each.name for each in reply.tool_calls]) == ("tool_calls", "", ["set"])
    jsonschema.validate(reply.tool_calls[0].arguments, FLAG)


def test_a_reply_that_is_cut_says_so(pair):
    reply = complete(pair.model, pair.tokenizer, "Go", regex="a{50}", max_tokens=14, seed=0, **quick("diffusion"))
    assert re.fullmatch("a+", reply.text) and reply.finish_reason == "length"


THOUGHT = "<|channel>thought\nNot {JSON}, over two canvases.<channel|>"


@pytest.fixture(scope="module")
def trained():
    return mlx_dgemma.load(scribe.FOLDER)


@pytest.mark.parametrize("decoding", DECODINGS)
def test_a_trained_model_that_obeys_gives_the_same_reply_in_the_same_steps(trained, decoding):
    task = scribe.draw("describe", 0)
    fields = {"friends": {"items": {"enum": scribe.WORDS}}, "age": {"maximum": 9}, "name": {"type": "string"}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    plain, held = (
        complete(*trained, task.prompt, decoding=decoding, temperature=0, json_schema=each) for each in (None, schema)
    )
    assert held.text == task.answer and held.tokens == plain.tokens
    assert (held.denoising_steps, held.repairs) == (plain.denoising_steps, 0)
    assert held.causal_passes <= plain.causal_passes


@pytest.mark.parametrize("decoding", ["diffusion", pytest.param("causal", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("said", "free", "constraint"),
    [
        (THOUGHT + '{\n  "age": 30,\n  "name": "Zoë"\n}\n', {"enable_thinking": True}, {"json_schema": PERSON}),
        ("<|channel>thought\n<channel|>the other 12", {}, {"regex": r"[\w ]+ \d+"}),
        ("Saving." + GOOD + GOOD, {"tools": [tool()]}, {"tools": [tool(strict=True)]}),
    ],
)
def test_thoughts_and_calls_that_obey_are_left_alone(pair, monkeypatch, decoding, said, free, constraint):
    script_replies(monkeypatch, pair, said + END)
    options = guessing(decoding, said) | free
    plain, held = (complete(pair.model, pair.tokenizer, "Go", **options | each) for each in ({}, constraint))
    assert held.tokens == plain.tokens == pair.tokenizer.encode(said)
    assert (held.denoising_steps, held.repairs, held.finish_reason) == (plain.denoising_steps, 0, plain.finish_reason)
    assert held.causal_passes <= plain.causal_passes  # forced tokens share a pass


def test_a_canvas_that_does_not_fit_keeps_its_prefix_and_its_rest_is_the_guess(pair, monkeypatch):
    script_replies(monkeypatch, pair, THOUGHT + "abcdeXghijklmnopqrstuvwxyz" + END)
    sampler = SamplerConfig(canvas_length=80)
    options = {"regex": "abcdef[a-z]+", "enable_thinking": True, "sampler": sampler, "seed": 0}
    responses = list(stream_generate(pair.model, pair.tokenizer, "Go", **options))
    reply = join(responses)
    assert (responses[0].text, responses[0].reasoning) == ("abcde", "Not {JSON}, over two canvases.")
    assert (reply.text, reply.repairs, reply.canvases) == ("abcdefghijklmnopqrstuvwxyz", 1, 1)
    assert reply.speculated_tokens >= 15


@pytest.mark.parametrize("decoding", ["diffusion", "causal"])
def test_a_strict_tools_arguments_are_written_again_from_where_they_do_not_fit(pair, monkeypatch, decoding):
    script_replies(monkeypatch, pair, said := "On it." + call("set{n:735}") + END)
    for strict, number in ((False, 735), (True, -35)):
        tools = [tool("set", {"properties": {"n": {"enum": [-35]}}}, strict=strict)]
        reply = complete(pair.model, pair.tokenizer, "Go", tools=tools, **guessing(decoding, said))
        assert (reply.text, [each.arguments for each in reply.tool_calls]) == ("On it.", [{"n": number}])


def test_with_strict_tools_a_turn_that_ends_in_a_thought_still_gets_its_answer(pair, monkeypatch):
    script_replies(monkeypatch, pair, "<|channel>thought\nHm" + END + "Done." + END)
    reply = complete(pair.model, pair.tokenizer, "Go", tools=[tool(strict=True)], enable_thinking=True)
    assert (reply.reasoning, reply.text, reply.retried) == ("Hm", "Done.", True)


@pytest.mark.parametrize("decoding", ["diffusion", "causal"])
@pytest.mark.parametrize(("max_tokens", "reason"), [(12, "length"), (60, "tool_calls")])
def test_a_stop_string_never_cuts_a_required_call(pair, monkeypatch, decoding, max_tokens, reason):
    script_replies(monkeypatch, pair, said := call("f{on:false}") + END)
    options = guessing(decoding, said) | {"tool_choice": "required", "stop": "f", "max_tokens": max_tokens}
    reply = complete(pair.model, pair.tokenizer, "Go", tools=[tool("f", FLAG)], **options)
    assert reply.finish_reason == reason
    if reason == "length":
        assert reply.text.startswith("call:f{")
    else:
        assert [each.arguments for each in reply.tool_calls] == [{"on": False}]


def test_no_call_is_made_where_none_is_wanted(pair, monkeypatch):
    script_replies(monkeypatch, pair, "Hi" + BAD + END)
    reply = complete(pair.model, pair.tokenizer, "Go", tools=[tool()], tool_choice="none", max_tokens=6, seed=0)
    assert reply.text.startswith("Hi") and not reply.tool_calls and reply.repairs


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": FLAG, "stop": "}"}, "stop could cut the reply short of its json_schema"),
        ({"regex": "a", "stop": "a"}, "short of its regex"),
        ({"json_schema": {"contains": {}}}, "contains"),
        ({"tool_choice": "required"}, "no tool to call"),
        ({"parallel_tool_calls": "no"}, "parallel_tool_calls"),
    ],
)
def test_refusals_come_at_the_call(pair, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        stream_generate(pair.model, pair.tokenizer, "Go", **options)


def test_infill_takes_no_schema(pair):
    with pytest.raises(TypeError, match="json_schema"):
        mlx_dgemma.infill(pair.model, pair.tokenizer, "Go", ["a", mlx_dgemma.Slot(max_tokens=1)], json_schema=FLAG)


def test_a_request_without_a_constraint_imports_nothing_for_one():
    program = f"""
import sys
sys.modules["torch"] = None
import mlx_dgemma, mlx_dgemma.cli.generate
loaded = mlx_dgemma.load({str(FOLDER)!r})
def imported(): return [name in sys.modules for name in ("llguidance", "jsonschema", "mlx_dgemma.structured")]
mlx_dgemma.complete(*loaded, "Go", max_tokens=1, tools=[{tool()!r}], tool_choice="auto", decoding="causal")
assert not any(imported())
mlx_dgemma.complete(*loaded, "Go", max_tokens=1, regex="a", decoding="causal")
assert all(imported())
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def run(pair, command, *arguments, text=None):
    flags = ["--model", str(pair.folder), "--decoding", "causal", "--seed", "1", "--temp", "20", "-m", "60"]
    return CliRunner().invoke(main, [command, *flags, *arguments], input=text)


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_the_commands_take_a_schema_as_a_file_or_as_it_is(pair, tmp_path, command):
    path, schema = tmp_path / "schema.json", {"type": "string", "const": "é"}
    path.write_bytes(("\ufeff\n" + json.dumps(schema, indent=2, ensure_ascii=False)).replace("\n", "\r\n").encode())
    for given in (str(path), json.dumps(schema)):
        assert json.loads(run(pair, command, "--json-schema", given, text="Go\n").stdout) == "é"
    assert re.fullmatch(r"\d{3}\s*", run(pair, command, "--regex", r"\d{3}", text="Go\n").stdout)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{'type': 'object'}", "is not JSON"),
        ("null", "one JSON object"),
        ('{"not": {}}', "not at # cannot be enforced"),
    ],
)
def test_a_bad_schema_is_refused_before_the_model_is_loaded(tmp_path, content, message):
    (path := tmp_path / "schema.json").write_text(content)
    result = CliRunner().invoke(main, ["generate", "--model", "missing", "-p", "Go", "--json-schema", str(path)])
    assert result.exit_code and message in result.stderr
