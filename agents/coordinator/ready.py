"""Ready: each client trains and then announces its update, or declines."""

from typing import Any

from dppfl.agents.coordinator.runner import PhaseRunner
from dppfl.schemas.wire.envelope import Event
from dppfl.schemas.wire.events import Decline, Ready


class ReadyRunner(PhaseRunner):
    takes = (Ready, Decline)

    def begin(self) -> None:
        state, notes = self._state, self._notes
        notes.pulse.since = self._agent.now.seconds
        due = set(state.clients).difference(notes.announced, notes.declined)
        self._call_roll(due, state.standing.deadlines.train)

    def take(self, event: Event[Any]) -> None:
        client, notes = event.sender, self._notes
        self.roll.answered(client)
        if isinstance(event.payload, Decline):
            notes.declined[client] = event.payload.reason
            return
        new = notes.verifier.announcement_in(self._state, event)
        # After a restart, a client holds the secrets of its latest announcement only.
        if client not in notes.announced or notes.announced[client].sent_ms <= new.sent_ms:
            notes.announced[client] = new
