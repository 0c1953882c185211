"""The contract's rules for the genesis and for the operator's later orders."""

from collections import Counter
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from dppfl.protocol.cohorts import ExposureError, Partition
from dppfl.protocol.contract import admission, certificates
from dppfl.protocol.contract.state import State, Writes, written
from dppfl.protocol.contract.statements import Verifier
from dppfl.protocol.contract.values import Charter, Party, Roster, Round, Standing
from dppfl.protocol.model import Layout
from dppfl.protocol.model.encoding import FEWEST_FRACTIONAL_BITS, encoding_for
from dppfl.schemas import formats, limits
from dppfl.schemas.wire.decisions import Amend, Enrol, Genesis, Retime, Revoke, Safeguard, Stop
from dppfl.schemas.wire.envelope import Event
from dppfl.schemas.wire.phases import Stage
from dppfl.schemas.wire.primitives import OPERATOR, Role
from dppfl.schemas.wire.reasons import Ending, Refusal, RefusedError, require
from dppfl.schemas.wire.rules import SMALLEST_COHORT, Rules


def rules_problem(rules: Rules, clients: int) -> str | None:
    """What keeps these rules from serving this many clients, naming the setting."""
    if clients > limits.MAX_CLIENTS:
        return f"clients: at most {limits.MAX_CLIENTS:,} can be enrolled"
    if rules.quorum(clients) > clients:
        return f"min_clients ({rules.quorum(clients)}) exceeds clients ({clients})"
    if rules.cohort_size and rules.cohort_size > clients:
        return f"cohort_size ({rules.cohort_size}) exceeds clients ({clients})"
    if (rules.crowd or 1) > (most := rules.cohort_size or clients):
        limit = "cohort_size" if rules.cohort_size else "clients"
        return f"crowd ({rules.crowd}) exceeds {limit} ({most})"
    if rules.clip_ratio and rules.proofs == "never":
        return 'clip_ratio needs proofs, or nothing makes a client obey it: remove proofs = "never"'
    if min(encoding_for(rules, clients).scales) < FEWEST_FRACTIONAL_BITS:
        return (
            f"range ({rules.range:g}) leaves under {FEWEST_FRACTIONAL_BITS} fractional bits"
            f" in the {rules.field} field with {clients} clients"
        )
    return None


def genesis(event: Event[Genesis]) -> Writes:
    decision = event.payload
    operator = certificates.read_certificate(decision.authority, decision.authority)
    require(event.federation == certificates.fingerprint(decision.authority), Refusal.FOREIGN)
    require(event.sender == OPERATOR and event.is_signed_by(operator.public_key), Refusal.FORGED)
    parties = {OPERATOR: Party(Role.OPERATOR, operator.public_key, 0, 0)}
    parties = _admit(parties, decision.certificates, decision.authority, first_round=0)

    roles = Counter(party.role for party in parties.values())
    needed = {Role.OPERATOR: 1, Role.COORDINATOR: 1, Role.COMMITTER: 1}
    for role, count in (needed | {Role.MEMBER: decision.rules.members}).items():
        require(roles[role] == count, Refusal.BAD_RULES, f"{roles[role]} {role}s, not {count}")
    _require_workable(decision.rules, roles[Role.CLIENT])
    clients = [name for name, party in parties.items() if party.role is Role.CLIENT]
    _check_cohorts(decision.rules, decision.cohorts, clients)
    _check_model(decision, parties)

    charter = Charter(
        format=formats.LEDGER_STATE,
        federation=event.federation,
        authority=decision.authority,
        rules=decision.rules,
        members=tuple(name for name, party in parties.items() if party.role is Role.MEMBER),
        tensors=decision.tensors,
        frozen=decision.frozen,
        metadata=decision.metadata,
        terms=decision.terms,
    )
    standing = Standing(
        rounds=decision.rounds,
        deadlines=decision.deadlines,
        model=decision.model,
        outlier_ratio=decision.rules.outlier_ratio,
        proofs_on=decision.rules.proofs == "always",
    )
    if decision.terms.keeps_best:
        standing = replace(standing, best_model=decision.model)
    return {
        "charter": charter,
        "roster": Roster(parties, decision.cohorts),
        "standing": standing,
        "round": Round(number=1),
        "record": None,
    }


def _admit(
    parties: dict[str, Party], issued: Sequence[bytes], authority: bytes, first_round: int
) -> dict[str, Party]:
    parties = dict(parties)
    counts = Counter(party.role for party in parties.values())
    taken: set[str | bytes] = {name.lower() for name in parties}
    taken.update(party.public_key for party in parties.values())
    for certificate in issued:
        subject = certificates.read_certificate(certificate, authority)
        claims: set[str | bytes] = {subject.name.lower(), subject.public_key}
        problem = f"the name or key of {subject.name} is already enrolled"
        require(taken.isdisjoint(claims), Refusal.BAD_CERTIFICATE, problem)
        taken.update(claims)
        index = counts[subject.role]
        counts[subject.role] += 1
        parties[subject.name] = Party(subject.role, subject.public_key, index, first_round)
    return parties


def _require_workable(rules: Rules, clients: int) -> None:
    if problem := rules_problem(rules, clients):
        raise RefusedError(Refusal.BAD_RULES, problem)


