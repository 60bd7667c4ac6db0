"""A small model, trained from nothing on tool conversations, in a real tool loop."""

import json
import random
import re
from itertools import product

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

import mlx_dgemma
from mlx_dgemma.text import markers

from .samples.make_scribe import CONFIG
from .templates import source_of
from .test_training_runs import finetune

PIECE = r"\w+|\W"
NAMES, VALUES = ("ant", "bee", "cat", "dog"), ("1", "2", "3", "4")
PARAMETERS = {"properties": {"name": {"type": "string"}}}
TOOLS = [{"function": {"name": name, "parameters": PARAMETERS}} for name in ("age", "size")]
CASES = list(product(("age", "size"), NAMES, VALUES, (False, True)))


def exchange(tool, name, value, thinking):
    """The call is never a row's last message, so it is learnt only if every reply trains."""
    call = {"id": "a", "function": {"name": tool, "arguments": {"name": name}}}
    return [
        {"role": "user", "content": f"{tool} of {name}"},
        {"role": "assistant", "content": "Looking", "reasoning_content": "ask" * thinking, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": value},
        {"role": "assistant", "content": f"{name} has {value}", "reasoning_content": "tell" * thinking},
    ]


def write_untrained(folder, template, rows):
    """With a token for each word of the rows and of the template."""
    words = set(re.findall(PIECE, f"{json.dumps(rows)}{template} STRING OBJECT system model thought \n"))
    special = ["<pad>", *(name for name in markers.KNOWN if name != "<pad>")]
    tokenizer = Tokenizer(models.WordLevel({name: token for token, name in enumerate([*special, *sorted(words)])}))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Split(Regex(PIECE), "isolated"), decoders.Fuse()
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))
    text = CONFIG["text_config"] | {"vocab_size": tokenizer.get_vocab_size()}
    (folder / "config.json").write_text(json.dumps(CONFIG | {"canvas_length": 24, "text_config": text}))
    (folder / "chat_template.jinja").write_text(template)


@pytest.mark.slow
@pytest.mark.parametrize("template", ["newer", "older"])
def test_a_model_makes_the_calls_that_it_was_shown_and_answers_after_their_results(template, tmp_path):
    shuffler = random.Random(0)
    rows = [{"messages": exchange(*case), "tools": TOOLS} for case in CASES]
    rows += [{"messages": exchange(*shuffler.choice(CASES)) + exchange(*case), "tools": TOOLS} for case in CASES]
    write_untrained(tmp_path, source_of(template), rows)
    (tmp_path / "train.json").write_text(json.dumps(rows))
    flags = """--from-scratch --iters 900 --batch-size 8 --grad-accumulation-steps 1 --no-grad-checkpoint
        --optimizer muon --learning-rate 6e-3 --warmup-steps 20 --mask-prompt --save-every 1000"""
    finetune("--model", tmp_path, "--data", tmp_path, "--output", tmp_path / "model", *flags.split())

    model, tokenizer = mlx_dgemma.load(tmp_path / "model")
    wrong = []
    for tool, name, value, thinking in CASES:
        options = {"tools": TOOLS, "enable_thinking": thinking, "seed": 0, "max_tokens": 48}
        # Half of them after an earlier exchange, in pairs that were drawn anew.
        earlier = exchange(*shuffler.choice(CASES))
        messages = earlier if shuffler.random() < 0.5 else []
        messages.append({"role": "user", "content": f"{tool} of {name}"})
        first = mlx_dgemma.complete(model, tokenizer, messages, **options)
        calls = [(call.name, call.arguments) for call in first.tool_calls]
        if (said := (first.reasoning.strip(), first.text, calls)) == (
            "ask" * thinking,
            "Looking",
            [(tool, {"name": name})],
        ):
            reply = {"content": first.text, "reasoning": first.reasoning.strip(), "tool_calls": first.tool_calls}
            messages += [{"role": "assistant"} | reply, {"role": "tool", "content": value}]
            second = mlx_dgemma.complete(model, tokenizer, messages, **options)
            if (said := (second.reasoning.strip(), second.text)) == ("tell" * thinking, f"{name} has {value}"):
                continue
        wrong.append((tool, name, value, thinking, said))
    assert not wrong
