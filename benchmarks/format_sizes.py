"""Compute each format's download size, converted size and smallest Mac, from full-size headers over holes."""

import tempfile
from pathlib import Path

from mlx_dgemma.config.checks import format_size
from mlx_dgemma.text.tables import layout
from mlx_dgemma.weights import report
from mlx_dgemma.weights.conversion import open_source
from mlx_dgemma.weights.hub import find
from mlx_dgemma.weights.plan import Wishes, make_plan

from .format_sources import FORMATS, write_source
from .shapes import FOUR_BITS, REAL_TEXT


def main() -> None:
    rows = [["", "Download", "Converted", "Needs", "Mac", "With -q", "Needs", "Mac"]]
    for form in FORMATS:
        with tempfile.TemporaryDirectory() as folder:
            location = find(write_source(Path(folder), form, REAL_TEXT["num_hidden_layers"], hollow=True))
            source = open_source(location)
            rows.append([form, format_size(location.weight_bytes)])
        for plan in (make_plan(source, Wishes(experts=experts)) for experts in (None, FOUR_BITS)):
            needed = report.memory_needed(plan, source.config)
            rows[-1] += [
                format_size(sum(plan.sizes.values())),
                format_size(needed),
                f"{report.smallest_mac(needed)} GB",
            ]
    print(layout(rows))


if __name__ == "__main__":
    main()
