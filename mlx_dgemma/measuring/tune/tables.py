"""What `tune` found, as plain tables."""

from collections.abc import Sequence

from ...config.tuning import Latencies
from ...text.tables import layout, number, one_line
from .search import Contest


def as_text(contests: Sequence[Contest], latencies: Latencies) -> str:
    rows, failures = [["Choice", "Timed on", "Option", "ms", "Error", "Bound", "Result"]], []
    for contest in contests:
        for index, trial in enumerate(contest.trials):
            heads = ["", ""] if index else [contest.name, contest.timed_on]
            result = "chosen" if trial.option == contest.winner else trial.problem
            bound = "-" if trial.bound is None else f"{trial.bound:g}"
            rows.append([*heads, str(trial.option), number(trial.ms), number(trial.error), bound, result])
            if trial.cause:
                failures.append(one_line(f"{contest.name} {trial.option} {trial.problem}: {trial.cause}"))
    by_rows = [["Rows in a pass", *map(str, latencies.rows)], ["ms, whole model", *map(number, latencies.ms)]]
    host = f"The host adds {number(latencies.host_ms)} ms to a pass that is not queued ahead."
    return "\n".join([layout(rows), *failures, "", layout(by_rows), host])
