"""Reading canvases' blanks under several draws of noise, for decisions and for an infill's choices."""

import hashlib
from collections.abc import Generator, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ...sampling.blanks import BlankReading, BlanksStep
from ...text.forms import Blank
from ...text.prompt import Prompt
from ..runtime import Runtime
from ..work import Step

# A canvas with a blank of more entropy than this is read again, unless the number of reads is given.
UNSURE_ENTROPY, FURTHER_READS = 0.1, 3


class BlankCanvas(NamedTuple):
    tokens: np.ndarray
    noisy: np.ndarray  # the rows that get noise
    blanks: Sequence[Blank]


class MeanReading(NamedTuple):
    probabilities: np.ndarray
    coverage: float
    spread: float  # the most that an option's probability differs between two reads


def noise_key(seed: int, prompt: Prompt) -> list[int]:
    """Each prompt has noise of its own, so that one unlucky token cannot tilt every row of a table."""
    return [seed, int.from_bytes(hashlib.sha256(prompt.tokens.astype("<i4").tobytes()).digest()[:8])]


def read_blanks(
    runtime: Runtime, canvases: Sequence[BlankCanvas], key: Sequence[int], reads: int | None
) -> Generator[list[Step], list[list[BlankReading]], list[list[MeanReading]]]:
    """By canvas and blank."""
    readings: list[list[list[BlankReading]]] = [[] for _ in canvases]  # by canvas, read and blank

    def step(index: int, read: int) -> BlanksStep:
        tokens, noisy, blanks = canvases[index]
        tokens, random = tokens.copy(), np.random.default_rng([*key, index, read])
        tokens[noisy] = random.integers(0, runtime.config.text.vocab_size, len(noisy))
        return BlanksStep(tokens, blanks)

    def take(indices: Iterable[int], numbers: range) -> Generator[list[Step], list[list[BlankReading]], None]:
        """In as few passes as hold them."""
        wanted = [(index, read) for index in indices for read in numbers]
        per_pass = max(1, runtime.ledger.pass_rows // max(len(canvas.tokens) for canvas in canvases))
        for start in range(0, len(wanted), per_pass):
            own = wanted[start : start + per_pass]
            for (index, _), result in zip(own, (yield [step(*each) for each in own]), strict=True):
                readings[index].append(result)

    yield from take(range(len(canvases)), range(reads or 1))
    if reads is None:
        unsure = [index for index, own in enumerate(readings) if max(each.entropy for each in own[0]) > UNSURE_ENTROPY]
        yield from take(unsure, range(1, 1 + FURTHER_READS))
    return [[_mean(of_blank) for of_blank in zip(*own, strict=True)] for own in readings]


def _mean(readings: Sequence[BlankReading]) -> MeanReading:
    probabilities = np.array([reading.probabilities for reading in readings])
    coverage = float(np.mean([reading.coverage for reading in readings]))
    return MeanReading(probabilities.mean(axis=0), coverage, float(np.ptp(probabilities, axis=0).max()))
