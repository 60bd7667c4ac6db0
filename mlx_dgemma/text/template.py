"""The checkpoint's chat template, rendered in Jinja's sandbox."""

from pathlib import Path

from ..config.checks import read_json_object, require_bool
from . import markers
from .messages import OPEN_END, Conversation


def read_template(folder: Path) -> str:
    if (folder / "chat_template.jinja").is_file():
        return (folder / "chat_template.jinja").read_text(encoding="utf-8-sig")
    for path in (folder / "chat_template.json", folder / "tokenizer_config.json"):
        if path.is_file() and isinstance(template := read_json_object(path).get("chat_template"), str):
            return template
    raise ValueError(
        f"{folder} has no chat template. Add the model's chat_template.jinja, or pass the whole prompt with raw=True "
        "(--raw)."
    )


def render(template: str, conversation: Conversation, enable_thinking: bool, add_generation_prompt: bool) -> str:
    from transformers.utils.chat_template_utils import render_jinja_template  # takes a second or two

    require_bool("enable_thinking", enable_thinking)
    try:
        (rendered,), _ = render_jinja_template(
            [conversation.messages],
            tools=conversation.tools or None,
            chat_template=template,
            add_generation_prompt=add_generation_prompt and not conversation.continued,
            enable_thinking=enable_thinking,
            bos_token=markers.BOS,
            eos_token=markers.EOS,
        )
    except Exception as error:  # a template can raise anything
        raise ValueError(f"The chat template refused these messages or tools: {error}") from None
    for option, given, marker in (
        ("tools", conversation.tools, markers.TOOL),
        ("enable_thinking", enable_thinking, markers.THINK),
    ):
        if given and marker not in rendered:
            raise ValueError(f"This model's chat template does not support {option}. Leave that option out.")
    if conversation.continued and OPEN_END not in rendered:
        raise ValueError("This model's chat template leaves out the last message, so it cannot be continued.")
    return rendered.partition(OPEN_END)[0]
