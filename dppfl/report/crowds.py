"""The words for what the crowd rule costs: at the founding, while a run waits, and if it stops."""

import math
from collections.abc import Collection
from pathlib import Path

from msgspec.structs import replace

from dppfl.protocol.cohorts import ExposureError
from dppfl.protocol.contract import admission
from dppfl.protocol.contract.closing_rules import BLOCKED_ROUNDS_TO_STOP
from dppfl.protocol.contract.state import State
from dppfl.report.words import plural, some_names
from dppfl.schemas.wire.phases import Stage
from dppfl.schemas.wire.primitives import Role
from dppfl.schemas.wire.reasons import DropReason, Ending

_REMEDIES = {
    DropReason.OUTLIER: "Check its data and learning rate, or raise `outlier_ratio`",
    DropReason.LONE_CHANGE: "It changes a part of the model that the others leave as it is",
    DropReason.NO_CHANGE: "It leaves a part of the model as it is, and so hides nobody",
    DropReason.TOO_SLOW: "Speed it up, or lengthen the deadline",
    DropReason.BAD_PROOF: "Its software cheats or is broken",
    DropReason.WRONG_MASK: "Its software cheats or is broken",
}


def promise_of_the_crowd(state: State) -> str:
    """What someone who reads the whole log can learn by adding and subtracting its sums."""
    rules, exposed = state.rules, state.roster.exposed
    if not (rules.keeps_crowds or rules.cohort_size):
        return "With crowd = 1, subtracting rounds with dropouts can reveal a client's update."
    counted = f"Clients are counted in cohorts of at least {rules.crowd} (crowd = {rules.crowd})"
    if rules.cohort_size:
        counted = "Only whole cohorts are counted"
    shown = [f"{some_names(exposed)}, whom an order exposed"] * bool(exposed)
    shown += ["those whom clip_ratio shortens"] * bool(rules.clip_ratio)
    but = f" but {', and '.join(shown)}" if shown else ""
    return f"{counted}, so subtracting rounds singles out nobody{but}."


def cohorts_in(state: State) -> str:
    sizes = sorted(map(len, state.roster.cohorts))
    if not sizes:
        return "none (crowd = 1)" if not state.rules.keeps_crowds else "none"
    span = f"{sizes[0]:,}" if sizes[0] == sizes[-1] else f"{sizes[0]:,} to {sizes[-1]:,}"
    rule = (
        "fixed by the hold-out gate" if state.rules.cohort_size else f"crowd = {state.rules.crowd}"
    )
    return f"{len(sizes):,}, with {span} client{'s' * (sizes[-1] > 1)} in each ({rule})"


def price_of_the_crowd(state: State) -> str:
    """For a run's first lines."""
    rules, promise = state.rules, promise_of_the_crowd(state)
    if not (rules.keeps_crowds or rules.cohort_size):
        return promise
    said = f"{promise} The price: {_price(state)}."
    if not _crowd_of_one_spares(state, 1):
        return said
    return (
        f"{said} With crowd = 1, any {_quorum_without_crowds(state):,} would do, but subtracting"
        " rounds could reveal a client's update."
    )


def _quorum_without_crowds(state: State) -> int:
    return replace(state.rules, crowd=1).quorum(len(state.clients))


def _crowd_of_one_spares(state: State, absent: int) -> bool:
    """Whether the same clients, with crowd = 1, could make a round without this many."""
    has_enough = len(state.clients) - absent >= _quorum_without_crowds(state)
    return has_enough and not state.rules.cohort_size


def _price(state: State) -> str:
    clients, crowd, quorum = len(state.clients), state.partition.crowd, state.quorum
    needed = _always_needed(state)
    if len(needed) == clients:
        return f"every round needs all {clients:,} clients"
    if needed:
        return f"every round needs {some_names(needed)}"
    if state.rules.cohort_size:
        return "when a client drops out, the rest of its cohort sits the round out"
    price = "when a client drops out, a few others sit the round out with it"
    if len(state.roster.cohorts) > 1 or not _may_come_to_need_some(clients, crowd, quorum):
        return price
    few = quorum if clients == crowd + quorum and quorum < 2 * crowd else "few"
    return f"{price}, and every later round may then need a particular {few}"


def _may_come_to_need_some(clients: int, crowd: int, quorum: int) -> bool:
    """Whether seals can leave a cohort too small to split, and too large to do without."""
    to_spare = clients - quorum
    for size in range(max(crowd, to_spare + 1), min(2 * crowd, clients - crowd + 1)):
        # Each seal splits off at least a crowd of the others, and at most those it can spare.
        if crowd * math.ceil((clients - size) / to_spare) <= clients - size:
            return True
    return False


