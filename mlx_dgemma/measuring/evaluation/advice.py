"""Which setting to use: the quickest that the rows show to be no worse than any other."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...text.tables import number
from .results import Advice, SettingResult
from .statistics import fewest_rows, paired_difference

# A setting takes the place of an earlier one only if it saves more of the time than one run's noise.
_LEAST_SAVING = 0.05


@dataclass(frozen=True)
class Contender:
    result: SettingResult
    marks: Sequence[bool]  # whether each row is right
    config: Mapping[str, object]  # what chooses it, by the keys of config.toml


def advise(contenders: Sequence[Contender], margin: float) -> Advice:
    """`margin` is the loss of share that the user accepts."""
    if not any(each.result.right for each in contenders):
        return _without_choice("No reply was right. --html shows each one beside its answer.")
    if len(contenders) == 1:
        return _without_choice()
    verdicts = [_judge(each, contenders, margin) for each in contenders]
    seconds = [each.result.seconds for each in contenders]
    sound = [index for index, verdict in enumerate(verdicts) if verdict == "no worse"]
    points = f"{100 * margin:g} points"
    if not sound:
        rows, needed = contenders[0].result.rows, fewest_rows(margin)
        more = f"at least {needed:,} rows" if rows < needed else "more rows"
        return _without_choice(
            f"The rows are too few to tell whether any setting is within {points} of all the others. Run {more}, or "
            "accept a larger --margin."
        )
    quickest = min(seconds[index] for index in sound)
    chosen = next(index for index in sound if quickest >= (1 - _LEAST_SAVING) * seconds[index])
    quicker = (index for index in range(len(seconds)) if seconds[index] < (1 - _LEAST_SAVING) * seconds[chosen])
    sentences = []
    if unsure := [contenders[index].result.name for index in quicker if verdicts[index] == "unsure"]:
        sentences.append(f"Quicker, but the rows are too few to tell whether they are worse: {'; '.join(unsure)}.")
    first, best = contenders[0].result, contenders[chosen].result
    speed = f", in {number(best.seconds)} s against {number(first.seconds)} s for {first.name}" if chosen else ""
    sentences.append(f"The quickest setting that is no worse than any other, within {points}, is {best.name}{speed}.")
    config = [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in contenders[chosen].config.items()]
    return Advice(setting=chosen, sentences=sentences, config=config)


def _judge(one: Contender, contenders: Sequence[Contender], margin: float) -> str:
    differences = [paired_difference(one.marks, other.marks) for other in contenders if other is not one]
    if any(each.share < 0 and not each.could_be_chance for each in differences):
        return "worse"
    return "no worse" if all(each.interval.low > -margin for each in differences) else "unsure"


def _without_choice(*sentences: str) -> Advice:
    return Advice(setting=None, sentences=list(sentences), config=[])
