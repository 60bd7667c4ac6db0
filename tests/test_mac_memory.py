"""The real model's sizes on Macs of each size, which only `device_info` tells apart."""

import re

import mlx.core as mx
import pytest

from benchmarks.mac_memory import write_hollow_checkpoint
from mlx_dgemma import load
from mlx_dgemma.config.model import parse_config
from mlx_dgemma.config.published import FULL_SIZE_CONFIG
from mlx_dgemma.engine.ledger import PassNeeds
from mlx_dgemma.model.memory import in_flight_bytes, workspace_bytes
from mlx_dgemma.system.macs import WORKING_SETS, advise_on_memory
from mlx_dgemma.text.prompt import PromptTooLongError

CONFIG = parse_config(FULL_SIZE_CONFIG)


@pytest.fixture
def mac(monkeypatch):
    def become(memory, working_set=None):
        info = {"memory_size": memory << 30, "max_recommended_working_set_size": working_set or WORKING_SETS[memory]}
        monkeypatch.setattr(mx, "device_info", lambda: info)

    monkeypatch.delenv("MLX_DGEMMA_MEMORY_GB", raising=False)
    return become


@pytest.fixture(scope="module")
def four_bits(tmp_path_factory):
    return write_hollow_checkpoint(tmp_path_factory.mktemp("hollow"), 4)


def opened(folder, **options):
    """With the check of memory that the first use would make."""
    model, _ = load(folder, lazy=True, dtype="float16", **options)
    model.weights.require_fit()
    return model


def admit(model, tokens, images=0):
    return model.ledger.require_fit(tokens, PassNeeds(256, with_vision=bool(images)))


def advised(refusal, flag):
    return float(re.search(rf"{flag}[ =](\d+(\.\d+)?)", str(refusal.value))[1])


def test_a_24_gb_mac_holds_all_experts_and_still_takes_images_and_the_whole_context(mac, four_bits):
    mac(24)
    model = opened(four_bits)
    assert model.weights.resident_share == 1 and admit(model, 300, images=1) == 262_144
    mac(64)
    assert not opened(four_bits).weights.lendable_bytes


def test_there_an_image_is_refused_with_remedies_that_work_if_no_expert_may_leave(mac, four_bits):
    mac(24)
    model = opened(four_bits, resident_experts=1)
    assert model.weights.resident_share == 1 and admit(model, 300) > 16_384
    with pytest.raises(ValueError, match=r"17.2 GB.*vision tower.*iogpu.wired_limit_mb=17408`") as refusal:
        admit(model, 300, images=1)
    assert "Shorten" not in str(refusal.value) and not isinstance(refusal.value, PromptTooLongError)
    assert "convert" not in str(refusal.value)  # fewer than four bits spoil the model
    assert admit(opened(four_bits, resident_experts=advised(refusal, "--resident-experts")), 300, images=1) > 200_000
    mac(24, working_set=17408 << 20)
    assert admit(model, 300, images=1) > 300 + 256


def test_a_long_prompt_is_told_the_limit_that_holds_it(mac, four_bits):
    mac(24)
    model = opened(four_bits, resident_experts=1)
    with pytest.raises(PromptTooLongError, match="Shorten it.*iogpu.wired_limit_mb=18432`"):
        admit(model, 100_000)
    mac(24, working_set=18432 << 20)
    assert admit(model, 100_000) > 100_000 + 256


@pytest.mark.parametrize(("memory", "least_share", "tokens"), [(8, 8 / 128, 32_768), (16, 0.5, 262_144)])
def test_small_macs_stream_and_take_images(mac, four_bits, memory, least_share, tokens):
    mac(memory)
    model = opened(four_bits)
    assert least_share <= model.weights.resident_share < 1 and model.context_length >= tokens
    assert admit(model, 2048, images=1) > 2048 + 256
    request = model.ledger.cache_bytes(4096) + workspace_bytes(CONFIG.text, mx.float16, 256)
    assert 0.6e9 < WORKING_SETS[memory] - model.weights.held_bytes() - request < 0.8e9


def test_below_the_floor_the_refusal_gives_a_limit_that_works(four_bits):
    with pytest.raises(ValueError, match=r"With 1 of a layer's 128 experts.*more than the memory limit of 4.0") as low:
        opened(four_bits, memory_gb=4)
    assert "--resident-experts" not in str(low.value)
    assert admit(opened(four_bits, memory_gb=advised(low, "--memory-gb")), 256) >= 512


def test_a_share_that_does_not_fit_is_refused_with_one_that_does(mac, four_bits):
    mac(16)
    for share in (0.9, 1):
        with pytest.raises(ValueError, match="more than the memory limit of 11.5 GB") as refusal:
            opened(four_bits, resident_experts=share)
        by_hand = opened(four_bits, resident_experts=advised(refusal, "--resident-experts"))
        assert by_hand.weights.slots == opened(four_bits).weights.slots


def test_no_limit_is_advised_that_would_starve_macos_or_have_no_effect(mac, monkeypatch):
    mac(16)
    assert "sysctl" not in (advice := advise_on_memory(15_410_000_000)) and "too little" in advice
    mac(24)
    assert advise_on_memory(15_410_000_000, is_by_flag=True).endswith("use --memory-gb 15.5.")
    monkeypatch.setenv("MLX_DGEMMA_MEMORY_GB", "10")
    assert advise_on_memory(15_410_000_000).endswith("set MLX_DGEMMA_MEMORY_GB=15.5.")


def test_the_estimate_allows_for_eleven_command_buffers(monkeypatch):
    def estimate():
        return workspace_bytes(CONFIG.text, mx.float16, 256), in_flight_bytes(CONFIG.text, mx.float16)

    least, more = estimate()
    monkeypatch.setattr("mlx_dgemma.model.memory._COMMAND_BUFFER_ELEMENTS", 0)
    one_buffer = 2 * 50 * 2**20
    assert (least - estimate()[0], more) == (one_buffer, 10 * one_buffer)
