"""The contract's rules from a round's opening to its seal: the coordinator's decisions."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from msgspec.structs import replace

from dppfl.protocol.cohorts import flattened
from dppfl.protocol.contract import admission, statements
from dppfl.protocol.contract.entrants import with_entrants
from dppfl.protocol.contract.state import State, Writes
from dppfl.protocol.contract.statements import Verifier
from dppfl.protocol.contract.values import UNPROTECTED, Roster, Round, Standing
from dppfl.protocol.grouping import form_groups
from dppfl.schemas.wire.decisions import Dropped, Group, Open, Regroup, Seal
from dppfl.schemas.wire.envelope import LAST_WAVE, Event
from dppfl.schemas.wire.events import Announcement, MemberKey, Payload, Receipts, Upload
from dppfl.schemas.wire.phases import Stage
from dppfl.schemas.wire.primitives import Names, VectorRef
from dppfl.schemas.wire.reasons import CHEATED, RULED_OUT, DropReason, Refusal, require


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


def with_dropped(state: State, dropped: Dropped) -> Dropped:
    """The round's dropped clients. Only evidence names a cheat, and no later word clears it."""
    require(CHEATED.isdisjoint(dropped.values()), Refusal.WRONG_FINDING, "a cheat without evidence")
    return state.round.dropped | dropped | state.round.dropped


def groups_for(state: State, willingness: Mapping[str, Mapping[str, int]]) -> tuple[Names, ...]:
    """The groups of the clients that `willingness` has rows for. Each lies within one cohort."""
    cohorts = state.roster.cohorts or [tuple(willingness)]
    return tuple(
        group
        for cohort in cohorts
        if (present := [name for name in cohort if name in willingness])
        for group in form_groups(
            {name: state.reputation(name) for name in present},
            {name: willingness[name] for name in present},
            state.rules.third_member_score,
        )
    )


def may_regroup(state: State, orphans: Collection[str]) -> bool:
    return len(orphans) >= 2 and state.round.wave < LAST_WAVE and not state.roster.cohorts


def regrouped(state: State, orphans: Iterable[str]) -> tuple[Names, ...]:
    return groups_for(state, {name: state.round.entrants[name].willingness for name in orphans})


def whole_groups(state: State, dropped: Collection[str]) -> tuple[Names, ...]:
    gone = {*dropped, *state.round.dropped}
    return tuple(group for group in state.round.waves[-1] if gone.isdisjoint(group))


def split_wave(state: State, dropped: Collection[str]) -> tuple[tuple[Names, ...], Dropped]:
    """The wave's groups that may be sealed, and its other live clients, with why they may not."""
    whole = whole_groups(state, dropped)
    sizes = {name: entrant.sizes for name, entrant in state.round.entrants.items()}
    complete, odd = admission.sealable(state, whole, sizes)
    broken = DropReason.COHORT_INCOMPLETE if state.rules.cohort_size else DropReason.ORPHANED
    reasons = (
        dict.fromkeys(state.group_of, broken)
        | dict.fromkeys(flattened(whole), DropReason.COHORT_INCOMPLETE)
        | odd
    )
    settled = {*flattened(complete), *dropped, *state.round.dropped}
    return tuple(complete), {name: why for name, why in reasons.items() if name not in settled}


def open_round(state: State, event: Event[Open], verifier: Verifier) -> Writes:
    expect(state, event, [Stage.OPENING], 0)
    require(event.payload.model == state.model_digest, Refusal.WRONG_MODEL)
    keys = verifier.one_each(state, event.payload.member_keys, MemberKey)
    for key in keys.values():
        statements.check_member_key(state, key)
    require(len(keys) >= state.rules.threshold, Refusal.TOO_FEW_MEMBERS)
    opened = replace(
        state.round,
        stage=Stage.READY,
        enrolled=len(state.clients),
        member_keys={member: key.payload.round_key for member, key in keys.items()},
        nonce_hashes={m: hashes for m, key in keys.items() if (hashes := key.payload.nonce_hashes)},
    )
    return {"round": opened}


