"""Real ranks on loopback, and a program that makes the same calls on each of them as on one machine.

`python -m tests.ranked JOB.json` is that program. With other arguments it is `mlx-dgemma`.
"""

import json
import os
import socket
import subprocess
import sys
import sysconfig
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[1]
PROGRAM = [sys.executable, "-m", "tests.ranked"]
PATIENCE = 300


def free_ports(count):
    """In a row, and below those that the system may give to another socket before the ranks bind them."""
    for first in range(20_000 + os.getpid() % 1000 * 10, 32_000):  # each test process starts elsewhere
        with suppress(OSError):
            for port in (ports := range(first, first + count)):
                socket.create_server(("127.0.0.1", port)).close()
            return ports
    raise OSError("No ports are free.")


def launcher():
    """The start of a command that runs two ranks."""
    flags = ["--backend", "ring", "--hosts", "127.0.0.1", "-n", 2, "--starting-port", free_ports(2)[0]]
    return [Path(sysconfig.get_path("scripts")) / "mlx.launch", *flags, "--"]


@contextmanager
def ranks(folder, *arguments, program=PROGRAM, **environment):
    """One for each list of arguments, started as mlx.launch does it. That one's own loop would keep a core busy."""
    (hosts := folder / "hosts.json").write_text(json.dumps([[f"127.0.0.1:{n}"] for n in free_ports(len(arguments))]))
    started = []
    try:
        for index, own in enumerate(arguments):
            out, log = folder / f"rank{index}.out", folder / f"rank{index}.log"
            variables = os.environ | environment | {"MLX_RANK": str(index), "MLX_HOSTFILE": str(hosts)}
            with out.open("w") as stdout, log.open("w") as stderr:
                streams = {"stdin": subprocess.PIPE, "stdout": stdout, "stderr": stderr}
                process = subprocess.Popen([*program, *map(str, own)], cwd=ROOT, env=variables, **streams)
            process.out, process.log = out, log
            started.append(process)
        yield started
    finally:
        for process in started:
            process.kill()
            process.wait()
            process.stdin.close()


def statuses(processes):
    return [process.wait(PATIENCE) for process in processes]


def logits(job, shard):
    """Of each model, after a prompt that is longer than the window."""
    import mlx_dgemma

    found = {}
    for name, source in job["models"].items():
        model, _ = mlx_dgemma.load(**{"dtype": "float32"} | source, shard=shard)
        found[name] = mlx_dgemma.canvas_logits(model, list(range(30, 60)), list(range(40, 47))).tolist()
    return found


