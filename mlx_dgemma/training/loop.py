"""The training loop."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from tqdm import tqdm

from ..config.checks import format_size
from ..distributed.data_parallel import DataParallel
from ..system.progress import progress_bar
from .base import Base
from .batches import draw_training, draw_validation, make_batch
from .data import Example
from .folder import SavedRun, read_checkpoint, write_checkpoint, write_log
from .gradients import Arrays, in_one_graph, layer_by_layer, set_weights, trainable
from .log import LogEntry
from .loss import measure
from .optimizer import Optimizer
from .recipe import Intervals


@dataclass(frozen=True, kw_only=True)
class TrainingJob:
    base: Base
    train: Sequence[Example]
    valid: Sequence[Example]
    test: Sequence[Example] = ()
    folder: Path
    intervals: Intervals
    identity: dict[str, Any]


class Trainer:
    def __init__(self, job: TrainingJob, ranks: DataParallel) -> None:
        self._job, self._ranks, self._recipe = job, ranks, job.base.recipe
        self._model = job.base.build()
        self._optimizer = Optimizer(self._recipe, trainable(self._model), job.base.config.text.hidden_size)
        self._step = 0
        self._saved_step: int | None = None
        self._log: list[LogEntry] = []
        self._unreported: list[np.ndarray] = []

    def restore(self, progress: SavedRun | None) -> None:
        """Every rank calls it. The leader alone has a `progress`, and hands its state to the others."""
        step = int(self._ranks.all_sum(mx.array(progress.step if progress else 0)))
        if progress:
            self._saved_step, self._log = progress.step, progress.log
        state = read_checkpoint(self._job.folder, self._state()) if progress else self._state()
        if step:
            state = self._ranks.from_leader(state)
            set_weights(self._model, {name: state[name] for name in trainable(self._model)})
            self._optimizer.restore(state)
            self._step = step

    def run(self) -> list[LogEntry]:
        steps, intervals = self._recipe.iters, self._job.intervals
        is_silent = not self._ranks.leads
        with progress_bar(total=steps, initial=self._step, desc="Training", unit="step", disable=is_silent) as bar:
            while True:
                # Weights are saved only once they have given a finite loss, so even the last ones meet a batch.
                losses, gradients = self._differentiate()
                last = self._step == steps
                if last or self._step % intervals.steps_per_eval == 0:
                    self._measure("valid", self._job.valid, intervals.val_examples, bar)
                if last or self._step == 0:
                    self._measure("test", self._job.test, len(self._job.test), bar)
                if last or self._step % intervals.save_every == 0:
                    self._save()
                if last:
                    return self._log
                set_weights(self._model, self._optimizer.step(trainable(self._model), gradients, self._step))
                self._step += 1
                self._unreported.append(losses)
                if self._step == steps or self._step % intervals.steps_per_report == 0:
                    self._report(bar)
                bar.update()

    def _state(self) -> Arrays:
        return trainable(self._model) | self._optimizer.state

    def _differentiate(self) -> tuple[np.ndarray, Arrays]:
        """The mean over this step's examples, on all ranks."""
        recipe, ranks, config = self._recipe, self._ranks, self._job.base.config
        differentiate = layer_by_layer if recipe.grad_checkpoint else in_one_graph
        passes = recipe.grad_accumulation_steps
        total: Arrays = {}
        for index in range(passes):
            first = ((self._step * ranks.count + ranks.index) * passes + index) * recipe.batch_size
            places = range(first, first + recipe.batch_size)
            examples = [draw_training(self._job.train, config, recipe.seed, place) for place in places]
            losses, gradients = differentiate(self._model, make_batch(examples, recipe.mask_prompt, self._model))
            total = {
                name: total.get(name, 0) + part / passes for name, part in (gradients | {"losses": losses}).items()
            }
            mx.eval(total)
        total = ranks.mean(total)
        self._require_finite(mx.stack([part.sum() for part in total.values()]))
        return np.array(total.pop("losses")), total

    def _require_finite(self, values: mx.array) -> None:
        if mx.isfinite(values).all():
            return
        if self._step == 0:
            raise ValueError("The loss is NaN or infinite before any update. Download or convert the model again.")
        kept = (
            f" {self._job.folder} keeps the last good state, of step {self._saved_step}." if self._ranks.leads else ""
        )
        raise ValueError(
            f"The loss or its gradient became NaN or infinite at step {self._step}, so training stopped.{kept} "
            "Train into another folder, with a lower --learning-rate."
        )

    def _measure(self, split: str, held_out: Sequence[Example], most: int, bar: tqdm) -> None:
        job, ranks, size = self._job, self._ranks, self._recipe.batch_size
        is_logged = any(entry.step == self._step and entry.split == split for entry in self._log)
        if not held_out or ranks.any(is_logged and ranks.leads):
            return
        count = min(len(held_out), most)
        own = draw_validation(held_out, job.base.config, count)[ranks.index :: ranks.count]
        total = mx.zeros(2)
        for examples in (own[start : start + size] for start in range(0, len(own), size)):
            batch = make_batch(examples, self._recipe.mask_prompt, self._model)
            total += measure(self._model, batch) * len(examples)
        self._require_finite(total := ranks.all_sum(total))
        entry = self._record(split, np.array(total / count))
        if ranks.leads:
            parts = f"canvas {entry.canvas_loss:.4f}, next token {entry.next_token_loss:.4f}"
            name = "validation" if split == "valid" else split
            bar.write(f"Step {entry.step}: {name} loss {entry.loss:.4f} ({parts})", file=sys.stderr)

    def _report(self, bar: tqdm) -> None:
        entry = self._record("train", np.mean(self._unreported, axis=0))
        self._unreported.clear()
        bar.set_postfix_str(f"loss {entry.loss:.4f}, peak {format_size(mx.get_peak_memory())}", refresh=False)

    def _record(self, split: str, losses: np.ndarray) -> LogEntry:
        self._log.append(LogEntry(self._step, split, *losses.tolist()))
        if self._ranks.leads and self._saved_step is not None:  # a folder without a checkpoint must stay empty
            write_log(self._job.folder, self._log, self._recipe.iters)
        return self._log[-1]

    def _save(self) -> None:
        job = self._job
        if self._ranks.leads:
            write_checkpoint(job.folder, self._state(), SavedRun(job.identity, self._step, self._log))
            self._saved_step = self._step
            job.base.export(self._model, job.folder)
            write_log(job.folder, self._log, self._recipe.iters)