def _check_cohorts(rules: Rules, cohorts: Sequence[Sequence[str]], clients: list[str]) -> None:
    placed = sorted(name for cohort in cohorts for name in cohort)
    least = max(rules.crowd or 1, SMALLEST_COHORT if rules.cohort_size else 1)
    require(
        placed == (sorted(clients) if rules.cohort_size or rules.keeps_crowds else [])
        and all(len(cohort) >= least for cohort in cohorts),
        Refusal.BAD_RULES,
        f"cohorts must split the clients into sets of at least {least}",
    )


def _check_model(decision: Genesis, parties: dict[str, Party]) -> None:
    layout, model = Layout(decision.tensors), decision.model
    owner = parties.get(model.owner)
    require(
        0 < layout.parameters <= limits.MAX_PARAMETERS
        and len({tensor.name for tensor in layout.tensors}) == len(layout.tensors)
        and (model.round, model.size) == (0, layout.model_bytes)
        and owner is not None
        and owner.role is Role.COMMITTER,
        Refusal.WRONG_MODEL,
        "the initial model does not fit its tensors",
    )


def amend(state: State, event: Event[Amend], verifier: Verifier) -> Writes:
    order, old = event.payload, state.standing
    least = old.committed + (state.round.stage is not Stage.OPENING)
    require(order.rounds >= least, Refusal.BAD_RULES, f"rounds must be at least {least}")
    standing = replace(
        old,
        rounds=order.rounds,
        deadlines=order.deadlines,
        ending=Ending.FINISHED if order.rounds == old.committed else None,
        skips_in_a_row=0,
        failures_in_a_row=0,
        blockers={},
        rounds_since_best=0,
    )
    return {"standing": _ended_if_too_few(state, standing)}


def _ended_if_too_few(state: State, standing: Standing) -> Standing:
    """A round that is under way ends first, and then its closing asks the same."""
    is_between_rounds = state.round.stage is Stage.OPENING
    return admission.ended_if_too_few(state, standing) if is_between_rounds else standing


def safeguard(state: State, event: Event[Safeguard], verifier: Verifier) -> Writes:
    order, old = event.payload, state.standing
    can_compare = state.rules.announces_lengths or not order.outlier_ratio
    require(can_compare, Refusal.BAD_RULES, "this federation's clients announce no lengths")
    can_prove = state.rules.may_prove or not order.proofs
    require(can_prove, Refusal.BAD_RULES, "this federation was founded without proofs")
    ratio, proofs_on = order.outlier_ratio or old.outlier_ratio, order.proofs or old.proofs_on
    blockers = old.blockers if old.ending else {}  # A stopped run must still name them.
    return {"standing": replace(old, outlier_ratio=ratio, proofs_on=proofs_on, blockers=blockers)}


def retime(state: State, event: Event[Retime], verifier: Verifier) -> Writes:
    return {"standing": replace(state.standing, deadlines=event.payload.deadlines)}


def stop(state: State, event: Event[Stop], verifier: Verifier) -> Writes:
    old = state.standing
    if old.ending:
        return {}
    if old.committed and state.round.stage is Stage.OPENING:
        return {"standing": replace(old, rounds=old.committed, ending=Ending.FINISHED)}
    return {"standing": replace(old, rounds=old.committed + 1)}


def enrol(state: State, event: Event[Enrol], verifier: Verifier) -> Writes:
    old = state.roster
    # Not this round: an agent whose view lags would take the newcomers for strangers.
    first_round = state.round.number + 1
    parties = _admit(old.parties, event.payload.certificates, state.charter.authority, first_round)
    newcomers = [name for name in parties if name not in old.parties]
    only_clients = all(parties[name].role is Role.CLIENT for name in newcomers)
    require(only_clients, Refusal.WRONG_ROLE, "only clients can be enrolled during a run")
    roster = replace(old, parties=parties)
    _require_workable(state.rules, len(roster.unrevoked_clients))
    if _cohorts_split(state.rules):
        alone = event.payload.alone
        roster = _repartitioned(
            roster, lambda: state.partition.with_newcomers(tuple(newcomers), alone=alone)
        )
    elif state.rules.cohort_size:
        _check_cohorts(state.rules, [newcomers], newcomers)
        roster = replace(roster, cohorts=(*old.cohorts, tuple(newcomers)))
    return {"roster": roster}


def revoke(state: State, event: Event[Revoke], verifier: Verifier) -> Writes:
    order, parties = event.payload, dict(state.roster.parties)
    for name in order.clients:
        party = parties.get(name)
        if party is None or party.role is not Role.CLIENT or party.revoked:
            raise RefusedError(Refusal.UNKNOWN_SENDER, f"{name} is not an enrolled client")
        parties[name] = replace(party, revoked=True)
    roster = replace(state.roster, parties=parties)
    if _cohorts_split(state.rules):
        leavers, sealed = set(order.clients), roster.counts
        roster = _repartitioned(
            roster, lambda: state.partition.without(leavers, sealed, alone=order.alone)
        )
    after = written(state, {"roster": roster})
    return {"roster": roster, "standing": _ended_if_too_few(after, state.standing)}


def _cohorts_split(rules: Rules) -> bool:
    """The gate's cohorts never change: one that loses a client is not sealed again."""
    return rules.keeps_crowds and not rules.cohort_size


def _repartitioned(roster: Roster, change: Callable[[], Partition]) -> Roster:
    try:
        partition = change()
    except ExposureError as error:
        raise RefusedError(Refusal.WOULD_EXPOSE, str(error)) from None
    return replace(roster, cohorts=partition.cohorts, exposed=tuple(sorted(partition.exposed)))
