"""Ready: each client trains and then announces its update, or declines."""

from typing import Any

from dppfl.agents.coordinator.runner import PhaseRunner
from dppfl.schemas.wire.envelope import Event
from dppfl.schemas.wire.events import Decline, Ready

# Without a `train` deadline, a client that beats and never answers would hold the run for good.
# So the last get this many times as long as half of the live ones took, and an hour at least.
SLOWEST_RATIO = 100
LEAST_PATIENCE_S = 3600.0


class ReadyRunner(PhaseRunner):
    takes = (Ready, Decline)
    _began: float | None = None  # Only while the wait has no end.
    _latest = 0.0  # When the last announcement came.

    def begin(self) -> None:
        state, notes = self._state, self._notes
        notes.pulse.since = self._agent.now.seconds
        due = set(state.clients).difference(notes.announced, notes.declined)
        self._call_roll(due, state.standing.deadlines.train)
        self._began = self._agent.now.seconds

    def ledger_moved(self) -> None:
        super().ledger_moved()
        if cap := self._state.standing.deadlines.train:  # An order may have set it just now.
            self.roll.end_by(self._agent.now.seconds + cap)

    def is_over(self, now: float) -> bool:
        state, is_over = self._state, super().is_over(now)
        is_guarded = state.rules.keeps_crowds or state.rules.may_prove
        is_endless = is_guarded and not state.standing.deadlines.train
        half_are_done = self.roll.awaited <= max(1, len(self._notes.announced))
        if is_endless and half_are_done and self._began is not None:
            took = self._latest - self._began
            self.roll.end_by(now + max(LEAST_PATIENCE_S, SLOWEST_RATIO * took))
            self._began = None
        return is_over

    def take(self, event: Event[Any]) -> None:
        client, notes = event.sender, self._notes
        self.roll.answered(client)
        if isinstance(event.payload, Decline):
            notes.declined[client] = event.payload.reason
            return
        new = notes.verifier.announcement_in(self._state, event)
        # After a restart, a client holds the secrets of its latest announcement only.
        if client not in notes.announced or notes.announced[client].sent_ms <= new.sent_ms:
            notes.announced[client], self._latest = new, self._agent.now.seconds
