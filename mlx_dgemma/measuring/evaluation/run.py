"""A whole evaluation: every model and row is checked, and then the models run, one in memory at a time."""

import gc
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import mlx.core as mx

from ...batch.replies import Json
from ...engine.engine import Engine
from ...model.kernels.checks import check_kernels
from ...text.datasets.rows import each_checked
from ...weights.fitting import MemoryRequest
from ...weights.identity import identify_adapter, identify_checkpoint
from ...weights.layout import Checkpoint
from ...weights.loading import LoadOptions, OpenedModel, open_model
from ..shared.engine import describe_engine
from ..shared.modes import Mode
from ..shared.results import Setup, describe_overrides, sampler_values
from ..shared.system import describe_quantization
from .advice import Contender, advise
from .asking import KeptReplies, ask_all, make_request
from .cases import Case, CaseSet, identify_cases
from .results import Evaluation, MissedRow, RowSource, SettingResult, WrongReply, as_shown
from .settings import Entrant, PublicNames, is_local, name_entrants, options_for
from .statistics import paired_difference, share_interval

Say = Callable[[str], None]


@dataclass(frozen=True, kw_only=True)
class EvaluationJob:
    rows: CaseSet
    entrants: Sequence[Entrant]
    modes: Sequence[Mode]
    options: Json  # for every reply, where its decoding has a use for them
    load: Callable[[Entrant], Engine]
    dtype: str | None  # with which it loads
    memory: Json  # its `memory_gb` and `resident_experts`
    seed: int
    batch_size: int
    margin: float


class _SettingRun(NamedTuple):
    entrant: Entrant
    names: PublicNames
    mode: Mode
    setup: Setup
    kernels: dict[str, str]
    replies: list[Json]
    marks: list[bool]  # whether each is right


def evaluate(job: EvaluationJob, kept: KeptReplies, say: Say) -> Evaluation:
    """The caller discards `kept` once the result is safe."""
    opened = [_open(entrant, job) for entrant in job.entrants]
    given = job.rows
    for model in opened:
        job = replace(job, rows=given._replace(cases=_usable_cases(model, job, say)))
    cases = job.rows.cases
    runs: list[_SettingRun] = []
    for entrant, names, model in zip(job.entrants, name_entrants(job.entrants), opened, strict=True):
        gc.collect()  # frees the model before
        mx.clear_cache()
        runs += _run_entrant(job, entrant, names, model.checkpoint, kept, say)
    results = [_summarize(job, run, runs[0]) for run in runs]
    contenders = [Contender(result, run.marks, _config(job, run)) for result, run in zip(results, runs, strict=True)]
    source = RowSource(
        file_name=given.file_name,
        fingerprint=identify_cases(cases),
        available_rows=given.available_rows,
        rows_by_kind=dict(Counter(case.kind for case in cases)),
        left_out=sorted({case.kind for case in given.cases} - {case.kind for case in cases}),
    )
    return Evaluation(
        data=source,
        seed=job.seed,
        batch_size=job.batch_size,
        margin=job.margin,
        results=results,
        advice=advise(contenders, job.margin),
        missed=list(_missed_rows(cases, runs)),
    )


def _open(entrant: Entrant, job: EvaluationJob) -> OpenedModel:
    memory = MemoryRequest.checked(job.memory["memory_gb"], job.memory["resident_experts"], entrant.model, False)
    return open_model(LoadOptions(entrant.model, entrant.adapter, entrant.revision, job.dtype, memory=memory))


def _usable_cases(model: OpenedModel, job: EvaluationJob, say: Say) -> list[Case]:
    """A user's row that the model cannot take is an error. Of the built-in set, its kind is left out."""
    cases, options = job.rows.cases, options_for(job.modes[0], job.options)

    def check(case: Case) -> None:
        make_request(model.checkpoint.config, model.tokenizer, case, options)

    model.tokenizer.vocabulary  # noqa: B018 (or every row would be blamed for a bad tokenizer)
    if job.rows.file_name is not None:
        each_checked(cases, check, f"Nothing was run. Repair or remove these rows of {job.rows.file_name}:")
        return cases
    reasons: dict[str, Exception] = {}
    for case in cases:
        try:
            check(case)
        except ValueError as error:
            reasons.setdefault(case.kind, error)
    if not (usable := [case for case in cases if case.kind not in reasons]):
        raise next(iter(reasons.values()))
    for kind, reason in reasons.items():
        say(f"The {kind} rows are left out. {reason}")
    return usable


