"""Run the prompts of `mlx-dgemma bench` through mlx-dgemma, mlx-vlm and an autoregressive model in mlx-lm.

mlx-vlm is no dependency: install it in an environment of its own, and pass that environment's Python.
Each runner has a process to itself, so that one model is in memory at a time.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import click

from mlx_dgemma.cli.shared import measuring
from mlx_dgemma.cli.shared.common import DEFAULT_MODEL, Command, say
from mlx_dgemma.cli.shared.flags import OUTPUT_FILE
from mlx_dgemma.config.model import read_config
from mlx_dgemma.measuring.bench.tables import side_by_side
from mlx_dgemma.measuring.shared.engine import device_name
from mlx_dgemma.measuring.shared.prompts import tokenize
from mlx_dgemma.measuring.shared.results import RESULTS, BenchRun, Measurement, Results, Setup, make_run, read_results
from mlx_dgemma.system.files import check_outputs
from mlx_dgemma.text.tokenizer import Tokenizer
from mlx_dgemma.weights.hub import locate

WORKER = Path(__file__).with_name("peers_worker.py")


@click.command(cls=Command, help=__doc__)
@click.option("--model", default=DEFAULT_MODEL, show_default=True, help="A DiffusionGemma in MLX's layout.")
@click.option("--vlm-python", type=click.Path(exists=True, dir_okay=False), help="A Python that has mlx-vlm.")
@click.option("--autoregressive", help="A folder or a Hub id for mlx-lm.")
@measuring.prompt_options
@click.option("--max-tokens", type=click.IntRange(1), default=512, show_default=True)
@click.option("--json", "json_path", type=OUTPUT_FILE, help="Save the result, for mlx-dgemma bench to show.")
def main(
    model: str,
    vlm_python: str | None,
    autoregressive: str | None,
    prompt_texts: tuple[str, ...],
    prompts_path: Path | None,
    max_tokens: int,
    json_path: Path | None,
) -> None:
    if not (vlm_python or autoregressive):
        raise click.UsageError("Name a peer with --vlm-python or --autoregressive, or both.")
    check_outputs({"--json": json_path}, [prompts_path])
    tasks = measuring.read_tasks(prompt_texts, prompts_path)
    folder = locate(model)
    config = read_config(folder)
    tokenizer = Tokenizer(folder, config.text.vocab_size)
    prompts = [
        {"name": task.name, "messages": task.messages, "tokens": tokenize(task, config, tokenizer, max_tokens)}
        for task in tasks
    ]
    job = {"prompts": prompts, "max_tokens": max_tokens, "pad_token": config.pad_token}

    flags = [f"--prompt={text}" for text in prompt_texts]
    if prompts_path:
        flags.append(f"--prompts={prompts_path}")
    runs = run_ours([f"--model={model}", f"--max-tokens={max_tokens}", *flags])
    peers = [(vlm_python, "mlx-vlm", mode, str(folder), model) for mode in ("checkpoint's sampler", "its default")]
    peers += [(sys.executable if autoregressive else None, "mlx-lm", "autoregressive", autoregressive, autoregressive)]
    try:
        for python, runner, mode, path, name in peers:
            if python:
                own = job | {"runner": runner, "mode": mode, "model": path}
                runs.append(run_peer(python, own, str(name), runs[0].workload))
    finally:  # a peer that fails does not cost the runs before it
        click.echo(side_by_side(runs))
        if json_path:
            RESULTS.write(Results(runs), json_path)


def run_ours(flags: list[str]) -> list[BenchRun]:
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "ours.json")
        _call("mlx-dgemma bench", [sys.executable, "-m", "mlx_dgemma", "bench", *flags, f"--json={path}"])
        return read_results(path.read_text(), path)


def run_peer(python: str, job: dict[str, Any], name: str, workload: str) -> BenchRun:
    say(f"{job['runner']}: {job['mode']}")
    report = json.loads(_call(job["runner"], [python, str(WORKER)], json.dumps(job)).splitlines()[-1])
    setup = Setup(runner=job["runner"], model=name, device=device_name(), **report["setup"])
    replies = [Measurement(**reply) for reply in report["replies"]]
    return make_run(setup, job["mode"], workload, replies, report["peak_bytes"])


def _call(name: str, command: list[str], stdin: str = "") -> str:
    done = subprocess.run(command, input=stdin, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        raise OSError(f"{name} failed with exit code {done.returncode}. Its own message is above.")
    return done.stdout


if __name__ == "__main__":
    main()
