"""What speculation and `auto` choose, in counted passes at the latencies of an M2 Max."""

import pytest

from benchmarks.decoding_cost import Simulation, edited, unguessable
from mlx_dgemma import SamplerConfig, batch_generate, complete
from mlx_dgemma.config.model import parse_config
from mlx_dgemma.config.published import FULL_SIZE_CONFIG
from mlx_dgemma.config.tuning import M2_MAX_LATENCIES, Latencies, estimated_latencies
from mlx_dgemma.distributed.latencies import shared_latencies
from mlx_dgemma.model.group import Group
from mlx_dgemma.sampling import auto

from .runners import script_replies

TOKEN_MS, HOST_MS = 14, 0.5
STEP_MS = 300 + HOST_MS  # a step waits for the one before it, and a token does not


@pytest.fixture(scope="module")
def simulation():
    return Simulation()


def test_a_short_reply_never_pays_for_a_canvas(simulation):
    assert simulation.cost(unguessable(12), decoding="diffusion") == (5 * STEP_MS, 5)
    assert simulation.cost(unguessable(64), decoding="auto") == (65 * TOKEN_MS, 65)


@pytest.mark.parametrize("steps", [5, 14, 30])
def test_auto_stays_near_the_cheaper_way(simulation, steps):
    for length, bound in ((192, 3), (4000 if steps == 5 else 1500, 1.25)):
        canvases = length // 256 + 1
        best = min((length + 1) * TOKEN_MS, (canvases * (steps + 1) - 1) * STEP_MS)
        cost = simulation.cost(unguessable(length), steps, decoding="auto").ms
        assert cost <= bound * best and cost != (length + 1) * TOKEN_MS  # it did try one


@pytest.mark.parametrize("decoding", ["causal", "auto"])
def test_an_edit_finds_its_place_again_after_each_change(simulation, decoding):
    file = unguessable(1000)
    cost = simulation.cost(edited(file, seed=0), prompt=[*file, 2], decoding=decoding)
    assert cost.ms < 1000 * TOKEN_MS / 3


@pytest.mark.parametrize(("host_ms", "penalty", "guesses"), [(0, None, True), (40, None, False), (40, 0.1, True)])
def test_a_guess_must_also_pay_for_the_host_that_a_queued_token_hides(host_ms, penalty, guesses):
    """With a penalty no token is queued ahead, so the host is no reason not to guess."""
    simulation, text = Simulation(), "a b c"
    simulation.model.latencies = Latencies([1, 64], [10.0, 11.0], host_ms)
    options = {"decoding": "causal", "prediction": text, "presence_penalty": penalty}
    assert (simulation.cost(simulation.encode(text), **options).passes < 4) == guesses


def test_a_slow_host_makes_auto_leave_out_a_canvas_that_would_pay():
    simulation, passes = Simulation(), []
    for host_ms in (0, 500):
        simulation.model.latencies = Latencies([1, 256], [10.0, 100.0], host_ms)
        passes.append(simulation.cost(unguessable(500), decoding="auto").passes)
    assert passes[0] < 250 and passes[1] == 501


def test_on_several_macs_the_slowest_and_the_exchanges_count():
    text, slow = parse_config(FULL_SIZE_CONFIG).text, estimated_latencies("Apple M3 Pro")
    alike, unlike = (shared_latencies([M2_MAX_LATENCIES, other], text, 2) for other in (M2_MAX_LATENCIES, slow))
    # Within a tenth of what benchmarks/sharding.py estimates from counted graphs.
    assert (alike.of(1), alike.of(256), unlike.of(256)) == pytest.approx((40, 234, 574), rel=0.1)
    simulation = Simulation()
    simulation.model.latencies = alike
    assert simulation.cost(unguessable(1000), 14, decoding="auto").passes < 300  # one Mac gives such canvases up


def test_a_useless_prediction_is_soon_dropped(simulation):
    reply = simulation.encode("a b c d e f g h i j k l m n o p q r s t u v w x y z")
    cost = simulation.cost(reply, decoding="causal", prediction="a z y x w v u t s r q p o n m l k j i h g f e d c b")
    assert cost.ms < 1.1 * 27 * TOKEN_MS


@pytest.fixture
def cheap_canvases(pair, monkeypatch):
    """A canvas pays for up to 7 steps when it runs alone."""
    monkeypatch.setattr(pair.model, "latencies", Latencies([1, 16], [10.0, 20.0]))
    monkeypatch.setattr(auto, "SHORT_REPLY", 4)


def test_auto_writes_one_reply_across_both_ways(pair, monkeypatch, cheap_canvases):
    text = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQ"
    steps = script_replies(monkeypatch, pair, text + "<turn|>")
    reply = complete(*pair[2:], [2], decoding="auto", logprobs=0)
    assert (reply.text, reply.causal_passes, reply.canvases) == (text, 12, 2)
    assert steps[11:] == [(11, 1), (12, 16), (12, 16), (28, 16), (28, 16)]
    assert [each.token for each in reply.logprobs] == reply.tokens


def test_a_canvas_that_does_not_settle_is_given_up_and_leaves_no_trace(pair, cheap_canvases):
    options = {"seed": 0, "max_tokens": 30, "temperature": 2}
    reply = complete(*pair[2:], "hi", decoding="auto", sampler=SamplerConfig(max_denoising_steps=48), **options)
    assert reply.tokens == complete(*pair[2:], "hi", decoding="causal", **options).tokens
    assert (reply.denoising_steps, reply.canvases, reply.converged) == (7, 0, True)


def test_company_makes_causal_tokens_cheaper_but_cannot_change_a_seeded_reply(pair, cheap_canvases, monkeypatch):
    monkeypatch.setattr(Group, "seed", lambda _, given: given or 0)  # which the requests without one do not know
    options = {"decoding": "auto", "max_tokens": 28, "temperature": 9, "speculate": False, "retry_empty": False}
    alone = complete(*pair[2:], "hi", seed=0, **options)
    seeded, *others = batch_generate(*pair[2:], ["hi"] * 6, seed=[0] + [None] * 5, **options).responses
    assert seeded.tokens == alone.tokens and seeded.canvases == alone.canvases == 1
    assert not any(reply.denoising_steps for reply in others)
