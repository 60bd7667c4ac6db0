"""What whole replies cost in each decoding: their passes, counted, at the estimated latencies of an M2 Max.

The real requests, scheduler, speculation and auto run. Only the model is replaced, by one that writes a given text and
settles each canvas in a given number of steps. A commit's rows count in the pass that they share; the prefill does not.
The host's share counts for each pass that cannot be queued ahead.
"""

import random
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np

from mlx_dgemma import complete, load
from mlx_dgemma.config.sampler import SamplerSettings
from mlx_dgemma.config.tuning import M2_MAX_LATENCIES
from mlx_dgemma.engine.engine import Engine
from mlx_dgemma.engine.lookahead import can_queue_next
from mlx_dgemma.engine.runner import Runner
from mlx_dgemma.engine.work import Outcome, Work
from mlx_dgemma.model.transformer import Network
from mlx_dgemma.sampling.canvas import Canvas, Prediction
from mlx_dgemma.sampling.causal import CausalResult, CausalStep
from mlx_dgemma.sampling.step import CanvasState
from mlx_dgemma.text.tables import layout
from mlx_dgemma.weights.loading import Weights

# Mean entropy by step, over 250 real canvases (github.com/jonahbernard/diffgemma-probing), then one that converges.
ENTROPIES = (4.0, 3.56, 3.0, 2.4, 1.8, 1.26, 0.84, 0.54, 0.34, 0.21, 0.12, 0.076, 0.049, 0.034, 0.025, 0.018, 0.004)
ROOT = Path(__file__).parents[1]
END, FIRST_WORD, VOCAB = 1, 1000, 262_144
PROMPT = [2]


class Cost(NamedTuple):
    ms: float
    passes: int


class Writing(Runner):
    """Stands in for the network, and notes each pass's latency. Its caches have a length and nothing else."""

    def __init__(self, text: list[int], steps: int) -> None:
        self._text, self._steps = text, steps
        self.latencies: list[float] = []

    def run(self, network: Network, works: Sequence[Work]) -> list[Outcome]:
        (work,) = works
        start, results = work.cache.length + len(work.tokens), []
        length = start
        if work.causal_step:
            results = [_write(work.causal_step, self._text[start:])]
            length += len(results[0].tokens) - 1
        elif work.steps:
            results = [_settle(work.steps[0], self._text[start:], self._steps)]
        if work.steps or work.cache.length >= len(work.prompt.tokens):
            self.latencies.append(M2_MAX_LATENCIES.with_host(work.rows, can_queue_next(network, works)))
        checkpoints = {each: replace(work.cache, length=each) for each in work.checkpoints}
        return [Outcome(replace(work.cache, length=length), results, checkpoints)]


class Simulation:
    def __init__(self) -> None:
        demo, self.tokenizer = load("demo")
        text = replace(demo.config.text, vocab_size=VOCAB, max_position_embeddings=VOCAB)
        config = replace(demo.config, text=text, sampler=SamplerSettings(), end_tokens=(END,))
        self.model = Engine(Weights(Network(config)), self.tokenizer, M2_MAX_LATENCIES)
        self.model.prefills_apart = True
        words: dict[str, int] = defaultdict(count(FIRST_WORD).__next__)
        # A token is a word with the space before it, a run of white space, or another character.
        self.encode = lambda text: [words[word] for word in re.findall(r" ?[^\W\d_]+|\s+|.", text)]
        self.tokenizer.encode_text = self.encode
        self.tokenizer.decode_after = lambda context, tokens: "a"

    def cost(self, reply: Sequence[int], steps: int = 5, prompt: Sequence[int] = PROMPT, **options: Any) -> Cost:
        """Of `reply` and the end token after it."""
        self.model.runner = runner = Writing([*prompt, *reply, *[END] * 512], steps)
        response = complete(self.model, self.tokenizer, prompt, max_tokens=-1, seed=0, **options)
        if response.tokens != list(reply):
            raise SystemExit("The request did not write the given reply.")
        return Cost(sum(runner.latencies), len(runner.latencies))


def _write(step: CausalStep, text: list[int]) -> CausalResult:
    kept = 0
    while kept < len(step.guess) and step.guess[kept] == text[kept]:
        kept += 1
    return CausalResult(text[: kept + 1], None)


