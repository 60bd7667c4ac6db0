"""The built-in model, and `mlx-dgemma demo`."""

import random
import re

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import mlx_dgemma
from benchmarks import sudoku as benchmark
from examples.sudoku.make_data import make_open_puzzle, make_puzzle
from mlx_dgemma.cli import main
from mlx_dgemma.cli.demo.board import Board
from mlx_dgemma.cli.demo.puzzles import read_puzzle
from mlx_dgemma.cli.demo.sudoku import as_text, read_reply, solves
from mlx_dgemma.weights.hub import DEMO_FOLDER

from .checkpoints import rewrite_tensors

PUZZLE, SOLUTION = make_puzzle(random.Random("tests"), 6, 16)


def demo(*arguments, **options):
    return CliRunner().invoke(main, ["demo", *map(str, arguments)], **options)


@pytest.fixture(scope="module")
def loaded():
    return mlx_dgemma.load("demo", dtype="float32")


def test_it_is_small_and_records_its_format():
    assert sum(path.stat().st_size for path in DEMO_FOLDER.iterdir()) < 5_000_000
    assert '"format_version": 1' in (DEMO_FOLDER / "config.json").read_text()


def test_the_reply_is_the_solution_in_the_prompts_form(loaded, each_path):
    response = mlx_dgemma.complete(*loaded, as_text(PUZZLE), seed=0)
    assert (response.text, response.finish_reason, response.converged) == (as_text(SOLUTION), "stop", True)


def test_denoising_solves_what_one_pass_does_not(loaded):
    shuffler = random.Random("unseen")
    puzzles = [make_puzzle(shuffler, 6, 16)[0] for _ in range(12)]
    solved = [
        sum(solves(benchmark.denoise(*loaded, puzzle, 0, **sampler), puzzle) for puzzle in puzzles)
        for sampler in ({}, {"max_denoising_steps": 1})
    ]
    assert solved[0] >= 10 and solved[1] <= 4


def test_the_same_network_decodes_left_to_right(loaded):
    puzzle, solution = make_puzzle(random.Random(0), 6, 26)
    with benchmark.counting() as totals:
        assert benchmark.left_to_right(*loaded, puzzle, 0) == solution
    assert (totals["passes"], totals["rows"]) == (36, 37 + 35)


def test_pinning_the_second_half_steers_the_first(loaded):
    shuffler = random.Random("pinned")
    pairs = [make_open_puzzle(shuffler, 6, 14) for _ in range(8)]
    fits = [solves(benchmark.fill_first_half(*loaded, *pair, 0) + pair[1][18:], pair[0]) for pair in pairs]
    assert sum(fits) >= 7


def test_a_fresh_puzzle_is_solved_whatever_the_default_model_is():
    result = demo("--seed", 1, "--givens", 18, env={"MLX_DGEMMA_MODEL": "owner/name"})
    assert result.exit_code == 0 and solves(read_reply(result.stdout), make_puzzle(random.Random(1), 6, 18)[0])
    assert re.search(r"┘ *\nSolved in \d+ steps", result.stderr) and "\x1b" not in result.output


def test_a_terminal_sees_every_step():
    terminal = {"TTY_COMPATIBLE": "1", "TERM": "xterm", "NO_COLOR": None}
    result = demo(*PUZZLE, "--seed", 0, "--delay", 0, env=terminal)
    assert result.stdout == as_text(SOLUTION) + "\n"
    steps = int(re.search(r"Solved in (\d+) steps", result.stderr)[1])
    assert {int(step) for step in re.findall(r"Step (\d+):", result.stderr)} == set(range(1, steps + 1))
    assert "The puzzle" in result.stderr and re.search(r"\d\*", result.stderr)


def test_the_answer_comes_from_the_model_alone(tmp_path):
    mlx_dgemma.convert("demo", damaged := tmp_path / "damaged")
    rewrite_tensors(
        damaged, lambda stored: stored.update({name: stored[name] * 0 for name in stored if "o_proj" in name})
    )
    result = demo("-", "--model", damaged, "--max-denoising-steps", 3, input=as_text(PUZZLE))
    assert result.exit_code == 1 and "Not solved" in result.stderr and read_reply(result.stdout) != SOLUTION


def test_only_a_changed_digit_is_marked_as_corrected():
    blank = PUZZLE.index(0)
    wrong = tuple(digit % 6 + 1 if cell == blank else digit for cell, digit in enumerate(SOLUTION))
    first = Board(PUZZLE, PUZZLE).after(wrong, [False] * 37)
    last = first.after(SOLUTION, [True] * 37).after(SOLUTION, [True] * 37)
    assert (first.corrected, last.corrected) == (set(), {blank})
    cells = re.findall(r"\d\*?", "".join(line[:23] for line in last.draw().plain.splitlines()))
    assert cells == [f"{digit}*" if cell == blank else str(digit) for cell, digit in enumerate(SOLUTION)]
    assert "Step 3: 36 of 36 accepted" in last.draw().plain


@given(
    st.lists(
        st.sampled_from(["", " ", ",", "\r\n", "\t", " | ", "\n--+--\n", "\u00a0", "│"]), min_size=36, max_size=36
    ),
    st.sampled_from("0._"),
)
def test_a_puzzle_reads_the_same_however_it_is_laid_out(separators, blank):
    assert (
        read_puzzle("".join(f"{digit or blank}{gap}" for digit, gap in zip(PUZZLE, separators, strict=True))) == PUZZLE
    )


@given(st.text() | st.text("0000001234567. ", min_size=36, max_size=40))
def test_any_text_is_a_puzzle_or_is_refused(text):
    try:
        puzzle = read_puzzle(text)
    except ValueError as error:
        assert "a box is" in str(error) or "Give 36 digits" in str(error)
    else:
        assert len(puzzle) == 36 and set(puzzle) <= set(range(7))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["1 2 3"], "has 3 cells"),
        (["7" + "0" * 35], "holds '7'"),
        (["9" + "0" * 80], "9x9"),
        (["000000 100001" + "0" * 24], "The 1 in row 2, column 1"),
        (["123450 000000 000006" + "0" * 18], "no solution"),
        (["--givens", 3], "--givens must be from 10 to 35"),
        (["--givens", 20, "0" * 36], "--givens is for a fresh puzzle"),
        (["--delay", -1], "--delay must be"),
        (["--seed", -1], "--seed must be"),
        (["--canvas-length", 16], "must be at least 36"),
    ],
)
def test_bad_input_is_refused(arguments, cause):
    result = demo(*arguments)
    assert result.exit_code != 0 and cause in result.stderr and result.stdout == ""
