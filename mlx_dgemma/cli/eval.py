"""`mlx-dgemma eval`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..config.checks import require_number
from ..config.sampler import SamplerConfig
from ..system.files import check_outputs
from .loading.model import load_model
from .shared import measuring
from .shared.adapter_base import find_base
from .shared.common import (
    DEFAULT_MODEL,
    Command,
    dtype_option,
    revision_option,
    sampler_options,
    say,
    temperature_option,
)
from .shared.flags import INPUT_FILE, OUTPUT_FILE, given_flags, refuse
from .shared.memory_flags import given_memory, memory_options
from .shared.question_flags import (
    Questions,
    column_option,
    describe_table,
    label_column_option,
    question_options,
    questions_file,
)

if TYPE_CHECKING:
    from ..measuring.evaluation.cases import CaseSet
    from ..measuring.evaluation.results import Evaluation
    from ..measuring.evaluation.settings import Entrant
    from ..measuring.shared.modes import Mode
    from ..text.labelled import LabelledTable

MATCHES = ("text", "number", "json", "calls")
DEFAULT_MARGIN = 10


@click.command(cls=Command)
@click.argument("saved", required=False, type=INPUT_FILE, metavar="[RESULT.json]")
@click.option(
    "--data",
    type=click.Path(path_type=Path),
    help="Rows as for finetune: a JSONL file, or a folder with test.jsonl. [default: built in]",
)
@click.option("--rows", type=click.IntRange(1), help="Run only so many. [default: all, or 48 built in]")
@click.option(
    "--match",
    type=click.Choice(MATCHES, case_sensitive=False),
    help="What must equal the answer's. [default: as each answer suggests]",
)
@question_options
@column_option
@label_column_option
@click.option(
    "--model",
    "model_path",
    multiple=True,
    help=f"A folder or a Hub id. Repeat it for several. [default: $MLX_DGEMMA_MODEL, or {DEFAULT_MODEL}]",
)
@click.option(
    "--adapter-path",
    "adapter_paths",
    multiple=True,
    help="A LoRA adapter. Repeat it for several. Its base model is then the default.",
)
@click.option("--with-base", is_flag=True, help="First run the model without an adapter, to show the gain.")
@revision_option
@dtype_option
@memory_options
@measuring.decodings_option(default="all and fast, or with several models diffusion")
@click.option("--think/--no-think", "enable_thinking", default=None, help="[default: where the answer has a thought]")
@click.option("-m", "--max-tokens", type=int, help="For each reply. [default: by its answer's length]")
@temperature_option
@measuring.seed_option
@click.option("--batch-size", type=click.IntRange(1), default=1, show_default=True, help="Replies under way at once.")
@click.option(
    "--margin",
    type=click.FloatRange(0.01, 100),
    default=DEFAULT_MARGIN,
    show_default=True,
    help="The loss of accuracy, in points, that still counts as no worse.",
)
@measuring.json_option
@click.option("--html", "html_path", type=OUTPUT_FILE, help="Write a page with a plot and the wrong replies.")
@sampler_options
def eval(
    saved: Path | None,
    data: Path | None,
    rows: int | None,
    match: str | None,
    questions: Questions | None,
    column: str | None,
    label_columns: tuple[str, ...],
    model_path: tuple[str, ...],
    adapter_paths: tuple[str, ...],
    with_base: bool,
    revision: str | None,
    dtype: str | None,
    decodings: tuple[str, ...],
    sampler: SamplerConfig,
    seed: int,
    batch_size: int,
    margin: float,
    json_path: Path | None,
    html_path: Path | None,
    **options: Any,
) -> None:
    """Score replies against answers, for several decodings, models or adapters side by side.

    It ends with the config.toml lines for the quickest setting that is no worse. --fast runs canvases both ways.
    After an interruption, the same command goes on.
    """
    from ..measuring.evaluation.cases import find_test_file
    from ..measuring.evaluation.results import read_evaluation

    data = data and find_test_file(data.expanduser())
    check_outputs({"--json": json_path, "--html": html_path}, [saved, data, questions_file()])
    require_number("--margin", margin)
    if saved:
        refuse(given_flags().keys() - {"json_path", "html_path"}, "a saved result is only shown.")
        _report(read_evaluation(saved), json_path, html_path)
        return
    table = describe_table(questions, column, label_columns) if questions or column or label_columns else None
    cases = _choose_cases(data, table, match, rows, seed)
    entrants = _choose_entrants(model_path, adapter_paths, with_base, revision)
    modes = _choose_modes(["diffusion"] if table else decodings, sampler, options, len(entrants))
    with evaluating(cases, entrants, modes, options, dtype, seed, batch_size, margin) as evaluation:
        _report(evaluation, json_path, html_path)


@contextmanager
def evaluating(
    cases: CaseSet,
    entrants: Sequence[Entrant],
    modes: Sequence[Mode],
    options: dict[str, Any],
    dtype: str | None = None,
    seed: int = 0,
    batch_size: int = 1,
    margin: float = DEFAULT_MARGIN,
) -> Iterator[Evaluation]:
    """The replies are kept for another try, until the block has ended well."""
    measuring.require_mlx("give a saved result")

    from ..measuring.evaluation.asking import KeptReplies
    from ..measuring.evaluation.run import EvaluationJob, evaluate

    job = EvaluationJob(
        rows=cases,
        entrants=entrants,
        modes=modes,
        options=options,
        load=lambda each: load_model(each.model, each.adapter, each.revision, dtype)[0],
        dtype=dtype,
        memory=given_memory(),
        seed=seed,
        batch_size=batch_size,
        margin=margin / 100,
    )
    kept = KeptReplies()
    yield evaluate(job, kept, say)
    kept.discard()


def _report(evaluation: Evaluation, json_path: Path | None, html_path: Path | None) -> None:
    from ..measuring.evaluation.page import write_evaluation_page
    from ..measuring.evaluation.results import EVALUATION
    from ..measuring.evaluation.tables import as_text

    click.echo(as_text(evaluation))
    if json_path:
        EVALUATION.write(evaluation, json_path)
    if html_path:
        write_evaluation_page(evaluation, html_path)


def _choose_cases(
    data: Path | None, table: LabelledTable | None, match: str | None, rows: int | None, seed: int
) -> CaseSet:
    from ..measuring.evaluation.built_in import draw_cases
    from ..measuring.evaluation.cases import read_cases, read_decisions

    if table:
        if data is None:
            raise click.UsageError("Name the labelled table with --data.")
        unused = (
            "match",
            "decodings",
            "enable_thinking",
            "max_tokens",
            "temperature",
            "fast",
            *measuring.SAMPLER_FLAGS,
        )
        refuse(unused, "a decision is read from one canvas, and no reply is written.")
        return read_decisions(data, table, rows, say)
    if data:
        return read_cases(data, match, rows)
    refuse(["match"], "the built-in rows have their own ways to match, and --data names no others.")
    return draw_cases(rows, seed)


def _choose_entrants(
    models: Sequence[str], adapters: Sequence[str], with_base: bool, revision: str | None
) -> list[Entrant]:
    """Each adapter on each model that is typed, and else on its own base."""
    from ..measuring.evaluation.settings import Entrant

    typed = given_flags()
    if not adapters:
        refuse(["with_base"], "there is no --adapter-path.")
    if "model_path" not in typed and (variable := os.environ.get("MLX_DGEMMA_MODEL")):
        models = [variable]
    if len(set(models)) > 1:
        refuse(["revision"], "it belongs to one model.")
    adapters_or_none: list[str | None] = [*adapters] or [None]
    entrants = []
    for model in models or [DEFAULT_MODEL]:
        for adapter in adapters_or_none:
            entrant = Entrant(model, revision, adapter)
            if adapter and "model_path" not in typed and (base := find_base(adapter, has_own_default=bool(models))):
                entrant = Entrant(base.model, revision if "revision" in typed else base.revision, adapter)
            if with_base:
                entrants.append(replace(entrant, adapter=None))
            entrants.append(entrant)
    return list(dict.fromkeys(entrants))


def _choose_modes(
    decodings: Sequence[str], sampler: SamplerConfig, options: dict[str, Any], entrants: int
) -> list[Mode]:
    from ..measuring.evaluation.settings import options_for, side_by_side_modes, unused_by_all
    from ..measuring.shared.modes import choose_modes

    if decodings or sampler.fast or entrants > 1:
        modes = side_by_side_modes(decodings or ["diffusion"], sampler)
    else:
        modes = choose_modes((), sampler)
    unused = set(unused_by_all(modes, options))
    refuse(unused & {"temperature"}, "no setting has causal tokens, and diffusion takes only 0.")
    if set(decodings) == {"causal"}:
        refuse({*unused, "fast"}, "it is for canvases, and causal decoding has none.")
    for mode in modes:
        options_for(mode, options)  # a bad value fails before a download
    return modes
