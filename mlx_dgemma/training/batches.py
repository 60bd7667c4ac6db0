"""Examples with their noise, stacked for one pass.

All randomness is a function of the seed and of an example's place in the run. So a resumed run, or one that is split
over ranks or accumulation steps, sees the very same examples and noise.
"""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ..config.model import ModelConfig
from ..model.transformer import Network
from .data import Example, Image

_ORDER, _NOISE, _VALIDATION = range(3)


class Noised(NamedTuple):
    tokens: np.ndarray  # the prompt, the reply and the fill of its last canvas
    prompt_length: int
    start: int  # where the canvas that is trained begins in `tokens`
    canvas: np.ndarray  # that canvas, corrupted
    conditioned: bool  # whether it gets self-conditioning from a first pass
    images: tuple[Image, ...] = ()
    blanks: Mapping[int, bool] = {}  # as in `Example`


class Stack(NamedTuple):
    """Examples of one shape, which attention takes in one call."""

    size: int
    length: int  # of the causal pass
    start: int
    width: int  # of the canvas
    conditioned: bool
    images: tuple[tuple[int, int], ...]  # the (start, stop) of each one's placeholders


class PassRows(NamedTuple):
    """One pass's rows, over all examples."""

    inputs: mx.array
    targets: mx.array
    weights: mx.array  # each row's share of the mean loss: examples count alike, whatever their length


class TrainingBatch(NamedTuple):
    stacks: list[Stack]  # the conditioned ones first
    causal: PassRows
    canvas: PassRows
    images: list[tuple[int, mx.array]]  # each one's first row in the causal pass, and its features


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
    if example.blanks:  # as it is read: all of the blanks are noise, and there is no guess to condition on
        canvas = example.tokens[example.prompt_length :].copy()
        canvas[list(example.blanks)] = random.integers(0, config.text.vocab_size, len(example.blanks))
        return Noised(example.tokens, example.prompt_length, example.prompt_length, canvas, False, (), example.blanks)
    width = config.sampler.canvas_length
    canvases = (len(example.tokens) - example.prompt_length) // width
    start = example.prompt_length + width * int(random.integers(canvases))
    noise = random.integers(0, config.text.vocab_size, width, dtype=np.int32)
    canvas = np.where(random.random(width) < level, noise, example.tokens[start : start + width])
    return Noised(example.tokens, example.prompt_length, start, canvas, conditioned, example.images)


def make_batch(examples: Iterable[Noised], mask_prompt: bool = False, network: Network | None = None) -> TrainingBatch:
    """Examples with images need the `network`, for its tower."""

    def shape(example: Noised) -> tuple[int, int, int, bool, tuple[tuple[int, int], ...]]:
        spans = tuple((image.start, image.stop) for image in example.images)
        return len(example.tokens) - 1, example.start, len(example.canvas), example.conditioned, spans

    ordered = sorted(examples, key=lambda example: (not example.conditioned, shape(example)))
    stacks = [Stack(len(list(group)), *key) for key, group in groupby(ordered, shape)]
    causal = _rows([(each.tokens[:-1], each.tokens[1:], _counted(each, mask_prompt)[1:]) for each in ordered])
    canvas = _rows([(each.canvas, each.tokens[each.start :][: len(each.canvas)], _trained(each)) for each in ordered])
    return TrainingBatch(stacks, causal, canvas, list(_see_images(network, ordered)))


def _counted(example: Noised, mask_prompt: bool) -> np.ndarray:
    """Which tokens the causal pass learns to predict. An image's placeholders are never written."""
    counted = np.arange(len(example.tokens)) >= (example.prompt_length if mask_prompt else 0)
    for image in example.images:
        counted[image.start : image.stop] = False
    counted[[example.start + row for row, is_known in example.blanks.items() if not is_known]] = False
    return counted


def _trained(example: Noised) -> np.ndarray:
    """Which rows of the canvas count in its loss."""
    rows = range(len(example.canvas))
    return np.array([example.blanks.get(row, False) for row in rows]) if example.blanks else np.ones(len(rows), bool)


def _rows(examples: list[tuple[np.ndarray, np.ndarray, np.ndarray]]) -> PassRows:
    """From each example's inputs, its targets, and which of those count."""
    inputs, targets, counted = zip(*examples, strict=True)
    weights = [(each / (each.sum() * len(examples))).astype(np.float32) for each in counted]
    return PassRows(*(mx.array(np.concatenate(arrays)) for arrays in (inputs, targets, weights)))


def _see_images(network: Network | None, examples: Sequence[Noised]) -> Iterator[tuple[int, mx.array]]:
    """The tower is frozen, so it runs before the passes and outside their graph."""
    row = 0
    for example in examples:
        for image in example.images:
            assert network is not None
            yield row + image.start, network.image_features(mx.array(image.read_pixels(network.config)))
        row += len(example.tokens) - 1


@functools.lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, _ORDER, epoch]).permutation(count)
