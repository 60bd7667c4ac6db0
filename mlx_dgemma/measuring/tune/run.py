"""A whole tuning: choose the weights, search, and store the result."""

import itertools
from collections.abc import Callable

from ...config.model import parse_config
from ...config.published import FULL_SIZE_CONFIG
from ...system import cpu
from ...system.files import check_outputs
from ...system.tuned import tuning_path, write_tuning
from ...text.tables import number
from ...weights.hub import locate
from ...weights.layout import Checkpoint, open_checkpoint
from ..shared.engine import device_name
from . import layers, search, tables
from .disk import measure_disk


def tune_and_store(
    model_path: str | None, revision: str | None, progress: Callable[[str], None], show: Callable[[str], None]
) -> None:
    """The table is shown before it is stored, so that a failure to store does not lose it."""
    if model_path is None:
        checkpoint: Checkpoint = layers.RandomCheckpoint.of(parse_config(FULL_SIZE_CONFIG))
    else:
        checkpoint = open_checkpoint(locate(model_path, revision))
    text = checkpoint.config.text
    path = tuning_path(text)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OSError(f"Cannot store a tuning ({error}). Set XDG_STATE_HOME to a folder that you can write.") from None
    check_outputs({"tune": path}, [])

    timed = len(layers.first_layers(checkpoint).config.text.layers)
    name = model_path or "the 26B model, with random 4-bit weights,"
    progress(f"Timing {timed} of the {len(text.layers)} layers of {name} on {device_name()}.")
    if model_path is None and cpu.is_in_use():
        progress("On a CPU these shapes take hours. To try it on a small model: mlx-dgemma tune --model demo")
    stages = itertools.count(1)
    tuning, contests = search.tune(checkpoint, lambda stage: progress(f"[{next(stages)}/{search.STAGES}] {stage}"))
    show(tables.as_text(contests, tuning.latencies))
    disk_gbps = measure_disk(checkpoint, path.parent)
    show(f"\nThe disk reads experts at {number(disk_gbps)} GB/s, which counts where the model does not fit in memory.")
    write_tuning(text, tuning._replace(disk_gbps=disk_gbps))
    progress(f"Stored in {path}. Models of this shape now load with it; delete the file to undo that.")
