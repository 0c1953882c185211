"""What a lying coordinator proposes beside an honest decision, which goes too."""

import random
from typing import Any

from msgspec.structs import replace

from dppfl.protocol.cohorts import flattened
from dppfl.protocol.contract import round_rules
from dppfl.protocol.contract.state import State
from dppfl.schemas.wire import decisions
from dppfl.schemas.wire.decisions import Decision, Group, Seal
from dppfl.schemas.wire.primitives import Names
from dppfl.schemas.wire.reasons import RULED_OUT, DropReason
from dppfl.soak.simulator.shared import parse_once


def false_decisions(
    honest: Any, state: State, headers: dict[str, bytes], dice: random.Random
) -> dict[str, Decision]:
    """By the lie's name. `headers` are the signed uploads of the current wave."""
    lies: dict[str, Decision] = {}
    if isinstance(honest, Group | decisions.Regroup):
        lies["false_groups"] = replace(honest, groups=(flattened(honest.groups),))
    match honest:
        case Group():
            lies["missing_receipts"] = replace(honest, receipts=honest.receipts[1:])
            lies |= _with_the_ineligible(honest, state)
        case decisions.Fix():
            groups = state.round.complete + round_rules.whole_groups(state, honest.dropped)
            unproved = Seal(uploads=honest.uploads, dropped=honest.dropped, groups=groups)
            lies["seal_without_proofs"] = unproved
        case decisions.Challenge():
            lies["too_few_nonces"] = replace(honest, nonces=honest.nonces[:1])
        case decisions.Findings() if state.round.proving and state.proving.groups:
            lies |= _false_findings(honest, state, dice)
        case Seal():
            lies |= _other_seals(honest, state, headers)
    if isinstance(honest, Group | decisions.Fix | Seal | decisions.Skip) and state.clients:
        victims = honest.dropped or state.group_of or state.clients
        accused = {dice.choice(sorted(victims)): DropReason.WRONG_MASK}
        lies["cheat_without_evidence"] = replace(honest, dropped=honest.dropped | accused)
    return lies


def _with_the_ineligible(group: Group, state: State) -> dict[str, Decision]:
    said = {
        event.sender: event for event in map(parse_once, group.announcements + group.bystanders)
    }
    dropped = {name: why for name, why in group.dropped.items() if why not in RULED_OUT}
    rows = {name: event.payload.willingness for name, event in said.items() if name not in dropped}
    alone = any(len(rows.keys() & set(cohort)) == 1 for cohort in state.roster.cohorts)
    if dropped == group.dropped or alone:
        return {}
    everyone = replace(
        group,
        announcements=tuple(said[name].raw for name in rows),
        bystanders=tuple(event.raw for name, event in said.items() if name in dropped),
        groups=round_rules.groups_for(state, rows),
        dropped=dropped,
    )
    return {"ineligible_grouped": everyone}


def _false_findings(found: Any, state: State, dice: random.Random) -> dict[str, Decision]:
    is_trace = isinstance(found, decisions.Trace)
    victim = dice.choice(sorted(found.dropped if is_trace else state.proving.uploads))
    lies: dict[str, Decision] = {
        "client_framed": replace(found, dropped=found.dropped | {victim: DropReason.BAD_PROOF}),
        "evidence_withheld": replace(found, evidence=found.evidence[1:]),
    }
    if not is_trace:
        lies["cheat_cleared"] = replace(found, dropped={}, barred=())
        lies["group_barred"] = replace(found, dropped={}, barred=state.proving.groups)
    return lies


def _other_seals(seal: Seal, state: State, headers: dict[str, bytes]) -> dict[str, Decision]:
    def sealing(groups: tuple[Names, ...]) -> Seal:
        kept = set(flattened(groups))
        gone = {name: DropReason.TOO_SLOW for name in state.group_of if name not in kept}
        signed = tuple(raw for name, raw in headers.items() if name in kept and seal.uploads)
        return replace(seal, groups=groups, uploads=signed, dropped=seal.dropped | gone)

    *rest, last = seal.groups
    lies: dict[str, Decision] = {
        "smaller_seal": sealing(tuple(rest)),
        "seal_of_one_group": sealing((last,)),
        "seal_of_broken_group": sealing((*rest, last[1:])),
        "seal_with_client_twice": replace(
            seal, groups=(*seal.groups, last), uploads=(*seal.uploads, *seal.uploads[-1:])
        ),
    }
    whole = state.round.complete + round_rules.whole_groups(state, seal.dropped)
    if whole != seal.groups:
        lies["seal_against_the_cohorts"] = sealing(whole)
    return lies
