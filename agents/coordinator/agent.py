"""Runs a round's phases in order, up to the seal. From there the committer leads."""

from typing import Any

from dppfl.agents.base import Agent, Job, Recorded
from dppfl.agents.coordinator.escrow import EscrowRunner
from dppfl.agents.coordinator.open import OpenRunner
from dppfl.agents.coordinator.proof import (
    CloseRunner,
    NonceRunner,
    ProveRunner,
    TraceRunner,
    VouchRunner,
)
from dppfl.agents.coordinator.ready import ReadyRunner
from dppfl.agents.coordinator.runner import PhaseRunner, RoundNotes
from dppfl.agents.coordinator.upload import UploadRunner
from dppfl.agents.liveness import Pulse
from dppfl.protocol.contract.chain import Chain
from dppfl.protocol.contract.statements import Verifier
from dppfl.schemas.wire import phases
from dppfl.schemas.wire.decisions import Regroup
from dppfl.schemas.wire.envelope import Event, Signer
from dppfl.schemas.wire.phases import PHASES, Phase, Stage, phases_of

RUNNERS: dict[Phase, type[PhaseRunner]] = {
    phases.OPEN: OpenRunner,  # Members announce round keys. Open.
    phases.READY: ReadyRunner,  # Clients train, and announce or decline.
    phases.ESCROW: EscrowRunner,  # Members acknowledge the clients' seeds. Group, or Skip.
    phases.UPLOAD: UploadRunner,  # Clients upload. Seal, Skip, or Regroup for another wave.
    # With proofs, the upload ends with Fix, and these follow.
    phases.NONCE: NonceRunner,  # Members reveal their nonces. Challenge.
    phases.PROVE: ProveRunner,  # Clients prove their lengths.
    phases.VOUCH: VouchRunner,  # Holders vouch and link. Judge.
    phases.TRACE: TraceRunner,  # Only if a group is barred: its clients are told apart. Trace.
    phases.CLOSE: CloseRunner,  # Seal, Skip or Regroup.
}
_TAKEN_BY = {
    kind: [phase for phase, runner in RUNNERS.items() if kind in runner.takes]
    for runner in RUNNERS.values()
    for kind in runner.takes
}


class Coordinator(Agent):
    listens_to = tuple(_TAKEN_BY)

    def __init__(self, signer: Signer, chain: Chain, verifier: Verifier) -> None:
        super().__init__(signer, chain)
        self._verifier = verifier
        self._phase: Phase | None = None  # None after the seal, and while the run lies ended.

    @property
    def awaited(self) -> list[str]:
        """Who has not answered in the current stage. The progress line's thread reads this."""
        if (current := self._phase) is None:
            return []
        rolls = [self._runners[phase].roll for phase in phases_of(current.stage)]
        return sorted(set().union(*(roll.unanswered for roll in rolls)))

    @property
    def missed(self) -> list[str]:
        """The silent clients without which the round does not open."""
        runner = self._runners[phases.OPEN] if self._phase is phases.OPEN else None
        return sorted(runner.missed) if isinstance(runner, OpenRunner) else []

    def _begin_round(self) -> None:
        self._pulse = Pulse(self.now.seconds, self.state.standing.deadlines.silence)
        notes = RoundNotes(self._pulse, self._verifier)
        self._runners = {phase: runner(self, notes) for phase, runner in RUNNERS.items()}
        self._step: tuple[Stage, int] | None = None

    def _ledger_moved(self, chain: Chain) -> None:
        # Any entry may have outdated a proposal: a revocation, for one.
        self._proposed = False
        standing, round = self.state.standing, self.state.round
        self._pulse.silence = standing.deadlines.silence
        if standing.ending:  # An order may reopen the run at any later time.
            self._step, self._phase = None, None
        elif self._step != (round.stage, round.wave):
            self._step = (round.stage, round.wave)
            self._enter(next((phase for phase in RUNNERS if phase.stage is round.stage), None))
        for runner in self._runners.values():
            runner.ledger_moved()

    def _enter(self, phase: Phase | None) -> None:
        self._phase = phase
        if phase:
            self._runners[phase].begin()

    def _receive(self, given: Event[Any] | Recorded) -> None:
        assert isinstance(given, Event)
        self._pulse.hear(given, self.now.seconds)
        if self._phase:
            self._runners[self._phase].roll.heard(given.sender)
        for phase in _TAKEN_BY[type(given.payload)]:
            self._runners[phase].take(given)

    def _finish(self, job: Job, result: Any) -> None:
        if self._phase and self._step == (job.state.round.stage, job.state.round.wave):
            self._runners[self._phase].finish(job, result)

    def _advance(self) -> None:
        if self._phase is None or self._proposed:
            return
        runner = self._runners[self._phase]
        if not runner.is_over(self.now.seconds):
            self.wake_at(runner.roll.deadline)
        elif self._phase.decision is None:
            self._enter(PHASES[PHASES.index(self._phase) + 1])
            self._advance()
        elif decision := runner.decide():
            self._proposed = True
            wave = self.state.round.wave
            self._publish(decision, wave + 1 if isinstance(decision, Regroup) else wave)
