"""The contract's rules for the ways in which a round ends: commit, skip, halt and abandonment."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any

from msgspec.structs import replace

from dppfl.protocol.cohort_gate import accepted_pools
from dppfl.protocol.contract import admission, statements
from dppfl.protocol.contract.round_rules import expect, with_dropped, with_spending
from dppfl.protocol.contract.state import State, Writes
from dppfl.protocol.contract.statements import Verifier
from dppfl.protocol.contract.values import Round, RoundRecord, Standing
from dppfl.protocol.reputation import updated_reputations
from dppfl.protocol.secure_sum.sums import Pool
from dppfl.schemas.wire.decisions import Abandon, Commit, Gate, Halt, Skip
from dppfl.schemas.wire.envelope import Event
from dppfl.schemas.wire.events import Announcement, MaskSum
from dppfl.schemas.wire.phases import PROOF_STAGES, Stage
from dppfl.schemas.wire.reasons import (
    BREAKS_GROUP,
    CHEATED,
    DropReason,
    Ending,
    HaltReason,
    Refusal,
    SkipReason,
    require,
)

STRIKES_TO_BENCH = 3
BENCH_ROUNDS = 3
FAILED_ROUNDS_TO_STOP = 3
BLOCKED_ROUNDS_TO_STOP = 3

Piece = tuple[int, int]  # A pool and a holder set: one mask sum.


def pieces_of(state: State) -> list[Piece]:
    holder_sets = range(len(state.committee.holder_sets))
    return [(pool, holder_set) for pool in range(len(state.pools)) for holder_set in holder_sets]


def by_piece(mask_sums: Iterable[Event[MaskSum]]) -> dict[Piece, list[Event[MaskSum]]]:
    sorted_out: defaultdict[Piece, list[Event[MaskSum]]] = defaultdict(list)
    for mask_sum in mask_sums:
        sorted_out[mask_sum.payload.piece].append(mask_sum)
    return dict(sorted_out)


def agree(mask_sums: Iterable[Event[MaskSum]]) -> bool:
    return len({mask_sum.payload.vector.chunk_digests for mask_sum in mask_sums}) == 1


def pools_of(state: State, mask_sums: Iterable[Event[MaskSum]]) -> list[Pool]:
    """The vectors to unmask each pool with. A piece's first statement names the one published."""
    given = by_piece(mask_sums)
    holder_sets = range(len(state.committee.holder_sets))
    return [
        Pool(
            clients,
            tuple(state.round.uploads[name] for name in clients),
            tuple(given[pool, holder_set][0].payload.vector for holder_set in holder_sets),
        )
        for pool, clients in enumerate(state.pools)
    ]


def verdicts(state: State, gate: Gate | None) -> list[bool]:
    """Which pools count."""
    if gate is None:
        return [True] * len(state.pools)
    return accepted_pools(gate, state.rules.cohort_tolerance)


def new_reputations(state: State) -> dict[str, str]:
    accuracy = {
        name: Decimal(repr(reported))
        for name in state.round.uploads
        if (reported := state.round.entrants[name].accuracy) is not None
    }
    old = {name: state.reputation(name) for name in accuracy}
    updated = updated_reputations(old, accuracy, Decimal(repr(state.rules.sensitivity)))
    return {name: str(value) for name, value in updated.items()}


def mask_sums_in(state: State, verifier: Verifier, signed: Sequence[bytes]) -> list[Event[MaskSum]]:
    mask_sums = [verifier.statement(state, raw, MaskSum) for raw in signed]
    for mask_sum in mask_sums:
        statements.check_mask_sum(state, mask_sum)
    return mask_sums


