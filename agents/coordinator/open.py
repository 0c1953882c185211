"""Open: gather the members' round keys and, in round 1, wait for the clients to start."""

import math
from typing import Any

from dppfl.agents.base import Agent
from dppfl.agents.coordinator.runner import PhaseRunner, RoundNotes
from dppfl.schemas.wire.decisions import Open
from dppfl.schemas.wire.envelope import Event
from dppfl.schemas.wire.events import Heartbeat, MemberKey


class OpenRunner(PhaseRunner):
    takes = (Heartbeat, MemberKey)

    def __init__(self, agent: Agent, notes: RoundNotes) -> None:
        super().__init__(agent, notes)
        self._keys: dict[str, Event[MemberKey]] = {}
        self._started: set[str] = set()
        self._join_by = math.inf

    def begin(self) -> None:
        self._notes.pulse.since = self._agent.now.seconds
        due = self._state.charter.members - self._keys.keys()
        self._call_roll(due, self._state.standing.deadlines.escrow)

    def take(self, event: Event[Any]) -> None:
        if isinstance(event.payload, MemberKey):
            self._keys.setdefault(event.sender, event)
            self.roll.answered(event.sender)
        elif event.sender not in self._state.charter.members:
            self._started.add(event.sender)

    def decide(self) -> Open | None:
        state, now = self._state, self._agent.now.seconds
        if len(self._keys) < state.rules.threshold:
            return None
        if state.round.number == 1 and len(self._started) < len(state.clients):
            if len(self._started) >= state.quorum:
                self._join_by = min(self._join_by, now + state.standing.deadlines.join)
            if now < self._join_by:
                self._agent.wake_at(self._join_by)
                return None
        return Open(state.model_digest, tuple(key.raw for _, key in sorted(self._keys.items())))
