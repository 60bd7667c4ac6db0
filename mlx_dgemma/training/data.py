"""Rows of training data, as the tokens that the model is to read and write."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from ..config.model import ModelConfig
from ..text import markers
from ..text.history import normalize
from ..text.messages import Conversation, read_conversation, require_text
from ..text.prompt import MAX_CHARACTERS_PER_TOKEN
from ..text.template import Template
from ..text.tokenizer import Tokenizer
from ..text.turns import MODEL_TURN
from .rows import Row

# Keys that would belong in the prompt. Any other key is taken for a label of the row, such as its id.
_UNSUPPORTED_KEYS = ("system", "input", "context", "image", "images")
_OPEN_THOUGHT = f"{markers.THOUGHT}thought\n"
_EMPTY_THOUGHT = _OPEN_THOUGHT + markers.THOUGHT_END
_MAX_PROBLEMS = 10


class Example(NamedTuple):
    tokens: np.ndarray  # the prompt, the reply with its end token, and end-of-text tokens up to a whole canvas
    prompt_length: int


def encode_rows(
    rows: Sequence[Row], config: ModelConfig, tokenizer: Tokenizer, max_length: int, verbatim: bool = False
) -> list[Example]:
    """All of them, or an error that names the bad ones.

    With `verbatim` the template's output is not mended, for a run that began on such examples.
    """
    examples, problems = [], []
    for row in tqdm(rows, desc="Checking rows", unit="row", delay=2, leave=False):
        try:
            examples.append(_encode(row.read(), config, tokenizer, max_length, verbatim))
        except (ValueError, TypeError) as error:
            problems.append(f"{row.place}: {error}")
        if len(problems) == _MAX_PROBLEMS:
            problems.append("Later rows were not checked.")
            break
    if problems:
        raise ValueError("\n".join(["Nothing was trained. Repair or remove these rows:", *problems]))
    return examples


def fingerprint(examples: Sequence[Example]) -> str:
    """Of the tokens, so that a file saved with other line endings is still the same data."""
    digest = hashlib.sha256()
    for tokens, prompt_length in examples:
        digest.update(np.array([len(tokens), prompt_length, *tokens.tolist()], "<i4").tobytes())
    return digest.hexdigest()


def _encode(row: object, config: ModelConfig, tokenizer: Tokenizer, max_length: int, verbatim: bool) -> Example:
    prompt_text, reply_text = _render(_read_conversation(row), tokenizer.template, verbatim)
    if (size := len(prompt_text) + len(reply_text)) > config.text.max_position_embeddings * MAX_CHARACTERS_PER_TOKEN:
        raise ValueError(f"it has {size:,} characters, far more than the model's context holds.")
    prompt, reply = tokenizer.encode_rendered(prompt_text), tokenizer.encode_rendered(reply_text)
    known = tokenizer.vocabulary.markers
    if known.get("<unk>") in prompt + reply:
        raise ValueError("it has text for which this model's tokenizer has no token.")
    ends = tokenizer.end_tokens(config)
    end = next((index for index, token in enumerate(reply) if token in ends), None)
    if end is None or not prompt:
        raise ValueError("the chat template must write a prompt, and close the reply with an end token.")
    if rest := tokenizer.decode(reply[end + 1 :], skip_special_tokens=True).strip():
        raise ValueError(f"the reply goes on after its end token, with {rest[:40]!r}. Move that to another message.")
    fill = [known.get(markers.EOS, reply[end])] * (-(end + 1) % config.sampler.canvas_length)
    tokens = prompt + reply[: end + 1] + fill
    if len(tokens) > (limit := min(max_length, config.text.max_position_embeddings)):
        remedy = "raise --max-seq-length" if len(tokens) <= config.text.max_position_embeddings else "split it"
        raise ValueError(
            f"it takes {len(tokens):,} tokens, its last canvas counted whole, and the limit is {limit:,}. "
            f"Shorten it, or {remedy}."
        )
    return Example(np.array(tokens, np.int32), len(prompt))


def _read_conversation(row: object) -> Conversation:
    if not isinstance(row, Mapping):
        raise ValueError(f"a row must be a JSON object, not {type(row).__name__}.")
    for key in _UNSUPPORTED_KEYS:
        if row.get(key):
            raise ValueError(f"{key!r} would be left out. Put text in 'messages'; images cannot be trained on.")
    conversation = read_conversation(_read_messages(row), row.get("tools"))
    *earlier, last = conversation.messages
    if conversation.images:
        raise ValueError("it has an image, and only text can be trained on.")
    if last["role"] != "assistant" or not earlier:
        raise ValueError("the last message must be the assistant's reply to an earlier one.")
    if not (last["content"].strip() or last.get("tool_calls")):
        raise ValueError("the reply is empty.")
    return conversation


def _read_messages(row: Mapping[str, Any]) -> object:
    messages, prompt, completion = (row.get(key) for key in ("messages", "prompt", "completion"))
    if messages is not None and completion is not None:
        raise ValueError("it has both 'messages' and 'completion'. Keep one of them.")
    if messages is not None:
        return messages
    if prompt is None or completion is None:
        found = ", ".join(repr(key[:40]) for key, value in list(row.items())[:10] if value is not None) or "nothing"
        raise ValueError(f"a row needs 'messages', or 'prompt' and 'completion'. This one has {found}.")
    if not require_text("'prompt'", prompt).strip():
        raise ValueError("the prompt is empty.")
    if prompt.startswith(markers.BOS):
        raise ValueError(f"the prompt starts with {markers.BOS}, so it seems to be templated. Give the text alone.")
    reply = require_text("'completion'", completion)
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]


def _render(conversation: Conversation, template: Template, verbatim: bool) -> tuple[str, str]:
    """The prompt just as generation builds it, and what the template adds to it for the reply."""
    *earlier, last = conversation.messages
    thought = last.get("reasoning") or last.get("reasoning_content")

    def render(messages: list[dict[str, Any]], add_generation_prompt: bool) -> str:
        part = Conversation(messages, conversation.tools, [])
        if verbatim:
            return template.render_verbatim(part, bool(thought), add_generation_prompt)
        return template.render(normalize(part), bool(thought), add_generation_prompt)

    prompt, whole = render(earlier, True), render(conversation.messages, False)
    # A template may end the prompt with a thought, empty or open, that it does not write for a finished reply.
    shared = prompt if whole.startswith(prompt) else prompt.removesuffix(_EMPTY_THOUGHT).removesuffix(_OPEN_THOUGHT)
    if not whole.startswith(shared):
        raise ValueError("the chat template does not write the reply as a continuation of the prompt.")
    # After a tool's result Google's template opens the turn again, which the model must not learn to do.
    reply = whole.removeprefix(shared).removeprefix(MODEL_TURN)
    if thought and markers.THOUGHT_END not in reply and not verbatim:
        # The older template writes a thought only before a call.
        opening = "" if prompt.endswith(_OPEN_THOUGHT) else _OPEN_THOUGHT
        reply = f"{opening}{thought}\n{markers.THOUGHT_END}{reply}"
    return prompt, reply
