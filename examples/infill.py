"""Three uses of `infill`: a JSON record, ten yes-or-no questions in one canvas, and a hole in a function.

python examples/infill.py [MODEL]
"""

import json
import sys

import mlx_dgemma
from mlx_dgemma import Slot

MODEL = "mlx-community/diffusiongemma-26B-A4B-it-4bit"
TEXT = (
    "The night train to Vienna leaves Zurich at 21:40 from platform 9. It has sleeping cars and takes bicycles, but "
    "no dogs. Breakfast is included, there is no restaurant, and seats must be reserved."
)
QUESTIONS = [
    "Does it run at night?",
    "Does it go to Vienna?",
    "Does it leave from Bern?",
    "Can one sleep on it?",
    "Does it take bicycles?",
    "Does it take dogs?",
    "Is breakfast included?",
    "Is there a restaurant?",
    "Is a reservation needed?",
    "Does it leave before noon?",
]


def fill_a_record(model, tokenizer) -> None:
    template = ['{"from": "', Slot(max_tokens=3), '", "to": "', Slot(max_tokens=3), '", "takes_dogs": ']
    template += [Slot(choices=["true", "false"]), "}"]
    origin, destination, dogs = mlx_dgemma.infill(model, tokenizer, f"{TEXT}\n\nPut this in JSON.", template).slots
    # A free slot can hold a quote, so the record is built from the slots and not parsed from the text.
    print(json.dumps({"from": origin.text, "to": destination.text, "takes_dogs": dogs.text == "true"}))


def answer_questions(model, tokenizer) -> None:
    template = [part for question in QUESTIONS for part in (f"{question} ", Slot(choices=["yes", "no"]), "\n")]
    result = mlx_dgemma.infill(model, tokenizer, f"{TEXT}\n\nAsk ten questions, and answer yes or no.", template)
    for question, slot in zip(QUESTIONS, result.slots, strict=True):
        print(f"{question:28} {slot.text:3} (yes: {slot.probabilities['yes']:.2f})")


def fill_a_function(model, tokenizer) -> None:
    template = ["def median(values):\n    ordered =", Slot(max_tokens=4), "\n    return ordered[len(ordered) // 2]\n"]
    print(mlx_dgemma.infill(model, tokenizer, "Write median(values) in Python, for an odd count.", template).text)


def main(path: str = MODEL) -> None:
    model, tokenizer = mlx_dgemma.load(path)
    for example in (fill_a_record, answer_questions, fill_a_function):
        example(model, tokenizer)


if __name__ == "__main__":
    main(*sys.argv[1:])
