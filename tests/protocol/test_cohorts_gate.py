"""The verdicts that follow from recorded hold-out scores."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dppfl.protocol.cohort_gate import SETBACK_IN_TOLERANCES, accepted_pools, contenders
from dppfl.protocol.weighting import capped_counts
from dppfl.schemas.wire.decisions import Gate

TOLERANCE = 0.01


@pytest.mark.parametrize(
    ("baseline", "alone", "joined", "accepted"),
    [
        pytest.param(0.1, (0.9, 0.12), (0.9, 0.5), [0], id="poison that beats an untrained model"),
        pytest.param(0.9, (0.7, 0.8), (0.92, 0.8), [0, 1], id="poor alone, and good together"),
        pytest.param(0.9, (0.5, 0.6), (0.6, 0.6), [], id="all of them hurt"),
        pytest.param(0.9, (0.87, 0.1), (0.87, 0.1), [0], id="a small setback"),
        pytest.param(0.5, (None, 0.9), (0.9, 0.9), [1], id="no score alone"),
        pytest.param(0.5, (0.9, 0.8), (0.9, None), [0], id="no score together"),
        pytest.param(-1e300, (None,), (None,), [], id="no score at all"),
        pytest.param(0.5, (0.9, 0.8, 0.7), (0.9, 0.892, 0.884), [0, 1], id="small harms add up"),
        pytest.param(0.5, (0.8, 0.8), (0.8, 0.1), [0], id="a tie goes to the earlier cohort"),
    ],
)
def test_verdicts(baseline, alone, joined, accepted):
    verdicts = accepted_pools(Gate(baseline, alone, joined, (1.0,) * len(alone)), TOLERANCE)
    assert [pool for pool, ok in enumerate(verdicts) if ok] == accepted


@pytest.mark.parametrize(
    ("baseline", "alone", "sizes", "tried"),
    [
        pytest.param(
            0.1, (0.8, 0.85, 0.9), (1, 25, 25), [0], id="huge ones, though they score best"
        ),
        pytest.param(0.1, (0.8, 0.9), (1, 4), [1, 0], id="a larger one"),
        pytest.param(0.1, (0.2, 0.9), (0, 1), [1, 0], id="a tiny one that gains little"),
        pytest.param(0.9, (0.9, 0.89), (0, 1), [0, 1], id="a tiny one once scores have settled"),
    ],
)
def test_sizes(baseline, alone, sizes, tried):
    gate = Gate(baseline, alone, (0.9,) * len(alone), sizes)
    assert contenders(baseline, alone, sizes, TOLERANCE) == tried
    assert accepted_pools(gate, TOLERANCE) == [pool in tried for pool in range(len(alone))]


scores = st.none() | st.floats(0.8, 0.9)


@given(st.floats(0.8, 0.9), st.lists(st.tuples(scores, scores), min_size=1, max_size=8))
def test_what_is_accepted_scores_near_the_best_trial_and_the_old_model(baseline, pairs):
    gate = Gate(baseline, *zip(*pairs, strict=True), (1.0,) * len(pairs))
    verdicts = accepted_pools(gate, TOLERANCE)
    tried = contenders(baseline, gate.alone, gate.sizes, TOLERANCE)
    if accepted := [pool for pool in tried if verdicts[pool]]:
        final = gate.joined[accepted[-1]]
        assert final >= max(gate.joined[pool] or 0 for pool in tried) - TOLERANCE
        assert final >= baseline - SETBACK_IN_TOLERANCES * TOLERANCE


def test_no_client_outweighs_the_rest_of_its_cohort():
    cohorts = ["abcd", "efgh", "ijkl", "wxyz"]
    samples = dict.fromkeys("abcdefghijkl", 1) | {"a": 90, "e": 100}
    weights, capped = capped_counts(samples, cohorts)
    assert capped == ("a", "e")
    assert weights["a"] == weights["e"] == 3 * weights["b"] == 3 * weights["i"]
