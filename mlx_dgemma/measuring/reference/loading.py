"""The reference model: from Google's checkpoint, from an MLX folder, or with random weights."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers
from accelerate import init_empty_weights
from transformers import DiffusionGemmaConfig, DiffusionGemmaForBlockDiffusion

from ...config.checks import read_json_object
from ...config.model import FORMAT_KEY, ModelConfig, parse_config, read_config
from ...config.published import PLACEHOLDER_VISION_CONFIG
from ...weights.checkpoint import VISION_PREFIXES, Tensor, is_of_experts, read_headers
from ...weights.hub import locate
from ...weights.location import Location
from ...weights.quantization import GLOBAL_SCALES, Scheme, global_scales_shape
from ..shared.results import Setup
from ..shared.system import describe_quantization, read_schemes, versions
from . import devices
from .dequantizing import dequantize_into


@dataclass(frozen=True, eq=False)
class Reference:
    model: Any  # a DiffusionGemmaForBlockDiffusion without its vision tower
    config: ModelConfig
    name: str
    dtype: str
    device: torch.device
    quantization: str | None = None  # of the folder whose dequantized weights it holds

    def describe(self, settings: Mapping[str, str]) -> Setup:
        text = self.model.config.text_config
        libraries = {"torch": str(torch.__version__), "transformers": transformers.__version__}
        return Setup(
            runner="transformers",
            model=f"{self.name} (dequantized)" if self.quantization else self.name,
            device=devices.device_name(self.device),
            dtype=self.dtype,
            quantization=self.quantization,
            settings={"attention": text._attn_implementation, "experts": text._experts_implementation, **settings},
            versions=libraries | versions(),
        )


def locate_reference(source: str, revision: str | None, dtype: str | None, device: str | None) -> Path:
    """Refuses a model that cannot fit before its weights are downloaded."""
    chosen = devices.choose_device(device)

    def check(download: Location) -> None:
        _build_empty(read_json_object(download.folder / "config.json"), devices.choose_dtype(dtype, chosen), chosen)

    return locate(source, revision, check)


def load_reference(folder: Path, name: str, dtype: str | None = None, device: str | None = None) -> Reference:
    chosen = devices.choose_device(device)
    dtype = devices.choose_dtype(dtype, chosen)
    config, tensors, schemes = read_config(folder), read_headers(folder), read_schemes(folder)
    raw = read_json_object(folder / "config.json")
    model = _build_empty(raw, dtype, chosen)
    _check_tensors(model, folder, tensors, schemes)
    if any(tensor.stored_name.endswith(".experts.down_proj.weight") for tensor in tensors.values()):
        _load_mlx_weights(_allocate(model, chosen), tensors, schemes)
    else:
        model = _from_pretrained(folder, dtype, chosen, model.config)
    if (folder / "generation_config.json").is_file():
        model.generation_config = model.generation_config_class.from_pretrained(folder)
    elif embedded := raw.get("generation_config"):
        model.generation_config = model.generation_config_class.from_dict(embedded)
    return Reference(model.eval(), config, name, dtype, chosen, describe_quantization(schemes))


def random_reference(raw: dict[str, Any], name: str, dtype: str | None = None, device: str | None = None) -> Reference:
    """Built on the device, so that it takes no host memory."""
    chosen = devices.choose_device(device)
    dtype = devices.choose_dtype(dtype, chosen)
    try:
        config = parse_config(raw)
    except (ValueError, TypeError, AttributeError, LookupError) as error:
        raise ValueError(f"Cannot build {name}: {error}") from None
    model = _allocate(_build_empty(raw, dtype, chosen), chosen)
    for parameter in model.parameters():
        parameter.normal_(0, 0.02) if parameter.ndim > 1 else parameter.fill_(1)
    return Reference(model.eval(), config, name, dtype, chosen)


def _implementations(config: Any, dtype: str) -> dict[str, str]:
    """The fastest attention and experts that need no extra package. This model does not support flash attention."""
    widths = (config.text_config.hidden_size, config.text_config.moe_intermediate_size)
    aligned = all(width * getattr(torch, dtype).itemsize % 16 == 0 for width in widths)
    return {"attn_implementation": "sdpa", "experts_implementation": "grouped_mm" if aligned else "eager"}


def _build_empty(raw: dict[str, Any], dtype: str, device: torch.device) -> Any:
    """With its parameters on the meta device. Otherwise the encoder and decoder each allocate theirs before tying."""
    dropped = ("quantization", "quantization_config", "generation_config", FORMAT_KEY)
    raw = {key: value for key, value in copy.deepcopy(raw).items() if key not in dropped}
    config = DiffusionGemmaConfig.from_dict(raw | {"vision_config": dict(PLACEHOLDER_VISION_CONFIG)})
    with init_empty_weights(include_buffers=False):
        model = DiffusionGemmaForBlockDiffusion._from_config(
            config, dtype=getattr(torch, dtype), **_implementations(config, dtype)
        )
    model.tie_weights()
    _drop_vision_tower(model)
    devices.require_memory(sum(parameter.nbytes for parameter in model.parameters()), dtype, device)
    return model


def _drop_vision_tower(model: Any) -> None:
    model.model.encoder.vision_tower = model.model.encoder.embed_vision = None


def _allocate(model: Any, device: torch.device) -> Any:
    """Gives the meta parameters memory on `device`. Tied parameters stay tied."""
    slots = [(module, *named) for module in model.modules() for named in module.named_parameters(recurse=False)]
    made: dict[int, torch.nn.Parameter] = {}
    for module, name, empty in slots:
        if id(empty) not in made:
            made[id(empty)] = torch.nn.Parameter(torch.empty_like(empty, device=device), requires_grad=False)
        setattr(module, name, made[id(empty)])
    return model.to(device)


def _checkpoint_tensors(model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """What a checkpoint holds, by the names of `read_headers`. The rest is tied to the decoder's."""
    for name, tensor in model.state_dict().items():
        if name.startswith("model.decoder.") or name.endswith(".layer_scalar"):
            yield f"{name}.weight" if is_of_experts(name) else name, tensor


