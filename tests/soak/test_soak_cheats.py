"""Whole simulated runs with a client that cheats, falls silent or leaves at a bad moment."""

import math

import numpy as np
import pytest
from msgspec.structs import replace
from soak_support import Drill

from dppfl.agents.coordinator.ready import LEAST_PATIENCE_S
from dppfl.report.crowds import why_it_stopped, why_it_waits
from dppfl.schemas.wire.decisions import Open, Retime, Revoke, Seal, Skip
from dppfl.schemas.wire.phases import Stage
from dppfl.schemas.wire.reasons import DropReason, Ending, HaltReason, SkipReason
from dppfl.soak.invariants.uploads import coordinates

CHEAT = "client-2"
ROUNDS = 5


class CheatedRun(Drill):
    """One client cheats in every round, until the run has ended by itself."""

    def __init__(self, kind, **settings):
        usual = {"clients": 9, "rounds": ROUNDS, "faults": {"cheats": {CHEAT: kind}}}
        super().__init__(**usual | settings)
        records = self.records()
        states = (chain.state for chain in self.world.ledger.chains)
        self.end = next(state for state in states if state.standing.ending)
        self.closed = records[: self.end.record.number]
        self.committed = [record for record in self.closed if record.outcome == "committed"]

    def has_had_its_faults(self, state):
        return state.standing.ending is not None

    def errors(self, record):
        """How far a round's model is from the mean of the models that its clients trained."""
        entrants = self.world.witness.seals[record.number].round.entrants
        trained = self.world.witness.rounds[record.number].updates
        models = [coordinates(trained[entrants[name].announcement]) for name in record.counted]
        return abs(np.mean(models, axis=0) - self._checks.sums.bases[record.number + 1])

    def has_exact_means(self):
        # Four float64 weights, two float32 buffers near 138, and a count.
        rounding = [1e-13] * 4 + [1e-5] * 2 + [0.5]
        return all((self.errors(record) <= rounding).all() for record in self.committed)


@pytest.mark.parametrize(
    ("kind", "proofs", "named_for"),
    [
        ("wrong_mask", "auto", DropReason.WRONG_MASK),
        ("wrong_mask", "always", DropReason.WRONG_MASK),
        ("wrong_zero_coordinate", "auto", DropReason.WRONG_MASK),
        ("wrong_zero_coordinate", "always", DropReason.WRONG_MASK),
        ("far_too_long", "auto", DropReason.WRONG_MASK),
        ("too_long", "always", DropReason.WRONG_MASK),
        ("too_long_with_its_proof", "always", DropReason.BAD_PROOF),
        ("malformed_proof", "always", DropReason.BAD_PROOF),
    ],
)
def test_a_cheat_is_named_and_the_run_finishes_with_exact_means(kind, proofs, named_for):
    run = CheatedRun(kind, proofs=proofs)
    assert run.end.standing.ending is Ending.FINISHED and len(run.committed) == ROUNDS
    assert run.has_exact_means()
    reasons = [record.dropped[CHEAT] for record in run.committed]
    assert reasons == [named_for, *[DropReason.BENCHED] * 3, named_for]
    assert all(record.proved and len(record.counted) >= 6 for record in run.committed)
    failure = HaltReason.SUM_TOO_LONG if kind == "far_too_long" else HaltReason.NONZERO_CHECK
    others = [(r.number, r.failure) for r in run.closed if r.outcome != "committed"]
    assert others == ([(1, failure)] if proofs == "auto" else [])


def test_without_proofs_a_cheat_within_the_total_of_the_bounds_goes_unseen():
    run = CheatedRun("too_long", rounds=1)
    [record] = run.closed
    assert CHEAT in record.counted and not record.proved and not run.has_exact_means()


def test_a_false_peak_moves_no_honest_value_by_more_than_its_step():
    run = CheatedRun("false_peak", field="compact", range=4, clients=6, rounds=10)
    peaks = set()
    for record in run.committed:
        entrants = run.world.witness.seals[record.number].round.entrants
        peaks.add(entrants[CHEAT].sizes[0].peak)
        steps = [2.0 ** min(each.sizes[part].step for each in entrants.values()) for part in (0, 1)]
        assert CHEAT in record.counted
        assert (run.errors(record) <= [steps[0]] * 4 + [steps[1] + 1e-5] * 2 + [0.5]).all()
    assert min(peaks) < -100 and max(peaks) > 100


def test_five_clients_finish_with_a_cheat_in_their_triple():
    run = CheatedRun("wrong_mask", clients=5)
    first = run.closed[0]
    assert [len(group) for group in first.waves[0] if CHEAT in group] == [3]
    assert (first.outcome, first.dropped[CHEAT]) == ("skipped", DropReason.WRONG_MASK)
    assert run.end.standing.ending is Ending.FINISHED and run.has_exact_means()
    assert [len(record.counted) for record in run.committed] == [3] * ROUNDS


