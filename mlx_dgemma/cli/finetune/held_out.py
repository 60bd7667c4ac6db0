"""The test rows of `finetune`: checked before the training, and scored after it with the old weights and the new."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...config.sampler import SamplerConfig
from ...text.labelled import LabelledTable
from ...training.recipe import Recipe
from ..eval import evaluating
from ..shared.common import say

if TYPE_CHECKING:
    from ...measuring.evaluation.cases import CaseSet
    from ...measuring.evaluation.settings import Entrant


def read_test(path: Path | None, rows: int, table: LabelledTable | None) -> CaseSet | None:
    from ...measuring.evaluation.cases import read_cases, read_decisions

    if path is None:
        return None
    # Training reads the table too, and gives its notes.
    return read_decisions(path, table, rows, lambda _: None) if table else read_cases(path, None, rows)


def score_run(test: CaseSet, recipe: Recipe, arguments: Mapping[str, Any]) -> None:
    """`arguments` are those of the command."""
    from ...measuring.evaluation.tables import as_figures
    from ...measuring.shared.modes import Mode

    say(f"The result is saved in {arguments['output']}. Now the test rows are answered; Ctrl-C skips that.")
    entrants, modes = _before_and_after(recipe, arguments), [Mode("diffusion", SamplerConfig())]
    with evaluating(test, entrants, modes, {}, arguments["dtype"]) as evaluation:
        say(f"\n{as_figures(evaluation)}\n")
    if not arguments["table"]:
        flag = "--adapter-path" if recipe.is_lora else "--model"
        flags = shlex.join(map(str, ["--data", arguments["test_data"], flag, arguments["output"]]))
        say(f"See its wrong replies: mlx-dgemma eval {flags} --decoding diffusion --html report.html")


def _before_and_after(recipe: Recipe, arguments: Mapping[str, Any]) -> list[Entrant]:
    """A run from random weights has no before."""
    from ...measuring.evaluation.settings import Entrant

    model, revision, start = arguments["model_path"], arguments["revision"], arguments["resume_adapter_file"]
    output = str(arguments["output"])
    before = Entrant(model, revision, str(start) if start else None)
    after = Entrant(model, revision, output) if recipe.is_lora else Entrant(output)
    return [after] if recipe.from_scratch else [before, after]
