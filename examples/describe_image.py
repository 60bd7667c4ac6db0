"""Read an image, with the larger vision budget that small print needs.

python examples/describe_image.py IMAGE [MODEL]
"""

import sys

import mlx_dgemma

MODEL = "mlx-community/diffusiongemma-26B-A4B-it-4bit"


def main(image: str, path: str = MODEL) -> None:
    prompt = "Describe this image, and copy out any text in it."
    print(mlx_dgemma.generate(*mlx_dgemma.load(path), prompt, images=[image], image_tokens=560))


if __name__ == "__main__":
    main(*sys.argv[1:])
