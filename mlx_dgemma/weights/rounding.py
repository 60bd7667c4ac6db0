"""Casts or quantizes one tensor as planned, and measures the error that this adds."""

import math
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ..system.device import dtype_name
from .adapters import Adapter
from .codes import decode
from .layout import cast
from .plan import Plan
from .quantization import GLOBAL_SCALES, Scheme
from .source import Slab, WeightSource


class Converted(NamedTuple):
    arrays: dict[str, mx.array]  # by the names to write
    error: float  # the norm of what was added, over the norm of the source's tensor


def convert_tensor(source: WeightSource, plan: Plan, adapter: Adapter | None, name: str) -> Converted:
    """Works on one slab of rows at a time, so that only the result is in memory whole."""
    path, shape = name.removesuffix(".weight"), plan.shapes[name]
    scheme = plan.schemes.get(path)
    delta = adapter.delta(path) if adapter and path in adapter.paths else None
    keeps_codes = scheme is not None and scheme == source.schemes.get(path) and delta is None
    outputs: dict[str, mx.array] = {}
    start, squared_error, squared_norm, unchanged = 0, 0.0, 0.0, []
    for slab in source.slabs(name):
        if keeps_codes:
            parts, is_same = _repack(slab, plan.dtype)
            values = None if is_same else slab.values()
        else:
            values = slab.values()
            if delta is not None:
                values += delta[start : start + len(values)]
            parts = _round(values, scheme, plan.dtype)
        stop = start + len(parts["weight"])
        for part, array in parts.items():
            if part not in outputs:
                outputs[part] = mx.zeros((math.prod(shape[:-1]), array.shape[-1]), array.dtype)
            outputs[part][start:stop] = array  # in place, as nothing else refers to it
        mx.eval(outputs)
        if values is None:
            unchanged.append(slab)
        else:
            added, total = _measure(name, values, decode(parts, scheme) if scheme else parts["weight"], plan.dtype)
            squared_error, squared_norm = squared_error + added, squared_norm + total
        start = stop
    if squared_error:  # with no error the norm does not matter, so unchanged slabs need no decoding
        squared_norm += sum(_sum_of_squares(slab.values()) for slab in unchanged)

    whole = {part: array.reshape(*shape[:-1], -1) for part, array in outputs.items()}
    if scheme and scheme.has_global_scales:
        whole[GLOBAL_SCALES] = source.global_scales(path)
    arrays = {name if part == "weight" else f"{path}.{part}": array for part, array in whole.items()}
    return Converted(arrays, math.sqrt(squared_error / squared_norm) if squared_norm else 0.0)


def _repack(slab: Slab, dtype: mx.Dtype) -> tuple[dict[str, mx.array], bool]:
    """The stored codes with their scales in `dtype`, and whether that cast was exact."""
    stored = slab.packed()
    parts = {part: cast(part, array, dtype) for part, array in stored.items()}
    return parts, all(mx.array_equal(parts[part], array) for part, array in stored.items() if part != "weight")


def _round(values: mx.array, scheme: Scheme | None, dtype: mx.Dtype) -> dict[str, mx.array]:
    if scheme is None:
        return {"weight": values.astype(dtype)}
    arrays = mx.quantize(values.astype(dtype), scheme.group_size, scheme.bits, scheme.mode)
    return dict(zip(scheme.parts, arrays, strict=True))


def _measure(name: str, values: mx.array, rounded: mx.array, dtype: mx.Dtype) -> tuple[float, float]:
    added, total = _sum_of_squares(rounded.astype(mx.float32) - values), _sum_of_squares(values)
    if not math.isfinite(total):
        raise ValueError(f"{name} holds NaN or infinite values. The source is damaged: fetch it again.")
    if not math.isfinite(added):
        raise ValueError(f"{name} holds values too large for {dtype_name(dtype)}. Convert with --dtype bfloat16.")
    return added, total


def _sum_of_squares(rows: mx.array) -> float:
    return float(np.asarray(mx.square(rows).sum(axis=-1)).sum(dtype=np.float64))
