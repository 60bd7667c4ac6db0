"""Whether a request fits in memory beside the weights."""

from bisect import bisect_right

from ..config.checks import format_size
from ..model.memory import cache_bytes, workspace_bytes
from ..model.transformer import Network
from ..system.macs import advise_on_memory
from ..text.prompt import Prompt, PromptTooLongError


def cache_budget(model: Network, prompt: Prompt, canvas_length: int) -> int:
    workspace = workspace_bytes(model.config.text, model.dtype, canvas_length)
    return model.memory_budget() - model.weight_bytes(with_vision=bool(prompt.images)) - workspace


def admit(model: Network, prompt: Prompt, canvas_length: int) -> int:
    """How many tokens of cache fit. Refuses a prompt that is longer."""
    config = model.config.text
    for_caches = cache_budget(model, prompt, canvas_length)
    lengths = range(1, config.max_position_embeddings + 1)
    fitting = bisect_right(lengths, for_caches, key=lambda length: cache_bytes(config, model.dtype, length))
    if len(prompt.tokens) <= fitting:
        return fitting
    budget = model.memory_budget()
    needed = budget - for_caches + cache_bytes(config, model.dtype, len(prompt.tokens) + canvas_length)
    at_hand, advice = f"the {format_size(budget)} of memory at hand", advise_on_memory(needed)
    if not fitting:  # no shorter prompt would help
        tower = model.weight_bytes(with_vision=bool(prompt.images)) - model.weight_bytes()
        share = f" Of that, {format_size(tower)} is the vision tower, which only images need." if tower else ""
        raise ValueError(f"This request needs {format_size(needed)}, more than {at_hand}.{share} {advice}")
    raise PromptTooLongError(
        f"The prompt has {len(prompt.tokens):,} tokens, but only {fitting:,} fit beside the weights in {at_hand}. "
        f"Shorten it, or make room. {advice}"
    )
