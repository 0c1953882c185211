"""Ready: each client trains and then announces its update, or declines."""

from typing import Any

from dppfl.agents.coordinator.runner import PhaseRunner
from dppfl.schemas.wire.envelope import Event
from dppfl.schemas.wire.events import Decline, Ready

# Without a `train` deadline, a client that beats and never answers would hold the run for good.
# So the last clients get this many times as long as a majority took, and an hour at least.
SLOWEST_RATIO = 100
LEAST_PATIENCE_S = 3600.0


class ReadyRunner(PhaseRunner):
    takes = (Ready, Decline)
    _began: float | None = None  # Only while the wait has no end.

    def begin(self) -> None:
        state, notes = self._state, self._notes
        notes.pulse.since = self._agent.now.seconds
        due = set(state.clients).difference(notes.announced, notes.declined)
        self._call_roll(due, state.standing.deadlines.train)
        self._began = self._agent.now.seconds
        self._limit_the_wait()

    def _limit_the_wait(self) -> None:
        state, now = self._state, self._agent.now.seconds
        if self._began is None or state.standing.deadlines.train or not state.rules.keeps_crowds:
            return
        if 2 * len(self._notes.announced) > len(state.clients):
            self.roll.end_by(now + max(LEAST_PATIENCE_S, SLOWEST_RATIO * (now - self._began)))
            self._began = None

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
        self._limit_the_wait()
