"""Random values of the SDKs' request types, in which every free string is a word of its own."""

import base64
import collections.abc
import types
import typing
from functools import cache
from random import Random
from typing import get_args, get_origin

from typing_extensions import get_type_hints, is_typeddict

from .pdfs import pdf_of
from .test_server import data_url


@cache
def fields_of(kind):
    """Each field's type, and whether it is required."""
    hints = get_type_hints(kind, include_extras=True)
    return {name: (bare(hint), "Required[" in str(hint)[:60]) for name, hint in hints.items()}


def bare(hint):
    while get_origin(hint) in (typing.Annotated, typing.Required, typing.NotRequired):
        hint = get_args(hint)[0]
    return hint


def members_of(hint):
    """Of a union, those that JSON can hold. The SDKs' own reply objects are sent as their dicts are."""
    hint = bare(hint)
    if get_origin(hint) in (typing.Union, types.UnionType):
        return [member for each in get_args(hint) for member in members_of(each)]
    is_container = get_origin(hint) is not None and get_origin(hint) is not typing.IO
    return [hint] if is_container or is_typeddict(hint) or hint in (str, int, float, bool, object) else []


def items_of(hint):
    """The types in the list that `hint` allows."""
    return next(members_of(get_args(each)[0]) for each in members_of(hint) if each is not str)


class Values:
    def __init__(self, seed):
        self.random = Random(seed)
        self.words = {}  # each with the keys and types on the way to it

    def word(self, trail):
        self.words[word := f"w{len(self.words)}q"] = trail
        return word

    def of(self, hint, trail=()):
        random, hint = self.random, self.random.choice(members_of(hint) or [str])
        origin, arguments = get_origin(hint), get_args(hint)
        if is_typeddict(hint):
            fields = fields_of(hint)
            kind = {"type": self.of(fields["type"][0], (*trail, "type"))} if "type" in fields else {}
            chosen = [name for name, (_, required) in fields.items() if required or random.random() < 0.6]
            inner = (*trail, *kind.values())
            return kind | {name: self.of(fields[name][0], (*inner, name)) for name in chosen if name != "type"}
        if origin is typing.Literal:
            return random.choice(arguments)
        if origin in (dict, collections.abc.Mapping):
            return {"key": self.of(arguments[1], trail)}
        if origin is not None:
            return [self.of(arguments[0], trail) for _ in range(random.choice([0, 1, 1, 2]) if len(trail) < 9 else 0)]
        if hint in (int, float, bool):
            return hint(random.randint(0, 1))
        return self.string(trail) if hint is str else random.choice([lambda: {"key": self.word(trail)}, list, int])()

    def string(self, trail):
        name, random = trail[-1], self.random
        if name in ("id", "call_id", "tool_call_id", "tool_use_id"):
            return random.choice("abc")  # so that some pair up, and some do not
        if name == "arguments":
            return random.choice(['{"path": "%s"}', '{"path": "%s', '["%s"]', '{"a": "%s\\ud83d"}']) % self.word(trail)
        if "image" in str(trail[-3:]) and name in ("url", "image_url", "data") and random.random() < 0.5:
            return data_url().partition(",")[2] if name == "data" else data_url()
        if (name == "file_data" or trail[-4:] == ("document", "source", "base64", "data")) and random.random() < 0.7:
            return base64.b64encode(pdf_of(self.word(trail))).decode()
        return self.word(trail) + random.choice(["", "", "\n", "<turn|>", "\ud83d"])
