"""The manual's commands and programs run, its links lead somewhere, and it names all that is public.

A small random model stands in for every Hub id, and always writes `REPLY`. Each page runs from top to bottom in a
folder of its own, which has the files that the manual takes for granted.
"""

import dataclasses
import inspect
import json
import os
import re
import shlex
import shutil
from functools import cache
from itertools import pairwise, takewhile
from pathlib import Path
from urllib.parse import unquote

import click
import pytest
from click.testing import CliRunner
from markdown_it import MarkdownIt
from PIL import Image

import mlx_dgemma
from mlx_dgemma.cli import main
from mlx_dgemma.cli.shared.defaults import config_path
from mlx_dgemma.engine.options import ALL_OPTIONS
from mlx_dgemma.sampling.blanks import BlanksStep
from mlx_dgemma.weights import hub
from mlx_dgemma.weights.location import in_folder

from .pdfs import pdf_of
from .runners import InTurn, ScriptedLogits, give_runner
from .served import serving

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SMALL_MODEL = ROOT / "tests/samples/format-1"
REPLY = '{"name": "Ada", "age": 36}'
ADDRESS = "http://127.0.0.1:8080"
FEWEST_LABELS = 112  # that `calibrate --max-error 0.05` takes

# These have their flags parsed and are not run. They never end, start other processes, or take minutes on a CPU.
ONLY_PARSED = re.compile(r"^(serve|tune|bench|compare)\b|--(keep-alive|shard)\b")
# The first program needs other ranks, and the second is a sketch of internal calls.
ONLY_COMPILED = re.compile(r"shard=True|network\.forward")
OTHER_PROGRAMS_FLAGS = {"--apply_chat_template", "--ggml", "--layers", "--variant"}

each_page = pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)


