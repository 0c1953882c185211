"""Whole runs under the default rules, with clients that fail, stray or cheat."""

import dataclasses

import numpy as np
import pytest
from core_tasks import Scripted, adding, run

import dppfl
from dppfl.agents.client import Client
from dppfl.agents.coordinator import ready
from dppfl.agents.jobs import proof_jobs, vector_jobs
from dppfl.protocol.contract.entrants import update_of
from dppfl.schemas.wire.events import Size

PATIENT = {"deadlines": {"silence": 60}}


def moves(context):
    return np.array([1 + context.client / 16, -0.5, context.round / 8])


def mean_of_those_counted(result, move=moves):
    @dataclasses.dataclass
    class At:
        client: int
        round: int

    rounds = (each for each in result.rounds if each.committed)
    return sum(np.mean([move(At(c, each.number)) for c in each.clients], axis=0) for each in rounds)


def mask_wrongly(monkeypatch, client):
    honest = vector_jobs.MaskUpdate.run

    def run(job, workspace):
        if job.client == client:
            job = dataclasses.replace(job, added=(bytes(32), *job.added[1:]))
        return honest(job, workspace)

    monkeypatch.setattr(vector_jobs.MaskUpdate, "run", run)


def stretch(monkeypatch, client, times):
    """It uploads a longer update than it announced, and proves the one that it announced."""

    def stretched(state, name, local, base):
        values = update_of(state, name, local, base)
        return (lambda *span: times * values(*span)) if name == client else values

    monkeypatch.setattr(vector_jobs, "update_of", stretched)


def test_a_wrong_mask_fails_one_seal_and_is_named_from_then_on(tmp_path, monkeypatch):
    mask_wrongly(monkeypatch, "client-4")
    result = run(adding(moves), tmp_path, clients=12, rounds=5, **PATIENT)
    assert [each.committed for each in result.rounds] == [False] + [True] * 5
    assert [each.dropped[4] for each in result.rounds[1:]] == [
        "wrong_mask", "benched", "benched", "benched", "wrong_mask"
    ]  # fmt: skip
    assert {why for each in result.rounds for c, why in each.dropped.items() if c != 4} == {
        "orphaned",
        "cohort_incomplete",
    }
    assert result.weights["w"] == pytest.approx(mean_of_those_counted(result), rel=1e-6)


def test_a_sum_longer_than_all_bounds_fails_its_seal(tmp_path, monkeypatch):
    stretch(monkeypatch, "client-0", 20)
    result = run(adding(moves), tmp_path, clients=9, **PATIENT)
    assert [each.committed for each in result.rounds] == [False, True]
    assert result.rounds[1].dropped[0] == "wrong_mask"
    assert result.weights["w"] == pytest.approx(mean_of_those_counted(result), rel=1e-6)


def test_a_proof_against_a_larger_bound_names_its_client(tmp_path, monkeypatch):
    honest = proof_jobs.Prove.run

    def prove(job, workspace):
        if job.client == "client-0":
            own = job.state.round.entrants[job.client]
            scope, field = job.state.proof_scope(job.client), job.state.encoding.field
            return scope.prove(field, [0] * 132, [3 * own.bounds[0]], job.seeds)
        return honest(job, workspace)

    monkeypatch.setattr(proof_jobs.Prove, "run", prove)
    result = run(adding(moves), tmp_path, clients=9, proofs="always", **PATIENT)
    assert result.rounds[0].dropped[0] == "bad_proof"


def test_without_proofs_a_failed_seal_halts(tmp_path, monkeypatch):
    mask_wrongly(monkeypatch, "client-4")
    with pytest.raises(dppfl.RunError, match="halted in round 1"):
        run(adding(moves), tmp_path, clients=9, proofs="never", **PATIENT)


def test_one_holder_alone_benches_a_cheat_but_does_not_name_it(tmp_path, monkeypatch):
    mask_wrongly(monkeypatch, "client-0")
    result = run(adding(moves), tmp_path, clients=5, members=2, **PATIENT)
    assert [each.dropped[0] for each in result.rounds] == ["unconfirmed_failure"] * 3 + ["benched"]


def test_an_accident_sits_out_and_a_merely_long_update_counts(tmp_path):
    def move(context):
        return moves(context) * {0: 1e6, 1: 50}.get(context.client, 1)

    result = run(adding(move), tmp_path, clients=12, **PATIENT)
    [only] = result.rounds
    assert only.dropped[0] == "outlier"
    assert 1 in only.clients
    assert len(only.clients) == 9
    assert result.weights["w"] == pytest.approx(mean_of_those_counted(result, move), rel=1e-6)


