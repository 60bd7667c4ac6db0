"""Options that stay set while the decoding changes, as saved defaults and a chat's settings do."""

from collections.abc import Collection, Mapping
from typing import Any

from ..config.checks import require_choice
from ..config.sampler import DECODINGS, SamplerConfig
from .options import unused_options


def without_unused(options: Mapping[str, Any], optional: Collection[str]) -> dict[str, Any]:
    """Unsets those of `optional` that the decoding has no use for. Any other is left for `read_options` to refuse."""
    sampler = vars(options.get("sampler") or SamplerConfig())
    unused = set(unused_names(options)) & set(optional)
    kept = SamplerConfig(**{name: value for name, value in sampler.items() if name not in unused})
    return {name: None if name in unused else value for name, value in options.items()} | {"sampler": kept}


def unused_names(options: Mapping[str, Any]) -> list[str]:
    decoding = require_choice("decoding", options.get("decoding") or "diffusion", DECODINGS)
    return unused_options(decoding, {**options, **vars(options.get("sampler") or SamplerConfig())})
