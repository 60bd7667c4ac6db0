"""Record `mlx-dgemma demo` in a pseudo-terminal as a GIF. It needs pyte and pexpect, from the test extra."""

import os
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

import click
import pexpect
import pyte
from PIL import Image, ImageDraw, ImageFont

COLUMNS, ROWS = 73, 14
FONT_SIZE, MARGIN = 18, 14
BACKGROUND = "#14171c"
COLOURS = {"default": "#e6e6e6", "brightblack": "#6e7681", "green": "#56d364", "brown": "#f2cc60", "blue": "#4d7fc4"}
STEP_MS, FIRST_MS, LAST_MS = 600, 1500, 4000


def screens(arguments: list[str]) -> Iterator[pyte.Screen]:
    """The terminal after each burst of output."""
    screen = pyte.Screen(COLUMNS, ROWS)
    stream = pyte.Stream(screen)
    stream.feed(f"$ {shlex.join(['mlx-dgemma', *arguments])}\r\n")
    environment = {name: value for name, value in os.environ.items() if name != "NO_COLOR"} | {"TERM": "xterm"}
    process = pexpect.spawn(
        sys.executable, ["-m", "mlx_dgemma", *arguments], env=environment, dimensions=(ROWS, COLUMNS), encoding="utf-8"
    )
    ended = False
    while not ended:
        try:
            stream.feed(process.read_nonblocking(1 << 16, timeout=0.05))
        except (pexpect.TIMEOUT, pexpect.EOF) as pause:
            ended = isinstance(pause, pexpect.EOF)
            if screen.dirty and screen.cursor.y > 1:
                screen.dirty.clear()
                yield screen


def draw(screen: pyte.Screen, fonts: list[ImageFont.FreeTypeFont]) -> Image.Image:
    width, height = round(fonts[0].getlength("0")), sum(fonts[0].getmetrics()) - 1
    image = Image.new("RGB", (COLUMNS * width + 2 * MARGIN, (ROWS - 1) * height + 2 * MARGIN), BACKGROUND)
    pen = ImageDraw.Draw(image)
    for row in range(ROWS):
        for column, cell in screen.buffer[row].items():
            place = (MARGIN + column * width, MARGIN + row * height)
            pen.text(place, cell.data, COLOURS.get(cell.fg, cell.fg), fonts[cell.bold])
    return image


@click.command()
@click.argument("gif", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--seed", default=0, show_default=True)
def main(gif: Path, seed: int) -> None:
    """Write the recording to GIF. Every step is shown for the same time, whatever it took."""
    fonts = [ImageFont.truetype(name, FONT_SIZE) for name in ("DejaVuSansMono.ttf", "DejaVuSansMono-Bold.ttf")]
    first, *rest = [draw(screen, fonts).quantize(32) for screen in screens(["demo", "--seed", str(seed)])]
    durations = [FIRST_MS, *[STEP_MS] * (len(rest) - 1), LAST_MS]
    first.save(gif, save_all=True, append_images=rest, duration=durations, loop=0)


if __name__ == "__main__":
    main()
