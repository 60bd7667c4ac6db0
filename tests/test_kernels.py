"""The mechanism: a kernel's check of itself, its switches, and what the tests' stand-in for Metal notices."""

import mlx.core as mx
import pytest

from mlx_dgemma.model.kernels import kernel
from mlx_dgemma.model.kernels.kernel import Kernel, Shader

from .metal import HAS_METAL, assert_equals_plain, assert_needs_each_barrier, executing

# Reverses 64 values. `fault` chooses a mistake, so that one build serves every test.
REVERSE = Shader(
    "reverse",
    inputs="x fault",
    outputs="y",
    source="""
    threadgroup float held[64];
    const uint i = thread_index_in_threadgroup;
    held[i] = float(x[i]);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (fault == 2 && i < 5) held[i] = simd_sum(held[i]);
    if (fault != 3 || i > 0) y[i] = T(held[63 - i] + float(fault == 1));
    if (fault == 4) y[64] = T(0.0f);
    """,
)
ON_ONE = {"outputs": [((64,), mx.float32)], "groups": (1, 1), "threads": 64}
X = mx.array(list(range(64)), mx.float32)


def reversing(fault=0, shader=REVERSE):
    return Kernel("reversing", lambda x: x[::-1], lambda x: shader(x, mx.array(fault), **ON_ONE)[0], lambda _: [(X,)])


def test_a_sound_kernel_checks_itself_once_and_then_runs(caplog):
    reverse = reversing()
    with executing() as calls:
        assert [reverse(True, X).tolist() for _ in range(3)] == [X[::-1].tolist()] * 3
    assert calls == {"reverse": 1 + 3} and not caplog.records


@pytest.mark.parametrize(
    ("subject", "reason"),
    [(reversing(1), "results differ"), (reversing(0, Shader("broken", "x fault", "y", "y[0] = z;")), "does not build")],
)
def test_a_faulty_kernel_gives_way_to_the_plain_graph_with_one_warning(caplog, subject, reason):
    with executing() as calls:
        assert [subject(True, X).tolist() for _ in range(3)] == [X[::-1].tolist()] * 3
    (warning,) = caplog.messages
    assert "The reversing kernel is off" in warning and reason in warning and calls.total() == 1


def test_a_variant_or_the_environment_turns_a_kernel_off(monkeypatch):
    with executing() as calls:
        assert reversing(1)(False, X).tolist() == X[::-1].tolist()
        monkeypatch.setenv("MLX_DGEMMA_KERNELS", "0")
        monkeypatch.setattr(kernel, "are_allowed", kernel.are_allowed.__wrapped__)  # a process reads it once
        assert reversing(1)(True, X).tolist() == X[::-1].tolist()
    assert not calls


def test_a_missing_barrier_is_noticed():
    assert_needs_each_barrier(reversing(), REVERSE, X, tolerance=0)


@pytest.mark.skipif(HAS_METAL, reason="On a GPU these are undefined.")
@pytest.mark.parametrize(("fault", "message"), [(2, "only some lanes"), (3, "depends on the order"), (4, "outside")])
def test_other_undefined_behaviour_is_noticed(fault, message):
    with pytest.raises(AssertionError, match=message):
        assert_equals_plain(reversing(fault), X, tolerance=0)


def test_source_that_fails_for_a_small_input_does_not_build():
    shader = Shader("named_space", "x fault", "y", "const device T* own = x; y[0] = own[0];")
    with executing(), pytest.raises(RuntimeError):
        mx.eval(shader(X[:2], mx.array(0), **ON_ONE))
