"""Count what Metal runs at the real 26B shapes, in float16 with the 4-bit recipe. Nothing here is a time.

Bytes are GB read and written: of the weights, of the cache, of arrays as wide as the vocabulary, and of all others.
"""

import json
import subprocess
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import numpy as np

from mlx_dgemma.model.memory import MAX_CANDIDATES, array_bytes, cache_bytes, workspace_bytes
from mlx_dgemma.model.transformer import Network

from .graph import Graph
from .launches import Cost, cost, cost_by_part, launches
from .shapes import REAL_TEXT, lazy_model, raw_config
from .step_graphs import extension_graph, sampler_graph, step_graph, token_graph
from .step_peers import gemma4_token_graph, hub_bits, our_bits
from .synthetic import VOCAB, WIDTH, candidates_needed, canvas_entropies

CONTEXT = 1024
Costs = dict[str, Cost]  # by part


def total(costs: Iterable[Cost]) -> Cost:
    return sum(costs, Cost())


def mean(steps: list[Costs]) -> Costs:
    return {part: total(step.get(part, Cost()) for step in steps) / len(steps) for part in steps[-1]}


def canvas_costs(model: Network, exponent: float) -> list[Costs]:
    """Each step of a typical canvas. Its last step skips self-conditioning, but here every step pays for it."""
    first, later = (cost_by_part(step_graph(model, CONTEXT, conditioned=each)) for each in (False, True))
    reading = cost(sampler_graph(model, np.zeros(WIDTH, int)))
    steps = []
    for index, needed in enumerate(candidates_needed(np.array(canvas_entropies()), exponent)):
        step = dict(later if index else first)
        step["head and sampler"] += reading
        step["self-conditioning"] += cost(sampler_graph(model, needed)) + reading / -1
        steps.append(step)
    return steps


def mlx_vlm_costs(python: str, steps: int) -> list[Costs]:
    command = [python, "-m", "benchmarks.step_peers", json.dumps(raw_config(REAL_TEXT)), str(CONTEXT)]
    output = subprocess.run(command, cwd=Path(__file__).parent.parent, stdout=subprocess.PIPE, check=True).stdout
    first, later = ({part: Cost(**cost) for part, cost in each.items()} for each in json.loads(output.splitlines()[-1]))
    return [first] + [later] * (steps - 1)


def print_costs(title: str, costs: Costs) -> Cost:
    whole = total(costs.values())
    print(
        f"\n{title:44} {'kernels':>8} {'GFLOP':>8}", *(f"{kind:>8}" for kind in ("weights", "cache", "wide", "other"))
    )
    for part, each in [*sorted(costs.items()), ("all", whole)]:
        sizes = (f"{size:8.3f}" for size in (each.weights, each.cache, each.wide, each.other))
        print(f"  {part:42} {each.kernels:8.0f} {each.gflop:8.1f}", *sizes, flush=True)
    return whole


def print_kernels(*graphs: Graph) -> None:
    groups = defaultdict(list)
    for launch in (launch for graph in graphs for launch in launches(graph)):
        result = launch.node.outputs[0]
        name = launch.node.arguments[0][14:40] if launch.name == "CustomKernel" else launch.name
        groups[f"{launch.node.part}: {name} to {list(result.shape)} {str(result.dtype)[9:]}"].append(launch)
    costs = {label: Cost.of(each) for label, each in groups.items()}
    for label, each in sorted(costs.items(), key=lambda item: -item[1].not_weights):
        print(f"  {each.kernels:5} kernels, {each.not_weights * 1e3:8.2f} MB besides weights, {label}")


def model_options(command: Callable[..., None]) -> Callable[..., None]:
    variants = click.option("--variant", "variants", multiple=True, help="A field of Variants, as name=JSON.")
    return variants(click.option("--list", "listed", is_flag=True, help="List our kernels by operation.")(command))


