"""Measure the peak resident memory and the added error of converting full-size layers from each format.

Every source is one file, with the full embedding. A layer takes up to 1.6 GB of disk, and as much again converted.
"""

import tempfile
from pathlib import Path
from typing import Any

import click

import mlx_dgemma

from .shapes import peak_resident_gb, run_apart

OPTIONS: dict[str, dict[str, Any]] = {
    "default": {},
    "-q": {"quantize": True},
    "float32": {"dtype": "float32"},
    "--dequantize": {"dequantize": True},
}


def write(folder: Path, form: str, layers: int, ggml: Path | None) -> None:
    from .format_sources import write_source  # imports torch, which a measured process must not hold

    write_source(folder, form, layers, ggml)


def measure(source: Path, label: str, options: dict[str, Any]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        mlx_dgemma.convert(source, Path(folder) / "converted", **options)
    print(f"{label}: peak resident memory {peak_resident_gb():.2f} GB", flush=True)


@click.command(help=__doc__)
@click.argument("formats", nargs=-1, required=True, metavar="google|fp8|nvidia|redhat|Q4_K_M|Q5_K_M|Q6_K|Q8_0|BF16...")
@click.option("--layers", type=click.IntRange(2, 30), default=2, show_default=True)
@click.option("--option", "labels", multiple=True, type=click.Choice(OPTIONS), default=["default"], show_default=True)
@click.option("--ggml", type=click.Path(exists=True, path_type=Path), help="llama.cpp's libggml-base, for K-quants.")
def main(formats: tuple[str, ...], layers: int, labels: tuple[str, ...], ggml: Path | None) -> None:
    for form in formats:
        with tempfile.TemporaryDirectory() as folder:
            run_apart(write, Path(folder), form, layers, ggml)
            for label in labels:
                run_apart(measure, Path(folder), f"{form}, {layers} layers, {label}", OPTIONS[label])


if __name__ == "__main__":
    main()
