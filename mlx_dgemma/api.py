"""The public calls. Each checks its arguments, makes a request of them, and hands that to the engine.

A command that uses a running server makes these calls too, so MLX is imported only inside those that need it.
"""

import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

from .config.checks import require_bool, require_int
from .config.sampler import DEFAULT_BATCH_SIZE, MAX_CANVAS_LENGTH
from .engine.base import BaseEngine, Prepared
from .engine.batches import collect, collect_replies
from .engine.decisions import Decider, run_decisions
from .engine.options import CALLER_OPTIONS, PROMPT_OPTIONS, Options, as_tuple, read_options, refuse_others
from .engine.prompt_cache import PromptCache
from .engine.requests import (
    InfillRequest,
    LogitsRequest,
    PromptLike,
    Request,
    ScoreRequest,
    make_prompt,
    make_reply_request,
)
from .engine.responses import BatchResponse, Decision, GenerationResponse, Infill, Score, join, summarize
from .text.messages import require_text
from .text.prompt import prompt_from_ids, read_token_ids
from .text.questions import read_questions
from .text.records import naming
from .text.slots import Slot
from .text.terminal import printable
from .text.tokenizer import Tokenizer

if TYPE_CHECKING:
    import mlx.core as mx

    from .engine.engine import Engine

_PER_PROMPT = ("seed", "sampler", "max_tokens", "decoding", "temperature", "prediction", "json_schema", "regex")
_INFILL_OPTIONS = ("raw", "seed", "sampler", "images", "image_tokens", *CALLER_OPTIONS)
_SCORE_OPTIONS = (*PROMPT_OPTIONS, "logprobs", *CALLER_OPTIONS)


def load(
    path_or_hf_repo: str | os.PathLike[str],
    *,
    adapter_path: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    dtype: str | None = None,
    lazy: bool = False,
    shard: bool = False,
    memory_gb: float | None = None,
    resident_experts: float | None = None,
    progress_callback: Callable[[int, int], object] | None = None,
) -> tuple["Engine", Tokenizer]:
    """Open a folder or a Hub id.

    `dtype` is "float32", "bfloat16" or "float16"; None picks the one that `mlx-dgemma tune` stored, or else the best
    for the device. With `lazy`, names and shapes are checked now, and the weights, the tokenizer and the check of
    memory wait for the first use. With `shard`, each rank of `mlx.launch` holds a share of the model, and all of them
    must make the same calls.

    `memory_gb` is the most that the model may take. One that does not fit keeps some of its experts in memory, and
    reads the others from its files as it runs. `resident_experts` sets that share by hand, above 0 and up to 1.
    `progress_callback` is called with the bytes of weights that are read, and those to read in all.
    """
    from .engine.engine import Engine
    from .weights.fitting import MemoryRequest
    from .weights.loading import LoadOptions, open_model
    from .weights.streamed import open_weights

    if progress_callback is not None and not callable(progress_callback):
        raise TypeError("progress_callback must be a function of (done, total).")
    memory = MemoryRequest.checked(memory_gb, resident_experts, str(path_or_hf_repo), require_bool("shard", shard))
    wanted = LoadOptions(path_or_hf_repo, adapter_path, revision, dtype, require_bool("lazy", lazy), memory)
    if shard:
        from .distributed.engine import open_sharded_engine

        engine: Engine = open_sharded_engine(wanted)
    else:
        opened = open_model(wanted)
        engine = Engine(open_weights(opened), opened.tokenizer, opened.tuning.latencies)
    engine.weights.on_progress = progress_callback
    if not lazy:
        with engine.network.group.together():
            engine.tokenizer.vocabulary  # noqa: B018 (a bad tokenizer should fail before the weights are read)
            engine.weights.ensure_read()
    return engine, engine.tokenizer


def stream_generate(
    model: BaseEngine, tokenizer: Tokenizer, prompt: PromptLike, *, drafts: bool = False, **options: Any
) -> Iterator[GenerationResponse]:
    """Yield a response for each finished canvas or causal pass and, with `drafts`, for each denoising step.

    `prompt` is one user turn, chat messages, or token ids. The options are `raw`, `max_tokens`, `stop`, `seed`,
    `sampler`, `retry_empty`, `images`, `image_tokens`, `tools`, `tool_choice`, `parallel_tool_calls`, `json_schema`,
    `regex`, `enable_thinking`, `continue_final_message`, `decoding`, `temperature`, `top_p`, `top_k`, `min_p`,
    `logit_bias`, `repetition_penalty`, `presence_penalty`, `frequency_penalty`, `speculate`, `prediction`, `logprobs`,
    `prompt_cache` and `prompt_progress_callback`. Bad input raises at this call, not at the first `next()`.
    """
    checked = _checked(model, tokenizer, options)
    request = make_reply_request(model.config, tokenizer, prompt, checked, require_bool("drafts", drafts))
    return model.stream(_prepare(model, request, checked), checked.prompt_progress_callback)