def group(state: State, event: Event[Group], verifier: Verifier) -> Writes:
    expect(state, event, [Stage.READY], 0)
    decision, dropped = event.payload, with_dropped(state, event.payload.dropped)
    everyone = verifier.one_each(state, decision.announcements + decision.bystanders, Announcement)
    for announcement in everyone.values():
        statements.check_announcement(state, announcement)
    announced = dict(list(everyone.items())[: len(decision.announcements)])
    require(len(announced) >= state.quorum, Refusal.TOO_FEW_CLIENTS)
    _check_escrow(state, verifier, decision, {said.digest for said in announced.values()})
    absent = {name for name in state.clients if name not in announced}
    require(dropped.keys() == absent, Refusal.BAD_STATEMENT, "wrong clients dropped")

    said = {name: announcement.payload for name, announcement in everyone.items()}
    ruled_out = {name: dropped[name] for name in said if dropped.get(name) in RULED_OUT}
    ready = {name: said[name].sizes for name in (*announced, *ruled_out)}
    lawful = admission.eligible(state, ready)[1] == ruled_out
    require(lawful, Refusal.WRONG_GROUPING, "the clients are not those that are eligible")
    groups = groups_for(state, {name: said[name].willingness for name in announced})
    require(decision.groups == groups, Refusal.WRONG_GROUPING)
    grouped = replace(
        with_entrants(state, announced, admission.ratios_of(state, ready)),
        stage=Stage.UPLOAD,
        members=decision.members,
        waves=(groups,),
        dropped=dropped,
        proves=state.standing.proofs_on,
    )
    standing = with_spending(state, said)
    return {"round": grouped} | ({} if standing == state.standing else {"standing": standing})


def with_spending(state: State, said: Mapping[str, Announcement]) -> Standing:
    """Recorded before any upload, and for bystanders too: announced lengths tell of an update."""
    old = state.standing
    spent = {name: a.privacy_spent for name, a in said.items() if a.privacy_spent}
    standing = replace(old, privacy_spent=old.privacy_spent | spent)
    if not (state.charter.terms.records_accounts and said):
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
    expect(state, event, [_last_stage_of_a_wave(state)], state.round.wave + 1)
    closed, orphans = _close_wave(state, verifier, event.payload)
    lawful = may_regroup(state, orphans) and event.payload.groups == regrouped(state, orphans)
    require(lawful, Refusal.WRONG_GROUPING)
    waves = (*closed.waves, event.payload.groups)
    return {"round": replace(closed, stage=Stage.UPLOAD, wave=event.wave, waves=waves)}


def seal(state: State, event: Event[Seal], verifier: Verifier) -> Writes:
    expect(state, event, [_last_stage_of_a_wave(state)], state.round.wave)
    closed, left_out = _close_wave(state, verifier, event.payload)
    require(event.payload.groups == closed.complete, Refusal.WRONG_GROUPING)
    require(len(closed.uploads) >= state.quorum, Refusal.TOO_FEW_CLIENTS)
    sealed = replace(
        closed, stage=Stage.SEALED, seal=event.digest, dropped=closed.dropped | left_out
    )
    roster = _after_seal(state, sealed) if state.rules.keeps_crowds else state.roster
    return {"round": sealed} | ({} if roster == state.roster else {"roster": roster})


def _after_seal(state: State, sealed: Round) -> Roster:
    """At the seal and not at the commit, since an abandoned seal's sum can be read as well."""
    old = state.roster
    first_sealed = [name for name in sealed.uploads if name not in old.counts]
    return replace(
        old,
        cohorts=state.partition.split_by(sealed.uploads).cohorts,
        counts=old.counts | {name: sealed.entrants[name].count for name in first_sealed},
        capped=(*old.capped, *(name for name in sealed.capped if name in first_sealed)),
    )


def _last_stage_of_a_wave(state: State) -> Stage:
    return Stage.JUDGED if state.round.proves else Stage.UPLOAD


def _close_wave(
    state: State, verifier: Verifier, decision: Regroup | Seal
) -> tuple[Round, Dropped]:
    dropped = with_dropped_in_wave(state, decision.dropped)
    if state.round.proving or state.rules.keeps_crowds:
        # A revocation has overtaken this decision, and taken its client out of the cohorts.
        for name in flattened(whole_groups(state, dropped)):
            require(not state.roster.parties[name].revoked, Refusal.REVOKED, name)
    complete, left_out = split_wave(state, dropped)
    if proving := state.round.proving:
        require(not decision.uploads, Refusal.BAD_STATEMENT, "the uploads are fixed already")
        uploads = {name: proving.uploads[name] for name in flattened(complete)}
    else:
        uploads = uploads_of(state, verifier, decision.uploads, complete)
    closed = replace(
        state.round,
        complete=state.round.complete + complete,
        uploads=state.round.uploads | uploads,
        dropped=dropped,
        proving=None,
    )
    return closed, left_out


def with_dropped_in_wave(state: State, dropped: Dropped) -> Dropped:
    in_wave = dropped.keys() <= state.group_of.keys()
    require(in_wave, Refusal.BAD_STATEMENT, "a dropped client is not in this wave")
    return with_dropped(state, dropped)


def uploads_of(
    state: State, verifier: Verifier, signed: Sequence[bytes], groups: Iterable[Names]
) -> dict[str, VectorRef]:
    uploads = verifier.one_each(state, signed, Upload)
    for upload in uploads.values():
        statements.check_upload(state, upload)
    whole = uploads.keys() == set(flattened(groups))
    require(whole, Refusal.WRONG_GROUPING, "the uploads are not those of the complete groups")
    return {name: upload.payload.vector for name, upload in uploads.items()}
