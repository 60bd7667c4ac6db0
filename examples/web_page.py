"""Have the model write a small web page, and save it.

python examples/web_page.py [MODEL [FILE]]
"""

import re
import sys
from pathlib import Path

import mlx_dgemma

MODEL = "mlx-community/diffusiongemma-26B-A4B-it-4bit"
PROMPT = "Write a pomodoro timer as one self-contained HTML page, with inline CSS and JavaScript. Give only the code."


def main(path: str = MODEL, file: str = "pomodoro.html") -> None:
    if Path(file).exists():
        sys.exit(f"{file} already exists. Name another file.")
    reply = mlx_dgemma.generate(*mlx_dgemma.load(path), PROMPT, verbose=True)
    page = re.search(r"(<!doctype html|<html).*</html>", reply, re.IGNORECASE | re.DOTALL)
    if not page:
        sys.exit("The reply holds no whole page. Run this again.")
    Path(file).write_text(page[0] + "\n", encoding="utf-8")
    print(f"Saved {file}", file=sys.stderr)


if __name__ == "__main__":
    main(*sys.argv[1:])