def commit(state: State, event: Event[Commit], verifier: Verifier) -> Writes:
    expect(state, event, [Stage.SEALED], state.round.wave)
    decision = event.payload
    require(decision.seal == state.round.seal, Refusal.WRONG_STEP, "another seal")
    mask_sums = mask_sums_in(state, verifier, decision.mask_sums)
    given = by_piece(mask_sums)
    _require_every_piece(state, given)
    _check_results(state, event)
    require(decision.reputations == new_reputations(state), Refusal.WRONG_REPUTATION)

    accepted = verdicts(state, decision.gate)
    counted = [name for pool, ok in zip(state.pools, accepted, strict=True) if ok for name in pool]
    rejected = dict.fromkeys(
        sorted(state.round.uploads.keys() - counted), DropReason.COHORT_REJECTED
    )
    holder_sets, signers = state.committee.holder_sets, {said.sender for said in mask_sums}
    due = {name for holders in holder_sets for name in holders[:2]}
    return _close(
        state,
        _after_commit(state, decision),
        state.round.dropped | rejected,
        outcome="committed",
        counted=tuple(sorted(counted)),
        lost_members=tuple(sorted(due - signers)),
        recovered_sums=sum(said[0].sender != holder_sets[s][0] for (_, s), said in given.items()),
        unconfirmed_sums=sum(len({s.sender for s in said}) < 2 for said in given.values()),
        sums=tuple(total.digest for total in decision.sums),
        score=decision.score,
        test_score=decision.test_score,
    )


def _require_every_piece(state: State, given: Mapping[Piece, Sequence[Event[MaskSum]]]) -> None:
    require(given.keys() == set(pieces_of(state)), Refusal.BAD_STATEMENT, "a mask sum is missing")
    for said in given.values():
        require(said[0].payload.published and agree(said), Refusal.WRONG_SUM, "holders disagree")


def _check_results(state: State, event: Event[Commit]) -> None:
    decision, pools = event.payload, len(state.pools)
    require(len(decision.sums) == pools, Refusal.WRONG_SUM, "one sum is needed for each pool")
    for total in decision.sums:
        statements.check_vector(event, total, state.vector_bytes)
    statements.check_vector(event, decision.model, state.layout.model_bytes)
    require(bool(decision.moments) == bool(state.moments_bytes), Refusal.BAD_VECTOR, "moments")
    if decision.moments:
        statements.check_vector(event, decision.moments, state.moments_bytes)
    gate = decision.gate
    gated = {len(gate.alone), len(gate.joined), len(gate.sizes)} if gate else None
    expected = {pools} if state.rules.cohort_size else None
    require(gated == expected, Refusal.BAD_STATEMENT, "one verdict is needed for each cohort")


def _after_commit(state: State, decision: Commit) -> Standing:
    old = state.standing
    best, since_best = old.best_score, old.rounds_since_best
    improved = best is None or (decision.score is not None and decision.score > best)
    if decision.score is not None:
        best, since_best = (decision.score, 0) if improved else (best, since_best + 1)
    ending = None
    if old.committed + 1 >= old.rounds:
        ending = Ending.FINISHED
    elif state.rules.patience and since_best >= state.rules.patience:
        ending = Ending.STOPPED_EARLY
    # The gate only rejects a cohort whose sum fails. Proofs find the client.
    has_failed_sum = decision.gate is not None and None in decision.gate.alone
    return replace(
        old,
        model=decision.model,
        moments=decision.moments,
        committed=old.committed + 1,
        ending=ending,
        skips_in_a_row=0,
        failures_in_a_row=0,
        blockers={},
        proofs_on=old.proofs_on or (has_failed_sum and state.rules.may_prove),
        best_model=decision.model if improved and old.best_model else old.best_model,
        best_score=best,
        rounds_since_best=since_best,
        reputations=old.reputations | decision.reputations,
    )


def skip(state: State, event: Event[Skip], verifier: Verifier) -> Writes:
    decision = event.payload
    is_a_wait = decision.reason is SkipReason.FOR_NEWCOMERS
    stages = [Stage.OPENING] if is_a_wait else [Stage.READY, Stage.UPLOAD, *PROOF_STAGES]
    expect(state, event, stages, state.round.wave)
    known = decision.dropped.keys() <= state.roster.parties.keys()
    require(known, Refusal.BAD_STATEMENT, "an unknown client is dropped")
    dropped = with_dropped(state, decision.dropped)
    announced = verifier.one_each(state, decision.bystanders, Announcement)
    standing = with_spending(state, {name: said.payload for name, said in announced.items()})
    if is_a_wait:
        require(state.partition.not_started, Refusal.WRONG_STEP, "there are no newcomers")
    else:
        standing = _after_skip(state, standing, decision.reason, dropped)
    return _close(state, standing, dropped, outcome="skipped", skip_reason=decision.reason)


