"""Runs the kernels' real source: on the GPU where there is Metal, and elsewhere through g++, a fiber for each thread.

The second shows that a kernel's logic is right. It says nothing of its speed, nor that Apple's compiler takes it.
"""

import ctypes
import functools
import hashlib
import importlib
import os
import pkgutil
import re
import subprocess
import threading
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten

from mlx_dgemma.model import kernels
from mlx_dgemma.model.kernels import kernel
from mlx_dgemma.system.files import replacing

HERE = Path(__file__).parent
BUILDS = HERE.parents[1] / ".pytest_cache" / "metal"
HAS_METAL = kernel.runs_metal()
GUARD_BYTES = 4096
ATTRIBUTES = {
    "simdgroup_index_in_threadgroup": "at.index / 32",
    "simdgroups_per_threadgroup": "at.threads / 32",
    "thread_index_in_simdgroup": "at.index % 32",
    "thread_index_in_threadgroup": "at.index",
    "thread_position_in_grid": "uint3{at.group.x * at.threads + at.index, at.group.y, 0}",
    "thread_position_in_threadgroup": "uint3{at.index, 0, 0}",
    "threadgroup_position_in_grid": "at.group",
    "threadgroups_per_grid": "at.groups",
    "threads_per_threadgroup": "uint3{at.threads, 1, 1}",
}

_launch = kernel.Shader.__call__
_one_at_a_time = threading.Lock()
_barriers = {}  # how many each shader has


@contextmanager
def executing(skip=None):
    """Kernels run their source inside. Yields how often each shader ran. `skip` is a shader's name and a barrier."""
    calls = Counter()

    def launch(shader, *inputs, **options):
        calls[shader.name] += 1
        if HAS_METAL:
            return _launch(shader, *inputs, **options)
        return _emulate(shader, inputs, options, skip[1] if skip and skip[0] == shader.name else -1)

    with (
        mock.patch.object(kernel.Shader, "__call__", launch),
        mock.patch.object(kernel, "runs_metal", lambda: True),
        mock.patch.dict(os.environ, MLX_DGEMMA_CPU_SHORTCUT="0"),
    ):
        yield calls


def shader_names():
    return {each.name for each in _defined(kernel.Shader)}


def all_kernels():
    return sorted(_defined(kernel.Kernel), key=lambda each: each.name)


def _defined(kind):
    modules = [
        importlib.import_module(each.name)
        for each in pkgutil.iter_modules(kernels.__path__, "mlx_dgemma.model.kernels.")
    ]
    return {value for module in modules for value in vars(module).values() if isinstance(value, kind)}


def assert_equals_plain(subject, *arguments, tolerance, skip=None):
    """Integers are equal, and floats are within `tolerance`, both absolute and relative."""
    with executing(skip) as calls:
        found, expected = subject.metal(*arguments), subject.plain(*arguments)
    assert calls
    for (name, ours), (_, theirs) in zip(tree_flatten(found), tree_flatten(expected), strict=True):
        if ours is None and theirs is None:
            continue
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), name
        if mx.issubdtype(ours.dtype, mx.floating):
            ours, theirs = np.array(ours.astype(mx.float32)), np.array(theirs.astype(mx.float32))
            np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=name)
        else:
            np.testing.assert_array_equal(np.array(ours), np.array(theirs), err_msg=name)


def assert_needs_each_barrier(subject, shader, *arguments, tolerance):
    """With any one of `shader`'s barriers left out, the comparison on these arguments fails."""
    if HAS_METAL:
        pytest.skip("On a GPU, a race need not show.")
    assert_equals_plain(subject, *arguments, tolerance=tolerance)
    assert _barriers[shader.name]
    for barrier in range(_barriers[shader.name]):
        with pytest.raises(AssertionError):
            assert_equals_plain(subject, *arguments, tolerance=tolerance, skip=(shader.name, barrier))


def count_reads(function, *arguments):
    """How many 16-bit floats the shaders of `function` read."""
    if HAS_METAL:
        pytest.skip("A GPU does not count them.")
    reads = ctypes.c_long.in_dll(_fibers(), "short_reads")
    reads.value = 0
    with executing():
        function(*arguments)
    return reads.value // 2  # each shader ran in two orders


