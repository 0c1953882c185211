"""The contract's rules from a round's opening to its seal: the coordinator's decisions."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TypeVar

from msgspec.structs import replace

from dppfl.protocol.contract import statements
from dppfl.protocol.contract.state import (
    UNPROTECTED,
    Entrant,
    Names,
    Round,
    Standing,
    State,
    Writes,
)
from dppfl.protocol.contract.statements import Verifier
from dppfl.protocol.grouping import form_groups
from dppfl.protocol.weighting import weights_by_samples
from dppfl.schemas.wire.decisions import Group, Open, Regroup, Seal
from dppfl.schemas.wire.envelope import LAST_WAVE, Event
from dppfl.schemas.wire.events import Announcement, MemberKey, Payload, Receipts, Upload
from dppfl.schemas.wire.phases import Stage
from dppfl.schemas.wire.reasons import DropReason, Refusal, require

P = TypeVar("P", bound=Payload)


def expect(state: State, event: Event[Payload], stages: Collection[Stage], wave: int) -> None:
    """One decision a step: once it is recorded, the step has passed for any other."""
    round, ending = state.round, state.standing.ending
    in_step = event.round == round.number and round.stage in stages and event.wave == wave
    require(
        in_step and ending is None,
        Refusal.WRONG_STEP,
        f"{type(event.payload).__name__} for round {event.round}, wave {event.wave},"
        f" but round {round.number} is at {ending or round.stage}, wave {round.wave}",
    )


def eligible(state: State, ready: Collection[str]) -> tuple[list[str], dict[str, DropReason]]:
    """Which of the ready clients are grouped, and why the others are not."""
    benched = state.standing.benched_through
    rested = {name for name in ready if benched.get(name, 0) < state.round.number}
    chosen = _whole_cohorts(state, rested)
    if len(chosen) < state.quorum:
        rested = set(ready)
        chosen = _whole_cohorts(state, rested)
    left_out = {
        name: DropReason.COHORT_INCOMPLETE if name in rested else DropReason.BENCHED
        for name in ready
        if name not in chosen
    }
    return sorted(chosen), left_out


def _whole_cohorts(state: State, clients: set[str]) -> set[str]:
    if not state.roster.cohorts:
        return clients
    return {
        name for cohort in state.roster.cohorts if clients.issuperset(cohort) for name in cohort
    }


def groups_for(state: State, willingness: Mapping[str, Mapping[str, int]]) -> tuple[Names, ...]:
    """The groups of the clients that `willingness` has rows for."""
    cohorts = [cohort for cohort in state.roster.cohorts if cohort[0] in willingness]
    return tuple(
        group
        for cohort in cohorts or [tuple(willingness)]
        for group in form_groups(
            {name: state.reputation(name) for name in cohort},
            {name: willingness[name] for name in cohort},
            state.rules.third_member_score,
        )
    )


def may_regroup(state: State, orphans: Collection[str]) -> bool:
    return len(orphans) >= 2 and state.round.wave < LAST_WAVE and not state.roster.cohorts


def regrouped(state: State, orphans: Iterable[str]) -> tuple[Names, ...]:
    return groups_for(state, {name: state.round.entrants[name].willingness for name in orphans})


def split_wave(state: State, dropped: Collection[str]) -> tuple[tuple[Names, ...], list[str]]:
    """The wave's complete groups, and the live members of its broken ones."""
    intact = _whole_cohorts(state, state.group_of.keys() - set(dropped))
    complete = tuple(group for group in state.round.waves[-1] if intact.issuperset(group))
    safe = {name for group in complete for name in group}
    return complete, [name for name in state.group_of if name not in safe and name not in dropped]


def open_round(state: State, event: Event[Open], verifier: Verifier) -> Writes:
    expect(state, event, [Stage.OPENING], 0)
    require(event.payload.model == state.model_digest, Refusal.WRONG_MODEL)
    keys = _one_each(state, verifier, event.payload.member_keys, MemberKey)
    for key in keys.values():
        statements.check_member_key(key)
    require(len(keys) >= state.rules.threshold, Refusal.TOO_FEW_MEMBERS)
    opened = replace(
        state.round,
        stage=Stage.READY,
        enrolled=len(state.clients),
        member_keys={member: key.payload.round_key for member, key in keys.items()},
    )
    return {"round": opened}


