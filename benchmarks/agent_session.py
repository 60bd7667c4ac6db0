"""A long session of an agent on Anthropic's Messages API. Is every turn answered, and how much is prefilled again?

The agent takes a screenshot in every second turn, and compacts its history when the context is nearly full. Now and
then it reads a PDF, or is interrupted. The model is a small random one, so the agent's turns are scripted.
"""

import base64
import io
import json
import statistics
import sys
import tempfile
from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import click
from PIL import Image

from tests.checkpoints import build_checkpoint, edit_json
from tests.pdfs import pdf_of
from tests.templates import source_of

from .servers import Server, response_of, running
from .shapes import REAL_TEXT

Json = dict[str, Any]

CONTEXT = 24_000
TOOLS = [{"name": "act", "description": "Acts on the screen.", "input_schema": {"type": "object"}}]
# A prompt's last few tokens open the model's turn, and the next prompt may differ there.
SLACK = 16


class Answered(NamedTuple):
    prompt_tokens: int
    prefilled: int
    ignored: list[str]


def encoded(kind: str, content: bytes) -> Json:
    return {"type": kind, "source": {"type": "base64", "data": base64.b64encode(content).decode()}}


def screenshot(turn: int) -> Json:
    Image.new("RGB", (320, 200), (turn % 256, turn // 256, 0)).save(file := io.BytesIO(), "PNG")
    return encoded("image", file.getvalue())


def one_round(turn: int) -> list[Json]:
    call = {"type": "tool_use", "id": str(turn), "name": "act", "input": {"step": turn}}
    content = [{"type": "text", "text": f"Step {turn} is done, and its window is open."}]
    if turn % 2 == 0:
        content.append(screenshot(turn))
    if turn % 45 == 0:
        content.append(encoded("document", pdf_of(f"The report of step {turn}.")))
    answer = {"type": "tool_result", "tool_use_id": str(turn), "content": content}
    if turn % 35 == 0:
        answer = {"type": "text", "text": "Stop that, and try another way."}
    return [{"role": "assistant", "content": [call]}, {"role": "user", "content": [answer]}]


def ask(server: Server, messages: list[Json]) -> Answered:
    body = {"system": "You operate a computer. " * 40, "tools": TOOLS, "messages": messages, "max_tokens": 1, "seed": 0}
    with server.post("/v1/messages", body) as connection:
        response = response_of(connection)
        usage, ignored = json.load(response)["usage"], response.getheader("X-Ignored-Parameters", "")
    prefilled = usage["input_tokens"]
    return Answered(prefilled + usage["cache_read_input_tokens"], prefilled, ignored.split(", ") if ignored else [])


@click.command(help=__doc__)
@click.option("--turns", default=200, show_default=True)
@click.option("--template", type=click.Path(exists=True, path_type=Path), help="[default: one like Google's]")
def main(turns: int, template: Path | None) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        build_checkpoint(folder := Path(scratch), "plain")
        sizes = {"sliding_window": REAL_TEXT["sliding_window"], "max_position_embeddings": CONTEXT}
        edit_json(folder / "config.json", lambda config: config["text_config"].update(sizes))
        (folder / "chat_template.jinja").write_text(template.read_text() if template else source_of("newer"))
        with running([sys.executable, "-m", "mlx_dgemma", "serve", "--model", scratch]) as server:
            messages: list[Json] = [{"role": "user", "content": "Tidy up the desktop."}]
            answers, compactions = [ask(server, messages)], []
            for turn in range(1, turns):
                if answers[-1].prompt_tokens > 0.8 * CONTEXT:
                    answers.append(ask(server, [*messages, {"role": "user", "content": "Summarize the above."}]))
                    messages = [{"role": "user", "content": f"So far: steps 1 to {turn - 1}. Go on."}, *messages[-3:]]
                    compactions.append(turn)
                messages += one_round(turn)
                answers.append(ask(server, messages))
    pairs = list(pairwise(answers))
    more = [now.prefilled for before, now in pairs if now.prefilled > now.prompt_tokens - before.prompt_tokens + SLACK]
    print(f"{len(answers)} requests were answered, with a compaction at the turns {compactions}.")
    print(f"The longest prompt had {max(each.prompt_tokens for each in answers):,} tokens.")
    print(f"{len(pairs) - len(more)} of {len(pairs)} prefilled what was new, or up to {SLACK} tokens more.")
    print(f"The median was {statistics.median(each.prefilled for each in answers):g} tokens. The others took {more}.")
    total, prefilled = (sum(getattr(each, name) for each in answers) for name in ("prompt_tokens", "prefilled"))
    print(f"{prefilled:,} of {total:,} prompt tokens were prefilled.")
    print(f"Reported: {dict(Counter(name for each in answers for name in each.ignored))}")
    if len(more) > len(pairs) // 10:
        sys.exit("Over a tenth of the turns prefilled more than what was new.")


if __name__ == "__main__":
    main()
