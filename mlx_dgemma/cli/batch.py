"""`mlx-dgemma generate --prompts`: a reply to each line of a file."""

import hashlib
import json
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import click
from tqdm import tqdm

from ..config.sampler import SamplerConfig
from ..files import locked
from ..generation.api import prepare
from ..generation.batching import as_finished
from ..generation.options import CAUSAL_OPTIONS, as_tuple, read_options, unused_in_diffusion
from ..generation.request import Request
from ..generation.response import GenerationResponse
from ..model.transformer import Model
from ..text.messages import as_messages
from ..text.records import naming, read_prompts
from ..text.terminal import printable
from ..text.tokenizer import Tokenizer
from .common import describe
from .documents import read_document
from .measuring import check_outputs, say
from .prompt_cache_file import PromptCacheFile
from .reply_file import Json, ReplyFile, as_line

MAX_FILE_BYTES = 256_000_000
MAX_PROMPTS = 1_000_000
_ANSWER_OPTIONS = ("json_schema", "regex")
_OPTIONS = (
    *("raw", "max_tokens", "stop", "seed", "retry_empty", "images", "image_tokens", "enable_thinking"),
    *("tools", "tool_choice", "parallel_tool_calls", "continue_final_message", "decoding", "logprobs"),
    *_ANSWER_OPTIONS,
    *CAUSAL_OPTIONS,
)
_SAMPLER_FIELDS = tuple(field.name for field in fields(SamplerConfig))
_READ_KEYS = {"id", "prompt", "messages", "system", "image", *_OPTIONS, *_SAMPLER_FIELDS}
_REPORTED = ("text", "reasoning", "tool_calls", "finish_reason", "converged", "retried")
_COUNTED = ("prompt_tokens", "generation_tokens", "denoising_steps", "causal_passes", "speculated_tokens", "repairs")


@dataclass(frozen=True)
class _Line:
    number: int
    place: str
    record: Json
    prompt: Any
    options: Json


def generate_batch(
    path: Path,
    output: Path | None,
    load: Callable[[], tuple[Model, Tokenizer]],
    model_flags: Json,
    system: str | None,
    options: Json,
    batch_size: int,
    prompt_cache_file: Path | None,
) -> None:
    lines = _read_lines(path, system, options)
    check_outputs({"--output": output, "--prompt-cache-file": prompt_cache_file}, [path])
    settings = _describe_settings(model_flags | {"system": system}, options)
    with _opened(output, settings) as file:
        model, tokenizer = load()
        kept = PromptCacheFile(prompt_cache_file, model)
        shared = {"prompt_cache": kept.cache}

        def request_for(line: _Line) -> Request:
            with naming(line.place):
                return Request(model, tokenizer, *prepare(model, tokenizer, line.prompt, line.options | shared), False)

        # Every line is checked before any is run. Its request is made again later, so that only a few are held.
        keys, notices = {}, set()
        for line in lines:
            request = request_for(line)
            keys[line.number] = _key(line, request)
            for notice in (each for each in request.prompt.notices if each not in notices):
                notices.add(notice)
                say(printable(f"{line.place}: {notice}"))
        done, stale = file.match(keys) if file else (set(), 0)
        if file and stale:
            say(f"{stale:,} replies answer lines that were changed or removed. They are now in {file.stale_path}.")
        if done:
            say(f"{len(done):,} of {len(lines):,} lines have their reply already.")
        left, failures = [line for line in lines if line.number not in done], 0
        with kept, tqdm(total=len(lines), initial=len(done), unit=" replies", disable=None) as bar:
            for index, outcome in as_finished(model, map(request_for, left), batch_size):
                line = left[index]
                if isinstance(outcome, Exception):
                    failures += 1
                    bar.write(f"{printable(line.place)}: {describe(outcome)}", sys.stderr)
                elif file:
                    file.append(_reply(line, outcome, keys[line.number], settings))
                else:
                    with bar.external_write_mode():
                        click.echo(as_line(_reply(line, outcome, keys[line.number], settings)), nl=False)
                bar.update()
        if file:
            file.sort()
    if failures:
        raise click.ClickException(f"{failures:,} of {len(lines):,} lines got no reply, for the reasons above.")
    say(f"Wrote {len(left):,} replies" + (f" to {output}." if output else "."))