def _check_tensors(model: Any, folder: Path, tensors: Mapping[str, Tensor], schemes: Mapping[str, Scheme]) -> None:
    """transformers would fill a missing tensor with random values."""
    expected = {}
    for name, tensor in _checkpoint_tensors(model):
        path, (*rows, width) = name.removesuffix(".weight"), tensor.shape
        expected[name] = (*rows, width)
        if scheme := schemes.get(path):
            expected |= {f"{path}.{part}": (*rows, width // scheme.group_size) for part in scheme.parts[1:]}
            if scheme.has_global_scales:
                expected[f"{path}.{GLOBAL_SCALES}"] = global_scales_shape(path, tensor.shape)
            expected[name] = (*rows, width * scheme.bits // 32)
    found = {name: tensor.shape for name, tensor in tensors.items() if not name.startswith(VISION_PREFIXES)}
    for name in sorted(expected.keys() | found.keys()):
        if expected.get(name) != found.get(name):
            raise ValueError(
                f"{folder} does not match its config: {name} is {found.get(name, 'missing')}, and should be "
                f"{expected.get(name, 'absent')}. Download or convert the model again."
            )


def _load_mlx_weights(model: Any, tensors: Mapping[str, Tensor], schemes: Mapping[str, Scheme]) -> None:
    def read(name: str) -> torch.Tensor:
        with safetensors.safe_open(tensors[name].file, framework="pt") as shard:
            return shard.get_tensor(tensors[name].stored_name)

    for name, target in _checkpoint_tensors(model):
        path = name.removesuffix(".weight")
        if scheme := schemes.get(path):
            parts = {part: read(f"{path}.{part}") for part in scheme.parts}
            biases, factors = parts.get("biases"), parts.get(GLOBAL_SCALES)
            dequantize_into(target, parts["weight"], parts["scales"], biases, scheme, factors)
        else:
            target.copy_(read(name))


def _from_pretrained(folder: Path, dtype: str, device: torch.device, config: Any) -> Any:
    """Google's layout goes through the loader of transformers, so that a fault in ours cannot hide in both."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # it would list every tensor of the tower that is left out
    try:
        model = DiffusionGemmaForBlockDiffusion.from_pretrained(
            folder,
            config=config,
            dtype=getattr(torch, dtype),
            device_map=device,
            use_safetensors=True,
            ignore_mismatched_sizes=True,  # the tower's: the rest has been checked
            **_implementations(config, dtype),
        )
    finally:
        transformers.logging.set_verbosity(verbosity)
    _drop_vision_tower(model)
    return model
