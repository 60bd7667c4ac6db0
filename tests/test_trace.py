"""The trace's format, and the figures that are taken from it."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from mlx_dgemma.cli.compare import compare
from mlx_dgemma.config.model import parse_config
from mlx_dgemma.config.published import FULL_SIZE_CONFIG
from mlx_dgemma.measuring.compare import metrics
from mlx_dgemma.measuring.shared import trace


@pytest.fixture(scope="module")
def path(pair, tmp_path_factory):
    path = tmp_path_factory.mktemp("trace") / "trace.safetensors"
    arguments = ["--reference", str(pair.folder), "--record", str(path), "--device", "cpu", "-p", "Hi"]
    assert CliRunner().invoke(compare, arguments).exit_code == 0
    return path


def rewritten(path, change):
    with safetensors.safe_open(path, framework="numpy") as file:
        ((key, text),) = file.metadata().items()
    header, tensors = json.loads(text), safetensors.numpy.load_file(path)
    change(header, tensors)
    safetensors.numpy.save_file(tensors, path.with_name("changed"), {key: json.dumps(header)})
    return path.with_name("changed")


@given(st.floats(0, 1, exclude_max=True))
def test_a_trace_cut_anywhere_is_refused(path, share):
    content = path.read_bytes()
    path.with_name("cut").write_bytes(content[: int(share * len(content))])
    with pytest.raises(ValueError, match="cut off or damaged"):
        trace.Trace(path.with_name("cut"))


@given(st.data())
def test_a_changed_byte_in_any_tensor_is_refused(path, data):
    content = bytearray(path.read_bytes())
    content[data.draw(st.integers(8 + int.from_bytes(content[:8], "little"), len(content) - 1))] ^= 1
    path.with_name("flipped").write_bytes(content)
    with pytest.raises(ValueError, match="checksum"):
        trace.Trace(path.with_name("flipped")).verify()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda header, _: header.update(format_version=2), "from a newer mlx-dgemma"),
        (lambda header, _: header.pop("seed"), "seed is missing"),
        (lambda header, _: header.update(prompts=[]), "holds no steps"),
        (lambda header, _: header["sampler"].update(t_max=-1), "t_max must be"),
        (lambda header, _: header["prompts"][0]["tokens"].append(512), "the prompt is out of range"),
        (lambda header, _: header["shapes"].update(vocab_size=[100]), "canvas is out of range"),
        (lambda header, _: header["shapes"].update(hidden_size=[8]), "self_conditioning has the shape"),
        (lambda _, tensors: tensors.pop("0.causal.tokens"), "the causal logits of 'prompt 1'"),
        (lambda _, tensors: tensors.pop("layers.canvas_pass"), "(the layers: "),
        (lambda _, tensors: tensors.pop("0.0.noise"), "canvas 1 of 'prompt 1'"),
    ],
)
def test_a_malformed_trace_is_an_error_before_any_model_is_looked_for(path, change, message):
    result = CliRunner().invoke(compare, ["--trace", str(rewritten(path, change)), "--model", "missing"])
    assert result.exit_code == 2 and message in result.output


def test_weights_are_no_trace(pair):
    with pytest.raises(ValueError, match="is not an mlx-dgemma trace"):
        trace.Trace(next(Path(pair.folder).glob("*.safetensors")))


@pytest.mark.parametrize(("dtype", "size"), [("float32", 4), ("bfloat16", 2)])
def test_a_canvas_of_the_real_shapes_at_the_step_cap_takes_at_most_150_mb(path, dtype, size):
    """Each tensor of a real trace, with every dimension scaled to the full-size model."""
    config = parse_config(FULL_SIZE_CONFIG)
    probes = trace.probe_count(config.text, config.sampler, dtype)
    total = 0
    for name, array in trace.Trace(path).canvas(0, 0)._asdict().items():
        if name.endswith(("_layers", "_positions")):
            shape = (31, probes, 2816) if array.ndim == 3 else (probes,)
        else:
            shape = (47, 256, 2816) if name == "self_conditioning" else (48, 256, *array.shape[2:])[: array.ndim]
        total += math.prod(shape) * (size if name in trace.ACTIVATIONS else array.itemsize)
    assert 80e6 < total <= 150e6


@given(st.integers(0, 1000), st.floats(0.01, 10))
def test_kl_is_that_of_the_top_tokens_and_the_rest_as_one(seed, spread):
    theirs, ours = np.random.default_rng(seed).normal(0, spread, (2, 1, 20))
    p, q = (np.exp(each / 0.5 - np.logaddexp.reduce(each / 0.5, axis=-1)) for each in (theirs, ours))
    theirs, ours, p, q = (each[:, np.argsort(-p[0])] for each in (theirs, ours, p, q))
    cut = metrics.ReplayedLogits(0.5, ours[:, :5], np.logaddexp.reduce(ours[:, 5:] / 0.5, axis=-1), None)
    lumped_p, lumped_q = (np.append(each[0, :5], each[0, 5:].sum()) for each in (p, q))
    (found,) = metrics.kl_divergence(
        metrics.ReferenceLogits(0.5, None, theirs[:, :5], np.log(p[:, 5:].sum(axis=-1))), cut
    )
    assert found == pytest.approx((lumped_p * np.log(lumped_p / lumped_q)).sum(), abs=1e-9)
    assert found <= (p * np.log(p / q)).sum() + 1e-9
