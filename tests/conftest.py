import gc
import os
import random
import shutil
import signal
import tempfile
from pathlib import Path
from typing import NamedTuple

# The tests run one process per core, and reach no Hub but their own.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["HF_HUB_OFFLINE"] = "1"
# On recent NVIDIA and Apple GPUs, float32 products would otherwise run at a lower precision.
os.environ["MLX_ENABLE_TF32"] = "0"
# The user's stored tuning is neither read nor written. The folder is deleted at exit.
os.environ["XDG_STATE_HOME"] = (_state := tempfile.TemporaryDirectory(prefix="mlx-dgemma-tests-")).name
os.environ["XDG_CONFIG_HOME"] = _state.name  # nor are their saved defaults read

import hypothesis
import pytest

import mlx_dgemma

from .checkpoints import build_checkpoint
from .served import serving

# A shell starts a background job with Ctrl-C ignored, and several tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all of torch and transformers


@pytest.fixture(scope="session", autouse=True)
def commands_without_torch():
    """Processes that the tests start see the base install. It also spares each of them two seconds of imports."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).with_name("without_torch")), prepend=os.pathsep)
        yield


@pytest.fixture(autouse=True)
def repeatable_entropy(monkeypatch):
    """Requests without a seed still differ from each other, but alike in every run of a test."""
    monkeypatch.setattr("numpy.random.bit_generator.randbits", random.Random(0).getrandbits)


class Pair(NamedTuple):
    """One random checkpoint, in both implementations. Tests must not change it."""

    folder: object
    reference: object
    model: object
    tokenizer: object


@pytest.fixture(scope="session")
def build_pair(tmp_path_factory):
    built = {}

    def build(shape="plain", **overrides):
        key = repr((shape, overrides))
        if key not in built:
            folder = tmp_path_factory.mktemp(shape)
            reference = build_checkpoint(folder, shape, **overrides)
            built[key] = Pair(folder, reference, *mlx_dgemma.load(folder, dtype="float32"))
        return built[key]

    return build


@pytest.fixture(scope="session")
def pair(build_pair):
    return build_pair()


@pytest.fixture
def folder(pair, tmp_path):
    """A copy of the plain checkpoint that a test may damage."""
    return shutil.copytree(pair.folder, tmp_path / "checkpoint")


@pytest.fixture(params=["metal-path", "cpu-shortcut"])
def each_path(request, monkeypatch):
    monkeypatch.setenv("MLX_DGEMMA_CPU_SHORTCUT", "1" if request.param == "cpu-shortcut" else "0")


@pytest.fixture(scope="session")
def server(pair, tmp_path_factory):
    with serving(pair.folder, tmp_path_factory.mktemp("server") / "log") as started:
        yield started
