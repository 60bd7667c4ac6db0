"""Easy questions with checkable answers, drawn from a seed. Each kind uses another part of the engine."""

import base64
import io
import json
import random
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from ...text.questions import read_questions
from .cases import Case, CaseSet, make_case, make_decision

MAX_BUILT_IN_ROWS = 10_000
_ROWS_OF_A_KIND = 6
_NAMES = ("Amara", "Bruno", "Chiara", "Dmitri", "Elif", "Farid", "Greta", "Hana", "Imran", "Jonas", "Keiko", "Lucia")
_CITIES = ("Lisbon", "Oslo", "Nairobi", "Lima", "Hanoi", "Dublin", "Quito", "Tunis", "Riga", "Perth", "Osaka", "Porto")
_GOODS = ("lamps", "chairs", "kettles", "ladders", "blankets", "mirrors", "baskets", "clocks", "helmets", "drums")
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday")
_COLOURS = {"red": "#d62020", "blue": "#1f4fd6", "green": "#17963c"}
_END_WITH_NUMBER = "Be brief, and end your reply with the number."
# About 15 tokens each: a copy fills more than one canvas, and a log is longer than the sliding window.
_COPIED_LINES, _LOG_LINES = 22, 100
_TEAMS = {
    "billing": ("Payments, invoices and refunds", "I was charged twice for the {goods}. Please refund one payment."),
    "shipping": ("Parcels that are late or lost", "My parcel of {goods} has not reached {city}. Where is it now?"),
    "account": ("Passwords and signing in", "I forgot my password and cannot sign in to look at the {goods}."),
}


def draw_cases(count: int | None, seed: int) -> CaseSet:
    """The kinds take turns, so a larger set begins with the smaller one."""
    kinds = list(_KINDS)
    count = count or _ROWS_OF_A_KIND * len(kinds)
    if count > MAX_BUILT_IN_ROWS:
        raise ValueError(f"--rows is {count:,}, and at most {MAX_BUILT_IN_ROWS:,} built-in rows are drawn. Lower it.")
    cases = []
    for index in range(count):
        kind, number = kinds[index % len(kinds)], index // len(kinds) + 1
        case = _KINDS[kind](random.Random(f"{seed} {kind} {number}"))
        cases.append(replace(case, kind=kind, place=f"{kind} {number}"))
    return CaseSet(cases, None, count)


def _asking(prompt: str, answer: object, **more: Any) -> Case:
    return make_case({"prompt": prompt, "completion": str(answer), **more}, Path(), "")


def _arithmetic(rng: random.Random) -> Case:
    boxes, each, sold, goods = rng.randint(12, 49), rng.randint(6, 24), rng.randint(11, 69), rng.choice(_GOODS)
    story = f"A shop has {boxes} boxes with {each} {goods} in each, and sells {sold} of the {goods}."
    return _asking(f"{story} How many are left? Show your work. {_END_WITH_NUMBER}", boxes * each - sold)


def _delivery(rng: random.Random) -> str:
    name, goods, city, day = map(rng.choice, (_NAMES, _GOODS, _CITIES, _DAYS))
    return f"On {day}, {name} sent {rng.randint(100, 999)} {goods} to {city}."


def _copying(rng: random.Random) -> Case:
    text = "\n".join(_delivery(rng) for _ in range(_COPIED_LINES))
    return _asking(f"Copy these lines exactly, and write nothing else.\n\n{text}", text)


def _editing(rng: random.Random) -> Case:
    goods, least, discount = rng.choice(_GOODS), rng.randint(3, 20), rng.randint(70, 95)
    old, new = rng.choice(("acc", "tmp", "res")), rng.choice(("total", "amount", "subtotal"))

    def code(name: str) -> str:
        return (
            f"def cost_of_{goods}(orders):\n    {name} = 0\n    for count, price in orders:\n"
            f"        if count >= {least}:\n            price *= 0.{discount}\n        {name} += count * price\n"
            f"    return round({name}, 2)"
        )

    request = f"Rename the variable {old} to {new}. Change nothing else, and reply with only the code."
    return _asking(f"{request}\n\n{code(old)}", code(new))


