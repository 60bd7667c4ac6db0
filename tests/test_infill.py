"""Templates with slots."""

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mlx_dgemma
from mlx_dgemma import PromptCache, SamplerConfig, Slot, infill
from mlx_dgemma.sampling.blanks import BlanksStep, weigh_options
from mlx_dgemma.text.forms import Blank

from .checkpoints import END_TOKENS, ID, MARKERS, SHARED, needs_shared
from .oracle import reference_logits
from .runners import Watching, give_runner

TWO_STEPS = SamplerConfig(max_denoising_steps=2)


class Watch:
    """Records what the model is shown, and can make it write `says` at every position of the reply."""

    def __init__(self, monkeypatch, pair, says=None):
        self.canvases, self.conditionings = [], []
        embed, self._runner = pair.model.network.embed_canvas, give_runner(monkeypatch, Watching())

        def watched(_, canvas, conditioning):
            self.canvases.append(canvas.tolist())
            self.conditionings.append(conditioning)
            return embed(canvas, conditioning)

        def scripted(_, hidden):
            step = self._runner.works[-1].steps[0]
            rows = range(len(hidden))
            if isinstance(step, BlanksStep):
                rows = [row for blank in step.blanks for row in Blank(*blank).rows]
            script = pair.tokenizer.encode(says)[len(self.committed) :] + [0] * step.rows
            wanted = [script[row] for row in rows]
            second_best = mx.arange(512) == pair.tokenizer.encode("?")[0]
            return mx.where(mx.arange(512) == mx.array(wanted)[:, None], 25.0, mx.where(second_best, 5.0, -20.0))

        monkeypatch.setattr(type(pair.model.network), "embed_canvas", watched)
        if says is not None:
            monkeypatch.setattr(type(pair.model.network), "head", scripted)

    @property
    def committed(self):
        works = self._runner.works
        return [token for work in works for token in work.tokens][len(works[0].prompt.tokens) :]


def test_fixed_text_is_pinned_at_every_step_on_both_sides_of_a_slot(pair, monkeypatch):
    watch = Watch(monkeypatch, pair)
    result = infill(*pair[2:], "hi", ["a", "b", Slot(max_tokens=3), "cd"], seed=0)
    before, after = pair.tokenizer.encode("ab"), pair.tokenizer.encode("cd<turn|>")
    assert [(canvas[:2], canvas[5:8]) for canvas in watch.canvases] == [(before, after)] * 4
    assert len({tuple(canvas[2:5]) for canvas in watch.canvases}) == 4
    assert mx.allclose(watch.conditionings[1][5:8], pair.model.network.embed(mx.array(after)))
    assert result.text == f"ab{result.slots[0].text}cd"
    assert (result.denoising_steps, result.converged, result.slots[0].probabilities) == (4, False, None)


def test_a_banned_marker_has_no_probability_even_where_all_else_is_at_the_softcaps_floor(pair, monkeypatch):
    watch = Watch(monkeypatch, pair)
    only_markers = mx.where(mx.arange(512) == ID["<|turn>"], 1e4, -1e4)
    monkeypatch.setattr(
        type(pair.model.network), "head", lambda _, hidden: mx.broadcast_to(only_markers, (len(hidden), 512))
    )
    sampler = SamplerConfig(max_denoising_steps=3, entropy_bound=1e9, canvas_length=128)
    infill(*pair[2:], "hi", [Slot(max_tokens=100)], seed=0, sampler=sampler)
    sampled = {token for canvas in watch.canvases[1:] for token in canvas[:100]}
    assert len(sampled) > 100 and sampled & set(range(len(MARKERS))) <= {0, *END_TOKENS}


def test_a_template_of_choices_takes_one_narrow_pass(build_pair, monkeypatch):
    pair = build_pair(canvas_length=64)
    watch = Watch(monkeypatch, pair, says="a:y")
    result = infill(*pair[2:], "hi", ["a:", Slot(choices=["n", "y"])])
    assert (result.text, result.converged, [len(canvas) for canvas in watch.canvases]) == ("a:y", True, [16])