def _run_entrant(
    job: EvaluationJob, entrant: Entrant, names: PublicNames, checkpoint: Checkpoint, kept: KeptReplies, say: Say
) -> Iterator[_SettingRun]:
    model, cases = job.load(entrant), job.rows.cases
    weights = {"weights": identify_checkpoint(checkpoint.folder)}
    if entrant.adapter:
        weights["adapter"] = identify_adapter(entrant.adapter)
    described = describe_engine(model, names.label, describe_quantization(checkpoint.schemes), weights)
    kernels, rows = check_kernels(model.network.dtype), identify_cases(cases)
    for mode in job.modes:
        options = options_for(mode, job.options)
        setup = replace(described, settings=described.settings | _describe_options(options))
        path = kept.path_for([rows, setup, kernels, mode.name, job.memory, job.seed, job.batch_size])
        label = _label(job, names, mode)
        say(f"Running {label} on {len(cases):,} rows.")
        replies = ask_all(model, cases, options | {"seed": job.seed}, job.batch_size, path, label, say)
        marks = [_is_right(case, reply) for case, reply in zip(cases, replies, strict=True)]
        yield _SettingRun(entrant, names, mode, setup, kernels, replies, marks)


def _describe_options(options: Json) -> dict[str, str]:
    flat: dict[str, Any] = options | vars(options["sampler"]) | {"sampler": None, "decoding": None}
    return describe_overrides(flat)


def _label(job: EvaluationJob, names: PublicNames, mode: Mode) -> str:
    if len(job.entrants) == 1:
        return mode.label
    return names.label if len(job.modes) == 1 else f"{names.label}, {mode.label}"


def _is_right(case: Case, reply: Json) -> bool:
    """A reply that was cut off is wrong, whatever it ends with."""
    return reply["finish_reason"] not in ("length", "error") and case.is_right(reply["text"], reply["tool_calls"])


def _summarize(job: EvaluationJob, run: _SettingRun, first: _SettingRun) -> SettingResult:
    marks = run.marks
    by_kind = dict.fromkeys((case.kind for case in job.rows.cases), 0)
    for case, is_right in zip(job.rows.cases, marks, strict=True):
        by_kind[case.kind] += int(is_right)
    endings = Counter(reply["finish_reason"] for reply in run.replies)
    return SettingResult(
        name=_label(job, run.names, run.mode),
        model=run.names.model,
        adapter=run.names.adapter,
        decoding=run.mode.decoding,
        fast=run.mode.sampler.fast,
        rows=len(marks),
        right=sum(marks),
        interval=share_interval(sum(marks), len(marks)),
        difference=None if run is first else paired_difference(marks, first.marks),
        right_by_kind=by_kind,
        passes=sum(reply["passes"] for reply in run.replies),
        seconds=sum(reply["seconds"] for reply in run.replies),
        not_converged=sum(not reply["converged"] for reply in run.replies),
        cut_off=endings["length"],
        failed=endings["error"],
        setup=run.setup,
        kernels=run.kernels,
    )


def _config(job: EvaluationJob, run: _SettingRun) -> Json:
    """A folder stands as a placeholder, since the report holds no path."""
    config: Json = {}
    if len(job.entrants) > 1:
        config["model"] = f"/path/to/{run.names.model}" if is_local(run.entrant.model) else run.entrant.model
    if run.names.adapter:
        config["adapter-path"] = f"/path/to/{run.names.adapter}"
    if any(case.match != "choice" for case in job.rows.cases):
        config["decoding"] = run.mode.decoding
    if run.mode.decoding != "causal" and any(mode.sampler.fast for mode in job.modes):
        config["fast"] = run.mode.sampler.fast
    options = options_for(run.mode, job.options)
    given = sampler_values(vars(options["sampler"]) | {"temperature": options.get("temperature"), "dtype": job.dtype})
    return config | {name.replace("_", "-"): value for name, value in given.items()}


def _missed_rows(cases: Sequence[Case], runs: Sequence[_SettingRun]) -> Iterator[MissedRow]:
    for index, case in enumerate(cases):
        replies = [None if run.marks[index] else _as_wrong(run.replies[index]) for run in runs]
        if any(replies):
            yield MissedRow(
                place=case.place,
                kind=case.kind,
                match=case.match,
                question=as_shown(case.question),
                answer=as_shown(case.answer, case.calls),
                replies=replies,
            )


def _as_wrong(reply: Json) -> WrongReply:
    return WrongReply(as_shown(reply["text"], reply["tool_calls"]), reply["finish_reason"], reply["converged"])