@contextmanager
def _opened(output: Path | None, settings: Json) -> Iterator[ReplyFile | None]:
    if output is None:
        yield None
        return
    output = output.expanduser().resolve()
    with locked(output.with_name(f".{output.name}.lock"), f"Another run is writing {output}. Wait for it."):
        yield ReplyFile(output, settings)


def _read_lines(path: Path, system: str | None, options: Json) -> list[_Line]:
    with path.open("rb") as file:
        records = read_prompts(read_document(file, str(path), MAX_FILE_BYTES), str(path), MAX_PROMPTS)
    lines = []
    for number, place, record in records:
        with naming(place):
            lines.append(_Line(number, place, record, *_read_line(record, system, options)))
    unused = {key for line in lines for key in _unused(line.record, options)}
    if copied := sorted({key for record in records for key in record.content} - _READ_KEYS | unused):
        say(f"These keys do not affect the replies, and are only copied to them: {', '.join(copied[:20])}")
    return lines


def _unused(record: Json, flags: Json) -> list[str]:
    """A table's column may be named `temperature` or `prediction` and mean something else, so these are no error."""
    decoding = record.get("decoding") or flags.get("decoding") or "diffusion"
    return unused_in_diffusion(record) if decoding == "diffusion" else []


def _read_line(record: Json, system: str | None, flags: Json) -> tuple[Any, Json]:
    """The prompt and the options. A line's own values go before the flags'."""
    # A table's export has null in an empty cell, and then writes that column's whole numbers as 20.0.
    given = {key: value for key, value in record.items() if value is not None}
    for key in _unused(record, flags):
        del given[key]
    if given.keys() & _ANSWER_OPTIONS:
        flags = flags | dict.fromkeys(_ANSWER_OPTIONS)
    given |= {key: int(value) for key, value in given.items() if isinstance(value, float) and value.is_integer()}
    options = flags | {name: given[name] for name in _OPTIONS if name in given}
    if isinstance(given.get("json_schema"), str):  # a table's cell holds no object
        with naming("json_schema is not JSON"):
            options["json_schema"] = json.loads(given["json_schema"])
    options["images"] = (*as_tuple(given.get("image")), *as_tuple(options["images"]))
    options["sampler"] = replace(flags["sampler"], **{name: given[name] for name in _SAMPLER_FIELDS if name in given})
    read_options(options)
    system = given.get("system", system) or None
    if system is not None and options["raw"]:
        raise ValueError("a system prompt needs the chat template, which raw turns off. Use one of them.")
    if "prompt" in given:
        text = given["prompt"]
        return (text if system is None else as_messages(system, text, len(options["images"]))), options
    messages = given["messages"]
    if not (isinstance(messages, list) and messages and isinstance(messages[0], Mapping)):
        raise ValueError('messages must be a list of {"role": ..., "content": ...}.')
    if system is not None and messages[0].get("role") in ("system", "developer"):
        raise ValueError("the messages have their own system prompt. Remove it, or the other one.")
    return [{"role": "system", "content": system}] * (system is not None) + messages, options


def _describe_settings(flags: Json, options: Json) -> Json:
    """What the command line says that is not the default, in the types that JSON gives back."""
    defaults = asdict(read_options({})) | asdict(SamplerConfig())
    given = flags | options | asdict(options["sampler"]) | {"sampler": None}
    for name in ("model", "adapter_path"):  # one folder has many spellings
        if flags[name] and (folder := Path(flags[name]).expanduser()).exists():
            given[name] = str(folder.resolve())
    changed = {name: value for name, value in given.items() if value not in (None, defaults.get(name))}
    return json.loads(json.dumps(changed))


def _key(line: _Line, request: Request) -> str:
    """Of the built prompt too, since an image file can change under the same name."""
    digest = hashlib.sha256(json.dumps(line.record, sort_keys=True).encode())
    digest.update(request.prompt.tokens.astype("<i4").tobytes())
    for image in request.prompt.images:
        digest.update(image.patches.digest)
    return digest.hexdigest()[:32]


def _reply(line: _Line, response: GenerationResponse, key: str, settings: Json) -> Json:
    whole = asdict(response)
    reported = {name: whole[name] for name in (*_REPORTED, *_COUNTED)}
    if line.options.get("logprobs") is not None:
        reported["logprobs"] = whole["logprobs"]
    return {"line": line.number, "input": line.record, **reported, "key": key, "settings": settings}
