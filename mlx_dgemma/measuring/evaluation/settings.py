"""What is set side by side: each model, with or without an adapter, in each way of decoding."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...config.sampler import SamplerConfig
from ...engine.applicable import unused_names, without_unused
from ...engine.options import CANVAS_OPTIONS, CAUSAL_OPTIONS, read_options
from ..shared.modes import Mode


@dataclass(frozen=True)
class Entrant:
    """A model, and the adapter on it. The paths are as the user gave them."""

    model: str
    revision: str | None = None
    adapter: str | None = None


@dataclass(frozen=True)
class PublicNames:
    """An entrant's, without any path."""

    model: str
    adapter: str | None

    @property
    def label(self) -> str:
        return self.model if self.adapter is None else f"{self.model} + {self.adapter}"


def side_by_side_modes(decodings: Sequence[str], sampler: SamplerConfig) -> list[Mode]:
    """With `sampler.fast`, a decoding that has canvases runs both ways."""
    modes = []
    for decoding in dict.fromkeys(decodings):
        modes.append(Mode(decoding, replace(sampler, fast=False)))
        if sampler.fast and decoding != "causal":
            modes.append(Mode(decoding, sampler))
    return modes


def options_for(mode: Mode, shared: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `shared`, and of the sampler's, that this decoding has a use for."""
    options = without_unused(_with_mode(mode, shared), (*CAUSAL_OPTIONS, *CANVAS_OPTIONS))
    read_options(options)
    return options


def unused_by_all(modes: Sequence[Mode], shared: Mapping[str, Any]) -> Collection[str]:
    return set.intersection(*(set(unused_names(_with_mode(mode, shared))) for mode in modes))


def name_entrants(entrants: Sequence[Entrant]) -> list[PublicNames]:
    models = _public_names([entrant.model for entrant in entrants])
    adapters = _public_names([entrant.adapter for entrant in entrants if entrant.adapter])
    return [PublicNames(models[each.model], adapters[each.adapter] if each.adapter else None) for each in entrants]


def is_local(model: str) -> bool:
    return Path(model).expanduser().exists()


def _with_mode(mode: Mode, shared: Mapping[str, Any]) -> dict[str, Any]:
    return {**shared, "decoding": mode.decoding, "sampler": mode.sampler}


def _public_names(paths: Sequence[str]) -> dict[str, str]:
    """A Hub id, or a folder's own name. Folders of one name are numbered."""
    names: dict[str, str] = {}
    for path in dict.fromkeys(paths):
        name = stem = _last_part(Path(path).expanduser()) if is_local(path) else path
        number = 1
        while name in names.values():
            number += 1
            name = f"{stem} ({number})"
        names[path] = name
    return names


def _last_part(path: Path) -> str:
    return path.resolve().name if path.name in ("", "..") else path.name