def _always_needed(state: State) -> list[str]:
    """The clients without any one of whom there is no lawful seal."""
    partition = state.partition
    pieces = [
        [name for (name,) in piece] for piece in partition.pieces((n,) for n in state.clients)
    ]
    to_spare = sum(map(len, pieces)) - state.quorum
    needed = []
    for piece in pieces:
        splits = partition.may_split and partition.heads(piece) >= 2 * partition.crowd
        if (partition.crowd if splits else len(piece)) > to_spare:
            needed += piece
    return needed


def silent_clients(state: State) -> list[str]:
    """Those for whom the round waits. Before the first, the ledger cannot tell who has started."""
    is_opening = state.round.stage is Stage.OPENING and not state.standing.ending
    return admission.awaited_to_open(state) if is_opening and state.record else []


def why_it_waits(state: State) -> str | None:
    """While a round does not open for want of silent clients."""
    if not (silent := silent_clients(state)):
        return None
    has, agents = ("has", "its agent") if len(silent) == 1 else ("have", "their agents")
    return (
        f"{some_names(silent)} {has} been silent, and the others cannot be counted alone, so nobody"
        f" trains. Start {agents}, or {_way_without(state, silent)}."
    )


def why_it_stopped(state: State) -> str | None:
    """For the endings that the crowd rule brings about."""
    if state.standing.ending is Ending.TOO_FEW_CLIENTS_LEFT:
        parties = state.roster.parties.items()
        clients = {name: party.revoked for name, party in parties if party.role is Role.CLIENT}
        revoked = [name for name, is_revoked in clients.items() if is_revoked]
        left = plural(len(clients) - len(revoked), "client")
        return (
            f"Without {some_names(revoked)}, whom the operator revoked, no round can count the"
            f" {left} left. Add more with `dppfl enrol`, and then go on with `dppfl amend`."
        )
    if state.standing.ending is not Ending.BLOCKED:
        return None
    blocking = blocking_clients(state)
    named = some_names(f"{name} ({why.words})" for name, why in blocking.items())
    cause = next(filter(None, map(_REMEDIES.get, blocking.values())), "Its own log gives the cause")
    return (
        f"{named or 'A client'} blocked {BLOCKED_ROUNDS_TO_STOP} rounds: the others cannot be"
        f" counted alone. {cause}."
    )


def blocking_clients(state: State) -> dict[str, DropReason]:
    """Of a run that has ended as blocked. An order since then may have cleared their counts."""
    if state.standing.ending is not Ending.BLOCKED or state.record is None:
        return {}
    dropped, counts = state.record.dropped, state.standing.blockers
    names = [name for name, rounds in counts.items() if rounds >= BLOCKED_ROUNDS_TO_STOP]
    return {name: dropped[name] for name in names or admission.blockers(state, dropped)}


def how_to_go_on(state: State, *, is_trial: bool) -> str | None:
    """For a run that has ended as blocked, once the cause is known."""
    if state.standing.ending is not Ending.BLOCKED:
        return None
    if is_trial:
        return "Put that right, and run it again with --out and this folder."
    if not (left := [name for name in blocking_clients(state) if name in state.clients]):
        return "Go on with `dppfl amend`."
    return f"Put that right, or {_way_without(state, left)}. Then go on with `dppfl amend`."


def how_to_resume(state: State, folder: Path) -> str | None:
    """For the error of a trial that has ended as blocked."""
    if not (blocking := blocking_clients(state)):
        return None
    is_outlier = DropReason.OUTLIER in blocking.values()
    ratio = ", with another `outlier_ratio` if you give one (inf turns it off)" * is_outlier
    other = ", or with crowd = 1," * _crowd_of_one_spares(state, len(blocking))
    return (
        f"Once that is put right, --out {folder} resumes the run{ratio}. A new run with more"
        f" clients{other} could do without {some_names(blocking)}."
    )


def _way_without(state: State, names: Collection[str]) -> str:
    """The order that would let the run go on without these clients."""
    enrol, them = "add clients with `dppfl enrol`", "it" if len(names) == 1 else "them"
    if state.rules.cohort_size:  # The gate's cohort that loses a client is never counted again.
        return enrol
    partition, sealed = state.partition, state.roster.counts
    try:
        after = partition.without(names, sealed, alone=False)
        order = "`dppfl revoke`"
    except ExposureError:
        after = partition.without(names, sealed, alone=True)
        exposed = some_names(after.exposed - partition.exposed)
        order = f"`dppfl revoke --alone`, which exposes {exposed}"
    staying = [(name,) for name in state.clients if name not in names]
    if sum(map(len, after.pieces(staying))) < state.rules.quorum(len(staying)):
        return enrol
    return f"remove {them} with {order}"
