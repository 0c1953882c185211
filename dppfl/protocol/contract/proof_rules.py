"""The contract's rules for a wave with proofs, from its fixed uploads to its findings.

The contract sees the evidence only as digests. It keeps the order of the steps, and
`dppfl.protocol.judging` works out the findings for coordinator, committer and audit.
"""

from msgspec.structs import replace

from dppfl.protocol.contract import round_rules, statements
from dppfl.protocol.contract.round_rules import expect
from dppfl.protocol.contract.state import State, Writes
from dppfl.protocol.contract.statements import Verifier
from dppfl.protocol.contract.values import Proving
from dppfl.schemas.wire.decisions import Challenge, Fix, Judge, Trace
from dppfl.schemas.wire.envelope import Event
from dppfl.schemas.wire.events import Nonce
from dppfl.schemas.wire.phases import Stage
from dppfl.schemas.wire.reasons import Refusal, require


def fix(state: State, event: Event[Fix], verifier: Verifier) -> Writes:
    expect(state, event, [Stage.UPLOAD], state.round.wave)
    require(state.round.proves, Refusal.WRONG_STEP, "this round has no proofs")
    decision = event.payload
    dropped = round_rules.with_dropped_in_wave(state, decision.dropped)
    groups = round_rules.whole_groups(state, dropped)
    uploads = round_rules.uploads_of(state, verifier, decision.uploads, groups)
    members = tuple(name for name in state.round.members if name in decision.members)
    require(members == decision.members, Refusal.BAD_STATEMENT, "a member is not in this round")
    require(len(members) >= state.rules.threshold, Refusal.TOO_FEW_MEMBERS)
    proving = Proving(event.digest, groups, uploads, members)
    return {"round": replace(state.round, stage=Stage.FIXED, dropped=dropped, proving=proving)}


def challenge(state: State, event: Event[Challenge], verifier: Verifier) -> Writes:
    """Any τ nonces hold one that no coalition below the threshold could know beforehand."""
    expect(state, event, [Stage.FIXED], state.round.wave)
    nonces = verifier.one_each(state, event.payload.nonces, Nonce)
    for nonce in nonces.values():
        statements.check_nonce(state, nonce)
    require(len(nonces) >= state.rules.threshold, Refusal.TOO_FEW_MEMBERS)
    values = {member: nonce.payload.value for member, nonce in nonces.items()}
    drawn = state.nonce_scope(event.wave).challenge(state.proving.fix, values)
    proving = replace(state.proving, challenge=drawn)
    return {"round": replace(state.round, stage=Stage.PROVING, proving=proving)}


def judge(state: State, event: Event[Judge], verifier: Verifier) -> Writes:
    expect(state, event, [Stage.PROVING], state.round.wave)
    decision = event.payload
    known = decision.dropped.keys() <= state.proving.uploads.keys()
    require(known, Refusal.WRONG_FINDING, "a dropped client's upload was not fixed")
    barred = set(decision.barred)
    whole = tuple(g for g in round_rules.whole_groups(state, decision.dropped) if g in barred)
    require(whole == decision.barred, Refusal.WRONG_FINDING, "a barred group is not a whole one")
    judged = replace(
        state.round,
        stage=Stage.TRACING if barred else Stage.JUDGED,
        dropped=state.round.dropped | decision.dropped,
        proving=replace(state.proving, barred=decision.barred),
    )
    return {"round": judged}


def trace(state: State, event: Event[Trace], verifier: Verifier) -> Writes:
    """The barred clients' shares are public now, so none of them is sealed or regrouped."""
    expect(state, event, [Stage.TRACING], state.round.wave)
    dropped = event.payload.dropped
    all_out = dropped.keys() == set(state.proving.barred_clients)
    require(all_out, Refusal.WRONG_FINDING, "the dropped clients are not the barred ones")
    return {
        "round": replace(state.round, stage=Stage.JUDGED, dropped=state.round.dropped | dropped)
    }
