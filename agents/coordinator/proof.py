"""The phases of a wave with proofs, from its fixed uploads to its end."""

from abc import abstractmethod
from collections import defaultdict
from typing import Any

from dppfl.agents.base import Agent, Job
from dppfl.agents.coordinator.runner import PhaseRunner, RoundNotes
from dppfl.agents.coordinator.upload import end_of_wave
from dppfl.agents.jobs.proof_jobs import FindFaults
from dppfl.protocol.contract import statements
from dppfl.protocol.secure_sum.proofs import is_well_formed
from dppfl.schemas.wire.decisions import Challenge, Findings, Regroup, Seal, Skip
from dppfl.schemas.wire.envelope import Event
from dppfl.schemas.wire.events import Links, Nonce, Proof, RoundKey, Vouchers
from dppfl.schemas.wire.reasons import DropReason, RefusedError, SkipReason


class _WaveRunner(PhaseRunner):
    """Keeps each wave's events until its phase has begun, and then hears them."""

    def __init__(self, agent: Agent, notes: RoundNotes) -> None:
        super().__init__(agent, notes)
        self._events: defaultdict[int, list[Event[Any]]] = defaultdict(list)
        self._wave: int | None = None

    def begin(self) -> None:
        self._wave = self._state.round.wave
        self._call()
        for event in self._events.pop(self._wave, ()):
            self._hear(event)

    def take(self, event: Event[Any]) -> None:
        if event.wave == self._wave and self._state.round.proving:
            self._hear(event)
        else:
            self._events[event.wave].append(event)

    @abstractmethod
    def _call(self) -> None: ...

    @abstractmethod
    def _hear(self, event: Event[Any]) -> None: ...


class NonceRunner(_WaveRunner):
    takes = (Nonce,)

    def _call(self) -> None:
        self._nonces: dict[str, bytes] = {}
        self._call_roll(self._state.proving.members, self._state.standing.deadlines.escrow)

    def _hear(self, event: Event[Nonce]) -> None:
        try:
            statements.check_nonce(self._state, event)
        except RefusedError as refusal:
            self._agent.refused[refusal.reason] += 1
            return
        self._nonces.setdefault(event.sender, event.raw)
        self.roll.answered(event.sender)

    def decide(self) -> Challenge | Skip:
        if len(self._nonces) < self._state.rules.threshold:
            return Skip(SkipReason.TOO_FEW_MEMBERS, {})
        return Challenge(tuple(raw for _, raw in sorted(self._nonces.items())))


class ProveRunner(PhaseRunner):
    takes = (Proof,)

    def begin(self) -> None:
        state = self._state
        due = state.proving.uploads.keys() - self._notes.proofs[state.round.wave].keys()
        self._call_roll(due, state.standing.deadlines.upload)

    def take(self, event: Event[Proof]) -> None:
        self._notes.proofs[event.wave].setdefault(event.sender, event)
        if event.wave == self._state.round.wave:
            self.roll.answered(event.sender)


class _FindingRunner(_WaveRunner):
    """Gathers the holders' answers, and has the findings worked out from them."""

    tracing: bool

    def _call(self) -> None:
        state = self._state
        self._evidence: list[Event[Any]] = []
        # Links by holder set, vouchers by the proof's digest, and a client's events by their kind.
        self._owed: dict[str, set[object]] = {
            name: {*state.committee.held_by(name)} for name in state.round.members
        }
        self._judging = False
        self._found: Findings | Skip | None = None

    def _hear(self, event: Event[Any]) -> None:
        owed, said = self._owed.get(event.sender, set()), event.payload
        given: set[object] = {type(said)}
        if isinstance(said, Links) and said.tracing == self.tracing:
            given = {said.holder_set}
        elif isinstance(said, Vouchers):
            given = {digest for digest, _ in said.given}
        if owed & given:
            owed -= given
            self._evidence.append(event)
            if not owed:
                self.roll.answered(event.sender)

    def decide(self) -> Findings | Skip | None:
        if not self._judging:
            self._judging, state = True, self._state
            left = frozenset(name for name in state.proving.uploads if not self._alive(name))
            self._agent.start(FindFaults(state, tuple(self._evidence), left))
        return self._found

    def finish(self, job: Job, result: Any) -> None:
        self._found = result or Skip(SkipReason.HOLDERS_DISAGREE, {})


class VouchRunner(_FindingRunner):
    takes = (Vouchers, Links)
    tracing = False

    def _call(self) -> None:
        super()._call()
        state = self._state
        # Once the holders are called, the list of proofs is closed.
        proofs = self._notes.proofs[state.round.wave].values()
        self._evidence += (proof for proof in proofs if proof.sender in state.proving.uploads)
        parts = len(state.layout.parts)
        due = {
            proof.digest for proof in self._evidence if is_well_formed(proof.payload.parts, parts)
        }
        for owed in self._owed.values():
            owed |= due
        self._call_roll(state.round.members, state.standing.deadlines.recover)


class TraceRunner(_FindingRunner):
    takes = (Proof, RoundKey, Links)  # After a restart, the proofs come again too.
    tracing = True

    def _call(self) -> None:
        super()._call()
        state = self._state
        barred = state.proving.barred_clients
        self._owed |= {name: {Proof, RoundKey} for name in barred}
        self._call_roll((*barred, *state.round.members), state.standing.deadlines.upload)


class CloseRunner(PhaseRunner):
    takes = ()

    def begin(self) -> None:
        return

    def take(self, event: Event[Any]) -> None:
        return

    def decide(self) -> Regroup | Seal | Skip:
        state = self._state
        revoked = (name for name in state.group_of if state.roster.parties[name].revoked)
        return end_of_wave(state, dict.fromkeys(revoked, DropReason.REVOKED), {}, self._alive)
