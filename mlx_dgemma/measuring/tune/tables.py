"""What `tune` found, as plain tables."""

from collections.abc import Sequence

from ...config.tuning import Latencies
from ...text.tables import layout, number, one_line
from .search import Decision


def as_text(decisions: Sequence[Decision], latencies: Latencies) -> str:
    rows, failures = [["Choice", "Timed on", "Option", "ms", "Error", "Bound", "Result"]], []
    for decision in decisions:
        for index, trial in enumerate(decision.trials):
            heads = ["", ""] if index else [decision.name, decision.timed_on]
            result = "chosen" if trial.option == decision.winner else trial.problem
            bound = "-" if trial.bound is None else f"{trial.bound:g}"
            rows.append([*heads, str(trial.option), number(trial.ms), number(trial.error), bound, result])
            if trial.cause:
                failures.append(one_line(f"{decision.name} {trial.option} {trial.problem}: {trial.cause}"))
    by_rows = [["Rows in a pass", *map(str, latencies.rows)], ["ms, whole model", *map(number, latencies.ms)]]
    return "\n".join([layout(rows), *failures, "", layout(by_rows)])