def complete(model: BaseEngine, tokenizer: Tokenizer, prompt: PromptLike, **options: Any) -> GenerationResponse:
    """The whole reply in one response. It takes the options of `stream_generate`."""
    _refuse_drafts(options)
    return join(stream_generate(model, tokenizer, prompt, **options))


def generate(
    model: BaseEngine, tokenizer: Tokenizer, prompt: PromptLike, *, verbose: bool = False, **options: Any
) -> str:
    """The reply's text. `verbose` prints it as it comes, and the statistics on stderr."""
    _refuse_drafts(options)
    if options.get("logprobs") is not None:
        raise ValueError("generate returns only text, so logprobs would be lost. Use complete.")
    if options.get("tools"):
        raise ValueError("generate returns only text, so tool calls would be lost. With tools, use complete.")
    require_bool("verbose", verbose)
    responses = stream_generate(model, tokenizer, prompt, **options)
    return join(_printing(responses) if verbose else responses).text


def batch_generate(
    model: BaseEngine,
    tokenizer: Tokenizer,
    prompts: Sequence[PromptLike],
    *,
    batch_size: int = DEFAULT_BATCH_SIZE,
    **options: Any,
) -> BatchResponse:
    """Reply to each of `prompts`, with up to `batch_size` of them under way at once.

    It takes the options of `complete`. `seed`, `sampler`, `max_tokens`, `decoding`, `temperature`, `prediction`,
    `json_schema` and `regex` may be lists, with one entry for each prompt. Every prompt is checked before any is run.
    If one fails, the others still finish, and the error that is raised has their replies as its `responses`.
    """
    require_int("batch_size", batch_size)
    shared, by_prompt = _options_by_prompt(model, tokenizer, prompts, options)

    def prepare(index: int) -> Prepared:
        with naming(f"prompts[{index}]"):
            checked = read_options(by_prompt[index])
            request = make_reply_request(model.config, tokenizer, prompts[index], checked)
            return model.prepare(request, checked.prompt_cache)

    kept, total = {}, 0
    for index in range(len(prompts)):
        prompt = (task := prepare(index)).request.prompt
        for notice in prompt.notices:
            warnings.warn(notice, stacklevel=2)
        total += len(prompt.tokens)
        if not prompt.images:  # their pixels would add up, so they are read again in their turn
            kept[index] = task
    tasks = (kept.pop(index) if index in kept else prepare(index) for index in range(len(prompts)))
    with closing(model.run(tasks, batch_size)) as outputs:
        return collect_replies(outputs, len(prompts), total, shared.prompt_progress_callback)


def decide(
    model: BaseEngine,
    tokenizer: Tokenizer,
    state: object,
    questions: Mapping[str, Any],
    *,
    reads: int | None = None,
    seed: int = 0,
    images: object = None,
    calibration: str | os.PathLike[str] | None = None,
    prompt_cache: PromptCache | None = None,
) -> Decision:
    """Answer `questions`, a dict by id, about `state`, which is text or JSON, with a probability for each option.

    `reads` is how many draws of noise are averaged; unset, one, and three more where that is unsure. `calibration` is
    a file from `mlx-dgemma calibrate`.
    """
    checked = _checked(model, tokenizer, {"images": images, "prompt_cache": prompt_cache})
    decider = Decider(model, tokenizer, read_questions(questions), reads, seed, calibration)
    return _result(model, decider.request(state, checked.prompt.images), checked)


def batch_decide(
    model: BaseEngine,
    tokenizer: Tokenizer,
    states: Sequence[object],
    questions: Mapping[str, Any],
    *,
    reads: int | None = None,
    seed: int = 0,
    calibration: str | os.PathLike[str] | None = None,
) -> list[Decision]:
    """What `decide` gives for each of `states`. They share passes, and the questions are prefilled once.

    Every state is checked before any is run. If one fails, the error has the others' decisions as its `responses`.
    """
    _checked(model, tokenizer, {})
    if not isinstance(states, list | tuple):
        raise TypeError("states must be a list of states. For a single one, pass [state] or call decide.")
    decider = Decider(model, tokenizer, read_questions(questions), reads, seed, calibration)
    cache, tasks = model.new_prompt_cache(), []
    for index, state in enumerate(states):
        with naming(f"states[{index}]"):
            tasks.append(model.prepare(decider.request(state), cache))
    with closing(run_decisions(model, tasks)) as outcomes:
        return collect(outcomes, len(tasks), "states")


def infill(
    model: BaseEngine, tokenizer: Tokenizer, prompt: PromptLike, template: Sequence[str | Slot], **options: Any
) -> Infill:
    """Answer `prompt` with `template`, a list of fixed strings and `Slot`s.

    The options are `raw`, `seed`, `sampler`, `images`, `image_tokens`, `prompt_cache` and `prompt_progress_callback`.
    """
    refuse_others(options, _INFILL_OPTIONS, "infill does not take {}, since the template fixes the reply's shape.")
    checked = _checked(model, tokenizer, options)
    built = make_prompt(model.config, tokenizer, prompt, checked.prompt)
    return _result(model, InfillRequest(built, template, checked.sampling.seed, checked.sampling.sampler), checked)