def _extraction(rng: random.Random) -> Case:
    name, city, count, paid = rng.choice(_NAMES), rng.choice(_CITIES), rng.randint(2, 99), rng.random() < 0.5
    note = f"{name} from {city} ordered {count} {rng.choice(_GOODS)}, and has {'already' if paid else 'not yet'} paid."
    keys = '"name" (a string), "city" (a string), "count" (an integer) and "paid" (a boolean)'
    answer = json.dumps({"name": name, "city": city, "count": count, "paid": paid})
    return _asking(f"{note}\n\nReply with only a JSON object with the keys {keys}.", answer)


def _tool(name: str, description: str, number: str) -> dict[str, Any]:
    properties = {
        "city": {"type": "string", "description": "The city's name, without its country."},
        number: {"type": "integer", "description": f"How many {number}."},
    }
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def _tool_call(rng: random.Random) -> Case:
    tools = [_tool("get_forecast", "Get a weather forecast.", "days"), _tool("book_hotel", "Book a room.", "nights")]
    city, count = rng.choice(_CITIES), rng.randint(2, 9)
    if rng.random() < 0.5:
        prompt = f"Get me the weather forecast for {city} for {count} days."
        call = {"name": "get_forecast", "arguments": {"city": city, "days": count}}
    else:
        prompt = f"Book me a hotel room in {city} for {count} nights. Do it now, and ask nothing."
        call = {"name": "book_hotel", "arguments": {"city": city, "nights": count}}
    messages = [{"role": "user", "content": prompt}, {"role": "assistant", "tool_calls": [{"function": call}]}]
    return make_case({"messages": messages, "tools": tools}, Path(), "")


def _recall(rng: random.Random) -> Case:
    """Only the global layers can see the fact."""
    lines = [_delivery(rng) for _ in range(_LOG_LINES)]
    city, code = rng.choice(_CITIES), rng.randint(10_000, 99_999)
    lines.insert(rng.randrange(_LOG_LINES // 10), f"The door code of the depot in {city} is {code}.")
    return _asking("\n".join([*lines, "", f"What is the door code of the depot in {city}? {_END_WITH_NUMBER}"]), code)


def _image(rng: random.Random) -> Case:
    asked, other = rng.sample(list(_COLOURS), 2)
    count, cell, margin = rng.randint(1, 4), 160, 28
    picture = Image.new("RGB", (3 * cell, 3 * cell), "white")
    pen = ImageDraw.Draw(picture)
    for index, place in enumerate(rng.sample(range(9), count + rng.randint(1, 2))):
        left, top = place % 3 * cell, place // 3 * cell
        box = (left + margin, top + margin, left + cell - margin, top + cell - margin)
        if index < count:
            pen.ellipse(box, _COLOURS[asked])
        else:
            pen.rectangle(box, _COLOURS[other])
    picture.save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return _asking(f"How many {asked} circles are in the picture? Reply with only the digit.", count, image=url)


def _decision(rng: random.Random) -> Case:
    team = rng.choice(list(_TEAMS))
    message = _TEAMS[team][1].format(goods=rng.choice(_GOODS), city=rng.choice(_CITIES))
    criteria = {name: description for name, (description, _) in _TEAMS.items()}
    question = {"type": "choice", "instructions": "Which team should answer this message?", "criteria": criteria}
    state = f"Hello, this is {rng.choice(_NAMES)}. {message}"
    return make_decision(state, read_questions({"team": question}), {"team": list(_TEAMS).index(team)}, "")


_KINDS: dict[str, Callable[[random.Random], Case]] = {
    "arithmetic": _arithmetic,
    "copying": _copying,
    "editing": _editing,
    "extraction": _extraction,
    "tool call": _tool_call,
    "recall": _recall,
    "image": _image,
    "decision": _decision,
}
