"""The MLX side of a comparison: checkpoints that are opened together, and loaded one at a time."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from ...api import load
from ...text.tokenizer import Tokenizer
from ...weights.adapters import read_adapter
from ...weights.hub import locate
from ...weights.layout import Checkpoint, open_checkpoint
from ..shared.engine import describe_engine
from ..shared.matching import config_differences, require_same_model
from ..shared.system import describe_quantization
from ..shared.trace import Trace
from .internals import replay_layers
from .replay import replay
from .report import ModelReport, make_model_report
from .thresholds import choose_thresholds


@dataclass(frozen=True)
class Candidate:
    name: str
    checkpoint: Checkpoint
    adapter_path: str | None

    @classmethod
    def open(
        cls,
        name: str,
        revision: str | None,
        adapter_path: str | None,
        shapes: Mapping[str, list[int]],
        vocabulary: Mapping[str, str],
    ) -> "Candidate":
        """Reads no weights, so that a wrong model is refused before any work."""
        checkpoint = open_checkpoint(locate(name, revision))
        tokenizer = Tokenizer(checkpoint.folder, checkpoint.config.text.vocab_size)
        require_same_model(shapes, vocabulary, name, checkpoint.config, tokenizer)
        if adapter_path is not None:
            read_adapter(adapter_path, checkpoint)
            name = f"{name} + {adapter_path}"
        return cls(name, checkpoint, adapter_path)

    def compare(
        self,
        trace: Trace,
        dtype: str | None,
        memory: Mapping[str, Any],
        with_fast: bool,
        flags: Mapping[str, float | None],
        progress: Callable[[str], None],
    ) -> Iterator[ModelReport]:
        mx.clear_cache()  # frees the previous model's buffers
        model, tokenizer = load(self.checkpoint.folder, adapter_path=self.adapter_path, dtype=dtype, **memory)
        setup = describe_engine(model, self.name, describe_quantization(self.checkpoint.schemes), {})
        thresholds = choose_thresholds(setup, trace.header.reference, flags)
        differences = config_differences(trace.header, model.config)
        layers = replay_layers(model.network, record) if (record := trace.layers()) else None
        for mode in ("default", "fast") if with_fast else ("default",):
            progress(f"Replaying in {self.name}, {mode} mode")
            prompts = replay(model, tokenizer, trace, mode == "fast", progress)
            yield make_model_report(setup, mode, model.weights.held_bytes(), thresholds, differences, layers, prompts)
