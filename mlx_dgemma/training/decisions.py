"""Rows of a labelled table, in the very prompt and canvases that `decide` reads."""

from collections.abc import Mapping, Sequence

import numpy as np

from ..config.model import ModelConfig
from ..text.forms import Form
from ..text.labelled import LabelledRow
from ..text.prompt import build_prompt
from ..text.questions import TypedQuestion, read_state
from ..text.tokenizer import Tokenizer
from .data import Dataset, Example, encode_each


def encode_decisions(
    rows: Sequence[LabelledRow],
    questions: Mapping[str, TypedQuestion],
    config: ModelConfig,
    tokenizer: Tokenizer,
    max_length: int,
) -> Dataset:
    """An example for each canvas that has a labelled question."""
    form, limit = Form(tokenizer, questions.values()), min(max_length, config.text.max_position_embeddings)

    def encode(row: LabelledRow, notes: list[str]) -> list[Example]:
        prompt = build_prompt(config, tokenizer, form.messages(read_state(row.state))).tokens
        labels = {questions[name]: number for name, number in row.labels.items()}
        notes += [f"{name[:40]!r} has no label, and is not trained." for name in questions if name not in row.labels]
        examples = []
        for tokens, blanks in form.canvases(int(prompt[-1]), config.pad_token or 0):
            if (length := len(prompt) + len(tokens)) > limit:
                raise ValueError(
                    f"it takes {length:,} tokens with the questions and the answers, and the limit is {limit:,}. "
                    "Shorten it, or raise --max-seq-length."
                )
            for question in blanks.keys() & labels:
                blank = blanks[question]
                tokens[blank.start : blank.rows.stop] = blank.options[labels[question]]
            is_labelled = {at: question in labels for question, blank in blanks.items() for at in blank.rows}
            if any(is_labelled.values()):
                whole = np.concatenate([prompt, tokens], dtype=np.int32)
                examples.append(Example(whole, len(prompt), blanks=is_labelled))
        return examples

    return encode_each(rows, encode)
