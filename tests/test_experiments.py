"""The experiments' own parts: attackers that really attack, and a baseline that really is one."""

import importlib
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
from core_tasks import Homing

import dppfl

TWO_ROUNDS = Namespace(rounds=2, seed=0)


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module


def test_eight_tamperers_are_left_out_and_the_audit_names_them_alone(benchmark):
    attackers, figure9 = benchmark("figure9_attackers"), benchmark("figure9")
    agents = dict(zip(figure9.ATTACKERS, [*attackers.TAMPERERS.values()] * 2, strict=True))
    federation = benchmark("experiment").federation(Homing(), TWO_ROUNDS, deadlines={"upload": 4})
    with attackers.played_by(agents), federation as result:
        named = figure9.named_by_audit(result.out)

    assert named == {f"client-{index}": {agent.fault} for index, agent in agents.items()}
    counted = [each.clients for each in result.rounds if each.committed]
    assert not agents.keys() & counted[-1]
    np.testing.assert_allclose(result.weights["w"], Homing().after(counted), atol=1e-8)


def test_a_wrong_mask_halts_a_run_but_costs_cohorts_only_its_own(benchmark):
    attackers, federation = benchmark("figure9_attackers"), benchmark("experiment").federation
    with attackers.played_by({2: attackers.WrongMask}):
        with pytest.raises(dppfl.RunError, match="halted"), federation(Homing(), TWO_ROUNDS):
            pass
        with federation(Homing(), TWO_ROUNDS, cohort_size=4) as result:
            assert benchmark("figure9").named_by_audit(result.out) == {}
    assert [each.clients for each in result.rounds] == [list(range(4, 20))] * 2


def test_grouping_alone_gives_the_full_systems_model_until_an_upload_is_spoilt(benchmark):
    grouping_alone = benchmark("grouping_alone").grouping_alone
    *_, last = grouping_alone(Homing(), TWO_ROUNDS)
    with benchmark("experiment").federation(Homing(), TWO_ROUNDS) as result:
        np.testing.assert_array_equal(result.weights["w"], last["w"])
    spoilt = next(grouping_alone(Homing(), TWO_ROUNDS, corrupt=[3]))
    assert np.abs(spoilt["w"]).max() > 100
