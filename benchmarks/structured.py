"""Time a schema's set-up, checks and masks at the real vocabulary's size, and how long they hold up other threads."""

import json
import random
import statistics
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import tokenizers

from mlx_dgemma.config.model import parse_config
from mlx_dgemma.structured.constraint import read_constraint
from mlx_dgemma.structured.guide import Guide
from mlx_dgemma.text import markers
from mlx_dgemma.text.reply import Part, ReplyParser
from mlx_dgemma.text.tables import layout
from mlx_dgemma.text.tokenizer import Tokenizer

from .shapes import REAL_TEXT
from .synthetic import VOCAB, WIDTH

CHECK, TARGET_MS = "Check a canvas", 2.0
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 80},
        "age": {"type": "integer", "minimum": 0, "maximum": 150},
        "role": {"enum": ["owner", "member", "guest"]},
        "notes": {"type": "array", "items": {"type": "string"}},
    },
    "required": ["name", "age", "role", "notes"],
    "additionalProperties": False,
}
PEOPLE = {"type": "array", "items": PERSON}


def write_tokenizer(folder: Path, rng: random.Random) -> list[str]:
    """Random words in several scripts, with the punctuation that real tokens join. Returns the words."""
    scripts = ["etaoinshrdlucmfwypvbgk"] * 6 + ["абвгдеиклмнопрст", "的一是不了人我在有他这中大来上国"]
    pieces = dict.fromkeys([*markers.KNOWN, "<unk>", *(f"<0x{byte:02X}>" for byte in range(256))])
    pieces |= dict.fromkeys([*map(chr, range(33, 127)), *("▁" * size for size in range(1, 32)), "\n"])
    pieces |= dict.fromkeys(['":', '",', '▁"', '{"', '"}', '"]', "▁[", "},", "],"])
    words = []
    while len(pieces) < VOCAB:
        words.append("".join(rng.choices(rng.choice(scripts), k=rng.randint(2, 9))))
        pieces["▁" * rng.randint(0, 1) + words[-1]] = None
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.Unigram([(piece, -1.0) for piece in pieces], len(markers.KNOWN), True)
    )
    tokenizer.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    decoders = tokenizers.decoders
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.save(str(folder / "tokenizer.json"))
    return words


def timed(work: Callable[[], object]) -> float:
    """CPU milliseconds."""
    began = time.thread_time()
    work()
    return 1e3 * (time.thread_time() - began)


def timed_in_thread(work: Callable[[], object]) -> tuple[float, float]:
    """Its CPU milliseconds, and the longest stretch of them in which it held the GIL."""
    spent: list[float] = []
    worker = threading.Thread(target=lambda: spent.append(timed(work)))
    turns = [time.process_time()]  # before the start, which the worker can already hold up
    worker.start()
    while worker.is_alive():
        turns.append(time.process_time())
        time.sleep(0.001)
    return spent[0], 1e3 * np.diff([*turns, time.process_time()]).max()


def main() -> None:
    rng, config = random.Random(0), parse_config({"model_type": "diffusion_gemma", "text_config": REAL_TEXT})
    with tempfile.TemporaryDirectory() as folder:
        words = write_tokenizer(Path(folder), rng)
        tokenizer = Tokenizer(Path(folder), VOCAB)
        end = tokenizer.end_tokens(config)[:1]

    def guide_for(schema: object, parser: ReplyParser | None = None) -> Guide:
        parser = parser or ReplyParser(tokenizer, np.empty(0))
        return Guide(read_constraint(json_schema=schema), config, tokenizer, parser, thinking=False)

    def people(tokens: int) -> list[int]:
        """The longest reply of at most so many tokens."""
        listed: list[object] = []
        reply: list[int] = []
        while len(longer := tokenizer.encode(json.dumps(listed, indent=2, ensure_ascii=False)) + end) <= tokens:
            name, *notes = (" ".join(rng.choices(words, k=size)) for size in (2, 6, 6))
            reply, listed = longer, [*listed, {"age": rng.randrange(99), "name": name, "role": "guest", "notes": notes}]
        return reply

    large = {
        "properties": {
            f"group{index}": PERSON | {"required": [f"id{index}"], "additionalProperties": True} for index in range(200)
        }
    }
    rows = [["", "CPU ms", "Longest hold of the GIL"]]
    for name, schema in [("Set up, once", {}), ("Compile 7 subschemas", PEOPLE), ("Compile 1,201 subschemas", large)]:
        rows.append([name, *(f"{each:.1f}" for each in timed_in_thread(partial(guide_for, schema)))])

    def check(guide: Guide, canvas: list[int], parts: list[Part]) -> None:
        assert guide.valid_prefix(canvas) == len(canvas), "a valid canvas was refused"
        guide.consume(canvas, parts)

    times: dict[str, list[float]] = defaultdict(list)
    for size in [WIDTH, 4 * WIDTH] * 20:
        parser, reply = ReplyParser(tokenizer, np.empty(0)), people(size)
        guide = guide_for(PEOPLE, parser)
        for canvas in (reply[start : start + WIDTH] for start in range(0, len(reply), WIDTH)):
            parts = parser.feed(canvas, last=(last := canvas[-1:] == end)).ordered  # every reply pays for this
            name = f"Check the last canvas, and validate a reply of up to {size:,} tokens" if last else CHECK
            times[name].append(timed(partial(check, guide, canvas, parts)))
        guess = reply[: WIDTH // 2]
        times["A mask, when repairing"].append(timed(partial(guide_for(PEOPLE).masks, guess)) / (len(guess) + 1))
    texts = {
        "A mask in a set of 20 strings": ({"items": {"type": "string"}, "uniqueItems": True}, rng.sample(words, 20)),
        "A mask in an email address": ({"items": {"format": "email"}}, ["ada.lovelace@mail.example.org"]),
    }
    for name, (schema, value) in texts.items():
        guess = tokenizer.encode(json.dumps(value, ensure_ascii=False))
        guide = guide_for(schema)
        assert guide.valid_prefix(guess) == len(guess), "a valid guess was refused"
        times[name].append(timed(partial(guide.masks, guess)) / (len(guess) + 1))
    rows += [[name, f"{statistics.median(each):.2f}", ""] for name, each in times.items()]
    print(layout(rows))
    if statistics.median(times[CHECK]) >= TARGET_MS:
        sys.exit(f"Checking a canvas took over {TARGET_MS} ms.")


if __name__ == "__main__":
    main()
