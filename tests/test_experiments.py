"""The experiments' own parts: attackers that really attack, and a baseline that really is one."""

import importlib
import json
import sys
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
from core_tasks import Homing

import dppfl

TWO_ROUNDS = Namespace(rounds=2, seed=0, data=None)


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module


@pytest.fixture
def paper(benchmark):
    return benchmark("experiment").PAPER


@pytest.fixture
def mnist(benchmark):
    experiment = benchmark("experiment")
    return experiment.mnist_task(TWO_ROUNDS, **experiment.SPLITS["IID"])


def test_eight_tamperers_are_left_out_and_the_audit_names_them_alone(benchmark, paper):
    attackers, figure9 = benchmark("figure9_attackers"), benchmark("figure9")
    agents = dict(zip(figure9.ATTACKERS, [*attackers.TAMPERERS.values()] * 2, strict=True))
    federation = benchmark("experiment").federation(
        Homing(), TWO_ROUNDS, deadlines={"upload": 4}, **paper
    )
    with attackers.played_by(agents), federation as result:
        named = figure9.named_by_audit(result.out)

    assert named == {f"client-{index}": {agent.fault} for index, agent in agents.items()}
    counted = [each.clients for each in result.rounds if each.committed]
    assert not agents.keys() & counted[-1]
    np.testing.assert_allclose(result.weights["w"], Homing().after(counted), atol=1e-8)


def test_a_wrong_mask_halts_the_papers_scheme_but_costs_the_gate_only_its_cohort(benchmark, paper):
    attackers, federation = benchmark("figure9_attackers"), benchmark("experiment").federation
    with attackers.played_by({2: attackers.WrongMask}):
        with (
            pytest.raises(dppfl.RunError, match="halted"),
            federation(Homing(), TWO_ROUNDS, **paper),
        ):
            pass
        with federation(Homing(), TWO_ROUNDS, cohort_size=4, **paper) as result:
            assert benchmark("figure9").named_by_audit(result.out) == {}
    assert [each.clients for each in result.rounds] == [list(range(4, 20))] * 2


def test_by_default_a_wrong_mask_is_named_and_the_run_finishes(benchmark):
    attackers, federation = benchmark("figure9_attackers"), benchmark("experiment").federation
    with attackers.played_by({2: attackers.WrongMask}), federation(Homing(), TWO_ROUNDS) as result:
        assert benchmark("figure9").named_by_audit(result.out) == {"client-2": {"wrong_mask"}}
    counted = [each.clients for each in result.rounds if each.committed]
    assert len(counted) == 2
    np.testing.assert_allclose(result.weights["w"], Homing().after(counted), atol=1e-8)


def test_grouping_alone_gives_the_full_systems_model_until_an_upload_is_spoilt(benchmark, paper):
    grouping_alone = benchmark("grouping_alone").grouping_alone
    *_, last = grouping_alone(Homing(), TWO_ROUNDS)
    with benchmark("experiment").federation(Homing(), TWO_ROUNDS, **paper) as result:
        np.testing.assert_array_equal(result.weights["w"], last["w"])
    spoilt = next(grouping_alone(Homing(), TWO_ROUNDS, corrupt=[3]))
    assert np.abs(spoilt["w"]).max() > 100


def test_least_squares_finds_each_update_but_of_a_cohort_only_the_mean(benchmark):
    subtraction, random = benchmark("subtraction"), np.random.default_rng(0)
    own = random.standard_normal((20, 8))
    present = random.random((60, 20)) < 0.8
    present[:, 1] = present[:, 2] = present[:, 0]
    weights = subtraction.participation(map(np.flatnonzero, present))
    models = [np.zeros(8)]
    for row in weights:
        models.append(models[-1] + row @ (own - 0.3 * models[-1]))

    estimates = subtraction.estimated_updates(np.array(models), weights)

    truths = own - 0.3 * np.mean(models[:-1], axis=0)
    np.testing.assert_allclose(estimates[3:], truths[3:], atol=1e-6)
    np.testing.assert_allclose(estimates[:3], [truths[:3].mean(0)] * 3, atol=1e-6)


def test_each_published_step_is_the_mean_of_the_recorded_updates(benchmark, mnist):
    subtraction, federation = benchmark("subtraction"), benchmark("experiment").federation
    task = subtraction.RecordedClassifier(mnist)
    with federation(task, TWO_ROUNDS, dropout=0.2) as result:
        published = benchmark("public_record").published_models(result.out)
        models, counted = zip(*published, strict=True)

    assert min(map(len, counted[1:])) < 20
    recorded = [
        np.mean([task.updates[client][done] for client in clients], axis=0)
        for done, clients in enumerate(counted[1:])
    ]
    np.testing.assert_allclose(np.diff(models, axis=0), recorded, atol=1e-5)


def test_subtraction_isolates_a_client_only_without_crowds(benchmark, mnist):
    outcome = benchmark("subtraction").outcome
    arguments = Namespace(rounds=4, seed=0, dropout=0.15)
    default, alone = outcome(mnist, arguments), outcome(mnist, arguments, crowd=1)
    assert alone["hides among"].min() == 1
    assert 3 <= default["hides among"].min() < 20
    assert default["cosine"].max() > 0.5  # This early, all updates point much the same way.


def test_the_price_of_crowds_counts_those_who_sit_out_but_not_the_silent(benchmark):
    rounds = [
        Namespace(
            clients=range(17), dropped={17: "absent", 18: "cohort_incomplete", 19: "benched"}
        ),
        Namespace(clients=[], dropped={0: "left_before_upload"}),
    ]
    assert benchmark("crowd_price").turnout(rounds) == (17, 38)


def test_crowds_cost_nothing_without_dropouts(benchmark, mnist):
    price = benchmark("crowd_price").price
    default, alone = (price([(mnist, TWO_ROUNDS)], each) for each in ({}, {"crowd": 1}))
    assert default[:3] == alone[:3] == ("0%", "100%", "0 of 2")
    assert float(default[3][:-1]) == pytest.approx(float(alone[3][:-1]), abs=0.5)


def test_clipping_keeps_four_reversed_and_huge_updates_from_ruining_the_model(benchmark, mnist):
    accuracy = benchmark("clipping").final_accuracy
    assert accuracy(mnist, TWO_ROUNDS, -100, "clipping") > 0.5
    assert (accuracy(mnist, TWO_ROUNDS, -100, "none") or 0) < 0.2


@pytest.mark.parametrize(
    ("options", "size", "proved"),
    [([], 4, False), (["--proofs=always"], 4, True), (["--field=standard"], 8, False)],
)
def test_a_timed_round_reports_its_bytes(benchmark, monkeypatch, capsys, options, size, proved):
    tiny = ["--clients=9", "--parameters=50000", "--rounds=1"]
    patient = '--settings={"deadlines": {"silence": 120, "join": 120}}'
    monkeypatch.setattr(sys, "argv", ["round_dppfl.py", *tiny, patient, *options])
    benchmark("round_dppfl").main()
    figures = json.loads(capsys.readouterr().out)
    assert figures["proved"] is proved
    assert figures["vector_bytes_per_parameter"] == pytest.approx(size, abs=0.001)
    assert size + 0.001 < figures["sent_bytes_per_parameter"] < size + 0.5
