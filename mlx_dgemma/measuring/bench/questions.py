"""Prompts whose answers a program can check: enough to catch a broken decoding mode, too few to rank quality."""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ..shared import scoring
from ..shared.prompts import PromptTask

Check = Callable[[str], bool]


class Question(NamedTuple):
    kind: str
    text: str
    is_right: Check

    @property
    def task(self) -> PromptTask:
        return PromptTask.asking(self.kind, self.text)


def says(word: str) -> Check:
    return lambda reply: word in re.findall(r"\w+", reply.lower()) and len(reply.split()) <= 20


def ends_with(answer: int) -> Check:
    return partial(scoring.same_number, answer=str(answer))


def is_json(expected: object) -> Check:
    return partial(scoring.same_json, answer=json.dumps(expected))


def is_text(expected: str) -> Check:
    return partial(scoring.same_text, answer=expected)


def is_prose_on(*topics: str) -> Check:
    """Long enough, on the subject, ended, and not in a loop. Whether it is true or well written is not judged."""

    def check(reply: str) -> bool:
        words = re.findall(r"\w+", reply.lower())
        phrases = list(zip(words, words[1:], words[2:], words[3:], strict=False))
        ended = reply.rstrip(" \n*_\"')").endswith((".", "!", "?"))
        on_topic = all(topic in reply.lower() for topic in topics)
        return len(words) >= 150 and len(set(phrases)) > 0.9 * len(phrases) and on_topic and ended

    return check


_CODE = """\
def summarize(orders):
    acc = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        customer = order["customer"].strip().lower()
        price = order["quantity"] * order["unit_price"]
        if order["quantity"] >= 10:
            price *= 0.9
        acc[customer] = acc.get(customer, 0) + price
    ranked = sorted(acc.items(), key=lambda pair: -pair[1])
    return [(customer, round(total, 2)) for customer, total in ranked]"""
_NOTICE = """\
The library will close at noon on Tuesday while the heating is repaired.
Books that are due on Tuesday may be returned a day later without a fine.
The reading room on the second floor stays open, but its printers will be off.
The evening talk on local history moves to the town hall, at the usual time.
Reserved books can be collected from the side entrance until five o'clock.
We expect to open as usual on the morning after Tuesday."""

# Results can be compared only on the same questions, so these never change.
QUESTIONS = (
    Question("short", "What is the capital of Canada? Answer in one word.", says("ottawa")),
    Question("short", "Which planet is closest to the Sun? Answer in one word.", says("mercury")),
    Question("arithmetic", "What is 47 times 83? End your reply with the number.", ends_with(3901)),
    Question("arithmetic", "A train has 9 cars of 56 seats, and 137 seats are empty. How many are taken? End your "
             "reply with the number.", ends_with(367)),
    Question("JSON", 'A lamp costs 34 euros and is in stock. Reply with only a JSON object with the keys "item" (one '
             'lower-case word), "euros" (an integer) and "in_stock" (a boolean).',
             is_json({"item": "lamp", "euros": 34, "in_stock": True})),
    Question("JSON", 'Reply with only a JSON array that has an object for each number from 1 to 6, with the keys "n" '
             'and "square".', is_json([{"n": n, "square": n * n} for n in range(1, 7)])),
    Question("edit", f"Rename acc to totals. Change nothing else, and reply with only the code.\n\n{_CODE}",
             is_text(_CODE.replace("acc", "totals"))),
    Question("edit", f"Replace Tuesday with Friday. Change nothing else, and reply with only the text.\n\n{_NOTICE}",
             is_text(_NOTICE.replace("Tuesday", "Friday"))),
    Question("long prose", "In about 250 words of prose, explain how bees make honey.", is_prose_on("nectar", "comb")),
    Question("long prose", "In about 250 words of prose, explain why the Earth has seasons.",
             is_prose_on("tilt", "hemisphere")),
)  # fmt: skip
