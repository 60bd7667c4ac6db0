"""Time one denoising step on the 4-bit scale model, beside mlx-vlm, in one run.

mlx-vlm is no dependency: install it in an environment of its own, and pass that environment's Python.
Both sides run their own generation loop with the checkpoint's sampler, after 1,024 tokens of context.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from .shapes import SCALE_TEXT, raw_config, write_random_checkpoint

WORKER = Path(__file__).with_name("step_time_worker.py")


@click.command(help=__doc__)
@click.option("--vlm-python", required=True, type=click.Path(exists=True), help="A Python that has mlx-vlm.")
@click.option("--steps", default=5, show_default=True, help="Timed steps for each row.")
def main(vlm_python: str, steps: int) -> None:
    rows = [
        ("mlx-vlm, as it loads (bfloat16)", vlm_python, "vlm", "bfloat16", "0"),
        ("mlx-vlm, float32", vlm_python, "vlm", "float32", "0"),
        ("mlx-vlm, float32, OpenBLAS loaded for it", vlm_python, "vlm-openblas", "float32", "0"),
        ("ours, default", sys.executable, "ours", "default", "1"),
        ("ours, shortcut off, float32", sys.executable, "ours", "float32", "0"),
        ("ours, shortcut off, bfloat16", sys.executable, "ours", "bfloat16", "0"),
    ]
    with tempfile.TemporaryDirectory() as folder:
        write_random_checkpoint(Path(folder), raw_config(SCALE_TEXT), quantized=True)
        for label, python, runner, dtype, shortcut in rows:
            command = [python, str(WORKER), runner, folder, dtype, str(steps)]
            environment = os.environ | {"MLX_DGEMMA_CPU_SHORTCUT": shortcut}
            output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
            seconds = json.loads(output.splitlines()[-1])
            spread = f"{min(seconds) * 1e3:.0f} to {max(seconds) * 1e3:.0f}"
            print(f"{label:42} {statistics.median(seconds) * 1e3:7.0f} ms per step (median; {spread})", flush=True)


if __name__ == "__main__":
    main()