def _settle(step: Any, text: list[int], steps: int) -> CanvasState:
    """The entropy follows the real canvases' curve, stretched to `steps`. Until the end, a third is wrong."""
    done, width = step.state.canvas.steps + 1, step.rows
    entropy = np.exp(np.interp(done, np.linspace(1, steps, len(ENTROPIES)), np.log(ENTROPIES)))
    tokens = np.array(text[:width])
    if done < steps:
        tokens = np.where(np.random.default_rng(done).random(width) < 1 / 3, VOCAB - 1, tokens)
    prediction = Prediction(tokens, tokens, np.full(width, entropy))
    return CanvasState(
        Canvas(tokens, done, prediction, np.ones(width, bool), converged=done == steps, finished=done == steps)
    )


def edited(tokens: list[int], seed: int, changes: int = 10) -> list[int]:
    """Each change puts up to five new tokens in the place of up to five."""
    shuffler, result = random.Random(seed), list(tokens)
    for place in sorted(shuffler.sample(range(len(tokens)), changes), reverse=True):
        removed = shuffler.randint(0, 5)
        added = shuffler.randint(not removed, 5)
        result[place : place + removed] = [shuffler.randrange(VOCAB // 2, VOCAB - 1) for _ in range(added)]
    return result


def unguessable(length: int) -> list[int]:
    return list(range(VOCAB // 2, VOCAB // 2 + length))


def print_speculation(simulation: Simulation) -> None:
    rows = [["1,000 tokens, as a share of one a pass", "mean", "worst"]]
    shares = defaultdict(list)
    sources = sorted(path for path in (ROOT / "mlx_dgemma").rglob("*.py") if path.stat().st_size > 5500)[:20]
    prose = "".join(path.read_text() for path in sorted((ROOT / "docs").glob("*.md")))
    for seed, path in enumerate(sources):
        text = "".join(re.findall(r" ?[^\W\d_]+|\s+|.", path.read_text())[:1000])
        file, other = simulation.encode(text), simulation.encode(prose)[1000 * seed :][:1000]
        changed = edited(file, seed)
        cases = {
            "A file with ten changes, as the prediction": (changed, {"prediction": text}),
            "The same, found in the prompt": (changed, {"prompt": file + simulation.encode("Change it.")}),
            "Prose, with no prediction": (other, {}),
            "Prose, with a useless one": (other, {"prediction": text}),
            "Text that never repeats, with a useless one": (unguessable(1000), {"prediction": text}),
        }
        for name, (reply, options) in cases.items():
            one_a_pass = (len(reply) + 1) * M2_MAX_LATENCIES.of(1)
            shares[name].append(simulation.cost(reply, decoding="causal", **options).ms / one_a_pass)
    print(layout(rows + [[name, f"{np.mean(each):.1%}", f"{max(each):.1%}"] for name, each in shares.items()]), "\n")


def print_auto(simulation: Simulation) -> None:
    """The worst length is just after a try begins, so the lengths are close together there."""
    lengths = sorted({12, 63, *range(100, 500, 23), 192, 193, 448, 449, 700, 1000, 2000, 3000, 4000})
    causal = {length: simulation.cost(unguessable(length), decoding="causal").ms for length in lengths}
    rows = [["Steps a canvas", "auto / causal, 64 tokens", "auto / best, 4,000", "worst", "at tokens", "ms at 4,000"]]
    for steps in (5, 6, 8, 10, 11, 12, 13, 14, 16, 18, 20, 25, 30):
        auto, diffusion = (
            {length: simulation.cost(unguessable(length), steps, decoding=decoding).ms for length in lengths}
            for decoding in ("auto", "diffusion")
        )
        ratios = {length: auto[length] / min(causal[length], diffusion[length]) for length in lengths}
        worst = max(ratios, key=ratios.__getitem__)
        figures = (auto[63] / causal[63], ratios[4000], ratios[worst])
        rows.append([str(steps), *(f"{each:.2f}" for each in figures), str(worst), f"{auto[4000]:,.0f}"])
    print(layout(rows))


@click.command(help=__doc__)
def main() -> None:
    simulation = Simulation()
    for decoding in ("diffusion", "causal", "auto"):
        cost = simulation.cost(unguessable(12), decoding=decoding)
        print(f"12 tokens, {decoding}: {cost.ms:.0f} ms in {cost.passes} passes")
    print()
    print_speculation(simulation)
    print_auto(simulation)


if __name__ == "__main__":
    main()
