"""Faults that once stopped a round or cost it a party."""

import pytest
from soak_support import Drill

from dppfl.agents.recovery import Recovery
from dppfl.schemas.wire.decisions import Abandon, Amend, Commit, Group, Open, Revoke, Seal
from dppfl.schemas.wire.events import MaskSum, Upload
from dppfl.schemas.wire.primitives import VectorRef
from dppfl.schemas.wire.topics import Topic

MEMBERS = ("member-0", "member-1", "member-2")
EVERYONE = tuple(f"client-{index}" for index in range(5))


def test_a_committer_in_its_own_process_fetches_the_uploads():
    [first, *_] = Drill().records()
    assert first.counted == EVERYONE


@pytest.mark.parametrize("restarted", [MEMBERS, ("committer",)])
def test_a_seal_is_finished_after_a_sealed_client_is_revoked(restarted):
    drill = Drill(timing={"train": 1, "vector": 2})
    drill.when(Seal, lambda: drill.operator.order(Revoke(1, "client-0", alone=True)))
    drill.when(Revoke, lambda: drill.restart(*restarted), after=0.5)
    first, second, *_ = drill.records()
    assert (first.counted, second.counted) == (EVERYONE, EVERYONE[1:])
    assert not drill.report.stalls


def test_members_need_not_acknowledge_a_client_that_is_revoked_in_training():
    # The coordinator reads the announcement, and the members read the revocation first.
    drill = Drill(timing={"train": 1, "train_p99": 1})
    drill.when(Open, lambda: [drill.hosts[m].hinder("down") for m in MEMBERS[1:]], after=0.5)
    drill.when(Open, lambda: drill.operator.order(Revoke(1, "client-0")), after=2)
    drill.when(Revoke, lambda: [drill.hosts[m].clear("down") for m in MEMBERS[1:]], after=0.5)
    [first, *_] = drill.records()
    assert first.counted == EVERYONE[1:]


def test_a_run_that_is_reopened_late_waits_for_all_its_members():
    drill = Drill()
    review = drill.operator.review
    drill.operator.review = lambda: None
    drill.when(Commit, review, after=60)
    drill.when(Amend, lambda: drill.hosts["member-2"].hinder("paused"))
    drill.when(Amend, lambda: drill.hosts["member-2"].clear("paused"), after=2)
    drill.when(Amend, lambda: setattr(drill.operator, "review", review))
    drill.records()
    assert drill.world.witness.seals[2].round.members == MEMBERS


def test_a_refused_order_does_not_displace_a_later_one_with_its_number():
    drill = Drill(rounds=2)
    world = drill.world

    def send_orders():
        rounds = Amend(1, 2, world.scenario.deadlines)
        for order in (Revoke(2, "client-0"), Abandon(2, bytes(32)), rounds):
            event = world.parties.signers["operator"].sign(order, round=0, sent_ms=0)
            world.witness.signed(event)
            world.broker.publish(Topic.OPERATOR, "operator", event.raw)

    drill.when(Open, send_orders)
    assert drill.records()[1].counted == EVERYONE[1:]


def test_a_wall_clock_that_is_set_back_makes_nobody_a_dropout():
    drill = Drill(timing={"train": 30, "train_p99": 30})

    def set_back():
        for name in ("client-0", "member-0"):
            drill.hosts[name].skew_ms = -3_600_000

    drill.when(Open, set_back, after=5)
    [first, *_] = drill.records()
    assert first.counted == EVERYONE
    assert drill.world.witness.seals[1].round.members == MEMBERS


def test_the_committers_work_grows_in_step_with_the_cohorts(monkeypatch):
    duties = Recovery._duties
    calls = []
    monkeypatch.setattr(Recovery, "_duties", lambda *a: calls.append(1) or duties(*a))

    def work(clients):
        calls.clear()
        Drill(clients=clients, cohort_size=4).run()
        return len(calls)

    assert work(64) < 6 * work(16)


def test_a_signed_statement_that_does_not_fit_its_step_is_counted():
    drill = Drill(timing={"train": 1, "vector": 2})
    world = drill.world

    def send(sender, payload_with):
        size = world.ledger.chain.state.vector_bytes
        payload = payload_with(VectorRef(1, sender, size, bytes(32)))
        event = world.parties.signers[sender].sign(payload, round=1, sent_ms=0)
        world.witness.signed(event)
        world.broker.publish(payload.topic, sender, event.raw)

    drill.when(Group, lambda: send("client-0", lambda vector: Upload(bytes(32), vector)))
    drill.when(Seal, lambda: send("member-0", lambda v: MaskSum(bytes(32), 0, 0, v, False)))
    assert drill.records()[0].counted == EVERYONE
    for name in ("coordinator", "committer"):
        assert drill.hosts[name].node.intake.refused["bad_statement"] == 1


def test_a_client_that_restarts_after_its_upload_still_counts():
    pause = {"fault": "pause", "agent": "coordinator", "round": 1, "phase": "upload", "seconds": 3}
    drill = Drill(script=[pause], proofs="never")  # A proof needs the secrets that it has lost.
    drill.when(Group, lambda: drill.restart("client-0"), after=2)
    [first, *_] = drill.records()
    assert first.counted == EVERYONE