def test_a_prompt_that_decides_nothing_gives_no_certainty_and_a_rerun_the_same(build_pair):
    pair = build_pair(update_scale=0.05, embedding_std=0.5)  # it repeats its input, so a last step is sure of itself
    template = [Slot(choices=["a", "b"]), " as", Slot(max_tokens=2)]
    first, second = (infill(*pair[2:], "hi", template).slots[0] for _ in range(2))
    assert first == second and first.coverage < 0.01 and max(first.probabilities.values()) < 0.99


def test_a_free_slot_ends_early_and_holds_no_marker(pair, monkeypatch):
    Watch(monkeypatch, pair, says="[x<pad>z][<|channel>y<eos>z][abc]")
    template = ["[", Slot(max_tokens=3), "][", Slot(max_tokens=4), "][", Slot(max_tokens=3), "]"]
    result = infill(*pair[2:], "hi", template, sampler=SamplerConfig(canvas_length=24))
    assert (result.text, result.converged) == ("[x][?y][abc]", True)


def test_choices_that_span_tokens_and_share_their_first(pair, monkeypatch):
    Watch(monkeypatch, pair, says="1: cat, 2: no<pad>.")
    template = ["1: ", Slot(choices=["car", "cat", "dog"]), ", 2: ", Slot(choices=["not", "no"]), "."]
    result = infill(*pair[2:], "hi", template)
    assert result.text == "1: cat, 2: no."
    assert result.slots[0].probabilities == pytest.approx({"car": 0, "cat": 1, "dog": 0}, abs=1e-6)
    assert result.slots[1].probabilities == pytest.approx({"not": 0, "no": 1}, abs=1e-6)


def test_probabilities_are_the_references_for_noise_in_every_slot_and_the_choice_is_then_pinned(pair, monkeypatch):
    watch = Watch(monkeypatch, pair)
    template = ["x", Slot(choices=["a", "b", "c"]), "y", Slot(max_tokens=1)]
    slot = infill(*pair[2:], [2, 40], template, sampler=SamplerConfig(max_denoising_steps=2, t_max=2.0)).slots[0]
    reads, steps = watch.canvases[:4], watch.canvases[4:]
    weights = np.exp([reference_logits(pair.reference, [2, 40], canvas)[1] for canvas in reads])
    own = weights[:, pair.tokenizer.encode("abc")]
    assert list(slot.probabilities.values()) == pytest.approx((own.T / own.sum(axis=1)).mean(axis=1), abs=1e-4)
    assert slot.coverage == pytest.approx((own.sum(axis=1) / weights.sum(axis=1)).mean(), rel=1e-3)
    assert watch.conditionings[:4] == [None] * 4 and len({(canvas[1], canvas[3]) for canvas in reads}) == 4
    assert [pair.tokenizer.decode(canvas[:3]) for canvas in steps] == [f"x{slot.text}y"] * 2


def test_the_tree_of_choices():
    options = [(1,), (1, 2), (1, 3, 4), (5, 6, 7)]
    scores = np.log([[0.3, 1, 1], [0.3, 0.5, 1], [0.3, 0.1, 1e-9], [0.1, 1e-9, 1e-9]])
    shares, coverage = weigh_options(options, scores)
    assert [*shares, coverage] == pytest.approx([0.75 * 0.4, 0.75 * 0.5, 0.75 * 0.1, 0.25, 0.4])


