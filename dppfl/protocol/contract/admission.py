"""Which clients a round may group and seal, and who is to blame when it may seal none."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace as changed

from msgspec.structs import replace

from dppfl.protocol.cohorts import flattened
from dppfl.protocol.contract.state import State
from dppfl.protocol.contract.values import Standing, Wait
from dppfl.protocol.model.encoding import length_of
from dppfl.protocol.outliers import length_ratios
from dppfl.schemas.wire.events import Sizes
from dppfl.schemas.wire.primitives import Names
from dppfl.schemas.wire.reasons import BLAMELESS, SILENT, DropReason, Ending


def ratios_of(state: State, sizes: Mapping[str, Sizes]) -> dict[str, tuple[float, ...]]:
    if not state.rules.announces_lengths:
        return dict.fromkeys(sizes, ())
    return length_ratios(state.layout, sizes)


def eligible(state: State, ready: Mapping[str, Sizes]) -> tuple[list[str], dict[str, DropReason]]:
    """Which of the ready clients are grouped, and why the others are not."""
    standing, ratios = state.standing, ratios_of(state, ready)
    fit = [name for name in ready if not _is_outlier(state, ready[name], ratios[name])]
    # Whoever sits out beside an absent client shares its cohort from then on.
    fit.sort(key=lambda name: (standing.strikes.get(name, 0), -state.reputation(name), name))
    rested = [name for name in fit if standing.benched_through.get(name, 0) < state.round.number]
    chosen, odd = sealable(state, [(name,) for name in rested], ready)
    if len(chosen) < state.quorum and len(rested) < len(fit):
        rested = fit
        chosen, odd = sealable(state, [(name,) for name in rested], ready)
    reasons = (
        dict.fromkeys(ready, DropReason.OUTLIER)
        | dict.fromkeys(fit, DropReason.BENCHED)
        | dict.fromkeys(rested, DropReason.COHORT_INCOMPLETE)
        | odd
    )
    grouped = set(flattened(chosen))
    return sorted(grouped), {name: why for name, why in reasons.items() if name not in grouped}


def _is_outlier(state: State, sizes: Sizes, ratios: Sequence[float]) -> bool:
    # Rounding up and blurring take an honest length to under three times the true one.
    is_out_of_range = any(
        length_of(size) > 3 * math.sqrt(values) * state.encoding.range_of(part)
        for (part, values), size in zip(state.layout.parts.items(), sizes, strict=False)
    )
    return is_out_of_range or max(ratios, default=0) > (state.standing.outlier_ratio or math.inf)


def sealable(
    state: State, units: Sequence[Names], sizes: Mapping[str, Sizes]
) -> tuple[list[Names], dict[str, DropReason]]:
    """As many of these clients or groups as one seal may count, and the odd ones out among them.

    A client hides only among those of its cohort that change the same part of the model.
    """
    odd: dict[str, DropReason] = {}
    ranked = sorted(units, key=lambda unit: sum(sizes[name].count(None) for name in unit))
    while True:
        pieces = state.partition.pieces(unit for unit in ranked if odd.keys().isdisjoint(unit))
        found = dict(each for piece in pieces for each in _odd_ones(state, flattened(piece), sizes))
        if not found:
            kept = {unit for piece in pieces for unit in piece}
            return [unit for unit in units if unit in kept], odd
        odd |= found


def _odd_ones(
    state: State, clients: Names, sizes: Mapping[str, Sizes]
) -> Iterator[tuple[str, DropReason]]:
    """Where too few of them change a part: the minority, whichever side that is."""
    for of_part in zip(*(sizes[name] for name in clients), strict=True):
        changers = [name for name, size in zip(clients, of_part, strict=True) if size]
        if not state.partition.is_short(changers):
            continue
        if 2 * len(changers) <= len(clients):
            yield from ((name, DropReason.LONE_CHANGE) for name in changers)
        else:
            yield from ((name, DropReason.NO_CHANGE) for name in clients if name not in changers)


def can_seal(state: State, clients: Iterable[str]) -> bool:
    """Whether these clients alone could make a lawful seal."""
    return sum(map(len, state.partition.pieces((name,) for name in clients))) >= state.quorum


def unheard(state: State) -> set[str]:
    """The clients that were silent in the last round, or that start with this one."""
    number, parties = state.round.number, state.roster.parties
    dropped = state.record.dropped if state.record else {}
    return {
        name
        for name in state.clients
        if dropped.get(name) in SILENT or max(1, parties[name].first_round) == number
    }


def awaited_to_open(state: State) -> list[str]:
    """The silent clients for which the round waits before anyone trains, as the ledger knows."""
    silent = unheard(state) if state.rules.keeps_crowds else set()
    if not silent or can_seal(state, (name for name in state.clients if name not in silent)):
        return []
    return [name for name in state.clients if name in silent]


def blockers(state: State, dropped: Mapping[str, DropReason]) -> list[str]:
    """The live clients whose faults left no lawful seal, where benching them would not help."""
    if not state.rules.keeps_crowds:
        return []
    away = SILENT | {DropReason.BUDGET_SPENT}
    present = [name for name in state.clients if dropped.get(name) not in away]
    faulty = {name for name in present if name in dropped and dropped[name] not in BLAMELESS}
    sound = (name for name in present if name not in faulty)
    return sorted(faulty) if can_seal(state, present) and not can_seal(state, sound) else []


def waits(state: State, dropped: Mapping[str, DropReason]) -> tuple[Wait, ...]:
    """Who sat out for whom. A seal's split has left them in one cohort."""
    found = []
    for cohort in state.roster.cohorts if state.rules.keeps_crowds and dropped else ():
        if waiting := _with_reason(cohort, dropped, [DropReason.COHORT_INCOMPLETE]):
            found.append(Wait(waiting, _with_reason(cohort, dropped, set(DropReason) - BLAMELESS)))
    return tuple(found)


def _with_reason(
    names: Names, dropped: Mapping[str, DropReason], reasons: Collection[DropReason]
) -> Names:
    return tuple(name for name in names if dropped.get(name) in reasons)


def ended_if_too_few(state: State, standing: Standing) -> Standing:
    """A run ends if all its clients together, the newcomers too, cannot make a lawful seal."""
    if standing.ending or not state.rules.keeps_crowds:
        return standing
    left = [(name,) for name in state.roster.unrevoked_clients]
    pieces = changed(state.partition, not_started=frozenset()).pieces(left)
    if sum(map(len, pieces)) >= state.rules.quorum(len(left)):
        return standing
    return replace(standing, ending=Ending.TOO_FEW_CLIENTS_LEFT)
