"""Saved defaults, in config.toml."""

import json
from pathlib import Path

import click
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import mlx_dgemma
from mlx_dgemma.cli import main
from mlx_dgemma.cli.shared.defaults import config_path, read_defaults

from . import scribe

MODEL = f'model = "{scribe.FOLDER}"\n'
COUNT = scribe.count(77)


@pytest.fixture
def save(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.delenv("MLX_DGEMMA_MODEL", raising=False)
    monkeypatch.chdir(tmp_path)
    config_path().parent.mkdir()
    return lambda text: config_path().write_bytes(text.encode())


def run(*arguments, stdin=None):
    return CliRunner().invoke(main, list(arguments), input=stdin, catch_exceptions=False)


def parsed(name, *arguments):
    root = click.Context(main)
    return main.get_command(root, name).make_context(name, list(arguments), root).params


def test_a_flag_beats_a_variable_which_beats_a_table_which_beats_the_top(save, monkeypatch):
    save('model = "top"\nseed = 1\n[chat]\nmodel = "table"\n')
    assert [parsed(name)["model_path"] for name in ("generate", "serve", "chat")] == ["top", "top", "table"]
    monkeypatch.setenv("MLX_DGEMMA_MODEL", "variable")
    assert (parsed("chat")["model_path"], parsed("chat")["seed"]) == ("variable", 1)
    assert parsed("chat", "--model", "flag")["model_path"] == "flag"


def test_the_variable_for_memory_beats_the_file_too(save, monkeypatch):
    save(MODEL + "memory-gb = 0.001\n")
    assert run("generate", COUNT.prompt).exit_code == 1
    monkeypatch.setenv("MLX_DGEMMA_MEMORY_GB", "2")
    assert run("generate", COUNT.prompt, "--decoding", "causal").stdout == COUNT.answer + "\n"
    assert run("generate", COUNT.prompt, "--memory-gb", "0.001").exit_code == 1


def test_json_at_the_top_is_the_switch_and_can_be_turned_off(save):
    save("json = true\n")
    assert parsed("bench")["json_path"] is None
    assert [parsed("decide", "text", *flags)["as_json"] for flags in ([], ["--no-json"])] == [True, False]


def test_every_kind_of_flag_as_windows_saves_it(save, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    save(
        '\ufeffformat-version = 1\r\n\r\nMax_Tokens = "20"\r\ntemp = 1\r\nDECODING = "Auto"\r\nthink = true\r\n'
        'no-retry-empty = true\r\n[Generate]\r\nstop = "a"\r\nlogit-bias = ["5=1", "6=-2"]\r\n'
        'prompt-cache-file = "~/cache"\r\n'
    )
    expected = {"max_tokens": 20, "temperature": 1.0, "decoding": "auto", "enable_thinking": True, "stop": ("a",)}
    expected |= {"retry_empty": False, "logit_bias": {5: 1, 6: -2}, "prompt_cache_file": tmp_path / "cache"}
    read = parsed("generate")
    assert {name: read[name] for name in expected} == expected
    assert parsed("generate", "--no-think")["enable_thinking"] is False


def test_commands_that_mean_something_else_by_a_name_take_it_only_from_their_table(save):
    save('model = "big"\nadapter-path = "mine"\nbatch-size = 64\ndtype = "float16"\n[convert]\nq-bits = 6\n')
    assert (parsed("demo")["model_path"], parsed("compare")["model_paths"]) == ("demo", ())
    assert [parsed("convert")[name] for name in ("hf_path", "adapter_path", "dtype", "q_bits")] == [None, None, None, 6]
    training = parsed("finetune", "--data", "rows")
    assert (training["model_path"], training["output"], training["dtype"]) == ("big", Path("adapters"), None)
    assert training["batch_size"] != 64


@pytest.mark.parametrize(
    ("flags", "gone"),
    [
        ([], set()),
        (["--model", "a"], set()),
        (["--model", "b"], {"revision", "adapter_path"}),
        (["--raw"], {"system", "enable_thinking"}),
        (["--regex", "x"], {"stop"}),
    ],
)
def test_a_typed_flag_displaces_the_defaults_that_cannot_go_with_it(save, flags, gone):
    save('model = "a"\nrevision = "v1"\nadapter-path = "mine"\nsystem = "Hi."\nthink = true\nstop = ["."]\n')
    read = parsed("generate", *flags)
    assert {
        name for name in ("revision", "adapter_path", "system", "enable_thinking", "stop") if not read[name]
    } == gone


def test_a_default_that_the_decoding_has_no_use_for_is_no_error_and_a_flag_still_is(save):
    save(MODEL + 'seed = 0\ntop-k = 1\nmax-denoising-steps = 40\ndecoding = "causal"\n')
    causal = json.loads(run("generate", COUNT.prompt, "--json").stdout)
    assert (causal["text"], causal["denoising_steps"], causal["settings"]["top_k"]) == (COUNT.answer, 0, 1)
    diffusion = json.loads(run("generate", COUNT.prompt, "--json", "--decoding", "diffusion").stdout)
    assert (diffusion["text"], diffusion["causal_passes"]) == (COUNT.answer, 0)
    assert diffusion["settings"]["max_denoising_steps"] == 40 and "top_k" not in diffusion["settings"]
    assert "top_k is for causal" in run("generate", "hi", "--decoding", "diffusion", "--top-k", "1").stderr
    assert run("chat", stdin=COUNT.prompt).stdout == COUNT.answer + "\n"

    Path("in.jsonl").write_text(json.dumps({"prompt": COUNT.prompt, "decoding": "diffusion"}))
    assert json.loads(run("generate", "--prompts", "in.jsonl").stdout)["text"] == COUNT.answer


def test_a_saved_limit_does_not_excuse_a_cut_reply(save):
    save(MODEL + 'decoding = "causal"\nmax-tokens = 2\n')
    result = run("generate", COUNT.prompt)
    assert result.exit_code == 1 and "config.toml sets max-tokens" in result.stderr


def test_a_broken_file_does_not_block_ps_and_stop(save, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    for text in ("not TOML", "no-such-flag = 1"):
        save(text)
        assert [run(name).stderr for name in ("ps", "stop")] == ["No model is loaded.\n"] * 2


def test_the_library_and_help_do_not_read_the_file(save):
    save("max-tokens = 1\nnot TOML")
    assert mlx_dgemma.generate(*mlx_dgemma.load(scribe.FOLDER), COUNT.prompt, seed=0) == COUNT.answer
    assert run("generate", "--help").exit_code == 0


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('decodin = "auto"', "'decodin', and no command has --decodin. Did you mean decoding?"),
        ("[serve]\nprot = 1", "'prot' under [serve], which has no --prot. Did you mean port?"),
        ("[server]\nport = 1", "[server], and there is no such command. Did you mean serve?"),
        ("decoding = auto", "is not TOML: Invalid value (at line 1"),
        ('decoding = "slow"', "decoding has a bad value. 'slow' is not one of"),
        ("max-tokens = 2.5", "max-tokens has a bad value"),
        ("max-tokens = true", "max-tokens takes one text or number"),
        ("max-tokens = 0", "sets max-tokens"),
        ("seed = 1\nSeed = 2", "seed twice"),
        ('think = "no"', "think must be true or false"),
        ("shard = true", "shard cannot be saved"),
        ("format-version = 2", "Upgrade mlx-dgemma"),
    ],
)
def test_a_bad_file_is_named_with_its_fault_before_anything_loads(save, text, words):
    save(text)
    result = run("generate", "hi", "--model", "absent")
    assert result.exit_code == 1 and words in result.stderr and str(config_path()) in result.stderr


_KEYS = st.sampled_from(["seed", "think", "stop", "file", "port", "chat", "generate.seed", "generate.stop.a", '""'])
_VALUES = st.recursive(st.booleans() | st.integers() | st.text("ab~ "), st.lists, max_leaves=3)


@given(st.lists(st.tuples(_KEYS, _VALUES), max_size=3))
def test_any_file_is_read_or_refused_by_name(tmp_path_factory, pairs):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.getbasetemp() / "any"))
        config_path().parent.mkdir(parents=True, exist_ok=True)
        config_path().write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in pairs))
        command = main.get_command(root := click.Context(main), "generate")
        try:
            read = read_defaults(click.Context(command, root), [])
        except ValueError as error:
            assert str(error).startswith(str(config_path()))
        else:
            assert read.keys() <= {"seed", "enable_thinking", "stop", "files"}
