"""A whole run: every check first, then the loop."""

import json
import sys
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ..config.model import ModelConfig
from ..distributed.data_parallel import DataParallel
from ..system import cpu
from ..system.device import dtype_name
from ..text.datasets.rows import find_files, read_rows
from ..text.labelled import LabelledTable
from ..text.spreadsheets import TABLE_SUFFIXES
from ..text.terminal import printable
from ..text.tokenizer import Tokenizer
from ..weights.identity import identify_adapter
from .data import Dataset, Rendering, encode_rows, fingerprint
from .decisions import encode_decisions
from .folder import SavedRun, claimed, clear_leftovers, inspect_run, require_same_run
from .recipe import Intervals, Recipe, flag_of
from .report import describe_counts, describe_rows

# The first release's runs lack this key.
_RENDERING = "the rendering of rows"


def finetune(
    *,
    model_path: str,
    revision: str | None,
    dtype: str | None,
    data: Path,
    valid_data: Path | None,
    test_data: Path | None,
    test_rows: int,
    table: LabelledTable | None,
    max_seq_length: int,
    output: Path,
    resume: bool,
    recipe: Recipe,
    intervals: Intervals,
    resume_adapter_file: Path | None,
    memory_gb: float | None = None,
) -> bool:
    """Whether this process wrote the result: of several ranks, only the first does."""
    ranks = DataParallel()
    with claimed(output, resume) if ranks.leads else nullcontext() as progress:
        rows = _read(data, valid_data, test_data, test_rows, table)

        # These take seconds to import, which a wrong folder or file should not wait for.
        from .base import open_base
        from .loop import Trainer, TrainingJob
        from .memory import require_fit

        base = replace(open_base(model_path, revision, dtype, recipe, resume_adapter_file), memory_gb=memory_gb)
        tokenizer = _open_tokenizer(base.folder, base.config)
        rendering = Rendering(int(ranks.broadcast(str(_rendering_of(progress).value))))
        train, valid, test = (_encode(each, table, base.config, tokenizer, max_seq_length, rendering) for each in rows)
        del rows
        identity: dict[str, Any] = {flag_of(name): value for name, value in asdict(recipe).items()} | {
            "--dtype": dtype_name(base.dtype),
            "number of ranks": ranks.count,
            "the model": base.fingerprint(),
            "the training data": fingerprint(train.examples),
            "the validation data": fingerprint(valid.examples),
        }
        if rendering != Rendering.LAST_REPLY:
            identity[_RENDERING] = int(rendering)
        if resume_adapter_file:
            identity["the starting adapter"] = identify_adapter(resume_adapter_file)
        ranks.require_same(json.dumps([identity, asdict(intervals), fingerprint(test.examples)]))
        if progress:
            require_same_run(output, progress.identity, identity)
            identity = progress.identity | identity  # a resumed run need not name its starting adapter again
        examples = train.examples + valid.examples + test.examples
        require_fit(base, max(len(each.tokens) for each in examples), any(each.images for each in examples))
        if ranks.leads:
            clear_leftovers(output)
            lines = [cpu.slowness_notice(), *_summarize(train, valid, test, base.config, recipe, ranks.count)]
            if progress and progress.step == recipe.iters:
                lines.append(f"This run has done its {recipe.iters:,} steps. To train on, raise --iters.")
            print(*filter(None, lines), sep="\n", file=sys.stderr)
        job = TrainingJob(
            base=base,
            train=train.examples,
            valid=valid.examples,
            test=test.examples,
            folder=output,
            intervals=intervals,
            identity=identity,
        )
        trainer = Trainer(job, ranks)
        trainer.restore(progress)
        trainer.run()
    return ranks.leads


def describe_dry_run(
    *,
    model_path: str,
    revision: str | None,
    data: Path,
    valid_data: Path | None,
    test_data: Path | None,
    test_rows: int,
    table: LabelledTable | None,
    max_seq_length: int,
    output: Path,
    resume: bool,
    recipe: Recipe,
) -> str:
    """The first rows as they would be trained, and the counts. It reads no weights, and writes nothing."""
    rendering = _rendering_of(inspect_run(output, resume) if resume else None)
    rows = _read(data, valid_data, test_data, test_rows, table)

    from .base import open_without_weights

    folder, config = open_without_weights(model_path, revision, recipe)
    tokenizer = _open_tokenizer(folder, config)
    train, valid, test = (_encode(each, table, config, tokenizer, max_seq_length, rendering) for each in rows)
    shown = describe_rows(rows[0], train, tokenizer, recipe.mask_prompt)
    return "\n".join([*shown, "", *_summarize(train, valid, test, config, recipe, ranks=1)])


def _read(
    data: Path, valid_data: Path | None, test_data: Path | None, test_rows: int, table: LabelledTable | None
) -> list[list[Any]]:
    """The rows for training, for validation and for the test."""
    if not table and data.suffix.lower() in TABLE_SUFFIXES:
        raise ValueError(f"{data} is a table. To learn decisions from it, add --column, --label-column and --choices.")

    def read(path: Path | None) -> list[Any]:
        if path is None:
            return []
        return table.read(path, lambda note: print(printable(note), file=sys.stderr)) if table else read_rows(path)

    return [*map(read, find_files(data, valid_data)), read(test_data)[:test_rows]]


def _encode(
    rows: list[Any],
    table: LabelledTable | None,
    config: ModelConfig,
    tokenizer: Tokenizer,
    max_length: int,
    rendering: Rendering,
) -> Dataset:
    if table:
        return encode_decisions(rows, table.questions, config, tokenizer, max_length)
    return encode_rows(rows, config, tokenizer, max_length, rendering)


def _rendering_of(progress: SavedRun | None) -> Rendering:
    return Rendering(progress.identity.get(_RENDERING, Rendering.LAST_REPLY)) if progress else Rendering.CURRENT


def _open_tokenizer(folder: Path, config: ModelConfig) -> Tokenizer:
    tokenizer = Tokenizer(folder, config.text.vocab_size)
    tokenizer.apply_chat_template([{"role": "user", "content": "0"}])  # or every row would be blamed for its fault
    return tokenizer


def _summarize(
    train: Dataset, valid: Dataset, test: Dataset, config: ModelConfig, recipe: Recipe, ranks: int
) -> list[str]:
    per_step, canvas = recipe.batch_size * recipe.grad_accumulation_steps * ranks, config.sampler.canvas_length
    lines = describe_counts("Training", train, canvas)
    if valid.examples:
        lines += describe_counts("Validation", valid, canvas)
    else:
        lines.append("There will be no validation loss. For one, add valid.jsonl or give --valid-data.")
    if test.examples:
        lines += describe_counts("Test", test, canvas)
    epochs = recipe.iters * per_step / len(train.examples)
    lines.append(f"{recipe.iters:,} steps of {per_step} make {epochs:.2f} epochs.")
    if recipe.warmup_steps > recipe.iters:
        lines.append("The run ends within the warm-up: lower --warmup-steps.")
    return lines
