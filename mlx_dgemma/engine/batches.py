"""Whole replies from the outputs of many tasks."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from .responses import BatchResponse, GenerationResponse, Progress, join

T = TypeVar("T")


def as_finished(
    outputs: Iterable[tuple[int, Any]], on_progress: Callable[[int], object] | None = None
) -> Iterator[tuple[int, GenerationResponse | Exception]]:
    """From `Engine.run`, each task's index with its whole reply or its failure.

    `on_progress` is called with the tokens that all prompts have prefilled.
    """
    parts: dict[int, list[GenerationResponse]] = {}
    prefilled: dict[int, int] = {}  # of the tasks under way
    total = 0
    for index, output in outputs:
        if isinstance(output, Progress):
            total += output.done - prefilled.get(index, 0)
            prefilled[index] = output.done
            if on_progress:
                on_progress(total)
            continue
        if isinstance(output, GenerationResponse):
            parts.setdefault(index, []).append(output)
            if not output.finish_reason:
                continue
            output = join(parts[index])
        parts.pop(index, None)
        prefilled.pop(index, None)
        yield index, output


def collect_replies(
    outputs: Iterable[tuple[int, Any]], count: int, prompt_tokens: int, on_progress: Callable[[int, int], object] | None
) -> BatchResponse:
    report = (lambda done: on_progress(done, prompt_tokens)) if on_progress else None
    return BatchResponse(responses=collect(as_finished(outputs, report), count, "prompts"))


def collect(outcomes: Iterable[tuple[int, T | Exception]], count: int, argument: str) -> list[T]:
    """All `count` results. The first failure is raised at the end, with the finished ones as its `responses`."""
    results: dict[int, T] = {}
    failures: dict[int, Exception] = {}
    try:
        for index, outcome in outcomes:
            if isinstance(outcome, Exception):
                failures[index] = outcome
            else:
                results[index] = outcome
        if failures:
            first = failures[min(failures)]
            first.add_note(f"This is the error of {argument}[{min(failures)}]. In all, {len(failures)} failed.")
            raise first
    except BaseException as error:  # Ctrl-C too
        vars(error)["responses"] = [results.get(index) for index in range(count)]
        error.add_note(f"The {len(results)} finished replies are in this error's `responses`, with None for the rest.")
        raise
    return [results[index] for index in range(count)]
