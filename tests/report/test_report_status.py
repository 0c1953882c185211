"""`dppfl status` names whom a run waits for or was stopped by, and what to do about it."""

import json
import math

import pytest
from audit_support import Run, cli, cli_json
from report_support import Uneven, cheated_run, page_of, patient_run

from dppfl.schemas.errors import RunError
from dppfl.schemas.wire import decisions, events
from dppfl.schemas.wire.reasons import DropReason, SkipReason
from dppfl.schemas.wire.topics import Topic


@pytest.fixture(scope="module")
def cheated(tmp_path_factory):
    return cheated_run(tmp_path_factory.mktemp("cheated") / "run")


def status_of(run):
    return cli_json("status", run.root)[1], cli("status", run.root).stdout


def after_a_silent_round(run, client):
    """Round 2 is skipped, since the client has gone."""
    height = run.height_of(decisions.Open, 2)
    skip = decisions.Skip(SkipReason.TOO_FEW_CLIENTS, {client: DropReason.ABSENT})
    signed = run.signers["coordinator"].sign(skip, round=2, sent_ms=1)
    run.rewrite_ledger([*run.decisions()[: height + 1], signed])


@pytest.mark.parametrize(
    ("decision", "stage", "answer"),
    [
        (decisions.Fix, "fixed", events.Nonce),
        (decisions.Challenge, "proving", events.Proof),
        (decisions.Judge, "tracing", events.RoundKey),
    ],
)
def test_each_stage_of_the_proofs_names_whom_it_awaits(cheated, tmp_path, decision, stage, answer):
    run = cheated.copy(tmp_path / "run")
    run.cut_after(run.height_of(decision, 3))
    assert status_of(run)[0]["awaited"] == []
    late = run.events(answer, 3)[0]
    run.write(Topic.PROOF, [raw for raw in run.read(Topic.PROOF) if raw != late.raw])
    told, text = status_of(run)
    assert (told["stage"], told["awaited"]) == (stage, [late.sender])
    assert f"Awaited     {late.sender}\n" in text


def test_a_judged_round_awaits_the_coordinator(cheated, tmp_path):
    run = cheated.copy(tmp_path / "run")
    run.cut_after(run.height_of(decisions.Trace, 3))
    assert "done with its proofs\nAwaited     the coordinator\n" in status_of(run)[1]


def test_cohorts_waits_proofs_and_cheats_are_shown(cheated):
    told, text = status_of(cheated)
    assert (told["failed_seals"], told["abandoned_seals"], told["proofs_on"]) == ([2], [], True)
    assert (told["cheats"], told["left_out"]["client-4"]) == ({"client-4": [3]}, "benched")
    assert [wait["awaited"] for wait in told["waits"]] == [["client-4"]]
    assert sum(map(len, told["cohorts"])) == 9 and told["outlier_ratio"] == 1000
    for words in ("seal of round 2 failed", "cohort lacked client-4", "Cheats      client-4"):
        assert words in text


@pytest.mark.parametrize(
    ("clients", "remedy"),
    [(3, "add clients with `dppfl enrol`"), (4, "revoke --alone`, which exposes client-1.")],
)
def test_a_round_that_waits_names_the_silent_and_a_remedy_that_works(tmp_path, clients, remedy):
    run = patient_run(tmp_path / "run", clients=clients, rounds=2)
    after_a_silent_round(run, "client-1")
    told, text = status_of(run)
    assert told["silent"] == told["awaited"][:1] == ["client-1"]
    assert remedy in told["advice"] and told["advice"] in text

    run.cut_after(len(run.decisions()), decisions.Revoke(1, "client-1", alone=True))
    told, text = status_of(run)
    assert told["exposed"] == ["client-1"] and "Exposed     client-1" in text
    if clients == 4:
        assert (told["ending"], told["silent"], told["advice"]) == (None, [], None)
    else:
        assert told["ending"] == "too_few_clients_left"
        assert all(each in text for each in ("Without client-1", "dppfl enrol", "dppfl amend"))


@pytest.mark.parametrize("height", [0, 1])
def test_nobody_is_called_silent_before_the_ledger_knows(cheated, tmp_path, height):
    run = cheated.copy(tmp_path / "run")
    run.cut_after(height)
    told = status_of(run)[0]
    assert (told["silent"], told["advice"]) == ([], None)


def test_a_blocked_run_names_the_client_and_the_way_on(tmp_path):
    with pytest.raises(RunError):
        patient_run(tmp_path / "run", Uneven({(r, 2): 1e5 for r in (2, 3, 4)}), clients=4)
    run = Run.at(tmp_path / "run")
    told, text = status_of(run)
    assert (told["ending"], told["blocking"]) == ("blocked", {"client-2": "outlier"})
    assert "client-2 (outlier) blocked 3 rounds" in text and "--out" in text
    assert "dppfl amend" not in text and "client-2 (outlier) blocked" in page_of(run)

    # An order clears the ledger's counts, and leaves the ending. This copy is an agent's.
    run.cut_after(len(run.decisions()), decisions.Safeguard(1, math.inf, False))
    text = status_of(run)[1]
    assert all(each in text for each in ("client-2 (outlier)", "revoke --alone", "dppfl amend"))
    for command in ("status", "audit", "report"):
        printed = cli(command, run.root, "--json").stdout
        assert json.loads(printed, parse_constant=pytest.fail)["ending"] == "blocked"
