"""Whole replies, with every kernel's source executing."""

import random
from unittest import mock

import pytest

import mlx_dgemma
from examples.sudoku.make_data import as_text, make_puzzle
from mlx_dgemma import complete
from mlx_dgemma.model.kernels.kernel import Kernel

from . import scribe
from .checkpoints import SHARED, needs_shared
from .metal import executing, shader_names


def assert_same_with_kernels(loaded, prompt, expected, **options):
    """Returns the shaders that ran. The kernels skip their checks, so none can give way to its plain graph."""
    model, tokenizer = loaded
    tuned, model.network.variants = model.network.variants, model.network.variants.without_kernels()
    plain = complete(model, tokenizer, prompt, seed=0, logprobs=2, **options)
    model.network.variants = tuned
    with executing() as calls, mock.patch.object(Kernel, "is_usable", return_value=True):
        reply = complete(model, tokenizer, prompt, seed=0, logprobs=2, **options)
    assert (reply.text, reply.denoising_steps) == (plain.text, plain.denoising_steps) and reply.text == expected
    assert [each.logprob for each in reply.logprobs] == pytest.approx(
        [each.logprob for each in plain.logprobs], abs=1e-3
    )
    return set(calls)


def test_the_demo_solves_its_puzzle():
    puzzle, solution = make_puzzle(random.Random("tests"), 6, 16)
    loaded = mlx_dgemma.load("demo", dtype="float32")
    assert assert_same_with_kernels(loaded, as_text(puzzle), as_text(solution)) == shader_names()


def test_a_causal_reply():
    task, loaded = scribe.count(70), mlx_dgemma.load(scribe.FOLDER, dtype="float32")
    assert "sum_rows" in assert_same_with_kernels(loaded, task.prompt, task.answer, decoding="causal", top_p=0.9)


@needs_shared
def test_the_counter_counts():
    loaded = mlx_dgemma.load(SHARED / "counter", dtype="float32")
    assert assert_same_with_kernels(loaded, "count from 80", " ".join(map(str, range(80, 100)))) == shader_names()
