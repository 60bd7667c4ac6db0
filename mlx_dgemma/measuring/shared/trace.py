"""A trace: the reference's run, step by step, in one safetensors file. docs/compare.md specifies the format."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import safetensors
import safetensors.numpy

from ...config.checks import DTYPE_NAMES, require_choice
from ...config.model import TextConfig
from ...config.sampler import SamplerConfig, SamplerSettings
from ...system.files import replacing
from ...system.versioned import Format
from .results import Measurement, Setup

TRACE = Format("mlx-dgemma trace", 1, "Copy it again, or record one with mlx-dgemma compare --reference R --record.")
TOP_LOGITS = 64
MAX_CANVAS_BYTES = 150_000_000
# A trace is held in memory until it is written.
MAX_CANVASES = 256
LAYER_ROWS = 64  # the most rows in each pass of a `LayersRecord`
CAUSAL_TOKENS = 32  # the most tokens in a `CausalRecord`
# Probes are the evenly spaced positions of a pass whose layer outputs a `CanvasRecord` stores.
MIN_PROBES, MAX_PROBES = 8, 64
_HEADER_KEY = "mlx_dgemma_trace"


class CanvasRecord(NamedTuple):
    """One canvas. The field names are the tensors' names. `activations` are in the reference's type."""

    canvas: np.ndarray  # [steps, width], each step's input
    temperature: np.ndarray  # [steps]
    top_tokens: np.ndarray  # [steps, width, top]
    top_logits: np.ndarray  # [steps, width, top], after the softcap and before the temperature
    log_outside_mass: np.ndarray  # [steps, width], of all other tokens at the step's temperature
    argmax: np.ndarray  # [steps, width]
    entropy: np.ndarray  # [steps, width]
    sampled: np.ndarray  # [steps, width]
    accepted: np.ndarray  # [steps, width]
    noise: np.ndarray  # [steps, width], what a rejected position becomes
    self_conditioning: np.ndarray  # activations, [steps - 1, width, hidden]: what each step hands to the next
    causal_positions: np.ndarray  # [probes], in the prefill or the commit before this canvas
    causal_layers: np.ndarray  # activations, [1 + layers, probes, hidden]: the stack's input, then each output
    canvas_positions: np.ndarray  # [probes]
    canvas_layers: np.ndarray  # activations, as above, of the step that `probed_step` names


class CausalRecord(NamedTuple):
    """What the causal pass predicts after each of some tokens that follow a prompt."""

    tokens: np.ndarray  # [count]
    top_tokens: np.ndarray  # [count, top]
    top_logits: np.ndarray  # [count, top], after the softcap
    log_outside_mass: np.ndarray  # [count], at temperature 1


class LayersRecord(NamedTuple):
    """Every row of a causal pass and of a canvas after it, so that each layer can be replayed from its own input."""

    causal_pass: np.ndarray  # activations, [2 + layers, rows, hidden]: the stack's input, each output, the final norm's
    canvas_pass: np.ndarray


Record = TypeVar("Record", CanvasRecord, CausalRecord, LayersRecord)

ACTIVATIONS = ("self_conditioning", "causal_layers", "canvas_layers")
_TOKENS = ("canvas", "top_tokens", "argmax", "sampled", "noise", "tokens")
# numpy has no bfloat16, so its bits are stored.
_STORED_TYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": np.uint16}


@dataclass(frozen=True, kw_only=True)
class RecordedReply:
    text: str
    tokens: list[int]
    steps: int


@dataclass(frozen=True, kw_only=True)
class PromptRecord:
    name: str
    text: str
    tokens: list[int]
    checksums: list[int]  # one for each canvas
    causal_checksum: int | None  # None in a trace from 0.1.0
    reply: RecordedReply
    other_seed: RecordedReply
    timing: Measurement  # of the run with the other seed, which ran without the recording hooks


@dataclass(frozen=True, kw_only=True)
class Header:
    reference: Setup
    shapes: dict[str, list[int]]
    constants: dict[str, list[float]]
    vocabulary: dict[str, str]  # a sample, from id to text
    sampler: dict[str, float]  # as the reference resolved it
    sampler_overrides: dict[str, float]
    seed: int
    max_canvases: int
    prompts: list[PromptRecord]
    layers_checksum: int | None  # None in a trace from 0.1.0

    def __post_init__(self) -> None:
        require_choice("dtype", self.reference.dtype, DTYPE_NAMES)
        self.settings()
        self.overrides()
        if not self.prompts or not all(prompt.tokens and prompt.checksums for prompt in self.prompts):
            raise ValueError("it holds no steps")

    def settings(self) -> SamplerSettings:
        return SamplerSettings(**self.sampler)  # type: ignore[arg-type]

    def overrides(self) -> SamplerConfig:
        return SamplerConfig(**self.sampler_overrides)  # type: ignore[arg-type]


def describe_shapes(config: TextConfig) -> dict[str, list[int]]:
    """The sizes that must be equal for a model to replay a trace."""
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "moe_intermediate_size", "num_attention_heads")
    return {
        **{name: [getattr(config, name)] for name in (*sizes, "num_experts")},
        "num_hidden_layers": [len(config.layers)],
        "head_dim": [layer.head_dim for layer in config.layers],
        "num_key_value_heads": [layer.kv_heads for layer in config.layers],
    }


def describe_constants(config: TextConfig) -> dict[str, list[float]]:
    """The settings that a conversion can get wrong without a load failing."""
    return {
        "top_k_experts": [config.top_k_experts],
        "rms_norm_eps": [config.rms_norm_eps],
        "final_logit_softcapping": [config.softcap],
        "sliding_window": [layer.window or 0 for layer in config.layers],
        "rope_theta": [layer.rope_theta for layer in config.layers],
        "rope_factor": [layer.rope_factor for layer in config.layers],
        "rotated_dimensions": [layer.rotated_dims for layer in config.layers],
    }


def probed_step(steps: int) -> int:
    """The index of the step whose layer outputs are kept: the first with self-conditioning."""
    return min(1, steps - 1)


def top_count(vocab_size: int) -> int:
    return min(TOP_LOGITS, vocab_size - 1)


def probe_count(config: TextConfig, settings: SamplerSettings, dtype: str) -> int:
    """As many probes as fit in `MAX_CANVAS_BYTES` when a canvas runs to the step cap."""
    row = config.hidden_size * np.dtype(_STORED_TYPES[dtype]).itemsize
    per_position = row + 8 * top_count(config.vocab_size) + 32
    spare_bytes = MAX_CANVAS_BYTES - settings.max_denoising_steps * settings.canvas_length * per_position
    spare_bytes += settings.canvas_length * row  # the last step stores no self-conditioning
    return int(np.clip(spare_bytes // (2 * (1 + len(config.layers)) * row), MIN_PROBES, MAX_PROBES))


def checksum(record: Sequence[np.ndarray]) -> int:
    value = 0
    for array in record:
        value = zlib.crc32(array.tobytes(), value)
    return value


def write_trace(path: Path, header: Header, records: Mapping[str, CanvasRecord | CausalRecord | LayersRecord]) -> None:
    """`records` are by the prefix of their tensors' names: PROMPT.CANVAS, PROMPT.causal or layers."""
    tensors = {
        f"{prefix}.{name}": np.ascontiguousarray(array)
        for prefix, record in records.items()
        for name, array in record._asdict().items()
    }
    with replacing(path, private=True) as partial:
        try:
            safetensors.numpy.save_file(tensors, partial, {_HEADER_KEY: TRACE.dump(header)})
        except safetensors.SafetensorError as error:
            raise OSError(f"Cannot write {path} ({error}). Check the space on that disk.") from None