def test_a_template_longer_than_a_canvas(pair, monkeypatch):
    reply = "A" * 20 + "b" * 30 + "C" * 9 + "dd" + "EEE" + "fff" + "G" * 20
    watch = Watch(monkeypatch, pair, says=reply)
    slots = [Slot(max_tokens=30), Slot(choices=["xx", "dd"]), Slot(max_tokens=3)]
    result = infill(*pair[2:], "hi", ["A" * 20, slots[0], "C" * 9, slots[1], "EEE", slots[2], "G" * 20])
    assert result.text == reply
    assert reply.startswith(pair.tokenizer.decode(watch.committed))
    assert "GGGG" in pair.tokenizer.decode(watch.canvases[-1])  # the last slot saw what follows it


texts = st.text("ab é<|>", max_size=20) | st.sampled_from(MARKERS)
choices = st.lists(st.text("abc", min_size=1, max_size=6), min_size=1, max_size=4, unique=True)
slots = st.builds(Slot, max_tokens=st.integers(1, 20)) | st.builds(Slot, choices=choices)


@settings(max_examples=20)
@given(st.lists(texts | slots, max_size=4), slots)
def test_any_template_keeps_its_text_and_each_choice_is_one_of_its_own(pair, parts, last):
    template = [*parts, last]
    result = infill(*pair[2:], "hi", template, seed=0, sampler=TWO_STEPS)
    filled = iter(result.slots)
    text = ""
    for part in template:
        slot = None if isinstance(part, str) else next(filled)
        text += part if slot is None else slot.text
        if slot and part.choices:
            assert tuple(slot.probabilities) == part.choices
            assert slot.text == max(slot.probabilities, key=slot.probabilities.get)
            assert sum(slot.probabilities.values()) == pytest.approx(1)
        elif slot:
            assert not any(marker in slot.text for marker in MARKERS)
    assert (result.text, next(filled, None)) == (text, None)


def test_markers_in_a_template_stay_text_and_a_seed_and_a_prompt_cache_work(pair, monkeypatch):
    watch, store, progress = Watch(monkeypatch, pair), PromptCache(), []
    options = {"seed": 3, "prompt_cache": store, "prompt_progress_callback": lambda *each: progress.append(each)}
    first, second = (infill(*pair[2:], [2, 40], ["<bos>", Slot(max_tokens=4)], **options) for _ in range(2))
    assert first == second
    assert progress == [(0, 2), (2, 2), (2, 2)]
    assert pair.tokenizer.decode(watch.canvases[0][:5], skip_special_tokens=True) == "<bos>"


@pytest.mark.parametrize(
    ("template", "options", "words"),
    [
        (lambda: "text", {}, "list of strings and Slot"),
        (lambda: ["text"], {}, "no Slot"),
        (lambda: [Slot(max_tokens=0)], {}, "max_tokens"),
        (lambda: [Slot(choices="yes")], {}, "list of strings"),
        (lambda: [Slot(choices=[])], {}, "choices"),
        (lambda: [Slot(choices=["a", "a"])], {}, "distinct"),
        (lambda: [Slot(choices=["abc"], max_tokens=2)], {}, "3 tokens"),
        (lambda: [Slot(choices=["a" * 17, "b"])], {}, "longer than the canvas"),
        (lambda: [Slot(max_tokens=5000)], {}, "5,000 tokens"),
        (lambda: [Slot()], {"stop": ["a"]}, "stop"),
        (lambda: [Slot()], {"sampler": SamplerConfig(fast=True)}, "fast"),
        (lambda: [Slot()], {"sede": 1}, "seed"),
    ],
)
def test_bad_input_is_named(pair, template, options, words):
    with pytest.raises((ValueError, TypeError), match=words):
        infill(*pair[2:], "hi", template(), **options)


@needs_shared
def test_a_trained_model_fills_its_slots():
    template = ["90 91 ", Slot(choices=["17", "92", "29"]), " 93", Slot(max_tokens=2), " 96 97", Slot(max_tokens=9)]
    result = infill(*mlx_dgemma.load(SHARED / "counter"), "count from 90", template, seed=0)
    assert result.text == "90 91 92 93 94 95 96 97 98 99"
    assert result.slots[0].probabilities["92"] > 0.99
