"""Time one denoising step on the 4-bit scale model, beside mlx-vlm or another version of this package, in one run.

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
@click.option("--vlm-python", type=click.Path(exists=True), help="A Python that has mlx-vlm.")
@click.option("--against", type=click.Path(exists=True, file_okay=False), help="Another checkout of this repository.")
@click.option("--steps", default=5, show_default=True, help="Timed steps for each row.")
def main(vlm_python: str | None, against: str | None, steps: int) -> None:
    rows: list[tuple[str, str, str, str, dict[str, str]]] = []
    if vlm_python:
        rows.append(("mlx-vlm, as it loads (bfloat16)", vlm_python, "vlm", "bfloat16", {}))
        rows.append(("mlx-vlm, float32, OpenBLAS loaded for it", vlm_python, "vlm-openblas", "float32", {}))
    checkouts = {"ours": str(WORKER.parent.parent)} | ({against: against} if against else {})
    for setting, shortcut in (("default", "1"), ("shortcut off", "0")):
        for name, path in checkouts.items():
            variables = {"MLX_DGEMMA_CPU_SHORTCUT": shortcut, "PYTHONPATH": path}
            rows.append((f"{name}, {setting}", sys.executable, "ours", "float32", variables))
    with tempfile.TemporaryDirectory() as folder:
        write_random_checkpoint(Path(folder), raw_config(SCALE_TEXT), quantized=True)
        for label, python, runner, dtype, variables in rows:
            command = [python, str(WORKER), runner, folder, dtype, str(steps)]
            variables["OPENBLAS_NUM_THREADS"] = "1"  # its idle threads spin, and would count as CPU time
            output = subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE, check=True).stdout
            seconds = json.loads(output.splitlines()[-1])
            spread = f"{min(seconds) * 1e3:.0f} to {max(seconds) * 1e3:.0f}"
            print(f"{label:42} {statistics.median(seconds) * 1e3:7.0f} CPU ms a step (median; {spread})", flush=True)


if __name__ == "__main__":
    main()