def holds_trace(path: Path) -> bool:
    try:
        return _HEADER_KEY in _read_metadata(path)
    except ValueError:
        return False


def _read_metadata(path: Path) -> Mapping[str, str]:
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            return file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise TRACE.damaged(path, str(error)) from None


class Trace:
    """Reads one record at a time."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.header = TRACE.load(Header, _read_metadata(path).get(_HEADER_KEY, "null"), path)

    def verify(self) -> None:
        """Reads every record, so that a damaged file fails before a model loads and is not reported as a difference."""
        for index, prompt in enumerate(self.header.prompts):
            for canvas in range(len(prompt.checksums)):
                self.canvas(index, canvas)
            self.causal(index)
        self.layers()

    def canvas(self, prompt: int, canvas: int) -> CanvasRecord:
        """With its activations in float32."""
        recorded = self.header.prompts[prompt]
        with self._reading(f"canvas {canvas + 1} of '{recorded.name}'"):
            record = self._read(CanvasRecord, f"{prompt}.{canvas}", recorded.checksums[canvas])
            self._check_canvas(record, recorded.tokens, canvas)
        return record._replace(**{name: _to_float32(getattr(record, name)) for name in ACTIVATIONS})

    def causal(self, prompt: int) -> CausalRecord | None:
        recorded = self.header.prompts[prompt]
        if recorded.causal_checksum is None:
            return None
        with self._reading(f"the causal logits of '{recorded.name}'"):
            record = self._read(CausalRecord, f"{prompt}.causal", recorded.causal_checksum)
            count, top = len(record.tokens), record.top_tokens.shape[-1]
            shapes = dict.fromkeys(record._fields, (count,)) | dict.fromkeys(["top_tokens", "top_logits"], (count, top))
            self._check(record, shapes)
        return record

    def layers(self) -> LayersRecord | None:
        """In float32."""
        if self.header.layers_checksum is None:
            return None
        with self._reading("the layers"):
            record = self._read(LayersRecord, "layers", self.header.layers_checksum)
            depth, hidden = 2 + self._size("num_hidden_layers"), self._size("hidden_size")
            shapes = {name: (depth, max(1, each.shape[1]), hidden) for name, each in record._asdict().items()}
            self._check(record, shapes)
        return LayersRecord(*map(_to_float32, record))

    @contextmanager
    def _reading(self, part: str) -> Iterator[None]:
        try:
            yield
        except (safetensors.SafetensorError, ValueError, TypeError, LookupError) as error:
            raise TRACE.damaged(self.path, f"{part}: {error}") from None

    def _read(self, kind: type[Record], prefix: str, expected: int) -> Record:
        with safetensors.safe_open(self.path, framework="numpy") as file:
            record = kind(*(file.get_tensor(f"{prefix}.{name}") for name in kind._fields))
        if checksum(record) != expected:
            raise ValueError("its checksum is wrong")
        return record

    def _size(self, name: str) -> int:
        (size,) = self.header.shapes[name]
        return size

    def _check_canvas(self, record: CanvasRecord, prompt: Sequence[int], canvas: int) -> None:
        hidden, layers = self._size("hidden_size"), self._size("num_hidden_layers")
        steps, width, top = len(record.canvas), self.header.settings().canvas_length, record.top_tokens.shape[-1]
        shapes = dict.fromkeys(CanvasRecord._fields, (steps, width)) | {
            "temperature": (steps,),
            "top_tokens": (steps, width, top),
            "top_logits": (steps, width, top),
            "self_conditioning": (steps - 1, width, hidden),
            "causal_positions": (record.causal_positions.size,),
            "causal_layers": (1 + layers, record.causal_positions.size, hidden),
            "canvas_positions": (record.canvas_positions.size,),
            "canvas_layers": (1 + layers, record.canvas_positions.size, hidden),
        }
        self._check(record, shapes, causal_positions=width if canvas else len(prompt), canvas_positions=width)
        if not 0 <= min(prompt) <= max(prompt) < self._size("vocab_size"):
            raise ValueError("the prompt is out of range")

    def _check(self, record: Record, shapes: Mapping[str, tuple[int, ...]], **limits: int) -> None:
        """Checks the shapes, and the range of tokens and positions, since MLX does no bounds checking."""
        limits |= dict.fromkeys(_TOKENS, self._size("vocab_size"))
        for name, array in record._asdict().items():
            if array.shape != shapes[name]:
                raise ValueError(f"{name} has the shape {array.shape}, not {shapes[name]}")
            if name in limits and not (array.dtype == np.int32 and 0 <= array.min() <= array.max() < limits[name]):
                raise ValueError(f"{name} is out of range")


def _to_float32(stored: np.ndarray) -> np.ndarray:
    return (stored.astype(np.uint32) << 16).view(np.float32) if stored.dtype == np.uint16 else stored.astype(np.float32)
