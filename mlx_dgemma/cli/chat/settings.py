"""The options of a chat's replies, which `/set` changes under their flags' names."""

import difflib
from dataclasses import replace
from typing import Any

import click

from ...config.sampler import SamplerConfig
from ...engine.applicable import unused_names, without_unused
from ...engine.options import CANVAS_OPTIONS, CAUSAL_OPTIONS, read_options
from ..shared.defaults import as_key

_SETTABLE = ("decoding", "max_tokens", "seed", "image_tokens", *CAUSAL_OPTIONS, *CANVAS_OPTIONS)


class ReplySettings:
    """A value that the decoding has no use for is kept, and applies again when the decoding changes back."""

    def __init__(self, options: dict[str, Any], command: click.Command) -> None:
        self._options = options
        self._flags = [flag for flag in command.params if flag.name in _SETTABLE]

    @property
    def in_effect(self) -> dict[str, Any]:
        return without_unused(self._options, _SETTABLE)

    def set(self, key: str, word: str) -> None:
        """A bad value changes nothing."""
        flag = self._find(as_key(key))
        name = str(flag.name)
        try:
            value = None if word.lower() == "default" else flag.type.convert(word, flag, None)
        except click.BadParameter as error:
            raise ValueError(f"{as_key(name)} has a bad value. {error.message}") from None
        if name in CANVAS_OPTIONS:
            value = getattr(SamplerConfig(), name) if value is None else value
            options = self._options | {"sampler": replace(self._options["sampler"], **{name: value})}
        else:
            options = self._options | {name: value}
        read_options(without_unused(options, [each for each in _SETTABLE if each != name]))
        self._options = options

    def describe(self) -> str:
        values = self._options | vars(self._options["sampler"]) | {"fast": self._options["sampler"].fast or None}
        values["decoding"] = values["decoding"] or "diffusion"
        unused, said = unused_names(self._options), []
        for name in (str(flag.name) for flag in self._flags):
            if (value := values[name]) is not None:
                word = ("on" if value else "off") if isinstance(value, bool) else value
                said.append(f"{as_key(name)} {word}" + (" (unused by this decoding)" if name in unused else ""))
        return f"Settings: {', '.join(said)}."

    @property
    def keys(self) -> list[str]:
        return [as_key(str(flag.name)) for flag in self._flags]

    def _find(self, key: str) -> click.Parameter:
        for flag in self._flags:
            if f"--{key}" in flag.opts:
                return flag
        close = difflib.get_close_matches(key, self.keys, 1)
        raise ValueError(
            f"There is no setting {key}. " + (f"Did you mean {close[0]}?" if close else "/set lists them.")
        )
