"""The data as it will be trained, for people."""

from collections.abc import Iterator, Sequence
from itertools import islice

from ..config.checks import format_count
from ..text.datasets.rows import Row
from ..text.labelled import LabelledRow
from ..text.terminal import printable
from ..text.tokenizer import Tokenizer
from .data import Dataset, Example

OPEN, CLOSE = "⟦", "⟧"
_ROWS, _REPLIES, _NOTES, _CHARACTERS = 3, 4, 10, 2000


def describe_counts(name: str, dataset: Dataset, canvas_length: int) -> list[str]:
    examples = dataset.examples
    prompts = sum(example.prompt_length for example in examples)
    filled = sum(len(example.tokens) for example in examples) - prompts
    replies = filled - sum(example.fill for example in examples)
    canvases = len(examples) if examples[0].blanks else filled // canvas_length
    images = len({image.digest for example in examples for image in example.images})
    counts = [
        format_count(len(dataset.replies), "row"),
        format_count(len(examples), "reply", "replies"),
        *([format_count(images, "image")] if images else []),
        format_count(prompts, "prompt token"),
        f"{format_count(replies, 'reply token')} in {format_count(canvases, 'canvas', 'canvases')}",
    ]
    longest = max(len(example.tokens) for example in examples)
    lines = [
        f"{name}: {', '.join(counts)}. The longest example has {longest:,} tokens.",
        *(printable(f"  {format_count(rows, 'row')}: {note}") for note, rows in dataset.notes.most_common(_NOTES)),
    ]
    if len(dataset.notes) > _NOTES:
        lines.append(f"  And {len(dataset.notes) - _NOTES:,} more such notes.")
    return lines


def describe_rows(
    rows: Sequence[Row | LabelledRow], dataset: Dataset, tokenizer: Tokenizer, mask_prompt: bool
) -> Iterator[str]:
    """The first few, decoded from the very tokens that train."""
    rest = "is only read" if mask_prompt else "counts in the next-token loss only"
    yield f"The canvas learns to write what is between {OPEN} and {CLOSE}. The rest {rest}."
    examples = iter(dataset.examples)
    for row, count in zip(rows[:_ROWS], dataset.replies, strict=False):
        for number, example in enumerate(list(islice(examples, count))[:_REPLIES], 1):
            text = f"\n--- {row.place}, reply {number} of {count}\n{_marked(example, tokenizer)}"
            yield "".join(printable(each) or ascii(each)[1:-1] for each in text)  # control characters train too


def _marked(example: Example, tokenizer: Tokenizer) -> str:
    tokens, prompt, start = example.tokens, "", 0
    for image in example.images:
        prompt += f"{tokenizer.decode(tokens[start : image.start])}[{image.stop - image.start} image tokens]"
        start = image.stop
    prompt += tokenizer.decode(tokens[start : example.prompt_length])
    if example.blanks:
        parts = [tokenizer.decode([token]) for token in tokens[example.prompt_length :]]
        for row, is_known in example.blanks.items():
            parts[row] = f"{OPEN}{parts[row]}{CLOSE}" if is_known else "[no label]"
        return _shortened(prompt) + "".join(parts)
    reply = tokenizer.decode(tokens[example.prompt_length : len(tokens) - example.fill])
    fill = f"[{example.fill} of {tokenizer.decode(tokens[-1:])}]" if example.fill else ""
    return f"{_shortened(prompt)}{OPEN}{_shortened(reply)}{fill}{CLOSE}"


def _shortened(text: str) -> str:
    hidden = len(text) - _CHARACTERS
    return text if hidden <= 0 else f"{text[: _CHARACTERS // 2]}[{hidden:,} characters]{text[-_CHARACTERS // 2 :]}"
