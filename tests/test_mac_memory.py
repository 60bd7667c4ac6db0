"""The real model's sizes on Macs of each size, which only `device_info` tells apart."""

from types import SimpleNamespace

import mlx.core as mx
import pytest

from mlx_dgemma.config.model import parse_config
from mlx_dgemma.config.published import FULL_SIZE_CONFIG
from mlx_dgemma.engine.ledger import Ledger, PassNeeds
from mlx_dgemma.model.memory import in_flight_bytes, workspace_bytes
from mlx_dgemma.system.device import memory_budget
from mlx_dgemma.system.macs import WORKING_SETS, advise_on_memory
from mlx_dgemma.text.prompt import PromptTooLongError

CONFIG = parse_config(FULL_SIZE_CONFIG)
FOUR_BITS = SimpleNamespace(
    network=SimpleNamespace(config=CONFIG, dtype=mx.float16),
    memory_limit=memory_budget,
    held_bytes=lambda with_vision=False: 15_410_000_000 + (1_140_000_000 if with_vision else 0),
)


@pytest.fixture
def mac(monkeypatch):
    def become(memory, working_set=None):
        info = {"memory_size": memory << 30, "max_recommended_working_set_size": working_set or WORKING_SETS[memory]}
        monkeypatch.setattr(mx, "device_info", lambda: info)

    monkeypatch.delenv("MLX_DGEMMA_MEMORY_GB", raising=False)
    return become


def admit(tokens, images=0):
    return Ledger(FOUR_BITS).require_fit(tokens, PassNeeds(256, with_vision=bool(images)))


def test_an_image_on_a_24_gb_mac_is_refused_with_a_remedy_that_works(mac):
    mac(24)
    assert admit(300) > 16_384
    with pytest.raises(ValueError, match=r"17.2 GB.*vision tower.*iogpu.wired_limit_mb=17408`.*--q-bits 3") as refusal:
        admit(300, images=1)
    assert "Shorten" not in str(refusal.value) and not isinstance(refusal.value, PromptTooLongError)
    mac(24, working_set=17408 << 20)
    assert admit(300, images=1) > 300 + 256


def test_a_long_prompt_is_told_the_limit_that_holds_it(mac):
    mac(24)
    with pytest.raises(PromptTooLongError, match="Shorten it.*iogpu.wired_limit_mb=18432`"):
        admit(100_000)
    mac(24, working_set=18432 << 20)
    assert admit(100_000) > 100_000 + 256


def test_no_limit_is_advised_that_would_starve_macos_or_have_no_effect(mac, monkeypatch):
    mac(16)
    assert "sysctl" not in (advice := advise_on_memory(15_410_000_000)) and "convert -q" in advice
    mac(24)
    monkeypatch.setenv("MLX_DGEMMA_MEMORY_GB", "10")
    assert "sysctl" not in (advice := advise_on_memory(15_410_000_000)) and "MLX_DGEMMA_MEMORY_GB" in advice


def test_the_estimate_allows_for_eleven_command_buffers(monkeypatch):
    def estimate():
        return workspace_bytes(CONFIG.text, mx.float16, 256), in_flight_bytes(CONFIG.text, mx.float16)

    least, more = estimate()
    monkeypatch.setattr("mlx_dgemma.model.memory._COMMAND_BUFFER_ELEMENTS", 0)
    one_buffer = 2 * 50 * 2**20
    assert (least - estimate()[0], more) == (one_buffer, 10 * one_buffer)
