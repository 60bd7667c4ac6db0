"""Whether a trace and a checkpoint belong together."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict

from ...config.model import ModelConfig
from ...config.sampler import SamplerSettings
from ...text.tokenizer import Tokenizer
from .trace import Header, describe_constants, describe_shapes

_SAMPLED_TOKENS = 1024


def sample_vocabulary(tokenizer: Tokenizer, used: Iterable[int]) -> dict[str, str]:
    """The text of the special tokens, the `used` ones and an even sample of the rest, by id."""
    size = tokenizer.vocabulary.size
    spread = range(size - 1, -1, -max(1, size // _SAMPLED_TOKENS))
    return {str(token): tokenizer.decode([token]) for token in sorted({*spread, *tokenizer.marker_names, *used})}


def require_same_model(
    shapes: Mapping[str, list[int]], vocabulary: Mapping[str, str], name: str, config: ModelConfig, tokenizer: Tokenizer
) -> None:
    remedy = "Compare a model with a trace of the checkpoint that it was made from."
    for difference in _differences(describe_shapes(config.text), shapes):
        raise ValueError(f"{name} has other shapes than the reference: {difference}. {remedy}")
    for token, text in vocabulary.items():
        if (ours := tokenizer.decode([int(token)])) != text:
            raise ValueError(
                f"{name} has another tokenizer than the reference: token {token} is {ours!r}, not {text!r}. {remedy}"
            )


def config_differences(header: Header, config: ModelConfig) -> list[str]:
    """A model with other constants or sampler settings can still be replayed, so these are findings, not errors."""
    settings = config.sampler.overridden(header.overrides())
    ours = describe_constants(config.text) | _as_lists(settings)
    return list(_differences(ours, header.constants | _as_lists(header.settings())))


def _as_lists(settings: SamplerSettings) -> dict[str, list[float]]:
    return {name: [value] for name, value in asdict(settings).items()}


def _differences(ours: Mapping[str, Sequence[float]], theirs: Mapping[str, Sequence[float]]) -> Iterator[str]:
    for name, values in ours.items():
        for layer, (own, other) in enumerate(zip(values, theirs.get(name, ()), strict=False)):
            if own != other:
                setting = f"{name} of layer {layer}" if len(values) > 1 else name
                yield f"{setting} is {own:.10g}, not {other:.10g}"
                break
