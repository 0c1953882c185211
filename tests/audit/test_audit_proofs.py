"""The audit works findings and failed seals out again, and says so only where it has."""

import pytest
from audit_support import AS_RELEASED, Run, cli, cli_json, mask_wrongly, prove_wrongly
from msgspec.structs import replace
from report_support import cheated_run, page_of, patient_run

from dppfl.agents.jobs.proof_jobs import CheckFindings, FindFaults
from dppfl.agents.jobs.vector_jobs import Unmask
from dppfl.audit.prune_mark import mark_pruned
from dppfl.audit.trust import Trust
from dppfl.schemas.errors import RunError
from dppfl.schemas.wire import decisions, events
from dppfl.schemas.wire.reasons import DropReason, HaltReason
from dppfl.schemas.wire.topics import Topic


@pytest.fixture(scope="module")
def cheated(tmp_path_factory):
    return cheated_run(tmp_path_factory.mktemp("cheated") / "run")


@pytest.fixture
def run(cheated, tmp_path):
    return cheated.copy(tmp_path / "run")


def falsify(patch, kind, change):
    """The coordinator changes its findings of round 1, and the committer records them unread."""
    honest = FindFaults.run

    def run(job, workspace):
        found = honest(job, workspace)
        return change(found) if type(found) is kind and job.state.round.number == 1 else found

    patch.setattr(FindFaults, "run", run)
    patch.setattr(CheckFindings, "run", lambda *_: True)


def upload_of(run, client, round):
    [upload] = [each for each in run.events(events.Upload, round) if each.sender == client]
    return run.vectors.path(upload.payload.vector)


def test_a_failed_seal_and_the_cheat_behind_it_are_confirmed(cheated):
    code, told = cli_json("audit", cheated.root, "--round", 2)
    assert (code, told["rounds_recomputed"], told["proofs_rechecked"]) == (0, [1, 3, 4], [3, 4])
    assert told["failed_seals"] == told["failed_seals_rechecked"] == [2]
    assert told["abandoned_seals"] == []
    assert told["proved_cheats"] == told["misbehaviour"] == {"client-4": {"wrong_mask": [3]}}
    assert told["round"]["failure"] == "nonzero_check"
    assert list(told["round"]["phase_seconds"])[-2:] == ["upload", "recover"]
    text = cli("audit", cheated.root).stdout
    assert "this audit rechecked, and left out of the sums\n  client-4: wrong mask" in text
    assert "round 2: its sum failed, as the audit confirms" in text
    assert "by the operator" not in text and "Tampering" not in text


@pytest.mark.parametrize(
    ("cheat", "kind", "change"),
    [
        (None, decisions.Judge, lambda found: {"client-0": DropReason.BAD_PROOF}),
        (prove_wrongly, decisions.Judge, lambda found: {}),
        (
            mask_wrongly,
            decisions.Trace,
            lambda found: dict.fromkeys(found.dropped, DropReason.WRONG_MASK),
        ),
        (
            mask_wrongly,
            decisions.Trace,
            lambda found: dict.fromkeys(found.dropped, DropReason.ORPHANED),
        ),
    ],
    ids=["honest client named", "cheat let through", "mate named", "cheat not named"],
)
def test_false_findings_fail(tmp_path, monkeypatch, cheat, kind, change):
    if cheat:
        cheat(monkeypatch, "client-0", [1])
    falsify(monkeypatch, kind, lambda found: replace(found, dropped=change(found)))
    verdict = patient_run(tmp_path / "run", clients=6, rounds=1).audit()
    failure = verdict.failure
    assert (failure.reason, failure.round, failure.event) == ("wrong_finding", 1, kind.__name__)
    assert not verdict.misbehaviour and not verdict.rechecked_proofs


def test_a_bad_proof_is_a_proved_cheat(tmp_path, monkeypatch):
    prove_wrongly(monkeypatch, "client-0", [1])
    code, told = cli_json("audit", patient_run(tmp_path / "run", clients=6, rounds=1).root)
    assert (code, told["proved_cheats"]) == (0, {"client-0": {"bad_proof": [1]}})


@pytest.mark.parametrize("reason", [HaltReason.NONZERO_CHECK, HaltReason.SUM_TOO_LONG])
def test_giving_up_a_sound_seal_fails(tmp_path, monkeypatch, reason):
    honest = Unmask.run
    monkeypatch.setattr(
        Unmask, "run", lambda job, at: reason if job.state.round.number == 1 else honest(job, at)
    )
    failure = patient_run(tmp_path / "run", clients=9, rounds=1).audit().failure
    assert (failure.reason, failure.round, failure.event) == ("wrong_sum", 1, "Halt")
    assert "the seal is sound" in failure.detail


