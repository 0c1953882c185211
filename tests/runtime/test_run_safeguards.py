"""A trial that one client blocks, and which of the safeguards may change when a run goes on."""

import functools
import math
import re

import pytest
from core_tasks import adding, run
from deployments import cli, task_in
from released_code import release  # noqa: F401
from safetensors.numpy import load_file

import dppfl
from dppfl.report.status import read_status
from dppfl.runtime.orders import give_order
from dppfl.schemas.wire.decisions import Revoke
from dppfl.storage.run_folder import RunFolder

AS_RELEASED = {"crowd": 1, "field": "standard", "proofs": "never", "outlier_ratio": math.inf}


def state_of(folder):
    return read_status(RunFolder(folder / "run")).state


def steady():
    return adding(lambda _: 1)


@pytest.mark.parametrize("ratio", [10_000, math.inf])
def test_a_blocked_run_names_the_client_keeps_its_model_and_has_a_remedy(tmp_path, ratio):
    task = adding(lambda at: 4097 if at.client == 2 and at.committed else 1)
    with pytest.raises(dppfl.RunError) as stopped:
        run(task, tmp_path, clients=4, rounds=2)
    for words in ("1 of 2 rounds", "client-2 (outlier)", "`outlier_ratio`", "model.safetensors"):
        assert words in str(stopped.value)
    assert load_file(tmp_path / "run/model.safetensors")["w"].tolist() == [1] * 3

    result = run(task, tmp_path, clients=4, rounds=2, outlier_ratio=ratio)
    assert result.weights["w"].tolist() == [1 + 4100 / 4] * 3
    assert [each.committed for each in result.rounds] == [True, False, False, False, True]
    assert run(task, tmp_path, clients=4, rounds=3, extend=True).rounds_committed == 3
    assert state_of(tmp_path).standing.outlier_ratio == ratio
    assert "PASS" in cli("audit", result.out)


@pytest.mark.parametrize(
    ("clients", "failing", "helps"), [(3, {1}, False), (4, {1}, True), (4, {1, 2}, False)]
)
def test_a_crowd_of_one_is_offered_only_where_it_helps(tmp_path, clients, failing, helps):
    task = adding(lambda at: math.nan if at.client in failing else 1)
    with pytest.raises(dppfl.RunError, match="blocked 3 rounds") as stopped:
        run(task, tmp_path, clients=clients)
    assert ("crowd = 1" in str(stopped.value)) == helps

    again = functools.partial(run, task, tmp_path / "again", clients=clients, crowd=1, max_skips=1)
    if helps:
        assert again().rounds_committed == 1
    else:
        with pytest.raises(dppfl.RunError):
            again()


def test_proofs_can_be_turned_on_and_never_off(tmp_path):
    run(steady(), tmp_path, crowd=3)
    assert not state_of(tmp_path).record.proved
    run(steady(), tmp_path, rounds=2, extend=True, proofs="always")
    assert state_of(tmp_path).record.proved
    for proofs in ("auto", "never"):
        with pytest.raises(dppfl.InputError, match="can only turn them on"):
            run(steady(), tmp_path, rounds=3, extend=True, proofs=proofs)


@pytest.mark.parametrize(
    ("clients", "stated"),
    [
        (9, {"crowd": 3, "proofs": "auto", "outlier_ratio": 1000, "field": "auto"}),
        (5, {"crowd": 2, "proofs": "auto", "min_clients": 3}),
        (5, {"proofs": "always"}),
    ],
)
def test_the_founded_defaults_may_be_stated_and_give_no_order(tmp_path, clients, stated):
    run(steady(), tmp_path, clients=clients)
    assert (
        run(steady(), tmp_path, clients=clients, rounds=2, extend=True, **stated).weights["w"][0]
        == 2
    )
    assert state_of(tmp_path).standing.orders == 1  # For the rounds.


@pytest.mark.parametrize(
    ("founded", "changed", "complaint"),
    [
        ({}, {"crowd": 3}, "another `crowd` (2)"),
        ({}, {"clip_ratio": 2}, "another `clip_ratio`"),
        ({}, {"field": "standard"}, "another `field` ('auto')"),
        (AS_RELEASED, {"outlier_ratio": 50}, "announce no lengths"),
        (AS_RELEASED, {"proofs": "always"}, "cannot prove"),
    ],
)
def test_other_changes_of_the_rules_are_refused(tmp_path, founded, changed, complaint):
    run(steady(), tmp_path, **founded)
    with pytest.raises(dppfl.InputError, match=re.escape(complaint)):
        run(steady(), tmp_path, rounds=2, extend=True, **changed)


def test_a_released_run_goes_on_with_the_new_rules_off(release, tmp_path):  # noqa: F811
    out = ("--out", tmp_path / "run")
    release.cli("run", "--task", task_in(tmp_path), "--clients", 4, "--rounds", 1, *out)
    more = ("run", *out, "--extend", "--rounds")
    assert "another `crowd` (1)" in cli(*more, 2, "--set", "crowd=2", code=2)
    assert "cannot prove" in cli(*more, 2, "--set", "proofs=always", code=2)
    assert "no lengths" in cli(*more, 2, "--set", "outlier_ratio=1000", code=2)
    assert "committed: 2" in cli(*more, 2, *(f"--set={k}={v}" for k, v in AS_RELEASED.items()))
    assert "committed: 3" in cli(*more, 3)
    assert not state_of(tmp_path).rules.announces_lengths
    assert "PASS: 3 models" in cli("audit", tmp_path / "run")


def test_a_run_left_with_too_few_clients_says_so_after_a_commit(tmp_path):
    out = run(steady(), tmp_path, clients=4).out
    give_order(out, lambda _, number: Revoke(number, "client-0", ("client-1",)))
    with pytest.raises(dppfl.RunError, match=r"1 of 2 rounds.*`dppfl enrol`"):
        run(steady(), tmp_path, clients=4, rounds=2, extend=True)
