"""The simulated operator: gives orders at random, and does what a halted or ended run asks."""

import math
from collections.abc import Callable, Collection
from typing import Any

from msgspec.structs import replace

from dppfl.protocol.contract.state import State
from dppfl.schemas.wire.decisions import (
    Abandon,
    Amend,
    Enrol,
    Order,
    Retime,
    Revoke,
    Safeguard,
    Stop,
)
from dppfl.schemas.wire.envelope import Event
from dppfl.schemas.wire.phases import Stage
from dppfl.schemas.wire.primitives import OPERATOR, Role
from dppfl.schemas.wire.reasons import Ending
from dppfl.schemas.wire.rules import SMALLEST_COHORT
from dppfl.schemas.wire.topics import Topic
from dppfl.soak.invariants.crowd_checks import could_seal
from dppfl.soak.simulator.host import World
from dppfl.soak.simulator.parties import FOUNDED_MS

_STEPS_IN_A_ROUND = 4
_WHIMS = ("enrol", "enrol", "revoke", "revoke", "safeguard", "amend", "abandon", "retime", "stop")


class Operator:
    def __init__(self, world: World, wants_more: Callable[[], bool]) -> None:
        self._world, self._wants_more = world, wants_more
        self._pending: Event[Any] | None = None

    @property
    def is_idle(self) -> bool:
        return self._pending is None

    def note(self, state: State) -> None:
        world = self._world
        if self._pending and self._pending.payload.sequence <= state.standing.orders:
            self._pending = None
        if world.clock.chance(world.conditions.faults.orders / _STEPS_IN_A_ROUND):
            wait = world.clock.dice.uniform(0, 4) * world.conditions.hop()
            world.clock.after(wait, self._act_on_a_whim)
        if state.round.stage is Stage.SEALED:
            patience = 2 * state.standing.deadlines.silence
            world.clock.after(patience, self._give_up_on, state.round.number)
        world.clock.after(world.conditions.hop(), self.review)

    def refused(self, decision: Event[Any]) -> None:
        if self._pending and decision.raw == self._pending.raw:
            self._pending = None
            self._world.conditions.struck["order_refused"] += 1
            self._world.clock.after(self._world.conditions.hop(), self.review)

    def review(self) -> None:
        state, healed = self._world.ledger.chain.state, self._world.conditions.healed
        standing, sequence = state.standing, state.standing.orders + 1
        if state.round.stage is Stage.HALTED and state.round.seal:
            self.order(Abandon(sequence, state.round.seal))
        elif standing.ending is Ending.TOO_FEW_CLIENTS_LEFT and not _can_spare(state, ()):
            self.enrol(max(SMALLEST_COHORT, state.rules.crowd or 1, state.quorum))
        elif standing.ending and self._wants_more():
            rounds = standing.committed + 1
            if not healed:
                rounds = max(rounds, standing.rounds)
            self.order(Amend(sequence, rounds, standing.deadlines))
        elif healed and not standing.ending and standing.rounds > standing.committed + 2:
            self.order(Amend(sequence, standing.committed + 2, standing.deadlines))

    def _give_up_on(self, round: int) -> None:
        """A member's lie can leave a seal that nobody is able to finish."""
        world = self._world
        state = world.ledger.chain.state
        is_spoilt = world.witness.rounds[round].has_false_sum
        if state.round.number == round and state.round.seal and is_spoilt:
            self.order(Abandon(state.standing.orders + 1, state.round.seal))
            world.clock.after(state.standing.deadlines.silence, self._give_up_on, round)

    def _act_on_a_whim(self) -> None:
        world = self._world
        state, dice = world.ledger.chain.state, world.clock.dice
        standing, sequence = state.standing, state.standing.orders + 1
        if world.conditions.healed or self._pending or standing.ending:
            return
        whim, crowd, alone = dice.choice(_WHIMS), state.rules.crowd or 1, dice.random() < 0.4
        if whim == "enrol":
            few = dice.choice((1, 2, crowd))
            self.enrol(max(SMALLEST_COHORT, crowd) if state.rules.cohort_size else few, alone=alone)
        elif whim == "revoke" and _enrolled(state):
            among = dice.choice([*state.roster.cohorts, _enrolled(state)])
            leavers = dice.sample(among, min(len(among), dice.choice((1, 1, 2, crowd, crowd))))
            # Under the crowd rule a run that is left too few ends, and is given newcomers.
            if _can_spare(state, leavers) or (crowd > 1 and dice.random() < 0.5):
                self.order(Revoke(sequence, leavers[0], tuple(leavers[1:]), alone))
        elif whim == "safeguard":
            ratio = dice.choice((None, 8.0, 100.0, math.inf))
            self.order(Safeguard(sequence, ratio, proofs=dice.random() < 0.5))
        elif whim in ("amend", "retime"):
            silence = world.scenario.deadlines.silence * dice.uniform(0.8, 1.5)
            deadlines = replace(standing.deadlines, silence=silence)
            rounds = standing.rounds + dice.randint(0, 1)
            retimes = whim == "retime"
            self.order(
                Retime(sequence, deadlines) if retimes else Amend(sequence, rounds, deadlines)
            )
        elif whim == "stop":
            self.order(Stop(sequence))
        elif whim == "abandon":  # With no seal open, the ledger refuses it.
            self.order(Abandon(sequence, state.round.seal or bytes(32)))

    def enrol(self, count: int, *, alone: bool = False) -> None:
        if self._pending:
            return
        parties, standing = self._world.parties, self._world.ledger.chain.state.standing
        first = sum(role is Role.CLIENT for role in parties.roles.values())
        issued = tuple(parties.certify(f"client-{first + n}", Role.CLIENT) for n in range(count))
        self.order(Enrol(standing.orders + 1, issued, alone))

    def order(self, order: Order) -> None:
        if self._pending:
            return
        world, kind = self._world, type(order).__name__
        sent_ms = FOUNDED_MS + int(1000 * world.clock.now)
        self._pending = event = world.parties.signers[OPERATOR].sign(
            order, round=0, sent_ms=sent_ms
        )
        world.witness.signed(event)
        if not world.conditions.healed:
            world.conditions.struck[f"order_{kind.lower()}"] += 1
        world.clock.tell(OPERATOR, f"orders {kind}, number {order.sequence}")
        world.broker.publish(Topic.OPERATOR, OPERATOR, event.raw)


def _enrolled(state: State) -> tuple[str, ...]:
    parties = state.roster.parties.items()
    return tuple(name for name, p in parties if p.role is Role.CLIENT and not p.revoked)


def _can_spare(state: State, leavers: Collection[str]) -> bool:
    """Whether rounds can still commit without these clients, whoever else is about to join."""
    left = [name for name in _enrolled(state) if name not in leavers]
    return could_seal(state, left, left)
