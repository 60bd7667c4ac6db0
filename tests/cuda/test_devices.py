"""The reference path on each device. These need neither MLX, hypothesis nor the network:

python -m pytest tests/cuda --confcutdir tests/cuda -m cuda
"""

import json
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from mlx_dgemma.cli.bench import bench
from mlx_dgemma.cli.compare import compare
from mlx_dgemma.measuring.compare.metrics import follows_rules
from mlx_dgemma.measuring.reference.dequantizing import dequantize_into
from mlx_dgemma.measuring.shared.parts import PARTS
from mlx_dgemma.measuring.shared.trace import Trace
from mlx_dgemma.weights.quantization import Scheme

from ..checkpoints import build_checkpoint

needs_cuda = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")]
pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("devices")
    return folder, build_checkpoint(folder, sliding_window=48)


def run(command, *arguments):
    result = CliRunner().invoke(command, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    return result


def timed(tmp_path, device, *arguments):
    # On the CPU, compiling takes minutes, so the code around it runs with the compiler stood down.
    with torch.compiler.set_stance("force_eager") if device == "cpu" else nullcontext():
        run(bench, "--backend", "torch", "--device", device, "--compile", "--json", tmp_path / "out.json", *arguments)
    (result,) = json.loads((tmp_path / "out.json").read_text())["runs"]
    assert list(result["ms_per_step_by_part"]) == list(PARTS)
    assert min(result["ms_per_step_by_part"].values()) > 0 and result["peak_memory_gb"] > 0
    assert ("(CPU)" in result["setup"]["device"]) == (device == "cpu")
    return result


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("float16", 0.15), ("bfloat16", 1.0)])
def test_a_trace_holds_what_the_model_computes(checkpoint, tmp_path, device, dtype, tolerance):
    folder, on_cpu = checkpoint
    path = tmp_path / "trace.safetensors"
    run(compare, "--reference", folder, "--record", path, "--device", device, "--dtype", dtype, "-p", "Say hello.")
    trace = Trace(path)
    (prompt,), context = trace.header.prompts, trace.header.prompts[0].tokens
    assert trace.header.reference.dtype == dtype
    for index in range(len(prompt.checksums)):
        record = trace.canvas(0, index)
        with torch.no_grad():
            canvas = torch.tensor(record.canvas[:1]).long()
            logits = on_cpu(input_ids=torch.tensor([context]), decoder_input_ids=canvas).logits[0]
        expected = np.take_along_axis(logits.numpy(), record.top_tokens[0], axis=-1)
        assert np.median(np.abs(expected - record.top_logits[0]).max(axis=-1)) < tolerance
        inside = np.take_along_axis((logits / 0.9).softmax(-1).numpy(), record.top_tokens[0], axis=-1).sum(axis=-1)
        assert np.median(np.abs(inside + np.exp(record.log_outside_mass[0]) - 1)) < tolerance / 10
        assert record.temperature == pytest.approx([0.9, 0.75, 0.6, 0.45], rel=1e-5)
        assert all(follows_rules(record, step, trace.header.settings()) for step in range(4))
        context = context + record.argmax[-1].tolist()


def test_random_weights_run_a_fixed_number_of_steps(checkpoint, tmp_path, device):
    result = timed(tmp_path, device, "--random-weights", "--config", checkpoint[0] / "config.json", "--steps", 3)
    assert [reply["steps"] for reply in result["replies"]] == [3]
    assert result["figures"]["ms_per_step"] > 0
    assert result["figures"]["tokens_per_second"] is result["figures"]["steps_per_canvas"] is None
    assert result["setup"]["settings"] == {
        "attention": "sdpa",
        "experts": "grouped_mm",
        "torch.compile": "reduce-overhead with the static cache",
    }


def test_prompts_are_timed_and_only_those_inside_the_window_are_compiled(checkpoint, tmp_path, device):
    result = timed(tmp_path, device, "--model", checkpoint[0], "-p", "Hi", "-p", "Hello " * 9, "--max-tokens", 32)
    assert all(value > 0 for value in result["figures"].values())
    assert result["figures"]["steps_per_canvas"] == 4
    assert "for 1 of 2 prompts" in result["setup"]["settings"]["torch.compile"]


@pytest.mark.parametrize("bits", [3, 4, 8])
def test_codes_are_unpacked(device, bits):
    codes = np.random.default_rng(bits).integers(0, 2**bits, (2, 3, 64), dtype=np.uint8)
    stream = np.unpackbits(codes[..., None], axis=-1, count=bits, bitorder="little").reshape(2, 3, -1)
    packed = torch.from_numpy(np.packbits(stream, axis=-1, bitorder="little").view(np.uint32))
    target = torch.empty(codes.shape, device=device)
    dequantize_into(target, packed, torch.full((2, 3, 2), 0.5), torch.full((2, 3, 2), -1.0), Scheme(32, bits, "affine"))
    assert np.array_equal(target.cpu().numpy(), codes * 0.5 - 1)