def test_clipping_shortens_to_that_many_medians(tmp_path):
    task = adding(lambda context: [-500 if context.client == 0 else 0.9, 0, 0])
    result = run(task, tmp_path, clients=10, clip_ratio=2, **PATIENT)
    # The median is announced as 1, and 500 as 512.
    assert result.weights["w"][0] == pytest.approx((9 * 0.9 - 2 * 500 / 512) / 10, rel=1e-5)


def test_a_client_that_alone_changes_a_part_sits_out(tmp_path):
    def step(weights, context):
        weights["running_mean"] += context.client == 0
        return weights | {"w": weights["w"] + 1}

    zeros = np.zeros(2, np.float32)
    result = run(
        Scripted({"w": zeros, "running_mean": zeros}, step), tmp_path, clients=9, **PATIENT
    )
    assert result.rounds[0].dropped[0] == "lone_change"
    assert result.weights["running_mean"].tolist() == [0, 0]


def test_a_count_of_samples_stays_as_it_was_at_the_first_seal(tmp_path):
    task = adding(lambda context: [context.client == 0, 1, 0])
    calls = []
    task.samples = lambda client: calls.append(client) or (2 if calls.count(0) > 1 > client else 1)
    result = run(task, tmp_path, clients=4, rounds=2, weighting="samples", **PATIENT)
    assert calls.count(0) == 2
    assert result.weights["w"].tolist() == [0.5, 2, 0]


def failing(*clients, otherwise=moves):
    return lambda context: [np.nan] * 3 if context.client in clients else otherwise(context)


def test_a_client_that_changes_nothing_gives_way_first(tmp_path):
    task = adding(failing(5, otherwise=lambda context: moves(context) * (context.client != 0)))
    result = run(task, tmp_path, clients=6, crowd=3, **PATIENT)
    assert result.rounds[0].clients == [1, 2, 3]


def test_a_client_that_leaves_its_mates_no_cover_is_the_one_named(tmp_path):
    task = adding(lambda context: moves(context) * (context.client != 0))
    with pytest.raises(dppfl.RunError, match=r"client-0 \(no change\) blocked"):
        run(task, tmp_path, clients=3, crowd=3, **PATIENT)


def test_clients_that_block_in_turn_stop_the_run_too(tmp_path):
    task = adding(lambda context: failing(context.round % 2)(context))
    with pytest.raises(dppfl.RunError, match=r"client-1 \(not finite\) blocked"):
        run(task, tmp_path, clients=4, **PATIENT)


def test_a_part_that_one_client_changes_is_held_to_the_others_median(tmp_path):
    def step(weights, context):
        weights["running_mean"] += 1e9 * (context.client == 0)
        return weights | {"w": weights["w"] + 1}

    zeros = np.zeros(2, np.float32)
    task = Scripted({"w": zeros, "running_mean": zeros}, step)
    assert run(task, tmp_path, crowd=1, **PATIENT).rounds[0].dropped == {0: "outlier"}


def test_an_integer_length_beyond_the_range_sits_out(tmp_path, monkeypatch):
    announce = Client._announce

    def overstate(client, trained):
        if client.name == "client-0":
            sizes = (trained.sizes[0], Size(length=100, peak=50, step=0))
            trained = dataclasses.replace(trained, sizes=sizes)
        announce(client, trained)

    monkeypatch.setattr(Client, "_announce", overstate)
    start = {"w": np.zeros(2, np.float32), "count": np.zeros(1, np.int64)}
    task = Scripted(start, lambda weights, _: {name: old + 1 for name, old in weights.items()})
    assert run(task, tmp_path, crowd=1, **PATIENT).rounds[0].dropped == {0: "outlier"}


def test_a_hung_client_is_given_up_even_when_most_others_decline(tmp_path, monkeypatch):
    announce = Client._announce
    monkeypatch.setattr(ready, "LEAST_PATIENCE_S", 1)
    monkeypatch.setattr(ready, "SLOWEST_RATIO", 0)
    monkeypatch.setattr(
        Client, "_announce", lambda self, done: self.name == "client-11" or announce(self, done)
    )
    result = run(adding(failing(*range(8))), tmp_path, clients=12, **PATIENT)
    assert result.rounds[-1].clients == [8, 9, 10]
    assert result.rounds[-1].dropped[11] == "too_slow"


def test_a_buffer_too_huge_for_the_wide_field_is_refused(tmp_path):
    start = {"w": np.zeros(1, np.float32), "running_var": np.ones(2, np.float32)}
    task = Scripted(start, lambda weights, _: weights | {"running_var": np.float32([1e15, 0.9])})
    with pytest.raises(dppfl.RunError, match="'running_var' changed by more than"):
        run(task, tmp_path, **PATIENT)
