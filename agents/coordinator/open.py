"""Open: gather the members' round keys, and wait until the clients could make a lawful seal."""

import math
from typing import Any

from dppfl.agents.base import Agent
from dppfl.agents.coordinator.runner import PhaseRunner, RoundNotes
from dppfl.protocol.contract import admission
from dppfl.schemas.wire.decisions import Open, Skip
from dppfl.schemas.wire.envelope import Event
from dppfl.schemas.wire.events import Heartbeat, MemberKey
from dppfl.schemas.wire.reasons import DropReason, SkipReason

_LOOKS_A_HEARTBEAT = 4  # Not one at every client's beat: that would be quadratic in clients.


class OpenRunner(PhaseRunner):
    takes = (Heartbeat, MemberKey)

    def __init__(self, agent: Agent, notes: RoundNotes) -> None:
        super().__init__(agent, notes)
        self._keys: dict[str, Event[MemberKey]] = {}
        self._unheard = admission.unheard(agent.state)
        self.missed: frozenset[str] = frozenset()  # The silent, while they leave no lawful seal.
        self._join_by = math.inf
        self._next_look = -math.inf

    def begin(self) -> None:
        self._notes.pulse.since = self._agent.now.seconds
        due = self._state.charter.members - self._keys.keys()
        self._call_roll(due, self._state.standing.deadlines.escrow)

    def take(self, event: Event[Any]) -> None:
        if isinstance(event.payload, MemberKey):
            self._keys.setdefault(event.sender, event)
            self.roll.answered(event.sender)
        elif event.sender in self._unheard:
            self._unheard.remove(event.sender)
            if not self._unheard:
                self._next_look = -math.inf

    def ledger_moved(self) -> None:
        self._unheard.intersection_update(self._state.clients)
        self._next_look = -math.inf

    def decide(self) -> Open | Skip | None:
        state, now = self._state, self._agent.now.seconds
        if len(self._keys) < state.rules.threshold:
            return None
        if now >= self._next_look:
            if decision := self._look(now):
                return decision
            self._next_look = now + state.standing.deadlines.heartbeat / _LOOKS_A_HEARTBEAT
        self._agent.wake_at(self._next_look)
        return None

    def _look(self, now: float) -> Open | Skip | None:
        state = self._state
        is_first = state.round.number == 1
        if is_first or state.rules.keeps_crowds:
            silent = {n for n in state.clients if n in self._unheard or not self._alive(n)}
            can_seal = admission.can_seal(state, (n for n in state.clients if n not in silent))
            self.missed = frozenset(() if can_seal else silent)
            if not can_seal:
                if state.rules.keeps_crowds and state.partition.not_started:
                    absent = dict.fromkeys(sorted(silent), DropReason.ABSENT)
                    return Skip(SkipReason.FOR_NEWCOMERS, absent)
                return None
        if is_first and self._unheard:
            self._join_by = min(self._join_by, now + state.standing.deadlines.join)
            if now < self._join_by:
                return None
        return Open(state.model_digest, tuple(key.raw for _, key in sorted(self._keys.items())))
