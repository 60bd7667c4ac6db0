"""Rank given answers by their log-probability.

python examples/score_answers.py [MODEL]
"""

import sys

import mlx_dgemma

MODEL = "mlx-community/diffusiongemma-26B-A4B-it-4bit"
ANSWERS = ["Canberra", "Sydney", "Melbourne"]


def main(path: str = MODEL) -> None:
    model, tokenizer = mlx_dgemma.load(path)
    prompt = "What is the capital of Australia? Answer in one word."
    totals = {answer: mlx_dgemma.score(model, tokenizer, prompt, answer).total for answer in ANSWERS}
    for answer in sorted(totals, key=totals.get, reverse=True):
        print(f"{totals[answer]:8.2f} {answer}")


if __name__ == "__main__":
    main(*sys.argv[1:])
