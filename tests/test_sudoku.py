"""The puzzle maker, and the commands in examples/sudoku."""

import json
import random
from itertools import islice, product
from pathlib import Path

import pytest
from click.testing import CliRunner

from examples.sudoku import make_data, score
from examples.sudoku.make_data import has_one_solution, make_open_puzzle, make_puzzle, solutions
from mlx_dgemma.cli.demo import sudoku as demo
from mlx_dgemma.config.model import read_config
from mlx_dgemma.weights.hub import DEMO_FOLDER

TINY = Path(make_data.__file__).parent / "tiny"


def obeys_the_rules(grid, side):
    rows = [grid[start : start + side] for start in range(0, side * side, side)]
    height = side // 3
    boxes = [
        [digit for row in rows[top : top + height] for digit in row[left : left + 3]]
        for top, left in product(range(0, side, height), range(0, side, 3))
    ]
    return all(sorted(unit) == list(range(1, side + 1)) for unit in [*rows, *zip(*rows, strict=True), *boxes])


def solves(reply, puzzle):
    verdict = score.solves(list(map(str, reply)), list(map(str, puzzle)))
    assert len(puzzle) != demo.CELLS or demo.solves(reply, puzzle) == verdict
    return verdict


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def run(command, *arguments):
    return CliRunner().invoke(command.main, list(map(str, arguments)))


@pytest.mark.parametrize(("side", "givens"), [(6, 12), (6, 16), (9, 30)])
def test_a_puzzle_has_one_solution_also_in_disguise(side, givens):
    shuffler = random.Random(0)
    made = make_puzzle(shuffler, side, givens)
    for puzzle, solution in (made, make_data.disguise(shuffler, *made)):
        assert side**2 - puzzle.count(0) == givens and obeys_the_rules(solution, side)
        assert list(solutions(puzzle)) == [solution] and solves(solution, puzzle)


def test_the_solver_finds_what_trying_everything_finds():
    shuffler = random.Random(0)
    while True:  # until four blanks can be filled in two ways
        first, second = islice(solutions(make_open_puzzle(shuffler, 6, 14)[0]), 2)
        blanks = [cell for cell in range(36) if first[cell] != second[cell]]
        if len(blanks) == 4:
            break
    fillings = (dict(zip(blanks, digits, strict=True)) for digits in product(range(1, 7), repeat=4))
    grids = [tuple(filling.get(cell, digit) for cell, digit in enumerate(first)) for filling in fillings]
    puzzle = tuple(0 if cell in blanks else digit for cell, digit in enumerate(first))
    valid = {grid for grid in grids if obeys_the_rules(grid, 6)}
    assert set(solutions(puzzle)) == set(demo.solutions(puzzle)) == valid == {first, second} and not has_one_solution(
        puzzle
    )
    assert {grid for grid in grids if solves(grid, puzzle)} == valid
    assert not any(solves(reply, first) for reply in (second, first[:-1], puzzle))


def test_the_demo_makes_the_puzzles_that_the_example_makes():
    for seed in range(3):
        assert demo.make_puzzle(random.Random(seed), 14) == make_puzzle(random.Random(seed), 6, 14)[0]


@pytest.mark.parametrize(("text", "cause"), [("\n", "is empty"), ('\ufeff\r\n{"prompt": "1 2"}', "Line 2 of")])
def test_a_file_without_puzzles_is_refused_before_the_model_is_loaded(tmp_path, text, cause):
    (path := tmp_path / "test.jsonl").write_text(text)
    result = run(score, path, "--model", "missing")
    assert result.exit_code == 1 and cause in result.stderr


def test_the_tiny_models_data_is_made_and_scored(tmp_path):
    assert run(make_data, tmp_path, "--size", 6, "--rows", 300, "--held-out", 3).exit_code == 0
    train, test = (read_rows(tmp_path / f"{name}.jsonl") for name in ("train", "test"))
    assert len(train) == 300 and not {row["completion"] for row in train} & {row["completion"] for row in test}
    puzzles = [tuple(map(int, puzzle)) for _, puzzle in score.read_cases(tmp_path / "train.jsonl")]
    assert {36 - puzzle.count(0) for puzzle in puzzles if not has_one_solution(puzzle)} == {14}
    assert run(score, tmp_path / "test.jsonl", "--model", "demo").stdout.startswith("Solved 3 of 3")
    assert "already exists" in run(make_data, tmp_path).stderr


def test_the_real_models_data_is_81_digits_each_way(pair, tmp_path):
    assert run(make_data, tmp_path, "--rows", 2, "--held-out", 1).exit_code == 0
    for row in read_rows(tmp_path / "train.jsonl"):
        puzzle, solution = (tuple(map(int, turn["content"].split(" "))) for turn in row["messages"][1:])
        assert len(puzzle) == 81 and list(solutions(puzzle)) == [solution]
    result = run(
        score, tmp_path / "test.jsonl", "--model", pair.folder, "--canvas-length", 256, "--max-denoising-steps", 1
    )
    assert result.stdout.startswith("Solved 0 of 1")


def test_the_built_in_model_is_the_one_that_the_example_describes():
    assert read_config(DEMO_FOLDER) == read_config(TINY)
    for name in ("tokenizer.json", "chat_template.jinja"):
        assert (DEMO_FOLDER / name).read_bytes() == (TINY / name).read_bytes()
