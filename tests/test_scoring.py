"""The scorers of `eval` and `bench`, and the statistics of their marks."""

import json
import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_dgemma.measuring.evaluation.statistics import fewest_rows, paired_difference, share_interval
from mlx_dgemma.measuring.shared import scoring

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=8,
)


def marks(gained, lost, both):
    return [True] * gained + [False] * lost + [True] * both, [False] * gained + [True] * lost + [True] * both


@pytest.mark.parametrize(
    ("answer", "match", "right", "wrong"),
    [
        ("Paris", "text", [" Paris\n", "```\nParis\n```"], ["paris", "Paris.", "It is Paris", ""]),
        ("a  \r\n  b", "text", ["a\n  b"], ["a\nb", "a b"]),
        ("le\u00a0caf\u00e9", "text", ["le cafe\u0301"], ["le cafe"]),
        ("```py\nx = 1\n```", "text", ["```py\nx = 1\n```"], ["```py\nx = 2\n```"]),
        ("007", "text", ["007"], ["7"]),
        ("79 80", "text", ["79 80"], ["80"]),
        ("3901", "number", ["47 x 83 = **3,901**.", "$3901.00", r"\boxed{3{,}901}"], ["3901 or 3911", "3,9010", ""]),
        ("-5", "number", ["It is \N{MINUS SIGN}5", "x = -5", "-$5"], ["5", "3-5", "- 5 apples"]),
        ("0.75", "number", ["3/4", "about .75", "7.5e-1"], ["75", "0.751", "1/4"]),
        ("9 + 9 = 18\n#### 18", "number", ["She makes $18."], ["9"]),
        (r"So it is $\boxed{12}$.", "number", ["12"], ["2"]),
        ('{"a": 1, "b": [true]}', "json", ['So:\n```json\n{"b":[true],"a":1.0}\n```'], ['{"a":1,"b":[1]}', '{"a":1}']),
        ("```json\n[1, 2]\n```", "json", ["[1,2]"], ["[2, 1]", "[1, 2", '["1", 2]', "[" * 100_000]),
    ],
)
def test_each_scorer_takes_the_right_replies_and_no_others(answer, match, right, wrong):
    assert scoring.suggest_match(answer) == match
    same = getattr(scoring, f"same_{match}")
    assert [reply for reply in [*right, *wrong] if same(reply, answer)] == right


def test_calls_match_by_name_and_arguments_in_any_order():
    one, other = {"name": "f", "arguments": {"x": 1, "y": "a"}}, {"name": "g", "arguments": {}}
    assert scoring.same_calls([other, {"name": "f", "arguments": {"y": "a", "x": 1.0}}], [one, other])
    changed = [one | {"name": "g"}, one | {"arguments": {"x": True, "y": "a"}}, one | {"arguments": {"x": 1}}]
    for made in ([one], [one, one], [one, other, other], *([each, other] for each in changed)):
        assert not scoring.same_calls(made, [one, other])


@given(st.text(max_size=20), st.integers(-(10**12), 10**12), st.integers(0, 99), st.sampled_from(["", ","]))
def test_a_number_that_ends_any_text_is_read(before, whole, cents, separator):
    expected = whole + Fraction(cents, 100) * (-1 if whole < 0 else 1)
    assert scoring.last_number(f"{before} = {whole:{separator}}.{cents:02}.") == expected


@given(st.text("0123456789,./-e#`{}[] \n\\\u0663", max_size=30) | st.text(max_size=30) | st.just("9" * 5000))
def test_any_answer_matches_itself_in_the_way_that_it_suggests(answer):
    assert getattr(scoring, f"same_{scoring.suggest_match(answer)}")(answer, answer)


@given(JSON)
def test_json_matches_however_it_is_laid_out(value):
    answer = json.dumps(value)
    assert scoring.same_json(json.dumps(value, indent=2, sort_keys=True, ensure_ascii=False), answer)
    assert not scoring.same_json(json.dumps([value]), answer)


def test_wilsons_interval_is_where_the_score_test_accepts():
    for right, rows in ((1, 29), (15, 148), (81, 263)):
        for end in vars(share_interval(right, rows)).values():
            assert abs(right - rows * end) / math.sqrt(rows * end * (1 - end)) == pytest.approx(1.959964)
    assert (share_interval(0, 20).low, share_interval(20, 20).high) == (0, 1)
    assert share_interval(0, 20).high == pytest.approx(0.1611, abs=1e-4)


@pytest.mark.parametrize(("gained", "lost", "both"), [(3, 9, 30), (0, 4, 44), (7, 1, 2), (0, 0, 48), (5, 5, 0)])
def test_a_differences_interval_is_where_the_score_test_accepts(gained, lost, both):
    """The share of lost rows that is likeliest for each end is found here by search, not by the formula."""
    rows, interval = gained + lost + both, paired_difference(*marks(gained, lost, both)).interval
    assert interval.low < (gained - lost) / rows < interval.high
    for end in (interval.low, interval.high):
        losses = np.linspace(max(0, -end) + 1e-12, (1 - end) / 2 - 1e-12, 200_001)
        likelihood = gained * np.log(losses + end) + lost * np.log(losses) + both * np.log(1 - 2 * losses - end)
        variance = rows * (2 * losses[likelihood.argmax()] + end - end**2)
        assert abs(gained - lost - rows * end) / math.sqrt(variance) == pytest.approx(1.96, abs=1e-3)


def test_only_an_uneven_split_is_more_than_chance():
    five, six, mixed = (paired_difference(*marks(*counts)) for counts in ((5, 0, 9), (0, 6, 9), (2, 8, 0)))
    assert [five.p_value, six.p_value, mixed.p_value] == pytest.approx([2 / 32, 2 / 64, 2 * (1 + 10 + 45) / 1024])
    assert five.could_be_chance and mixed.could_be_chance and not six.could_be_chance
    assert paired_difference(*marks(0, 0, 5)).p_value == 1 and paired_difference(*marks(9000, 7000, 0)).p_value < 1e-9


@pytest.mark.parametrize("margin", [0.1, 0.02])
def test_the_fewest_rows_are_those_that_bring_the_interval_within_the_margin(margin):
    rows = fewest_rows(margin)
    enough, too_few = (paired_difference(*marks(0, 0, count)).interval.low for count in (rows, rows - 1))
    assert too_few <= -margin < enough
