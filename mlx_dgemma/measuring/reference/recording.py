"""Recording a trace. The reference's own `generate` runs, and hooks watch it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import LogitsProcessorList

from ...config.sampler import SamplerConfig
from ...text.tokenizer import Tokenizer
from ..shared import trace
from ..shared.matching import sample_vocabulary
from ..shared.results import sampler_values
from ..shared.shadowing import shadowed
from .generating import ReferenceReply, generate, resolved_settings
from .loading import Reference
from .probes import as_stored, record_causal, record_layers, require_finite, summarize_logits

_SETTINGS = {"cache": "dynamic", "torch.compile": "off (its static cache gives other logits past the sliding window)"}


def record(
    reference: Reference,
    tokenizer: Tokenizer,
    prompts: Mapping[str, Sequence[int]],
    sampler: SamplerConfig,
    canvases: int,
    seed: int,
    path: Path,
    progress: Callable[[str], None],
) -> None:
    settings = resolved_settings(reference, sampler)
    probe_count = trace.probe_count(reference.config.text, settings, reference.dtype)
    max_tokens = canvases * settings.canvas_length

    def as_record(reply: ReferenceReply) -> trace.RecordedReply:
        return trace.RecordedReply(
            text=tokenizer.decode(reply.tokens), tokens=reply.tokens, steps=reply.measurement.steps
        )

    prompt_records = []
    records: dict[str, Any] = {}
    for index, (name, tokens) in enumerate(prompts.items()):
        progress(f"  {name}")
        recorder = _Recorder(reference, probe_count)
        with recorder.watching():
            processors = LogitsProcessorList([recorder])
            reply = generate(reference, name, tokens, sampler, max_tokens, seed, logits_processor=processors)
        other = generate(reference, name, tokens, sampler, max_tokens, seed + 1)
        recorded = recorder.canvases()
        written = recorded[0].argmax[-1]
        causal = record_causal(reference, tokens, written[: trace.CAUSAL_TOKENS])
        records |= {f"{index}.{part}": each for part, each in [*enumerate(recorded), ("causal", causal)]}
        if not index:
            records["layers"] = record_layers(reference, [*tokens, *written.tolist()], recorded[0].canvas[-1])
        prompt_records.append(
            trace.PromptRecord(
                name=name,
                text=tokenizer.decode(tokens),
                tokens=list(tokens),
                checksums=[trace.checksum(canvas) for canvas in recorded],
                causal_checksum=trace.checksum(causal),
                reply=as_record(reply),
                other_seed=as_record(other),
                timing=other.measurement,
            )
        )
    used_tokens = (token for each in prompt_records for token in each.tokens + each.reply.tokens)
    header = trace.Header(
        reference=reference.describe(_SETTINGS),
        shapes=trace.describe_shapes(reference.config.text),
        constants=trace.describe_constants(reference.config.text),
        vocabulary=sample_vocabulary(tokenizer, used_tokens),
        sampler=sampler_values(asdict(settings)),
        sampler_overrides=sampler_values(asdict(sampler)),
        seed=seed,
        max_canvases=canvases,
        prompts=prompt_records,
        layers_checksum=trace.checksum(records["layers"]),
    )
    trace.write_trace(path, header, records)


class _Recorder:
    """Collects tensors with hooks. It is also a no-op logits processor, to see the logits before the temperature."""

    def __init__(self, reference: Reference, probe_count: int) -> None:
        self._reference, self._probe_count = reference, probe_count
        self._canvases: list[defaultdict[str, list[np.ndarray]]] = []  # by field of `CanvasRecord`
        self._logits = torch.empty(0)

    def canvases(self) -> list[trace.CanvasRecord]:
        records = []
        for fields in self._canvases:
            arrays = {name: np.stack(fields[name]) for name in trace.CanvasRecord._fields}
            arrays["self_conditioning"] = arrays["self_conditioning"][1:]  # the first step's is zero
            arrays["noise"] = arrays["noise"][1:]  # the first draw is the canvas itself
            arrays |= {name: arrays[name][0] for name in ("causal_positions", "canvas_positions")}
            records.append(trace.CanvasRecord(**arrays))
        return records

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor, cur_step: int) -> torch.Tensor:
        require_finite(self._reference, scores)
        self._logits = scores[0]
        return scores

    @contextmanager
    def watching(self) -> Iterator[None]:
        model = self._reference.model
        encoder, decoder = model.model.encoder.language_model, model.model.decoder
        prepare_sampler = model._prepare_sampler
        with ExitStack() as stack:
            enter = stack.enter_context
            enter(shadowed(model, "_prepare_sampler", lambda config: self._watch_sampler(prepare_sampler(config))))
            enter(decoder.self_conditioning.register_forward_pre_hook(self._on_conditioning))
            for kind, layers in (("causal", encoder.layers), ("canvas", decoder.layers)):
                enter(layers[0].register_forward_pre_hook(lambda _, inputs, k=kind: self._on_stack(k, inputs[0])))
                for layer in layers:
                    enter(layer.register_forward_hook(lambda _, __, output, k=kind: self._on_layer(k, output)))
            yield

    def _record(self, **tensors: torch.Tensor) -> None:
        for name, tensor in tensors.items():
            self._canvases[-1][name].append(as_stored(tensor))

    def _on_conditioning(self, _: object, inputs: tuple[torch.Tensor, torch.Tensor]) -> None:
        self._record(self_conditioning=inputs[1][0])

    def _is_probed(self, kind: str) -> bool:
        """Layer outputs are recorded in each causal pass and in a canvas's first two steps. The second overwrites."""
        return kind == "causal" or len(self._canvases[-1]["canvas"]) <= 1

    def _on_stack(self, kind: str, hidden: torch.Tensor) -> None:
        if kind == "causal":
            self._canvases.append(defaultdict(list))
        if self._is_probed(kind):
            rows = hidden.shape[1]
            positions = np.linspace(0, rows - 1, min(rows, self._probe_count)).round().astype(np.int32)
            self._canvases[-1] |= {f"{kind}_positions": [positions], f"{kind}_layers": []}
        self._on_layer(kind, hidden)

    def _on_layer(self, kind: str, hidden: torch.Tensor) -> None:
        if self._is_probed(kind):
            self._record(**{f"{kind}_layers": hidden[0, self._canvases[-1][f"{kind}_positions"][0].tolist()]})

    def _watch_sampler(self, sampler: Any) -> Any:
        accept, draw = sampler.accept_canvas, sampler.initialize_canvas

        def accept_canvas(canvas: torch.Tensor, sampled: torch.Tensor, tempered: torch.Tensor, step: int) -> Any:
            result = accept(canvas, sampled, tempered, step)
            self._record(canvas=canvas[0], sampled=sampled[0], accepted=sampler.accepted_token_mask[0])
            self._record_logits(tempered[0])
            return result

        def initialize_canvas(*arguments: Any, **keywords: Any) -> torch.Tensor:
            tokens = draw(*arguments, **keywords)
            self._record(noise=tokens[0])
            return tokens

        sampler.accept_canvas, sampler.initialize_canvas = accept_canvas, initialize_canvas
        return sampler

    def _record_logits(self, tempered: torch.Tensor) -> None:
        self._record(
            temperature=self._logits.abs().max() / tempered.abs().max(),  # measured, so that it can check our schedule
            **summarize_logits(self._logits, tempered),
            argmax=tempered.argmax(-1),
            entropy=torch.distributions.Categorical(logits=tempered).entropy(),
        )
