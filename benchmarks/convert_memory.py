"""Measure the peak resident memory of converting full-size bfloat16 layers. Each takes 1.6 GB of disk, twice."""

import tempfile
from pathlib import Path

import click

import mlx_dgemma

from .shapes import REAL_TEXT, peak_resident_gb, raw_config, run_apart, write_random_checkpoint


def measure(source: Path, label: str, quantize: bool) -> None:
    with tempfile.TemporaryDirectory() as folder:
        mlx_dgemma.convert(source, Path(folder) / "converted", quantize=quantize)
    print(f"{label}: peak resident memory {peak_resident_gb():.2f} GB", flush=True)


@click.command(help=__doc__)
@click.option("--layers", "counts", multiple=True, type=int, default=(2, 6), show_default=True)
def main(counts: tuple[int, ...]) -> None:
    for count in counts:
        with tempfile.TemporaryDirectory() as folder:
            run_apart(write_random_checkpoint, Path(folder), raw_config(REAL_TEXT, num_hidden_layers=count), False)
            run_apart(measure, Path(folder), f"{count} layers, -q", True)
            run_apart(measure, Path(folder), f"{count} layers, unquantized", False)


if __name__ == "__main__":
    main()
