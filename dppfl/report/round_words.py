"""What the progress, the status and the page all say of a round's waits, lengths and proofs."""

from collections.abc import Collection, Iterator

from dppfl.audit.audited_round import ModelCheck
from dppfl.protocol.contract.state import State
from dppfl.protocol.contract.values import Wait
from dppfl.report.summary import RoundSummary
from dppfl.report.words import medians, plural, some_names, some_of
from dppfl.schemas.wire.primitives import Names
from dppfl.schemas.wire.reasons import DropReason, HaltReason, SkipReason
from dppfl.schemas.wire.rules import Rules

_NAMES_SHOWN = 6

FAILURES = {
    HaltReason.NONZERO_CHECK: "the masks did not cancel",
    HaltReason.SUM_TOO_LONG: "the sum was longer than the announced lengths allow",
}
CHEATS = {
    DropReason.BAD_PROOF: "its proof of length does not hold",
    DropReason.WRONG_MASK: "its upload is not the masked update that it proved",
}
PROOF_CHECKS: dict[ModelCheck, str] = {
    "recomputed": "rechecked",
    "digests": "not rechecked: pruned",
    "missing": "not rechecked: an upload or some evidence is missing",
    "unread": "not rechecked: no vector was read",
}
# For the reasons whose own words tell a newcomer nothing.
BRIEFLY = {
    DropReason.BENCHED: "benched for earlier faults",
    DropReason.COHORT_INCOMPLETE: "another client of the cohort is missing",
    DropReason.COHORT_REJECTED: "cohort rejected by the hold-out gate",
    DropReason.LONE_CHANGE: "too few others change the same part of the model",
    DropReason.NO_CHANGE: "it left a part of the model as it was, and so hid nobody",
    DropReason.NO_ROUND_KEY: "no round key sent to trace a wrong mask",
    DropReason.UNCHECKED: "the committee did not answer for the proof",
    DropReason.UNCONFIRMED_FAILURE: "proof failed on one member's word",
}


def proofs_in(state: State) -> str:
    if state.standing.proofs_on:
        return (
            "Proofs are on: a client that masks wrongly, or sends far more than it said, is named."
        )
    if state.rules.may_prove:
        return "Proofs are off until a round's sum fails its check. Then they name the client."
    return "Proofs are off for good: a wrongly masked upload " + (
        "costs its cohort the round." if state.rules.cohort_size else "halts the run."
    )


def cheats(summary: RoundSummary) -> Iterator[str]:
    for reason, words in CHEATS.items():
        if names := [name for name, why in summary.cheats.items() if why is reason]:
            yield f"named as a cheat, since {words}: {some_names(names)}"


def lengths(summary: RoundSummary, rules: Rules) -> Iterator[str]:
    """The clients whose updates were far longer than the others', and what became of them."""
    outliers = [name for name, why in summary.dropped.items() if why is DropReason.OUTLIER]
    if outliers:
        yield f"dropped, update far too long: {_with_lengths(outliers, summary)}"
    if long := [name for name in summary.long if name not in outliers]:
        yield f"unusually long update: {_with_lengths(long, summary)}"
    if summary.shortened:
        yield f"shortened to {rules.clip_ratio:g} × the median: {some_names(summary.shortened)}"


def _with_lengths(names: Collection[str], summary: RoundSummary) -> str:
    """The longest first. The ledger has no length for a round that was skipped before grouping."""
    long = summary.long
    ordered = sorted(names, key=lambda name: -long.get(name, 0))
    told = [f"{name} ({medians(long[name])})" if name in long else name for name in ordered]
    return some_of(told, _NAMES_SHOWN)


def sat_out(summary: RoundSummary, rules: Rules, most_waits: int) -> Iterator[str]:
    """The clients that did nothing wrong and were not counted, and whom they lacked."""
    waits, orphans = _waits_with_orphans(summary)
    if orphans:
        breakers = {mate for mates in orphans.values() for mate in mates}
        groups = "groups" if len(set(orphans.values())) > 1 else "group"
        fate = f"lost {some_names(breakers)}" if breakers else "broke"
        yield f"{some_names(orphans)} sat out, since {_whose(orphans)} {groups} {fate}"
    shown = most_waits - (len(waits) > most_waits)
    for wait in waits[:shown]:
        lack = _lack(wait, summary, rules)
        yield f"{some_names(wait.clients)} sat out, since {_whose(wait.clients)} cohort {lack}"
    if rest := waits[shown:]:
        clients = plural(sum(len(wait.clients) for wait in rest), "more client")
        awaited = some_names(name for wait in rest for name in wait.awaited) or "others"
        yield f"{clients} of {len(rest):,} cohorts sat out, for want of {awaited}"
    are_too_few = summary.skip_reason is SkipReason.TOO_FEW_CLIENTS
    if are_too_few and rules.keeps_crowds and len(summary.dropped) < len(summary.enrolled):
        least = rules.quorum(len(summary.enrolled))
        yield f"the others cannot be counted alone (crowd = {rules.crowd}, min_clients = {least})"


def _waits_with_orphans(summary: RoundSummary) -> tuple[list[Wait], dict[str, Names]]:
    """Orphans are told with the others that lacked the same client. The rest come back apart."""
    place = {name: index for index, wait in enumerate(summary.waits) for name in wait.awaited}
    clients, apart = [list(wait.clients) for wait in summary.waits], {}
    for orphan, mates in summary.orphans.items():
        if mates and mates[0] in place:
            clients[place[mates[0]]].append(orphan)
        else:
            apart[orphan] = mates
    pairs = zip(clients, summary.waits, strict=True)
    return [Wait(tuple(names), wait.awaited) for names, wait in pairs], apart


def _whose(names: Collection[str]) -> str:
    return "its" if len(names) == 1 else "their"


def _lack(wait: Wait, summary: RoundSummary, rules: Rules) -> str:
    if wait.awaited:
        return f"lacked {some_names(wait.awaited)}"
    if DropReason.UNCHECKED in summary.dropped.values():
        return "was not complete"
    return "has lost a client" if rules.cohort_size else "is too small until more clients enrol"