def test_four_clients_stop_as_blocked_and_name_their_cheat():
    run = CheatedRun("wrong_mask", clients=4)
    assert run.end.standing.ending is Ending.BLOCKED
    assert [record.outcome for record in run.closed] == ["skipped"] * 3
    assert why_it_stopped(run.end).startswith(f"{CHEAT} (wrong mask) blocked 3 rounds")


def test_a_round_waits_for_a_silent_client_until_newcomers_are_enrolled():
    crash = {"fault": "crash", "agent": "client-0", "round": 1, "phase": "train"}
    drill, waiting = Drill(clients=4, rounds=3, script=[crash]), []

    def enrol():
        waiting.append(drill.world.ledger.chain.state)
        drill.operator.enrol(3)

    drill.when(Skip, enrol, after=200)
    missed, waited, third, *_ = drill.records()
    [state] = waiting
    assert (state.round.number, state.round.stage) == (2, Stage.OPENING)
    assert "client-0" in why_it_waits(state)
    assert not drill.world.witness.rounds[2].updates and not drill.report.stalls
    assert missed.skip_reason is SkipReason.TOO_FEW_CLIENTS
    assert waited.skip_reason is SkipReason.FOR_NEWCOMERS
    assert max(chain.state.standing.skips_in_a_row for chain in drill.world.ledger.chains) == 1
    assert {"client-4", "client-5", "client-6"} <= set(third.counted)


@pytest.mark.parametrize(("crowd", "dead"), [(2, 0), (2, 4), (1, 0)])
def test_a_client_that_beats_and_never_announces_does_not_hold_the_run(crowd, dead):
    script = [
        {"fault": "crash", "agent": f"client-{7 - n}", "round": 1, "phase": "train"}
        for n in range(dead)
    ]
    settings = {"clients": 8, "rounds": 1, "crowd": crowd, "deadlines": {"silence": 200}}
    run = CheatedRun("no_announcement", script=script, **settings)
    [record] = run.committed
    assert record.dropped[CHEAT] is DropReason.TOO_SLOW and not run.report.stalls
    assert run.report.as_json()["phase_seconds"]["train"]["p99"] >= LEAST_PATIENCE_S


def test_a_train_deadline_ordered_in_mid_round_ends_the_wait_for_a_hung_client():
    faults = {"cheats": {CHEAT: "no_announcement"}}
    drill = Drill(clients=9, faults=faults, deadlines={"silence": 200})
    deadlines = replace(drill.world.ledger.chain.state.standing.deadlines, train=60)
    drill.when(Open, lambda: drill.operator.order(Retime(1, deadlines)))
    [first, *_] = drill.records()
    assert first.dropped[CHEAT] is DropReason.TOO_SLOW and not drill.report.stalls


def test_without_lengths_an_announcement_that_is_never_grouped_costs_no_privacy():
    crash = {"fault": "crash", "agent": "client-1", "round": 1, "phase": "train"}
    silent = {"crowd": 1, "proofs": "never", "outlier_ratio": math.inf, "field": "standard"}
    drill = Drill(clients=3, script=[crash], **silent)
    assert drill.world.task.is_private(0)
    drill.run()
    closed = next(chain.state for chain in drill.world.ledger.chains if chain.state.record)
    assert closed.record.outcome == "skipped" and not closed.standing.privacy_spent


def test_a_lone_changer_is_an_outlier_by_the_other_parts_median():
    drill = Drill(clients=5, crowd=1)
    train = drill.world.task.train

    def train_oddly(weights, context):
        buffer = weights["running_mean"] + np.float32(1e6) * (context.client == 0)
        return train(weights, context) | {"running_mean": buffer} if context.round == 1 else weights

    drill.world.task.train = train_oddly
    [first, *_] = drill.records()
    assert first.dropped == {"client-0": DropReason.OUTLIER}


@pytest.mark.parametrize("proofs", ["never", "always"])
def test_a_seal_that_a_revocation_overtakes_is_made_again(proofs):
    drill = Drill(clients=9, proofs=proofs)

    def revoke_first(send):
        if isinstance(send.event.payload, Seal) and drill.operator.is_idle:
            drill.hosts["coordinator"].lie = None
            drill.operator.order(Revoke(1, "client-0"))
            drill.hosts["coordinator"].hinder("out")
            drill.clock.after(1, drill.hosts["coordinator"].clear, "out")
        return send.records

    drill.when(Open, lambda: setattr(drill.hosts["coordinator"], "lie", revoke_first))
    [first, *_] = drill.records()
    assert any("refuses Seal: revoked" in line for line in drill.lines)
    assert (first.outcome, first.dropped["client-0"]) == ("committed", DropReason.REVOKED)


def test_a_client_that_changes_nothing_gives_way_to_those_who_need_a_crowd():
    crash = {"fault": "crash", "agent": "client-5", "round": 1, "phase": "train"}
    drill = Drill(clients=6, crowd=3, script=[crash])
    train = drill.world.task.train
    drill.world.task.train = lambda weights, context: (
        weights if context.client == 0 and context.round == 1 else train(weights, context)
    )
    [first, *_] = drill.records()
    assert first.counted == ("client-1", "client-2", "client-3")