@pytest.mark.parametrize("is_sound", [True, False])
def test_a_halt_is_rechecked_too(tmp_path, monkeypatch, is_sound):
    if is_sound:
        monkeypatch.setattr(Unmask, "run", lambda *_: HaltReason.NONZERO_CHECK)
    else:
        mask_wrongly(monkeypatch, "client-0", [1])
    with pytest.raises(RunError, match="halted"):
        patient_run(tmp_path / "run", clients=3, **AS_RELEASED)
    run = Run.at(tmp_path / "run")
    verdict = run.audit()
    assert verdict.outcome == ("fail" if is_sound else "incomplete")
    assert len(verdict.rechecked_failures) != is_sound

    *earlier, halt = run.decisions()
    run.rewrite_ledger([*earlier, run.resigned(halt, mask_sums=())])
    assert "Round 1 halted on the committer's word." in run.audit().unchecked


@pytest.mark.parametrize("kind", [events.Proof, events.Vouchers, events.Links, events.RoundKey])
def test_evidence_that_was_taken_out_fails(run, kind):
    lost = {each.raw for each in run.events(kind, 3)}
    run.write(Topic.PROOF, [raw for raw in run.read(Topic.PROOF) if raw not in lost])
    failure = run.audit().failure
    assert (failure.reason, failure.round, failure.event) == ("dropped_event", 3, "evidence")


@pytest.mark.parametrize("lost", ["the topic", "the cheat's upload"])
def test_without_its_evidence_no_cheat_is_proved_and_nothing_passes(run, lost):
    (run.path(Topic.PROOF) if lost == "the topic" else upload_of(run, "client-4", 3)).unlink()
    code, told = cli_json("audit", run.root)
    assert (code, told["proved_cheats"], told["proofs_unchecked"][0]) == (3, {}, 3)
    said = "wrong mask in round 3, on the word of coordinator and committer"
    assert said in cli("audit", run.root).stdout
    assert cli("prune", run.root).exit_code == 1


def test_a_failed_seal_without_its_uploads_does_not_pass(run):
    upload_of(run, "client-4", 2).unlink()
    code, told = cli_json("audit", run.root)
    assert (code, told["failed_seals"], told["failed_seals_rechecked"]) == (3, [2], [])
    assert any("That the seal of round 2 failed" in line for line in told["unchecked"])


@pytest.mark.parametrize("round", [2, 3])
def test_an_upload_that_no_model_needs_cannot_be_hidden_as_pruned(run, round):
    upload_of(run, "client-4", round).unlink()
    mark_pruned(run.folder, round)
    assert f"of round {round} not rechecked" in cli("audit", run.root).stdout.splitlines()[0]
    assert "could not be rechecked" in page_of(run)
    verdict = run.audit(trust=Trust(run.federation))
    assert verdict.outcome == "incomplete"
    assert [(gap.reason, gap.round) for gap in verdict.missing] == [("pruned", round)]


def test_a_run_with_proofs_is_exported_and_pruned(run, tmp_path):
    archive, checkpoint = tmp_path / "run.tar", tmp_path / "checkpoint"
    assert cli("export", run.root, "--out", archive).exit_code == 0
    assert cli_json("audit", archive) == cli_json("audit", run.root)
    cli("audit", run.root, "--save-checkpoint", checkpoint)
    assert cli_json("prune", run.root)[1]["through_round"] == 3
    assert not list(run.folder.vectors.glob("00000[1-3]/client-*"))

    code, told = cli_json("audit", run.root, "--checkpoint", checkpoint)
    assert (code, told["proofs_rechecked"], told["proofs_unchecked"]) == (0, [4], [3])
    assert (told["proved_cheats"], told["failed_seals_rechecked"]) == ({}, [])
    _, told = cli_json("audit", run.root, "--federation", run.federation.hex())
    assert [gap["round"] for gap in told["missing"]] == [1, 2, 3]


def test_all_whom_an_order_exposed_are_listed(tmp_path):
    run = patient_run(tmp_path / "run", clients=9, rounds=1)
    leavers = tuple(f"client-{index}" for index in range(1, 7))
    run.cut_after(4, decisions.Revoke(1, "client-0", leavers, alone=True))
    assert cli_json("audit", run.root)[1]["exposed"] == ["client-7", "client-8"]
    assert "--alone exposed\n  client-7, client-8" in cli("audit", run.root).stdout