def score(
    model: BaseEngine, tokenizer: Tokenizer, prompt: PromptLike, continuation: str | Sequence[int], **options: Any
) -> Score:
    """How likely the reply to `prompt` is to begin with `continuation`, which is text or token ids.

    It takes the options that shape the prompt, and `logprobs` for each token's alternatives.
    """
    refuse_others(options, _SCORE_OPTIONS, "score does not take {}, since it samples nothing.")
    checked = _checked(model, tokenizer, options)
    built = make_prompt(model.config, tokenizer, prompt, checked.prompt)
    if isinstance(continuation, str):
        encode = tokenizer.encode_rendered if checked.prompt.raw else tokenizer.encode_text
        continuation = encode(require_text("continuation", continuation))
    tokens = read_token_ids("continuation", continuation, model.config.text.vocab_size).tolist()
    return _result(model, ScoreRequest(built, tokens, checked.output.logprobs or 0), checked)


def canvas_logits(
    model: BaseEngine,
    prompt_ids: Sequence[int],
    canvas_ids: Sequence[int],
    *,
    images: Sequence[object] = (),
    self_conditioning_logits: Any = None,
) -> "mx.array":
    """Softcapped float32 logits, [canvas, vocab].

    `prompt_ids` are the reference's `input_ids`, with each image's placeholder tokens written out.
    `self_conditioning_logits` are used as given, with no temperature.
    """
    from .engine.tasks.logits import read_conditioning_logits

    if not isinstance(model, BaseEngine):
        raise TypeError("The first argument must be the model that mlx_dgemma.load returns.")
    config, given = model.config.text, self_conditioning_logits
    prompt = prompt_from_ids(model.config, prompt_ids, as_tuple(images))
    canvas = read_token_ids("canvas_ids", canvas_ids, config.vocab_size)
    max_width = min(MAX_CANVAS_LENGTH, config.max_position_embeddings - len(prompt.tokens))
    if len(canvas) > max_width:
        raise ValueError(
            f"canvas_ids has {len(canvas)} tokens, and at most {max_width} fit after this prompt. Shorten it."
        )
    conditioning = None if given is None else read_conditioning_logits(given, len(canvas), config.vocab_size)
    return _result(model, LogitsRequest(prompt, canvas, conditioning), read_options({}))


def _checked(model: BaseEngine, tokenizer: Tokenizer, options: Mapping[str, Any]) -> Options:
    if not isinstance(model, BaseEngine) or not isinstance(tokenizer, Tokenizer):
        raise TypeError("The first two arguments must be the model and the tokenizer that mlx_dgemma.load returns.")
    return read_options(options)


def _prepare(model: BaseEngine, request: Request, options: Options) -> Prepared:
    for notice in request.prompt.notices:
        warnings.warn(notice, stacklevel=3)
    return model.prepare(request, options.prompt_cache)


def _result(model: BaseEngine, request: Request, options: Options) -> Any:
    (result,) = model.stream(_prepare(model, request, options), options.prompt_progress_callback)
    return result


def _options_by_prompt(
    model: BaseEngine, tokenizer: Tokenizer, prompts: Sequence[PromptLike], options: Mapping[str, Any]
) -> tuple[Options, list[dict[str, Any]]]:
    """The options that all prompts share, checked, and each prompt's whole set."""
    if not isinstance(prompts, list | tuple) or any(isinstance(prompt, Mapping | int) for prompt in prompts):
        raise TypeError("prompts must be a list of prompts. For a single one, pass [prompt] or call complete.")
    _refuse_drafts(options)
    lists = {name: options[name] for name in _PER_PROMPT if isinstance(options.get(name), list | tuple)}
    for name, values in lists.items():
        if len(values) != len(prompts):
            raise ValueError(f"{name} has {len(values)} entries for {len(prompts)} prompts. Give one for each.")
    common = {name: value for name, value in options.items() if name not in lists}
    # Where the decodings differ, each prompt's own check says what does not apply to it.
    shared = _checked(model, tokenizer, common | {"decoding": "auto"} if "decoding" in lists else common)
    if shared.prompt.images:
        raise ValueError("In a batch, images does not say whose they are. Put each in its prompt's messages.")
    return shared, [common | {name: values[index] for name, values in lists.items()} for index in range(len(prompts))]


def _refuse_drafts(options: Mapping[str, Any]) -> None:
    if "drafts" in options:
        raise TypeError("drafts is an option of stream_generate only. Call that to see each step.")


def _printing(responses: Iterable[GenerationResponse]) -> Iterator[GenerationResponse]:
    for response in responses:
        print(printable(response.text), end="\n" if response.finish_reason else "", flush=True)
        if response.finish_reason:
            print(summarize(response), file=sys.stderr)
        yield response
