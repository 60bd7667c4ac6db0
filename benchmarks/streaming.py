"""Experts from disk: the hits on a routing trace, how far reads hide behind arithmetic, and the demo's routing."""

import csv
import os
import random
import tempfile
import threading
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import click
import numpy as np

import mlx_dgemma
from mlx_dgemma.cli.demo.sudoku import CELLS, as_text, make_puzzle
from mlx_dgemma.model.streaming.slots import SlotTable
from mlx_dgemma.text.tables import layout

from .shapes import SCALE_TEXT, raw_config, write_random_checkpoint

Passes = Sequence[Sequence[int]]  # one layer's experts, by pass


def read_trace(path: Path) -> list[Passes]:
    """By layer, from a table with the columns token, layer and experts."""
    layers = defaultdict(list)
    for row in csv.DictReader(path.read_text().splitlines(), delimiter="\t"):
        layers[row["layer"]].append([int(expert) for expert in row["experts"].split(",")])
    return list(layers.values())


def our_hits(passes: Passes, slots: int, experts: int = 128) -> int:
    table, hits = SlotTable(experts, slots), 0
    for wanted in passes:
        table.note_pass(wanted)
        missing = [expert for expert in wanted if expert not in table.slot_of]
        hits += len(wanted) - len(missing)
        table.slot_of.update(zip(missing, table.vacate(len(missing), wanted), strict=False))
    return hits


def lru_hits(passes: Passes, slots: int) -> int:
    """It is given each pass's resident experts first, as ours is."""
    held, hits = OrderedDict(), 0
    for wanted in passes:
        for expert in sorted(wanted, key=lambda expert: expert not in held):
            hits += expert in held
            held[expert] = None
            held.move_to_end(expert)
            if len(held) > slots:
                held.popitem(last=False)
    return hits


class SlowDisk:
    """Serves one read after another, at a fixed speed, and takes no processor time for it."""

    def __init__(self, read: Any) -> None:
        self._read, self._lock, self._free_at = read, threading.Lock(), 0.0
        self.seconds_per_byte = 0.0

    def __call__(self, *arguments: Any) -> int:
        size = self._read(*arguments)
        with self._lock:
            done = self._free_at = max(self._free_at, time.perf_counter()) + size * self.seconds_per_byte
        time.sleep(max(0.0, done - time.perf_counter()))
        return size


def time_steps(model: Any, tokenizer: Any, seed: int, before_step: Callable[[int], object] = int) -> np.ndarray:
    """The seconds and the misses of a canvas's first two steps."""
    sampler, counts = mlx_dgemma.SamplerConfig(max_denoising_steps=2), model.weights.read_counts
    options = {"max_tokens": 256, "seed": seed, "sampler": sampler, "retry_empty": False, "drafts": True}
    responses, measured = mlx_dgemma.stream_generate(model, tokenizer, [5], **options), []
    for step in range(2):
        before_step(step)
        began, misses = time.perf_counter(), counts.misses
        next(response for response in responses if response.draft)
        measured.append((time.perf_counter() - began, counts.misses - misses))
    responses.close()
    return np.transpose(measured)


