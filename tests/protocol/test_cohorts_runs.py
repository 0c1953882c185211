"""Whole runs with fixed cohorts."""

import numpy as np
import pytest
from core_tasks import Homing

import dppfl

PATIENT = {"silence": 60, "join": 60}


@pytest.fixture
def run(tmp_path):
    def run(task, **settings):
        usual = {"clients": 12, "rounds": 2, "cohort_size": 4, "deadlines": PATIENT}
        return dppfl.run(task, out=tmp_path / "run", progress=False, **usual | settings)

    return run


def test_honest_cohorts_all_count_and_groups_stay_inside_them(run):
    wishes = {"client-0": {"client-13": 2}, "client-13": {"client-0": 2}}
    result = run(task := Homing(), clients=14, willingness=wishes)

    cohorts = [set(range(4)), set(range(4, 9)), set(range(9, 14))]
    for each in result.rounds:
        assert each.clients == list(range(14))
        assert all(any(cohort >= set(group) for cohort in cohorts) for group in each.groups[0])
    np.testing.assert_allclose(result.weights["w"], task.after([range(14)] * 2), atol=1e-8)
    assert result.weights["steps"] == 2


@pytest.mark.parametrize("factor", [-10, -1, 500])
def test_poisoned_cohorts_leave_no_trace_even_as_a_majority(run, factor):
    task = Homing(dict.fromkeys((1, 9), lambda move: factor * move))
    result = run(task)

    for each in result.rounds:
        assert each.clients == [4, 5, 6, 7]
        assert each.dropped == dict.fromkeys([0, 1, 2, 3, 8, 9, 10, 11], "cohort_rejected")
    np.testing.assert_allclose(result.weights["w"], task.after([range(4, 8)] * 2), atol=1e-8)


def test_a_huge_update_is_rejected_though_the_score_is_blind_to_scale(run):
    class Signs(Homing):
        def holdout_score(self, weights):
            return np.mean(weights["w"] > 0)

    result = run(Signs({0: lambda move: 100 * move}), rounds=1)
    assert result.rounds[0].clients == list(range(4, 12))


def test_the_model_stands_still_when_every_cohort_hurts(run):
    class Turning(Homing):
        def train(self, weights, context):
            if context.round == 2:
                self.poison = dict.fromkeys((0, 4, 8), lambda move: -50 * move)
            return super().train(weights, context)

    result = run(task := Turning(), server={"optimizer": "momentum"})
    assert [each.clients for each in result.rounds] == [list(range(12)), []]
    np.testing.assert_allclose(result.weights["w"], task.after([range(12)]), atol=1e-8)


def test_a_run_that_accepts_no_cohort_at_all_fails(run):
    with pytest.raises(dppfl.RunError, match="rejected every cohort"):
        run(Homing(dict.fromkeys((0, 4, 8), lambda move: -50 * move)))


def test_cohorts_that_only_help_together_are_accepted(run):
    lean = {client: (lambda move, c=client: move + (2 if c < 4 else -2)) for client in range(8)}
    result = run(Homing(lean), clients=8)
    assert [each.clients for each in result.rounds] == [list(range(8))] * 2


def test_a_poisoned_model_that_breaks_the_metric_costs_only_its_cohort(run):
    class Brittle(Homing):
        def holdout_score(self, weights):
            if weights["w"].min() < 0:
                raise ValueError("no logarithm of that")
            return super().holdout_score(weights)

    result = run(Brittle({0: lambda move: -50 * move}), rounds=1)
    assert result.rounds[0].clients == list(range(4, 12))


def test_one_absent_client_costs_its_whole_cohort(run):
    def fail(move):
        raise OSError("the disk is gone")

    [only] = run(Homing({5: fail}), rounds=1).rounds
    assert only.clients == [0, 1, 2, 3, 8, 9, 10, 11]
    assert only.dropped == {5: "task_error"} | dict.fromkeys([4, 6, 7], "cohort_incomplete")


def test_dropouts_never_split_a_cohort(run):
    deadlines = {"silence": 0.5, "join": 60}
    result = run(task := Homing(), clients=20, rounds=3, dropout=0.1, seed=1, deadlines=deadlines)

    counted = [each.clients for each in result.rounds if each.committed]
    assert any(len(clients) < 20 for clients in counted)
    for clients in counted:
        assert clients == [c for c in range(20) if c - c % 4 in clients]
    assert all(len(each.groups) <= 1 for each in result.rounds)
    np.testing.assert_allclose(result.weights["w"], task.after(counted), atol=1e-8)


def test_a_large_client_is_capped_within_its_own_cohort(run):
    class Uneven(Homing):
        def samples(self, client):
            return 1000 if client in (0, 4) else 10

    result = run(task := Uneven(), rounds=1, weighting="samples")
    shares = [0, 0, 4, 4, *range(12)]
    np.testing.assert_allclose(result.weights["w"], task.after([shares]), atol=1e-7)


@pytest.mark.parametrize(
    ("holdout_score", "settings", "message"),
    [
        (lambda weights: None, {}, "needs a hold-out set"),
        (lambda weights: 1 / 0, {}, r"holdout_score\(\) failed"),
        (None, {"cohort_size": 3}, "cohort_size"),
        (None, {"cohort_size": 13}, "exceeds clients"),
    ],
)
def test_unworkable_settings_are_refused_before_anything_is_written(
    run, tmp_path, holdout_score, settings, message
):
    task = Homing()
    if holdout_score:
        task.holdout_score = holdout_score
    with pytest.raises(dppfl.InputError, match=message):
        run(task, **settings)
    assert not any(tmp_path.iterdir())


def test_a_committer_that_lost_its_holdout_data_stops_and_can_resume(run):
    class Forgetful(Homing):
        trained = False

        def train(self, weights, context):
            self.trained = True
            return super().train(weights, context)

        def holdout_score(self, weights):
            return None if self.trained else super().holdout_score(weights)

    with pytest.raises(dppfl.RunError, match="no hold-out data"):
        run(Forgetful(), rounds=1)
    assert run(Homing(), rounds=1).rounds[0].clients == list(range(12))
