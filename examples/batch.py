"""Replies to several prompts, which share passes.

python examples/batch.py [MODEL]
"""

import sys

import mlx_dgemma

MODEL = "mlx-community/diffusiongemma-26B-A4B-it-4bit"
COUNTRIES = ["Peru", "Ghana", "Laos"]


def main(path: str = MODEL) -> None:
    prompts = [f"Name the capital of {country}, in one word." for country in COUNTRIES]
    batch = mlx_dgemma.batch_generate(*mlx_dgemma.load(path), prompts, decoding="causal", max_tokens=8)
    for country, text in zip(COUNTRIES, batch.texts, strict=True):
        print(f"{country}: {text!r}")


if __name__ == "__main__":
    main(*sys.argv[1:])