def time_with_slow_disk(resident: Any, streamed: Any, rounds: int) -> np.ndarray:
    """For each step, the seconds of the arithmetic, of the reads and of both, in the round with the median ratio."""
    weights, results = streamed[0].weights, []
    weights.store.reader.read = disk = SlowDisk(weights.store.reader.read)
    expert_bytes = weights.sizes.stored_expert_bytes / weights.sizes.experts / len(weights.store.layers)
    misses = np.full(2, time_steps(*streamed, 0)[1, 1])  # which also fills the slots
    for seed in range(1, rounds + 1):  # new noise each time, or earlier routing would foretell it
        arithmetic = time_steps(*resident, seed)[0]
        speeds = arithmetic / (misses * expert_bytes)
        together, misses = time_steps(
            *streamed, seed, lambda step, own=speeds: setattr(disk, "seconds_per_byte", own[step])
        )
        results.append(np.transpose([arithmetic, misses * expert_bytes * speeds, together]))
    return np.array([sorted(step, key=ratio_to_slower)[rounds // 2] for step in np.swapaxes(results, 0, 1)])


def ratio_to_slower(seconds: np.ndarray) -> float:
    arithmetic, reads, together = seconds
    return together / max(arithmetic, reads)


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("path", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def trace(path: Path) -> None:
    """Replay a trace of causal tokens from an empty start."""
    layers, sizes = read_trace(path), (8, 16, 32, 48, 64)
    uses = sum(len(wanted) for passes in layers for wanted in passes)
    rows = [["Slots in a layer", *map(str, sizes)]]
    for name, hits in (("Ours", our_hits), ("LRU", lru_hits)):
        rows.append([name, *(f"{sum(hits(passes, size) for passes in layers) / uses:.1%}" for size in sizes)])
    print(layout(rows))


@main.command()
@click.option("--layers", default=30, show_default=True)
@click.option("--share", "shares", default=(0.1, 0.5), multiple=True, show_default=True)
@click.option("--rounds", default=5, show_default=True, help="The median counts.")
def overlap(layers: int, shares: Sequence[float], rounds: int) -> None:
    """Time canvas steps of a scale model, with a disk that takes as long for a step's misses as the arithmetic does.

    The CPU shortcut is off, so that a product's time follows its arithmetic, as on a GPU.
    """
    os.environ["MLX_DGEMMA_CPU_SHORTCUT"] = "0"
    vocabulary = SCALE_TEXT["vocab_size"] * layers // 30 // 64 * 64  # the head keeps its share of the arithmetic
    rows = [["Resident", "Step", "Arithmetic, s", "Reads, s", "Together, s", "To the slower"]]
    with tempfile.TemporaryDirectory() as folder:
        raw = raw_config(SCALE_TEXT, num_hidden_layers=layers, vocab_size=vocabulary)
        write_random_checkpoint(Path(folder), raw, True)
        resident = mlx_dgemma.load(folder, dtype="float32")
        for share in shares:
            streamed = mlx_dgemma.load(folder, dtype="float32", resident_experts=share)
            steps = time_with_slow_disk(resident, streamed, rounds)
            for name, seconds in zip(("first", "with dense self-conditioning"), steps, strict=True):
                figures = *seconds, ratio_to_slower(seconds)
                rows.append([f"{streamed[0].weights.resident_share:.0%}", name, *(f"{each:.2f}" for each in figures)])
    print(layout(rows))


@main.command()
@click.option("--puzzles", default=20, show_default=True)
def routing(puzzles: int) -> None:
    """How much of the demo's routing stays the same from one step to the next."""
    model, tokenizer = mlx_dgemma.load("demo", resident_experts=0.5)
    store, text, seen = model.weights.store, model.config.text, defaultdict(list)
    compute = store.compute

    def watched(index: int, x: Any, chosen: np.ndarray) -> Any:
        seen[index].append(chosen[-model.config.sampler.canvas_length :])
        return compute(index, x, chosen)

    store.compute, pairs, sets, by_chance = watched, [], [], []
    for seed in range(puzzles):
        seen.clear()
        grid = make_puzzle(random.Random(seed), 18)
        mlx_dgemma.generate(model, tokenizer, as_text(grid), max_tokens=CELLS, seed=seed, retry_empty=False)
        for before, after in (pair for steps in seen.values() for pair in pairwise(steps)):
            pairs.append((after[:, :, None] == before[:, None]).any(-1).mean())
            by_chance.append((after[:, None, :, None] == before[None, :, None]).any(-1).mean())
            sets.append(np.isin(np.unique(after), before).mean())
    print(f"{len(pairs)} pairs of steps by layer, with {text.top_k_experts} of {text.num_experts} experts for a row.")
    print(f"A step's experts that the step before used: {np.mean(sets):.1%}")
    print(
        f"A row's experts that it had before: {np.mean(pairs):.1%}, and that any one row had: {np.mean(by_chance):.1%}"
    )


if __name__ == "__main__":
    main()
