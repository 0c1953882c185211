import json
from decimal import Decimal
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dppfl.protocol.grouping import form_groups
from dppfl.protocol.reputation import updated_reputations
from dppfl.protocol.weighting import capped_counts, weights_of

EXAMPLES = json.loads((Path(__file__).parent / "grouping.json").read_text())


def decimals(values):
    return {name: Decimal(value) for name, value in values.items()}


@pytest.mark.parametrize("case", EXAMPLES["grouping"])
def test_grouping_examples(case):
    reputation = decimals(case["reputation"])
    groups = form_groups(reputation, case["willingness"], case["third_member_score"])
    assert sorted(map(sorted, groups)) == sorted(map(sorted, case["groups"]))


def test_reputation_example():
    case = EXAMPLES["reputation"]
    reputation = dict.fromkeys(case["accuracy"], Decimal(case["start"]))
    for expected in case["after_each_round"]:
        accuracy, sensitivity = decimals(case["accuracy"]), Decimal(case["sensitivity"])
        reputation = updated_reputations(reputation, accuracy, sensitivity)
        assert reputation == decimals(expected)


@given(data=st.data(), count=st.integers(2, 25), third=st.integers(1, 9))
def test_everyone_is_in_one_pair_or_triple_whatever_the_order(data, count, third):
    names = [f"c{index}" for index in range(count)]
    reputation = {name: Decimal(data.draw(st.integers(1, 4))) for name in names}
    row = st.dictionaries(st.sampled_from([*names, "absent"]), st.integers(0, 2))
    willingness = data.draw(st.dictionaries(st.sampled_from(names), row))
    groups = form_groups(reputation, willingness, third)
    assert sorted(name for group in groups for name in group) == sorted(names)
    assert {len(group) for group in groups} <= {2, 3}
    backwards = dict(reversed(reputation.items())), dict(reversed(willingness.items()))
    assert form_groups(*backwards, third) == groups


def test_sample_weights_are_proportional_and_at_most_one():
    counts, capped = capped_counts({"a": 3_000_000, "b": 2_000_000, "c": 1_000_000})
    weights = weights_of(counts)
    assert capped == ()
    assert 0.5 < weights["a"] <= 1
    assert weights["a"] == 3 * weights["c"] == 1.5 * weights["b"]


def test_no_weight_exceeds_half_the_total():
    weights, capped = capped_counts({"a": 1, "b": 10**9, "c": 2})
    assert capped == ("b",)
    assert weights["b"] == weights["a"] + weights["c"]
