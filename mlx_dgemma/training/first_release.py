"""Rows as the first release read them: the last reply alone, with the template's output unmended.

Only a run that began on such examples uses this, so that it resumes on them. It must not change.
"""

from typing import Any

from ..text.markers import EMPTY_THOUGHT
from ..text.messages import Conversation, read_conversation
from ..text.template import Template
from ..text.turns import MODEL_TURN


def render_last_turn(row: Any, template: Template) -> tuple[str, str]:
    """It checks little: the data's fingerprint tells whether the rows are still the run's."""
    if not isinstance(row, dict) or all(row.get(key) is None for key in ("messages", "completion")):
        raise ValueError("this run began on rows of 'messages', or of 'prompt' and 'completion'. Give it those.")
    pair = [{"role": "user", "content": row.get("prompt")}, {"role": "assistant", "content": row.get("completion")}]
    conversation = read_conversation(row.get("messages") or pair, row.get("tools"))
    *earlier, last = conversation.messages
    thinking = bool(last.get("reasoning") or last.get("reasoning_content"))
    prompt = template.render_verbatim(Conversation(earlier, conversation.tools, []), thinking, True)
    whole = template.render_verbatim(conversation, thinking, False)
    shared = prompt if whole.startswith(prompt) else prompt.removesuffix(EMPTY_THOUGHT)
    return prompt, whole.removeprefix(shared).removeprefix(MODEL_TURN)
