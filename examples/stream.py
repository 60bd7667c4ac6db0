"""Stream a reply, and count the steps that it took.

python examples/stream.py [MODEL]
"""

import sys

import mlx_dgemma

MODEL = "mlx-community/diffusiongemma-26B-A4B-it-4bit"


def main(path: str = MODEL) -> None:
    model, tokenizer = mlx_dgemma.load(path)
    for response in mlx_dgemma.stream_generate(model, tokenizer, "Why is the sky blue?"):
        print(response.text, end="", flush=True)
    print(f"\n{response.generation_tokens} tokens in {response.denoising_steps} steps")


if __name__ == "__main__":
    main(*sys.argv[1:])
