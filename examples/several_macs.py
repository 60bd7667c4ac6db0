"""One model divided among several machines. Every rank makes the same calls, and gets the same reply.

mlx.launch --backend ring --hostfile hosts.json -- /path/to/python examples/several_macs.py [MODEL [PROMPT]]
"""

import sys

import mlx_dgemma

MODEL = "mlx-community/diffusiongemma-26B-A4B-it-4bit"


def main(path: str = MODEL, prompt: str = "Why is the sky blue?") -> None:
    model, tokenizer = mlx_dgemma.load(path, shard=True)
    print(mlx_dgemma.generate(model, tokenizer, prompt, seed=0))


if __name__ == "__main__":
    main(*sys.argv[1:])
