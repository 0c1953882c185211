"""What a coordinator or committer cannot do to cohorts. Members run the same contract."""

import pytest
from ledger_history import History
from msgspec.structs import replace

from dppfl.agents.node.intake import Intake
from dppfl.protocol.contract import round_rules
from dppfl.protocol.contract.statements import Verifier
from dppfl.runtime.founding import split_into_cohorts
from dppfl.schemas.errors import RunError
from dppfl.schemas.wire import decisions, events
from dppfl.schemas.wire.envelope import parse
from dppfl.schemas.wire.reasons import DropReason, Refusal, RefusedError


def history_after(*steps, clients=12):
    history = History(clients, cohort_size=4)
    cohorts = split_into_cohorts(history.clients, 4)
    history.accept(history.signed(replace(history.genesis(), cohorts=cohorts)))
    for step in steps:
        history.next(step)
    return history


def refusal_of(history, decision):
    with pytest.raises(RefusedError) as refusal:
        history.accept(history.signed(decision))
    return refusal.value.reason


def from_all_but(names, signed):
    return tuple(raw for raw in signed if parse(raw).sender not in names)


def seal_without(history, names):
    whole = history.seal()
    return decisions.Seal(
        uploads=from_all_but(names, whole.uploads),
        dropped=dict.fromkeys(names, DropReason.LEFT_BEFORE_UPLOAD),
        groups=tuple(group for group in whole.groups if group[0] not in names),
    )


@pytest.mark.parametrize(
    "cuts",
    [
        pytest.param([], id="none"),
        pytest.param([(0, 3), (3, 8)], id="one of three"),
        pytest.param([(0, 4), (3, 8)], id="overlapping"),
        pytest.param([(0, 7)], id="a client left over"),
    ],
)
def test_the_genesis_must_partition_the_clients_into_cohorts_of_four_or_more(cuts):
    history = History(8, cohort_size=4)
    cohorts = tuple(tuple(history.clients[start:stop]) for start, stop in cuts)
    assert refusal_of(history, replace(history.genesis(), cohorts=cohorts)) is Refusal.BAD_RULES


def test_a_part_of_a_cohort_cannot_be_grouped():
    history = history_after("open")
    whole = history.group()
    partial = replace(
        whole,
        announcements=from_all_but({"client-0", "client-1"}, whole.announcements),
        groups=tuple(group for group in whole.groups if "client-0" not in group),
        dropped=dict.fromkeys(["client-0", "client-1"], DropReason.ABSENT),
    )
    assert refusal_of(history, partial) is Refusal.WRONG_GROUPING


def test_groups_cannot_cross_cohorts():
    history = history_after("open")
    crossing = tuple(zip(history.clients[:6], history.clients[6:], strict=True))
    assert refusal_of(history, replace(history.group(), groups=crossing)) is Refusal.WRONG_GROUPING


def test_a_cohort_is_sealed_whole_or_not_at_all():
    history = history_after("open", "group")
    pair, cohorts = history.state.group_of["client-0"], history.state.roster.cohorts
    assert refusal_of(history, seal_without(history, pair)) is Refusal.WRONG_GROUPING

    history.accept(history.signed(seal_without(history, cohorts[0])))
    assert history.state.pools == cohorts[1:]


def test_the_rest_of_a_broken_cohort_is_not_regrouped():
    history = history_after("open", "group")
    first, *rest = cohort = history.state.roster.cohorts[0]
    regroup = decisions.Regroup(
        uploads=seal_without(history, cohort).uploads,
        dropped={first: DropReason.LEFT_BEFORE_UPLOAD},
        groups=(tuple(rest),),
    )
    assert list(round_rules.split_wave(history.state, [first])[1]) == rest
    signed = history._signers["coordinator"].sign(regroup, round=1, wave=1, sent_ms=0)
    with pytest.raises(RefusedError, match=Refusal.WRONG_GROUPING):
        history.accept(signed.raw)


def test_a_member_never_sees_a_partial_seal_that_coordinator_and_committer_both_sign():
    history = history_after("open", "group")
    partial = history.signed(seal_without(history, history.state.group_of["client-0"]))
    entry = history.signed(events.Entry(history.chain.height, history.chain.head, partial))
    door = Intake(history.chain, Verifier())
    with pytest.raises(RunError, match="breaks the contract"):
        door.admit(door.screen(events.Entry.topic, entry))
    assert door.chain.state.round.seal is None


@pytest.mark.parametrize(
    "gate", [None, decisions.Gate(0.5, (), (), ()), decisions.Gate(0.5, (0.6,), (0.6,), ())]
)
def test_a_commit_needs_the_scores_of_each_cohort(gate):
    history = history_after("open", "group", "seal", clients=4)
    assert refusal_of(history, replace(history.commit(), gate=gate)) is Refusal.BAD_STATEMENT


@pytest.mark.parametrize(("score", "counted"), [(0.6, 4), (0.4, 0)])
def test_the_contract_records_the_verdict_that_the_signed_scores_give(score, counted):
    history = history_after("open", "group", "seal", clients=4)
    gate = decisions.Gate(0.5, (score,), (score,), (1.0,))
    history.accept(history.signed(replace(history.commit(), gate=gate)))
    record = history.state.record
    assert len(record.counted) == counted
    assert list(record.dropped.values()) == [DropReason.COHORT_REJECTED] * (4 - counted)
