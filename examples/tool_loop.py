"""A whole tool loop: the model calls functions until it can answer.

python examples/tool_loop.py [MODEL]
"""

import sys
from datetime import date

import mlx_dgemma

MODEL = "mlx-community/diffusiongemma-26B-A4B-it-4bit"
MAX_ROUNDS = 8


def today() -> str:
    return date.today().isoformat()


def days_between(start: str, end: str) -> int:
    return (date.fromisoformat(end) - date.fromisoformat(start)).days


FUNCTIONS = {"today": today, "days_between": days_between}
DAY = {"type": "string", "description": "A date as YYYY-MM-DD."}
TOOLS = [
    {"type": "function", "function": {"name": "today", "description": "Today's date."}},
    {
        "type": "function",
        "function": {
            "name": "days_between",
            "description": "The number of days from one date to another.",
            "parameters": {"type": "object", "properties": {"start": DAY, "end": DAY}, "required": ["start", "end"]},
        },
    },
]


def run(call: mlx_dgemma.ToolCall) -> str:
    try:
        return str(FUNCTIONS[call.name](**call.arguments))
    except (KeyError, TypeError, ValueError) as error:  # the model reads this, and can try again
        return f"error: {error!r}"


def main(path: str = MODEL) -> None:
    model, tokenizer = mlx_dgemma.load(path)
    cache = mlx_dgemma.PromptCache()  # each round then prefills only what is new
    messages = [{"role": "user", "content": "How many days ago did Apollo 11 land, on 20 July 1969?"}]
    for _ in range(MAX_ROUNDS):
        reply = mlx_dgemma.complete(model, tokenizer, messages, tools=TOOLS, enable_thinking=True, prompt_cache=cache)
        if not reply.tool_calls:
            print(reply.text)
            return
        messages.append(
            {"role": "assistant", "content": reply.text, "reasoning": reply.reasoning, "tool_calls": reply.tool_calls}
        )
        for call in reply.tool_calls:
            result = run(call)
            print(f"{call.name!r} with {call.arguments!r} gave {result!r}", file=sys.stderr)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    sys.exit(f"No answer after {MAX_ROUNDS} rounds.")


if __name__ == "__main__":
    main(*sys.argv[1:])
