"""Print a changed copy of a file. With the file as the prediction, one causal pass checks a whole run of its tokens.

python examples/edit_file.py FILE INSTRUCTION [MODEL]
"""

import sys
from pathlib import Path

import mlx_dgemma

MODEL = "mlx-community/diffusiongemma-26B-A4B-it-4bit"


def main(file: str, instruction: str, path: str = MODEL) -> None:
    text = Path(file).read_text(encoding="utf-8-sig")
    prompt = f"{text}\n\n{instruction} Give the whole file, and nothing else."
    reply = mlx_dgemma.complete(*mlx_dgemma.load(path), prompt, decoding="causal", prediction=text)
    print(reply.text)
    print(f"{reply.generation_tokens} tokens in {reply.causal_passes} passes", file=sys.stderr)


if __name__ == "__main__":
    main(*sys.argv[1:])
