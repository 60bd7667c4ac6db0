"""A whole run: every check first, then the loop."""

import json
import sys
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .. import cpu
from ..device import dtype_name
from ..text.tokenizer import Tokenizer
from .data import encode_rows, fingerprint
from .folder import claimed, clear_leftovers, require_same_run
from .ranks import Ranks
from .recipe import Intervals, Recipe, flag_of
from .rows import find_files, read_rows

# A run that was saved without this key took the template's output unmended, and goes on with those examples.
_RENDERING = "the rendering of rows"


def finetune(
    *,
    model_path: str,
    revision: str | None,
    dtype: str | None,
    data: Path,
    valid_data: Path | None,
    max_seq_length: int,
    output: Path,
    resume: bool,
    recipe: Recipe,
    intervals: Intervals,
) -> bool:
    """Whether this process wrote the result: of several ranks, only the first does."""
    ranks = Ranks()
    with claimed(output, resume) if ranks.leads else nullcontext() as progress:
        rows = [read_rows(path) if path else [] for path in find_files(data, valid_data)]

        # These take seconds to import, which a wrong folder or file should not wait for.
        from .base import open_base
        from .loop import Job, Trainer
        from .memory import require_fit

        base = open_base(model_path, revision, dtype, recipe)
        tokenizer = Tokenizer(base.folder, base.config.text.vocab_size)
        tokenizer.apply_chat_template([{"role": "user", "content": "0"}])  # or every row would be blamed for its fault
        verbatim = ranks.any(progress is not None and _RENDERING not in progress.identity)
        train, valid = (encode_rows(each, base.config, tokenizer, max_seq_length, verbatim) for each in rows)
        del rows
        identity: dict[str, Any] = {flag_of(name): value for name, value in asdict(recipe).items()} | {
            "--dtype": dtype_name(base.dtype),
            "number of ranks": ranks.count,
            "the model": base.fingerprint(),
            "the training data": fingerprint(train),
            "the validation data": fingerprint(valid),
            **({} if verbatim else {_RENDERING: 2}),
        }
        ranks.require_same(json.dumps([identity, asdict(intervals)]))
        if progress:
            require_same_run(output, progress.identity, identity)
        require_fit(base, max(len(example.tokens) for example in train + valid))
        if ranks.leads:
            clear_leftovers(output)
            _announce(recipe, ranks, len(train), len(valid))
        job = Job(base=base, train=train, valid=valid, folder=output, intervals=intervals, identity=identity)
        trainer = Trainer(job, ranks)
        trainer.restore(progress)
        trainer.run()
    return ranks.leads


def _announce(recipe: Recipe, ranks: Ranks, train: int, valid: int) -> None:
    per_step = recipe.batch_size * recipe.grad_accumulation_steps * ranks.count
    lines = [
        cpu.slowness_notice(),
        f"{train:,} rows. {recipe.iters:,} steps of {per_step} make {recipe.iters * per_step / train:.2f} epochs.",
        None if valid else "There will be no validation loss. For one, add valid.jsonl or give --valid-data.",
        "The run ends within the warm-up: lower --warmup-steps." if recipe.warmup_steps > recipe.iters else None,
    ]
    print(*filter(None, lines), sep="\n", file=sys.stderr)
