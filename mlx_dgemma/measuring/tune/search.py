"""Choosing the type and each variant in turn: the quickest of those that compute what the plain graph does."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from ...config.tuning import CHOICES, Variants
from ...model.kernels import kernel
from ...model.transformer import Network
from ...system import cpu
from ...system.device import choose_dtype, dtype_name, fuses_kernels, memory_budget
from ...system.tuned import Tuning
from ...weights.layout import Checkpoint
from ...weights.loading import read_network
from .checking import BOUNDS, Outputs, largest_error, run_apart
from .clock import time_in_turn
from .latencies import CANVAS_ROWS, CAUSAL_ROWS, measure_latencies
from .layers import first_layers

# The default stays unless another option takes less than this share of its time.
MARGIN = 0.98
STAGES = 2 + len(CHOICES) + len(CAUSAL_ROWS + CANVAS_ROWS)
_SECONDS = 6.0
_SHARE_FOR_WEIGHTS = 0.8  # of the memory limit


@dataclass(frozen=True, kw_only=True)
class Trial:
    option: Any
    ms: float | None = None  # None where it is ruled out
    error: float | None = None
    bound: float | None = None
    problem: str = ""
    cause: str = ""


class Contest(NamedTuple):
    name: str
    timed_on: str
    trials: list[Trial]
    winner: Any


class _Contender(NamedTuple):
    network: Network
    variants: Variants

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        self.network.variants = self.variants
        return function(*arguments)


def tune(checkpoint: Checkpoint, progress: Callable[[str], None]) -> tuple[Tuning, list[Contest]]:
    """Starts from the plain graph and keeps each winner, so that a wrong variant cannot count against a later one."""
    progress("the type")
    few, variants = first_layers(checkpoint), Variants(compiled_layers=False).without_kernels()
    types = candidate_types()
    if len(types) * sum(tensor.nbytes for tensor in few.tensors.values()) > _SHARE_FOR_WEIGHTS * memory_budget():
        types = types[:1]  # the types take turns, so each would need its weights in memory
    candidates = {name: _Contender(read_network(few, choose_dtype(name)), variants) for name in types}
    default = types[0]
    contests = [_decide("dtype", "step", candidates, default, _outputs(candidates[default], "step"))]
    plain = candidates[contests[0].winner]
    del candidates  # the other type's weights
    for name, (options, timed_on) in CHOICES.items():
        progress(name)
        default = getattr(Variants(), name)
        if not _has_an_effect(name):
            contests.append(Contest(name, timed_on, [Trial(option=default, problem="not timed")], None))
            variants = replace(variants, **{name: default})
            continue
        candidates = {option: _Contender(plain.network, replace(variants, **{name: option})) for option in options}
        contests.append(_decide(name, timed_on, candidates, default, _outputs(plain, timed_on)))
        variants = candidates[contests[-1].winner].variants
    plain.network.variants = variants
    latencies = measure_latencies(plain.network, len(checkpoint.config.text.layers), progress)
    return Tuning(dtype_name(plain.network.dtype), variants, latencies), contests


def candidate_types() -> list[str]:
    """The default first. A CPU's is float32, to which no 16-bit type is equivalent."""
    default = dtype_name(choose_dtype(None))
    return [default] if cpu.is_in_use() else [default, *({"float16", "bfloat16"} - {default})]


def _has_an_effect(name: str) -> bool:
    if name == "compiled_layers":
        return fuses_kernels()
    return kernel.are_on() or not name.endswith("_kernel")


def _decide(name: str, timed_on: str, candidates: Mapping[Any, _Contender], default: Any, expected: Outputs) -> Contest:
    bound = max(BOUNDS[dtype_name(candidate.network.dtype)] for candidate in candidates.values())
    trials, runs = {}, {}
    for option, candidate in candidates.items():
        try:
            work, outputs = candidate.call(run_apart, candidate.network, timed_on)
        except (ValueError, RuntimeError) as failure:  # MLX has no kernel for it on this chip, or it overflows
            trials[option] = Trial(option=option, problem="fails", cause=str(failure))
            continue
        error = largest_error(outputs, expected)
        trials[option] = Trial(option=option, error=error, bound=bound, problem="differs" if error > bound else "")
        if error <= bound:
            runs[option] = partial(candidate.call, work.run)
    if not runs:
        problems = "; ".join(f"{option} {trial.problem} {trial.cause}".strip() for option, trial in trials.items())
        raise ValueError(f"No {name} gives the plain graph's logits here ({problems}). Nothing was stored.")
    times = dict(zip(runs, time_in_turn(list(runs.values()), _SECONDS), strict=True))
    winner = min(times, key=lambda option: times[option] * (MARGIN if option == default else 1))
    return Contest(name, timed_on, [replace(each, ms=times.get(each.option)) for each in trials.values()], winner)


def _outputs(candidate: _Contender, timed_on: str) -> Outputs:
    return candidate.call(run_apart, candidate.network, timed_on)[1]