@cache
def tokens_of(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def spans_of(page, *kinds):
    return [span for token in tokens_of(page) for span in token.children or [] if span.type in kinds]


def blocks_of(page, *languages):
    return [token for token in tokens_of(page) if token.type == "fence" and token.info in languages]


def anchors_of(page):
    """As GitHub makes them from the headings."""
    anchors = []
    for opening, heading in pairwise(tokens_of(page)):
        if opening.type == "heading_open":
            anchor = re.sub(r"[^\w -]", "", "".join(span.content for span in heading.children).lower())
            anchors.append(anchor.replace(" ", "-"))
    return anchors


def broken_links(page):
    links = [span.attrs.get("href") or span.attrs["src"] for span in spans_of(page, "link_open", "image")]
    broken = []
    for link in links:
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        if "://" not in link and (not target.exists() or (anchor and anchor not in anchors_of(target))):
            broken.append(link)
    return broken


def shell_commands(script):
    """Each command's words, with its redirections. A pipe is the last word of the command before it."""
    script = re.sub(r"<<EOF\n.*?\nEOF", "", script.replace("\\\n", " "), flags=re.DOTALL)
    # shlex takes a newline for a space, so each gets a semicolon. Inside quotes, that is undone.
    lexer = shlex.shlex(script.replace("\n", "\n;\n"), posix=True, punctuation_chars=";&|<>")
    lexer.whitespace_split = True
    commands = [[]]
    for word in lexer:
        if word not in (";", "&&"):
            commands[-1].append(word.replace("\n;\n", "\n"))
        if word in (";", "&&", "|"):
            commands.append([])
    return [words for words in commands if words]


def our_arguments(words):
    """What follows `mlx-dgemma` or a stand-in for it, up to a pipe or a redirection. None for another program."""
    for index, word in enumerate(words):
        if word in ("mlx-dgemma", "scripts/run") or words[max(0, index - 1) : index + 1] == ["-m", "mlx_dgemma"]:
            return list(takewhile(lambda each: each not in ("|", "<", ">"), words[index + 1 :]))
    return None


def parse(arguments):
    """Raises for an unknown command or flag, a bad value, or a file that is not there."""
    context = click.Context(main)
    name, command, rest = main.resolve_command(context, list(arguments))
    # With --shard, parsing would join the other ranks.
    assert "--shard" not in rest or "--shard" in flags_of(command)
    command.make_context(name, [word for word in rest if word != "--shard"], context).close()


def flags_of(command):
    return {"--help"} | {flag for option in command.params for flag in (*option.opts, *option.secondary_opts)}


def stdin_of(before, words):
    """What the command reads. One line stands in for another program's output, and for what a reader types."""
    if "<" in words:
        return Path(words[words.index("<") + 1]).read_text()
    if before[:1] == ["printf"]:
        return "".join(f"{line}\n" for line in before[2:-1])
    return "Hello.\n" if before[-1:] == ["|"] or "chat" in words else ""


def quick_and_seeded(arguments):
    """The last value of a flag counts, so these override the manual's."""
    match arguments:
        case ["finetune", *_]:
            return [*arguments, "--iters=1"]
        case ["eval", *rest] if "result.json" not in rest[:1]:  # a saved result is only shown
            return [*arguments, "--rows=1"]
        case ["demo", *_]:
            return [*arguments, "--seed=1"]
    return arguments


def run_script(script):
    for before, words in pairwise([[], *shell_commands(script)]):
        if not (arguments := our_arguments(words)):
            continue
        parse(arguments)
        if not ONLY_PARSED.search(shlex.join(arguments)):
            result = CliRunner().invoke(main, quick_and_seeded(arguments), stdin_of(before, words))
            assert result.exit_code == 0, f"{shlex.join(words)}\n{result.output}"


class Replying(InTurn):
    """Scripts the logits of every reply in a pass. Decisions, and the demo's model, keep their own."""

    def __init__(self, script):
        self._script = script

    def run(self, network, works):
        is_demo = network.config.text.vocab_size <= max(self._script)
        if is_demo or any(isinstance(step, BlanksStep) for work in works for step in work.steps):
            return super().run(network, works)
        return [ScriptedLogits([self._script]).run(network, [work])[0] for work in works]


@pytest.fixture(scope="module")
def reply_tokens():
    _, tokenizer = mlx_dgemma.load(SMALL_MODEL)
    return tokenizer.encode(f"{REPLY}<turn|>")


@pytest.fixture(scope="module")
def readers_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reader")
    rows = json.dumps({"prompt": "Who?", "completion": REPLY}) + "\n"
    texts = {
        **dict.fromkeys(("notes.md", "book.txt", "app.py"), "x = 1\n"),
        **dict.fromkeys(("test.jsonl", "my-data/test.jsonl"), rows),
        **dict.fromkeys(("my-data/train.jsonl", "new-data/train.jsonl", "sudoku/train.jsonl"), rows),
        **dict.fromkeys(("rows.csv", "reviews.csv"), "text\nWin a prize\nSee you\n"),
        **dict.fromkeys(("trace.safetensors", "mac.json", "h100.json"), ""),  # for commands that are only parsed
        "labelled.csv": "text,gold\n" + "".join(f"{row},{('spam', 'ham')[row % 2]}\n" for row in range(FEWEST_LABELS)),
        "questions.jsonl": '{"prompt": "Why?"}\n',
        "person.json": '{"type": "object", "required": ["name", "age"]}',
        "puzzle.txt": "3.21.6 4.6... 24...5 5...34 .24..3 6.....",
        "chat.json": '{"messages": [], "thinking": false}',
    }
    for name, text in texts.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    (folder / "paper.pdf").write_bytes(pdf_of("A paper."))
    for name in ("before.jpg", "after.jpg", "cat.png"):
        Image.new("RGB", (24, 24), "teal").save(folder / name)
    for name in ("my-model", "model-4bit", "model-8bit"):
        (folder / name).symlink_to(SMALL_MODEL)
    flags = [f"--model={SMALL_MODEL}", f"--data={folder / 'test.jsonl'}", f"--output={folder / 'my-adapter'}"]
    assert CliRunner().invoke(main, ["finetune", *flags, "--iters=1"]).exit_code == 0
    return folder


@pytest.fixture
def in_readers_folder(readers_files, reply_tokens, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(readers_files, tmp_path / "work", symlinks=True))
    for variable in ("XDG_STATE_HOME", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(variable, str(tmp_path / variable))
    for variable in [name for name in os.environ if name.startswith("MLX_DGEMMA_")]:
        monkeypatch.delenv(variable)
    monkeypatch.setattr(hub, "_find_on_hub", lambda name, *_: in_folder(name, SMALL_MODEL))
    give_runner(monkeypatch, Replying(reply_tokens))


@each_page
def test_commands_and_programs_run(page, in_readers_folder):
    names = {}  # a page's programs build on each other, and on nothing else
    for block in blocks_of(page, "sh", "python"):
        if block.info == "sh":
            run_script(block.content)
            continue
        program = compile("\n" * (block.map[0] + 1) + block.content, page, "exec")
        if ADDRESS not in block.content and not ONLY_COMPILED.search(block.content):
            exec(program, names)


def test_the_calls_to_a_server_are_answered(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SERVED_WORDS", "SAY Air. END")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    blocks = [block for page in MANUAL for block in blocks_of(page, "sh", "python") if ADDRESS in block.content]
    programs = [block.content for block in blocks if block.info == "python"]
    commands = [words for block in blocks if block.info == "sh" for words in shell_commands(block.content)]
    posts = [words for words in commands if words[0] == "curl"]
    assert programs and posts
    with serving(SMALL_MODEL, tmp_path / "log") as server:
        for program in programs:
            exec(program.replace(ADDRESS, server.url), {})
        for _, url, *flags in posts:
            given = dict(zip(flags[::2], flags[1::2], strict=True))
            headers = [given["-H"].split(": ")] if "-H" in given else []
            assert url.startswith(f"{ADDRESS}/")
            answer = server.http.post(url.removeprefix(ADDRESS), content=given["-d"], headers=headers)
            assert answer.status_code == 200, f"{url}: {answer.text}"
    assert set(capsys.readouterr().out.splitlines()) == {"Air."}


def test_the_saved_defaults_are_read(in_readers_folder):
    (example,) = blocks_of(ROOT / "docs/cli.md", "toml")
    config_path().parent.mkdir(parents=True)
    config_path().write_text(example.content)
    context = main.get_command(None, "serve").make_context("serve", [], click.Context(main))
    assert context.params["port"] == 8000


@each_page
def test_the_flags_that_a_page_names_exist(page):
    commands = {name: flags_of(main.get_command(None, name)) for name in main.list_commands(None)}
    for span in spans_of(page, "code_inline"):
        first, *rest = span.content.removeprefix("mlx-dgemma ").split()
        if first in commands or first.startswith("--"):
            known = commands.get(first) or OTHER_PROGRAMS_FLAGS.union(*commands.values())
            assert {word for word in (first, *rest) if re.match(r"--\w", word)} <= known, span.content


@each_page
def test_the_source_files_that_a_page_names_exist(page):
    text = page.read_text()
    named = [f"benchmarks/{name}.py" for name in re.findall(r"-m benchmarks\.([a-z_]+)", text)]
    named += re.findall(r"\b\w+/[\w/]+\.(?:py|sh)\b", text)
    assert [path for path in named if not ((ROOT / path).is_file() or (ROOT / "mlx_dgemma" / path).is_file())] == []


@pytest.mark.parametrize("page", [*MANUAL, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    assert broken_links(page) == []


def test_the_api_page_names_all_that_is_public():
    public = set(mlx_dgemma.__all__) | set(ALL_OPTIONS)
    for name in mlx_dgemma.__all__:
        member = getattr(mlx_dgemma, name)
        if inspect.isfunction(member):
            public |= set(inspect.signature(member).parameters)
        elif dataclasses.is_dataclass(member):
            public |= {field.name for field in dataclasses.fields(member) if field.repr}
    named = " ".join(span.content for span in spans_of(ROOT / "docs/api.md", "code_inline"))
    assert public - set(re.findall(r"\w+", named)) == set()


def test_the_manual_names_every_variable():
    def variables(paths):
        return {name for path in paths for name in re.findall(r"\bMLX_DGEMMA_[A-Z_]+", path.read_text())}

    assert variables(MANUAL) == variables((ROOT / "mlx_dgemma").rglob("*.py"))


def test_a_broken_link_is_noticed(tmp_path):
    (tmp_path / "other.md").write_text("# Other")
    page = tmp_path / "page.md"
    page.write_text("# A `b`\n[1](#a-b) [2](#a) [3](gone.md) [4](other.md#other) ![5](other.md#x)")
    assert broken_links(page) == ["#a", "gone.md", "other.md#x"]


def test_a_stale_command_is_noticed(in_readers_folder):
    with pytest.raises(click.NoSuchOption):
        run_script("true  # a comment\nX=1 python -m mlx_dgemma serve \\\n  --prot 1")
    with pytest.raises(AssertionError, match="top_p is for causal tokens"):
        run_script("git diff | mlx-dgemma generate Why? --top-p 0.5 > out.txt")