def group(state: State, event: Event[Group], verifier: Verifier) -> Writes:
    expect(state, event, [Stage.READY], 0)
    decision = event.payload
    announced = _one_each(state, verifier, decision.announcements, Announcement)
    for announcement in announced.values():
        statements.check_announcement(state, announcement)
    require(len(announced) >= state.quorum, Refusal.TOO_FEW_CLIENTS)
    _check_escrow(state, verifier, decision, {said.digest for said in announced.values()})
    require(not eligible(state, announced)[1], Refusal.WRONG_GROUPING, "a client is not eligible")
    said = {name: announcement.payload for name, announcement in announced.items()}
    groups = groups_for(state, {name: said[name].willingness for name in said})
    require(decision.groups == groups, Refusal.WRONG_GROUPING)
    absent = [name for name in state.clients if name not in announced]
    require(decision.dropped.keys() == set(absent), Refusal.BAD_STATEMENT, "wrong clients dropped")

    weights = dict.fromkeys(said, 1.0)
    capped: Names = ()
    if state.rules.weighting == "samples":
        samples = {name: said[name].samples for name in said}
        weights, capped = weights_by_samples(samples, state.roster.cohorts)
    entrants = {
        name: Entrant(
            announced[name].digest, a.commitment, a.round_key, a.accuracy, a.willingness, weight
        )
        for (name, a), weight in zip(said.items(), weights.values(), strict=True)
    }
    grouped = replace(
        state.round,
        stage=Stage.UPLOAD,
        members=decision.members,
        entrants=entrants,
        capped=capped,
        waves=(groups,),
        dropped=decision.dropped,
    )
    standing = _with_spending(state, said)
    return {"round": grouped} | ({} if standing == state.standing else {"standing": standing})


def _with_spending(state: State, said: Mapping[str, Announcement]) -> Standing:
    """Recorded before any upload, so the ledger knows the cost of each update that has left."""
    old = state.standing
    spent = {name: a.privacy_spent for name, a in said.items() if a.privacy_spent}
    standing = replace(old, privacy_spent=old.privacy_spent | spent)
    if not state.charter.terms.records_accounts:
        return standing
    orders = {name: a.privacy_order for name, a in said.items() if a.privacy_order}
    unprotected = dict.fromkeys((name for name in said if name not in spent), UNPROTECTED)
    return replace(standing, privacy_orders=(old.privacy_orders or {}) | orders | unprotected)


def _check_escrow(state: State, verifier: Verifier, decision: Group, digests: set[bytes]) -> None:
    acknowledged: dict[str, set[bytes]] = {member: set() for member in decision.members}
    known = len(acknowledged) == len(decision.members)
    require(known and acknowledged.keys() <= state.round.member_keys.keys(), Refusal.BAD_STATEMENT)
    require(len(acknowledged) >= state.rules.threshold, Refusal.TOO_FEW_MEMBERS)
    for raw in decision.receipts:
        receipts = verifier.statement(state, raw, Receipts)
        require(receipts.sender in acknowledged, Refusal.BAD_STATEMENT, receipts.sender)
        acknowledged[receipts.sender].update(receipts.payload.acknowledged)
    for member, held in acknowledged.items():
        require(digests <= held, Refusal.BAD_STATEMENT, f"{member} lacks a client's seeds")


def regroup(state: State, event: Event[Regroup], verifier: Verifier) -> Writes:
    expect(state, event, [Stage.UPLOAD], state.round.wave + 1)
    closed, orphans = _close_wave(state, verifier, event.payload)
    lawful = may_regroup(state, orphans) and event.payload.groups == regrouped(state, orphans)
    require(lawful, Refusal.WRONG_GROUPING)
    return {"round": replace(closed, wave=event.wave, waves=(*closed.waves, event.payload.groups))}


def seal(state: State, event: Event[Seal], verifier: Verifier) -> Writes:
    expect(state, event, [Stage.UPLOAD], state.round.wave)
    closed, orphans = _close_wave(state, verifier, event.payload)
    require(event.payload.groups == closed.complete, Refusal.WRONG_GROUPING)
    require(len(closed.uploads) >= state.quorum, Refusal.TOO_FEW_CLIENTS)
    reason = DropReason.COHORT_INCOMPLETE if state.roster.cohorts else DropReason.ORPHANED
    dropped = closed.dropped | dict.fromkeys(orphans, reason)
    return {"round": replace(closed, stage=Stage.SEALED, seal=event.digest, dropped=dropped)}


def _close_wave(
    state: State, verifier: Verifier, decision: Regroup | Seal
) -> tuple[Round, list[str]]:
    in_wave = decision.dropped.keys() <= state.group_of.keys()
    require(in_wave, Refusal.BAD_STATEMENT, "a dropped client is not in this wave")
    complete, orphans = split_wave(state, decision.dropped)
    uploads = _one_each(state, verifier, decision.uploads, Upload)
    for upload in uploads.values():
        statements.check_upload(state, upload)
    whole = uploads.keys() == {name for group in complete for name in group}
    require(whole, Refusal.WRONG_GROUPING, "the uploads are not those of the complete groups")
    closed = replace(
        state.round,
        complete=state.round.complete + complete,
        uploads=state.round.uploads | {name: up.payload.vector for name, up in uploads.items()},
        dropped=state.round.dropped | decision.dropped,
    )
    return closed, orphans


def _one_each(
    state: State, verifier: Verifier, signed: Sequence[bytes], kind: type[P]
) -> dict[str, Event[P]]:
    events = (verifier.statement(state, raw, kind) for raw in signed)
    by_sender = {event.sender: event for event in events}
    require(len(by_sender) == len(signed), Refusal.BAD_STATEMENT, f"two {kind.__name__}s from one")
    return by_sender
