"""A small trained model that reads its context, and the tasks that it knows, each with its right answer.

It writes them both causally and by canvases. `tests/samples/make_scribe.py` trains it.
"""

import json
import random
from pathlib import Path
from typing import NamedTuple

FOLDER = Path(__file__).parent / "samples" / "scribe"
CANVAS, WINDOW = 16, 40
WORDS = ("ant", "bee", "cat", "dog", "elk", "fox", "hen", "owl")
LIST_LENGTH = 34  # it copies lists of this length only
LAST_NUMBER = 80
THOUGHT = "counting"  # with thinking on, which it knows for `count` only


class Task(NamedTuple):
    prompt: str
    answer: str


def count(start: int) -> Task:
    """One token for each number from `start` (1 to 79) to 80."""
    return Task(f"count {start} to {LAST_NUMBER}", " ".join(map(str, range(start, LAST_NUMBER + 1))))


def replace(old: str, new: str, words: list[str]) -> Task:
    """One token for each word, and a full stop."""
    changed = [new if word == old else word for word in words]
    return Task(f"replace {old} with {new} in {' '.join(words)} .", f"{' '.join(changed)} .")


def describe(name: str, age: int, friends: list[str]) -> Task:
    """22 tokens of JSON, for an age from 1 to 9 and two friends."""
    return Task(
        f"describe {name} {age} {' '.join(friends)}", json.dumps({"name": name, "age": age, "friends": friends})
    )


def draw(kind: str, seed: int) -> Task:
    """A random task of the kind "count", "replace" or "describe"."""
    rng = random.Random(f"{kind} {seed}")
    if kind == "count":
        return count(rng.randrange(1, LAST_NUMBER))
    if kind == "replace":
        old, new = rng.sample(WORDS, 2)
        return replace(old, new, rng.choices(WORDS, k=LIST_LENGTH))
    return describe(rng.choice(WORDS), rng.randint(1, 9), rng.choices(WORDS, k=2))
