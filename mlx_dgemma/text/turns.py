"""Mends what the published chat templates get wrong in a rendered prompt. A sound one is left as it is.

The users' text is still escaped here, so every marker is the template's own.
"""

import re

from . import markers

MODEL_TURN = f"{markers.TURN}model\n"
TURN_END = f"{markers.TURN_END}\n"

_STRUCTURE = re.compile(r"(<\|turn>\w+\n|<turn\|>\n?|<\|tool_call>|<\|tool_response>|<tool_response\|>)")
_NOTATION = re.compile(r'<\|tool(?:_call|_response)?>(?:[^<]++|<\|"\|>)*+<tool(?:_call|_response)?\|>')
_STRING_OR_NONE = re.compile(r'<\|"\|>[^<]*+<\|"\|>|(?<=[:,\[])None(?=[,\]}])(?!\][^,:{}]*+:)')


def mend(rendered: str, for_generation: bool) -> str:
    return _with_nulls(_with_whole_turns(rendered, for_generation))


def _with_whole_turns(rendered: str, for_generation: bool) -> str:
    """Each turn is opened once and closed once, and no result is begun that never comes."""
    start, *rest = _STRUCTURE.split(rendered)
    found, texts = rest[::2], rest[1::2]
    mended, turn, last_turn = [start], "", ""
    for marker, text, following in zip(found, texts, [*found[1:], ""], strict=False):
        if marker.startswith(markers.TURN):
            # Google's template opens the model's turn again after a result; the older one leaves it open.
            opened = marker
            marker = "" if turn == marker == MODEL_TURN else TURN_END + marker if turn else marker
            turn = last_turn = opened
        elif marker.startswith(markers.TURN_END):
            # The older template closes the turn between two of the assistant's messages, and opens none.
            goes_on = text.strip() not in ("", markers.EOS) or (following and not following.startswith(markers.TURN))
            marker, turn = ("", turn) if goes_on and last_turn == MODEL_TURN else (marker, "")
        elif marker == markers.RESULT and following != markers.RESULT_END and (following or text or for_generation):
            marker = ""  # as a history's last token it stays: it ends the reply that made the call
        mended += [marker, text]
    whole = "".join(mended)
    return whole + TURN_END + MODEL_TURN if for_generation and whole.endswith(markers.CALL_END) else whole


def _with_nulls(rendered: str) -> str:
    """The older template writes Python's name for null."""

    def in_notation(block: re.Match[str]) -> str:
        return _STRING_OR_NONE.sub(lambda found: "null" if found[0] == "None" else found[0], block[0])

    return _NOTATION.sub(in_notation, rendered) if "None" in rendered else rendered