def _emulate(shader, inputs, options, skip):
    events = []
    mx.export_function(events.append, lambda *given: _launch(shader, *given, **options), *inputs)
    _, source, *_ = next(event["arguments"] for event in events if event.get("name") == "CustomKernel")
    _barriers[shader.name] = source.count("threadgroup_barrier(")
    names = re.findall(r"  const [^,\n]* (\w+) \[\[buffer", source)
    given = dict(zip((name for name in names if not name.endswith("_shape")), inputs, strict=True))
    arrays = [given[name] if name in given else mx.array(given[name.removesuffix("_shape")].shape) for name in names]
    buffers = [_guarded(np.array(array.flatten().view(mx.uint8))) for array in arrays]
    runs = [_run(source, buffers, options, backwards, skip) for backwards in (False, True)]
    assert all(map(np.array_equal, *runs)), f"{shader.name}: the result depends on the order of its threads"
    pairs = zip(runs[0], options["outputs"], strict=True)
    return [mx.array(raw).view(dtype).reshape(shape) for raw, (shape, dtype) in pairs]


def _run(source, inputs, options, backwards, skip):
    """What a kernel does not write differs between the two orders."""
    sizes = [int(np.prod(shape)) * dtype.size for shape, dtype in options["outputs"]]
    outputs = [_guarded(np.full(size, 0x55 + backwards, np.uint8)) for size in sizes]
    buffers = [*inputs, *outputs]
    pointers = (ctypes.c_void_p * len(buffers))(*(buffer.ctypes.data + GUARD_BYTES for buffer in buffers))
    with _one_at_a_time:
        dispatch, entry = _fibers().dispatch, _library(_as_cpp(source), ctypes.RTLD_LOCAL).entry
        fault = dispatch(entry, pointers, *options["groups"], options["threads"], backwards, skip)
    assert fault is None, fault
    guards = [guard for each in outputs for guard in (each[:GUARD_BYTES], each[-GUARD_BYTES:])]
    assert (np.concatenate(guards) == 0xFF).all(), "a write outside an output"
    return [each[GUARD_BYTES:-GUARD_BYTES] for each in outputs]


def _guarded(raw):
    """A read past either end gives NaN, and a write there is seen."""
    guard = np.full(GUARD_BYTES, 0xFF, np.uint8)
    return np.concatenate([guard, raw, guard])


@functools.cache
def _as_cpp(source):
    source, instance = source.split("\ntemplate [[host_name")
    name, dtype = re.search(r"decltype\((\w+)<(\w+)>", instance).groups()
    # As volatile, an input converts to no `device` pointer, just as one in the constant address space would not.
    source = re.sub(r"  const (?:device|constant) (\w+\* \w+(?<!_shape) \[\[buffer)", r"  const volatile \1", source)
    source = re.sub(r"\bthreadgroup (\w+) (\w+)(\[.*?\])?;", r"auto& \2 = *(\1(*)\3)take_shared(sizeof(\1\3));", source)
    arguments = [
        ATTRIBUTES[attribute] if not index else f"{'*' if kind == '&' else ''}({of_type}*)buffers[{index}]"
        for of_type, kind, index, attribute in re.findall(r"(\w+)([*&]?) \w+ \[\[(?:buffer\((\d+)\)|(\w+))\]\]", source)
    ]
    call = f"const Place at = *place(); kernel<{dtype}>({', '.join(arguments)});"
    entry = f'extern "C" void entry(void** buffers) {{ {call} }}'
    return "\n".join([(HERE / "metal.h").read_text(), source.replace(name, "kernel"), entry])


@functools.cache
def _fibers():
    library = _library((HERE / "fibers.cpp").read_text(), ctypes.RTLD_GLOBAL)
    library.dispatch.restype = ctypes.c_char_p
    return library


@functools.cache
def _library(code, mode):
    path = BUILDS / f"{hashlib.sha256(code.encode()).hexdigest()[:24]}.so"
    if not path.exists():
        BUILDS.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fvisibility-inlines-hidden", "-Wno-attributes"]
            command = ["g++", *flags, "-Werror=double-promotion", "-xc++", "-", "-o", partial]
            built = subprocess.run(command, input=code, text=True, capture_output=True)
            if built.returncode:
                raise RuntimeError(built.stderr)
    return ctypes.CDLL(path, mode)
