"""Cohorts, fitted fields and proofs, in whole runs on real Fabric."""

import json
from dataclasses import replace

import numpy as np
import pytest
from audit_support import Run, cli
from core_tasks import adding
from ledger_history import states_after

from dppfl.agents.jobs.vector_jobs import MaskUpdate
from dppfl.protocol.model import Model
from dppfl.protocol.secure_sum.vectors import read_whole, write_whole
from dppfl.schemas.wire.decisions import Judge, Trace

pytest_plugins = ["fabric_fixtures"]
pytestmark = pytest.mark.fabric

CLIENTS, PARAMETERS, CHEAT = 12, 500, "client-4"
honestly = MaskUpdate.run


def change_of(client):
    return np.random.default_rng(client).normal(0, 0.1, PARAMETERS).astype(np.float32)


def run_on(fabric, folder, silence=60, **settings):
    """Every run must end with the mean of those counted, and pass the audit against Fabric."""
    task = adding(lambda context: change_of(context.client), np.zeros(PARAMETERS))
    settings |= {"config": fabric.settings_file(), "deadlines": {"silence": silence}}
    run = Run.make(folder / "run", task, clients=CLIENTS, **settings)
    assert run.result.ending == "finished"
    counted = [each.clients for each in run.result.rounds if each.committed]
    means = [np.mean([change_of(client) for client in clients], 0, float) for clients in counted]
    np.testing.assert_allclose(run.result.weights["w"], sum(means), rtol=0, atol=3e-7)
    verdict = cli("audit", run.root, "--fabric", fabric.settings_file("auditor"))
    assert verdict.exit_code == 0, verdict.output
    assert "the chaincode computed Z − R" in verdict.output
    numbers = (str(each.number) for each in run.result.rounds)
    return run, [json.loads(fabric.query("round", run.federation.hex(), n)) for n in numbers]


def with_another_mask(job, workspace):
    return honestly(replace(job, added=(bytes(32), *job.added[1:])), workspace)


def with_a_wrong_zero_coordinate(job, workspace):
    field, vectors = job.state.encoding.field, workspace.vectors
    honest = honestly(job, workspace)
    words = read_whole(vectors, honest).view(field.word).copy()
    words[-1] = (int(words[-1]) + 1) % field.prime
    return write_whole(vectors.create(honest.round, honest.owner, honest.size), words)


def three_times_as_long(job, workspace):
    base, local = workspace.model(job.state).weights()["w"], job.local.weights()["w"]
    longer = Model.of(job.local.layout, {"w": base + 3 * (local - base)})
    return honestly(replace(job, local=longer), workspace)


def cheat_by(monkeypatch, masking):
    def run(job, workspace):
        return (masking if job.client == CHEAT else honestly)(job, workspace)

    monkeypatch.setattr(MaskUpdate, "run", run)


def named_in(records):
    dropped = (item for record in records for item in record["dropped"].items())
    return {name for name, reason in dropped if reason in ("wrong_mask", "bad_proof")}


def test_dropouts_split_cohorts_and_the_chaincode_adds_up_in_the_narrow_field(fabric, tmp_path):
    run, records = run_on(fabric, tmp_path, silence=2, rounds=3, dropout=0.1)
    committed = [record for record in records if record["outcome"] == "committed"]
    for record in committed:
        assert (record["fit"]["field_bits"], record["proved"]) == (31, False)
        assert (record["aggregation"], record["ranges"]) == ("chain", 1)
    *_, last = states_after(event.raw for event in run.decisions())
    cohorts = last.roster.cohorts
    assert len(cohorts) > 1 and min(map(len, cohorts)) >= 3
    for cohort in cohorts:
        assert all(len({name in each["counted"] for name in cohort}) == 1 for each in committed)


def test_a_client_that_always_masks_wrongly_fails_one_seal_and_is_named(
    fabric, tmp_path, monkeypatch
):
    cheat_by(monkeypatch, with_another_mask)
    _, (failed, *later) = run_on(fabric, tmp_path, rounds=2)
    assert (failed["outcome"], failed["proved"]) == ("abandoned", False)
    assert failed["failure"] in ("nonzero_check", "sum_too_long")
    assert all(record["proved"] and CHEAT not in record["counted"] for record in later)
    assert later[0]["dropped"][CHEAT] == "wrong_mask"
    assert named_in([failed, *later]) == {CHEAT}


@pytest.mark.parametrize("masking", [with_a_wrong_zero_coordinate, three_times_as_long])
def test_with_proofs_on_a_false_upload_is_named_before_any_seal(
    fabric, tmp_path, monkeypatch, masking
):
    cheat_by(monkeypatch, masking)
    run, (record,) = run_on(fabric, tmp_path, rounds=1, proofs="always")
    assert (record["outcome"], record["proved"]) == ("committed", True)
    assert (named_in([record]), record["dropped"][CHEAT]) == ({CHEAT}, "wrong_mask")
    assert {Judge, Trace} <= {type(event.payload) for event in run.decisions()}