def real_model(variants: Iterable[str] = ()) -> Network:
    model = lazy_model(raw_config(REAL_TEXT))
    changes: dict[str, Any] = {name: json.loads(value) for name, value in (each.split("=", 1) for each in variants)}
    model.variants = replace(model.variants, **changes)
    return model


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command(help="A step after 1K of context, as the mean over a typical canvas.")
@click.option("--vlm-python", type=click.Path(exists=True), help="A Python that has mlx-vlm, to count it too.")
@model_options
def step(vlm_python: str | None, variants: tuple[str, ...], listed: bool) -> None:
    model = real_model(variants)
    steps = canvas_costs(model, 2)
    ours = print_costs("mlx_dgemma", mean(steps))
    if listed:
        needed = candidates_needed(canvas_entropies()[5], 2)
        print_kernels(step_graph(model, CONTEXT), sampler_graph(model, needed))
    model.variants = model.variants.without_kernels()
    print_costs("mlx_dgemma, with its kernels off", mean(canvas_costs(model, 2)))
    if vlm_python:
        theirs = print_costs("mlx-vlm", mean(mlx_vlm_costs(vlm_python, len(steps))))
        print(f"\nOurs are {ours.kernels / theirs.kernels:.1%} of mlx-vlm's kernels, and", end=" ")
        print(f"{ours.not_weights / theirs.not_weights:.1%} of its bytes other than weights.")


@main.command(help="One causal token, beside mlx-lm's Gemma 4.")
@click.option("--context", "contexts", multiple=True, default=(1024, 32_768), show_default=True)
@click.option("--rows", default=1, show_default=True, help="Of our pass: more than one checks a guess.")
@click.option("--temperature", default=0.4, show_default=True, help="Ours. mlx-lm is counted greedy, its cheapest.")
@model_options
def token(contexts: tuple[int, ...], rows: int, temperature: float, variants: tuple[str, ...], listed: bool) -> None:
    model = real_model(variants)
    for context in contexts:
        graph = token_graph(model, context, rows, temperature)
        print_costs(f"mlx_dgemma after {context} tokens", cost_by_part(graph))
        if listed:
            print_kernels(graph)
        for build, bits in (("our bits", our_bits), ("the Hub's 4-bit build", hub_bits)):
            costs = cost_by_part(gemma4_token_graph(REAL_TEXT, context, bits))
            print_costs(f"mlx-lm after {context} tokens, {build}", costs)


@main.command(help="A step by the weight of the probabilities' tail.")
def tails() -> None:
    model = real_model()
    for exponent in (1.5, 2, 3, 4):
        steps = [total(each.values()) for each in canvas_costs(model, exponent)]
        dense = candidates_needed(np.array(canvas_entropies()), exponent) > MAX_CANDIDATES
        average = total(steps) / len(steps)
        print(
            f"exponent {exponent}: GFLOP mean {average.gflop:.0f}, worst {max(each.gflop for each in steps):.0f}; "
            f"wide GB mean {average.wide:.2f}, worst {max(each.wide for each in steps):.2f}; "
            f"dense rows {dense.mean():.0%}"
        )
    layers = cost(step_graph(model, CONTEXT))
    for label, needed in (("every row sure", 1), ("every row dense", VOCAB)):
        whole = layers + cost(sampler_graph(model, np.full(WIDTH, needed)))
        print(f"{label}: {whole.gflop:.0f} GFLOP, {whole.wide:.2f} wide GB")


@main.command(help="A step, the prefill and the memory, by the context's length.")
def contexts() -> None:
    model = real_model()
    for context in (1024, 10_240, 32_768):
        whole, chunk = cost(step_graph(model, context)), cost(extension_graph(model, context, 1024))
        print(
            f"context {context}: a step up to its logits {whole.gflop:.0f} GFLOP, {whole.kernels} kernels, "
            f"{whole.not_weights:.1f} GB besides weights; prefill {chunk.gflop / 1024:.2f} GFLOP a token"
        )
    text = model.config.text
    for context in (4096, 262_144):
        parts = (
            array_bytes(model.parameters()),
            cache_bytes(text, model.dtype, context),
            workspace_bytes(text, model.dtype, WIDTH),
        )
        sizes = (size / 1e9 for size in (sum(parts), *parts))
        print("memory at {}: {:.2f} GB = weights {:.2f} + cache {:.2f} + workspace {:.2f}".format(context, *sizes))


if __name__ == "__main__":
    main()