# Sure rows that fill up the dense product get the exact mix, and the others may drop MAX_DROPPED_MASS of theirs. Which
# rows those are depends on a rank's share, so both sides do without the filling.
@mock.patch("mlx_dgemma.sampling.conditioning._DENSE_ROWS", 1)
def replies(job, shard):
    from PIL import Image

    import mlx_dgemma
    from mlx_dgemma import SamplerConfig, Slot

    from . import scribe
    from .runners import InTurn

    def summary(reply):
        counts = reply.denoising_steps, reply.causal_passes, reply.speculated_tokens, reply.cached_tokens
        return [reply.tokens, counts, [[each.logprob, each.top] for each in reply.logprobs]]

    loaded = mlx_dgemma.load(scribe.FOLDER, dtype="float32", shard=shard)
    loaded[0].runner = InTurn()  # as ranks run, so that the passes can be compared
    few = {"max_denoising_steps": 3, "canvas_length": 15}  # which no number of ranks divides
    counting, describing = scribe.count(50), scribe.draw("describe", 0)
    found = {}
    for name in job["replies"]:
        options = {"prompt": counting.prompt, "seed": 1, "max_tokens": 20} | {
            "diffusion": {"sampler": SamplerConfig(**few), "logprobs": 2},
            "fast": {"sampler": SamplerConfig(**few, fast=True, entropy_bound=2.0), "logprobs": 0},
            "causal": {"decoding": "causal", "prediction": counting.answer, "top_k": 5, "logprobs": 1},
            "auto": {
                "prompt": (long := scribe.count(2)).prompt,
                "prediction": long.answer,
                "decoding": "auto",
                "max_tokens": 100,
            },
            "schema": {
                "prompt": describing.prompt,
                "prediction": describing.answer,
                "json_schema": {"type": "object", "required": ["age"]},
                "decoding": "causal",
                "max_tokens": 8,
            },
        }[name]
        found[name] = summary(mlx_dgemma.complete(*loaded, **options))
    if not job.get("others"):
        return found

    short = {"sampler": SamplerConfig(max_denoising_steps=2), "seed": 1}
    prompts = [scribe.count(start).prompt for start in (10, 20, 30)]
    batch = mlx_dgemma.batch_generate(
        *loaded,
        prompts,
        seed=2,
        max_tokens=3,
        decoding=["causal", "diffusion", "causal"],
        sampler=[None, short["sampler"], None],
    )
    found["batch"] = list(map(summary, batch.responses))
    found["score"] = mlx_dgemma.score(*loaded, counting.prompt, "50 51 52").logprobs
    for name, slot in {"free slot": Slot(max_tokens=2), "choice": Slot(choices=[" 51", " 70"])}.items():
        filled = mlx_dgemma.infill(*loaded, counting.prompt, ["50", slot], **short)
        found[name] = [filled.text, filled.slots[0].probabilities]
    decisions = mlx_dgemma.batch_decide(*loaded, prompts[:2], {"a": {"type": "noul"}})
    found["decisions"] = [[each.answers["a"].probabilities, each.answers["a"].coverage] for each in decisions]

    seeing = mlx_dgemma.load(job["others"], dtype="float32", shard=shard)
    cache, file = mlx_dgemma.PromptCache(), Path(job["folder"]) / f"cache-{shard}"
    asking = {"prompt": "What is it?", "images": Image.new("RGB", (48, 48), "red"), "max_tokens": 4, **short}
    found["image"] = summary(mlx_dgemma.complete(*seeing, **asking, prompt_cache=cache))
    cache.save(file, seeing[0])
    cache = mlx_dgemma.PromptCache.load(file, seeing[0])
    found["cached"] = summary(mlx_dgemma.complete(*seeing, **asking, prompt_cache=cache))
    return found


def only_sharded(job, rank):
    import mlx_dgemma
    from mlx_dgemma.distributed import agreement
    from mlx_dgemma.model.memory import array_bytes

    def failure(call, *arguments, **options):
        try:
            call(*arguments, **options)
        except (ValueError, OSError) as error:
            return str(error)

    base, refusals = job["models"]["4 bits"], {}
    last = rank == job["count"] - 1
    for name, change in job["differences"].items():
        refusals[name] = failure(mlx_dgemma.load, **{"dtype": "float32"} | base | (change if last else {}), shard=True)
    agreement.__version__ += "+1" * last
    refusals["version"] = failure(mlx_dgemma.load, **base, shard=True)
    agreement.__version__ = mlx_dgemma.__version__

    os.environ["MLX_DGEMMA_MEMORY_GB"] = str(10 - rank)
    model, tokenizer = mlx_dgemma.load(**base, dtype="float32", shard=True)
    one_step = {"sampler": mlx_dgemma.SamplerConfig(max_denoising_steps=1), "max_tokens": 16}
    found = {
        "refusals": refusals,
        "budget": model.weights.memory_limit(),
        "bytes": [array_bytes(model.network.parameters()), model.weights.held_bytes()],
        "unseeded": [mlx_dgemma.complete(model, tokenizer, "Hi", **one_step).tokens for _ in range(2)],
    }
    if job["ending"] == "other prompt":
        return found | {"ending": failure(mlx_dgemma.generate, model, tokenizer, "AB"[last], **one_step)}
    die = (lambda done, _: done and os._exit(9)) if last else None
    return found | {"ending": failure(mlx_dgemma.generate, model, tokenizer, "A", prompt_progress_callback=die)}


if __name__ == "__main__":
    from mlx_dgemma.cli import main

    if not sys.argv[1].endswith(".json"):
        main(prog_name="mlx-dgemma")
    job, rank = json.loads(Path(sys.argv[1]).read_text()), int(os.environ["MLX_RANK"])
    if "replies" not in job:
        print(json.dumps(logits(job, True)))
        sys.exit()
    print(json.dumps({"logits": logits(job, True), "replies": replies(job, True)} | only_sharded(job, rank)))
