"""Checks when proofs run, the order of their steps, whom they name, and who may halt a run."""

from typing import Any

from blake3 import blake3

from dppfl.protocol.contract.state import State
from dppfl.schemas.wire import decisions
from dppfl.schemas.wire.envelope import Event, pack
from dppfl.schemas.wire.phases import Stage
from dppfl.schemas.wire.reasons import DropReason, HaltReason
from dppfl.soak.invariants.names import FAIR_NAMING, NO_CLIENT_HALTS, PROGRESS, PROOF_ORDER
from dppfl.soak.invariants.witness import Witness
from dppfl.soak.simulator.clock import demand
from dppfl.soak.simulator.shared import parse_once

_ACCUSATIONS = (DropReason.BAD_PROOF, DropReason.WRONG_MASK)


class ProofChecks:
    def __init__(self, witness: Witness, state: State) -> None:
        rules = state.rules
        at_risk = rules.proofs == "auto" and (rules.clip_ratio or (rules.crowd or 1) < 3)
        self._witness, self._are_on = witness, bool(rules.proofs == "always" or at_risk)
        self._are_due = self._is_judged = False
        self._fix = b""

    def recorded(self, event: Event[Any], before: State, after: State) -> None:
        decision, number = event.payload, before.round.number
        secrets = self._witness.rounds[number]
        match decision:
            case decisions.Group():
                self._are_due = self._are_on
                problem = f"round {number} has {'no ' * self._are_due}proofs, against the rules"
                demand(after.round.proves == self._are_due, PROOF_ORDER, problem)
            case decisions.Fix():
                self._fix = event.digest
                secrets.fixed_waves.add(event.wave)
            case decisions.Challenge():
                self._check_challenge(event, after)
            case decisions.Judge():
                self._is_judged = True
                secrets.barred.update(name for group in decision.barred for name in group)
            case decisions.Regroup() | decisions.Seal():
                demand(self._is_judged >= self._are_due, PROOF_ORDER, "a wave skips its proofs")
                going_on = {name for group in decision.groups for name in group}
                demand(not going_on & secrets.barred, PROOF_ORDER, "a barred client goes on")
            case decisions.Halt():
                self._check_halt(decision, before, after)
            case decisions.Commit(gate=decisions.Gate(alone=scores)) if None in scores:
                self._are_on = before.rules.proofs != "never"
            case decisions.Safeguard(proofs=True):
                self._are_on = True
        if after.round.stage is Stage.UPLOAD:
            self._is_judged = False
        closed = after.round.number != number
        for name, why in (after.record if closed and after.record else after.round).dropped.items():
            fair = why not in _ACCUSATIONS or name in secrets.liars
            demand(fair, FAIR_NAMING, f"{name} is honest, and is named for a {why.words}")

    def _check_challenge(self, event: Event[decisions.Challenge], state: State) -> None:
        signed = event.payload.nonces
        committed = self._witness.lies.isdisjoint(signed) and len(signed) >= state.rules.threshold
        demand(committed, PROOF_ORDER, "a challenge lacks enough nonces that were committed to")
        nonces = sorted((nonce.sender, nonce.payload.value) for nonce in map(parse_once, signed))
        scope = ("dppfl challenge 1", event.federation, event.round, event.wave)
        drawn = blake3(pack((*scope, self._fix, nonces))).digest()
        demand(state.proving.challenge == drawn, PROOF_ORDER, "a challenge ignores a nonce")

    def _check_halt(self, halt: decisions.Halt, before: State, after: State) -> None:
        number = before.round.number
        secrets = self._witness.rounds[number]
        problem = f"round {number} fails ({halt.reason.words}), though nobody lied"
        demand(secrets.is_spoilt, PROGRESS, problem)
        if after.round.stage is not Stage.HALTED:
            first = not self._are_due and halt.reason is not HaltReason.HOLDERS_DISAGREE
            demand(first, NO_CLIENT_HALTS, f"round {number} is given up, and had to halt")
            self._are_on = True
        elif before.rules.proofs != "never":
            demand(secrets.has_false_sum, NO_CLIENT_HALTS, f"a client halts round {number}")
