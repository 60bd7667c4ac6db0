"""Examples with their noise, stacked for one pass.

All randomness is a function of the seed and of an example's place in the run. So a resumed run, or one that is split
over ranks or accumulation steps, sees the very same examples and noise.
"""

import functools
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ..config.model import ModelConfig
from .data import Example

_ORDER, _NOISE, _VALIDATION = range(3)


class Noised(NamedTuple):
    tokens: np.ndarray  # the prompt, the reply and the fill of its last canvas
    prompt_length: int
    start: int  # where the canvas that is trained begins in `tokens`
    canvas: np.ndarray  # that canvas, corrupted
    conditioned: bool  # whether it gets self-conditioning from a first pass


class Stack(NamedTuple):
    """Examples of one shape, which attention takes in one call."""

    size: int
    length: int  # of the causal pass
    start: int
    width: int  # of the canvas
    conditioned: bool


class Rows(NamedTuple):
    """One pass's rows, over all examples."""

    inputs: mx.array
    targets: mx.array
    weights: mx.array  # each row's share of the mean loss: examples count alike, whatever their length


class Batch(NamedTuple):
    stacks: list[Stack]  # the conditioned ones first
    causal: Rows
    canvas: Rows


def draw_training(examples: Sequence[Example], config: ModelConfig, seed: int, place: int) -> Noised:
    epoch, index = divmod(place, len(examples))
    random = np.random.default_rng([seed, _NOISE, place])
    example = examples[_order(seed, epoch, len(examples))[index]]
    return add_noise(example, config, random, random.random(), conditioned=place % 2 == 0)


def draw_validation(examples: Sequence[Example], config: ModelConfig, count: int) -> list[Noised]:
    """The same in every run, spread evenly over the file and over the noise levels."""
    random = np.random.default_rng([0, _VALIDATION])
    levels = (random.permutation(count) + 0.5) / count
    return [
        add_noise(examples[place * len(examples) // count], config, random, level, conditioned=place % 2 == 0)
        for place, level in enumerate(levels)
    ]


def add_noise(
    example: Example, config: ModelConfig, random: np.random.Generator, level: float, *, conditioned: bool
) -> Noised:
    width = config.sampler.canvas_length
    canvases = (len(example.tokens) - example.prompt_length) // width
    start = example.prompt_length + width * int(random.integers(canvases))
    noise = random.integers(0, config.text.vocab_size, width, dtype=np.int32)
    canvas = np.where(random.random(width) < level, noise, example.tokens[start : start + width])
    return Noised(*example, start, canvas, conditioned)


def make_batch(examples: Iterable[Noised], mask_prompt: bool = False) -> Batch:
    def shape(example: Noised) -> tuple[int, int, int, bool]:
        return len(example.tokens) - 1, example.start, len(example.canvas), example.conditioned

    ordered = sorted(examples, key=lambda example: (not example.conditioned, shape(example)))
    stacks = [Stack(len(list(group)), *key) for key, group in groupby(ordered, shape)]
    causal = _rows([(each.tokens[:-1], each.tokens[1:], (each.prompt_length - 1) * mask_prompt) for each in ordered])
    canvas = _rows([(each.canvas, each.tokens[each.start :][: len(each.canvas)], 0) for each in ordered])
    return Batch(stacks, causal, canvas)


def _rows(examples: list[tuple[np.ndarray, np.ndarray, int]]) -> Rows:
    """From each example's inputs, its targets, and how many of the first ones do not count."""
    inputs, targets, _ = zip(*examples, strict=True)
    counted = [np.arange(len(each)) >= skipped for _, each, skipped in examples]
    weights = [(each / (each.sum() * len(examples))).astype(np.float32) for each in counted]
    return Rows(*(mx.array(np.concatenate(arrays)) for arrays in (inputs, targets, weights)))


@functools.lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, _ORDER, epoch]).permutation(count)
