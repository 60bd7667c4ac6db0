"""The grammar of a whole reply: its thought, its answer or its calls, and its end."""

from collections.abc import Sequence

from ..text import markers
from ..text.tokenizer import Tokenizer
from .constraint import Constraint
from .matchers import end_symbol, literal
from .values import WHITESPACE, value_rule


def reply_grammar(
    constraint: Constraint, tokenizer: Tokenizer, ends: Sequence[int], thinking: bool, in_thought: bool
) -> str:
    """Free text and the inside of a free thought are left out: `Guide` never feeds them to the matcher."""
    if not ends:
        raise ValueError("This checkpoint names no end token, so no reply could finish. Set its eos_token_id.")
    known = tokenizer.vocabulary.markers.keys()
    if constraint.tools and not known >= {markers.CALL, markers.CALL_END, markers.QUOTE}:
        raise ValueError("tools cannot be called: this tokenizer has no markers for calls. Leave them out.")
    rules = {"end": " | ".join(map(end_symbol, ends))}
    calls = [_calls(constraint, rules)] if constraint.tools else []
    if constraint.text_is_free:
        replies = ['""', *calls]
    else:
        replies = calls if constraint.must_call else [_text(constraint, tokenizer, rules), *calls]
        # A call may follow a thought that was not closed.
        after_thought = " | ".join([f"<thought_end> ({' | '.join(replies)})", *calls])
        if in_thought:
            replies = [after_thought]
        elif known >= {markers.THOUGHT, markers.THOUGHT_END}:
            # With thinking off the model still writes an empty thought. A mask must not push it into a long one.
            header = "" if thinking else literal("thought\n") + "?"
            replies = [*replies, f"<thought> {header} ({after_thought})"]
    rules["start"] = f"({' | '.join(replies)}) end"
    return "\n".join(f"{name}: {body}" for name, body in rules.items())


def _calls(constraint: Constraint, rules: dict[str, str]) -> str:
    calls = []
    for index, (name, schema) in enumerate(constraint.tools.items()):
        rules[f"arguments{index}"] = value_rule(schema, in_call=True)
        calls.append(f"{literal(f'call:{name}')} arguments{index}")
    rules["call"] = f"<call> ({' | '.join(calls)}) <call_end>"
    return "call+" if constraint.parallel_calls else "call"


def _text(constraint: Constraint, tokenizer: Tokenizer, rules: dict[str, str]) -> str:
    if constraint.schema is not None:
        rules["value"] = value_rule(constraint.schema, in_call=False)
        return f"/{WHITESPACE}/? value /{WHITESPACE}/?"
    rules["MATCH"] = str(constraint.regex)
    vocabulary = tokenizer.vocabulary
    if any(vocabulary.piece(token).startswith("▁") for token in vocabulary.encode("1")):
        rules["SPACED"] = '" " MATCH | MATCH & ~/ (?s:.*)/'  # this tokenizer adds and drops a leading space
        return "SPACED"
    return "MATCH"