def _after_skip(
    state: State, old: Standing, reason: SkipReason, dropped: Mapping[str, DropReason]
) -> Standing:
    skips = old.skips_in_a_row + 1
    failures = old.failures_in_a_row + 1 if reason is SkipReason.EVERY_CLIENT_FAILED else 0
    blocking = admission.blockers(state, dropped) if reason is SkipReason.TOO_FEW_CLIENTS else ()
    blockers = old.blockers | {name: old.blockers.get(name, 0) + 1 for name in blocking}
    ending = None
    if reason is SkipReason.BUDGET_SPENT:
        ending = Ending.BUDGET_SPENT
    elif failures >= FAILED_ROUNDS_TO_STOP:
        ending = Ending.EVERY_CLIENT_FAILED
    elif max(blockers.values(), default=0) >= BLOCKED_ROUNDS_TO_STOP:
        ending = Ending.BLOCKED
    elif skips >= state.rules.max_skips:
        ending = Ending.TOO_MANY_SKIPS
    return replace(
        old, skips_in_a_row=skips, failures_in_a_row=failures, blockers=blockers, ending=ending
    )


def halt(state: State, event: Event[Halt], verifier: Verifier) -> Writes:
    expect(state, event, [Stage.SEALED], state.round.wave)
    reason = event.payload.reason
    given = by_piece(mask_sums_in(state, verifier, event.payload.mask_sums))
    if reason is HaltReason.HOLDERS_DISAGREE:
        shown = not all(agree(said) for said in given.values())
        require(shown, Refusal.BAD_STATEMENT, "the holders agree")
    elif state.rules.may_prove and not state.round.proves:
        _require_every_piece(state, given)  # So that the audit can see the seal fail.
        standing = replace(state.standing, proofs_on=True)
        return _close(state, standing, state.round.dropped, outcome="abandoned", failure=reason)
    return {"round": replace(state.round, stage=Stage.HALTED, halt=reason)}


def abandon(state: State, event: Event[Abandon], verifier: Verifier) -> Writes:
    require(event.payload.seal == state.round.seal, Refusal.WRONG_STEP, "that seal is not open")
    return _close(state, state.standing, state.round.dropped, outcome="abandoned")


def _close(
    state: State, standing: Standing, dropped: dict[str, DropReason], **outcome: Any
) -> Writes:
    closing = state.round
    record = RoundRecord(
        number=closing.number,
        dropped=dropped,
        waves=closing.waves,
        capped=closing.capped,
        model=standing.model.digest,
        fit=closing.fit,
        proved=closing.proves,
        waits=admission.waits(state, dropped),
        **outcome,
    )
    return {
        "standing": admission.ended_if_too_few(state, _with_strikes(standing, closing, dropped)),
        "round": Round(number=closing.number + 1),
        "record": record,
    }


def _with_strikes(
    standing: Standing, closing: Round, dropped: Mapping[str, DropReason]
) -> Standing:
    """Breaking a group is a strike, cheating is a bench, and a sound upload wipes the slate."""
    strikes = {name: n for name, n in standing.strikes.items() if name not in closing.uploads}
    benched = {name: n for name, n in standing.benched_through.items() if n > closing.number}
    for name in closing.entrants:
        if (reason := dropped.get(name)) in BREAKS_GROUP:
            strikes[name] = strikes.get(name, 0) + (STRIKES_TO_BENCH if reason in CHEATED else 1)
            if strikes[name] >= STRIKES_TO_BENCH:
                benched[name] = closing.number + BENCH_ROUNDS
    return replace(standing, strikes=strikes, benched_through=benched)
