"""A member of the recovery committee: holds seeds in escrow, and sums masks for one seal."""

import math
from collections import Counter
from typing import Any

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from dppfl.agents.base import Agent, Entropy, Job, Recorded, Remember
from dppfl.agents.jobs.vector_jobs import SumEarly, SumMasks
from dppfl.agents.mask_summing import MaskSumming
from dppfl.agents.vouching import Vouching
from dppfl.protocol.contract import statements
from dppfl.protocol.contract.chain import Chain
from dppfl.protocol.contract.closing_rules import pieces_of
from dppfl.protocol.contract.statements import Verifier
from dppfl.protocol.secure_sum.masks import BadEscrowError, MaskScope
from dppfl.protocol.secure_sum.shares import SEED_BYTES
from dppfl.schemas import formats
from dppfl.schemas.wire.envelope import LAST_WAVE, Event, Signer, pack, unpack
from dppfl.schemas.wire.events import (
    Decline,
    MaskSum,
    MemberKey,
    Nonce,
    Proof,
    Ready,
    Receipts,
    SumRequest,
)
from dppfl.schemas.wire.phases import Stage
from dppfl.schemas.wire.primitives import Frozen
from dppfl.schemas.wire.reasons import DropReason

MOST_ANNOUNCEMENTS = 4  # From one client in one round. Each restart makes another.

Duty = tuple[int, int, bool]  # A pool, a holder set, and whether to publish.


class Memory(Frozen, frozen=True):
    """All that a member keeps on disk."""

    format: int
    round: int
    round_key: bytes
    seal: bytes | None


class Member(Agent):
    listens_to = (Ready, Decline, Proof, SumRequest)

    def __init__(
        self, signer: Signer, chain: Chain, verifier: Verifier, entropy: Entropy, memory: bytes
    ) -> None:
        super().__init__(signer, chain)
        self._verifier, self._entropy = verifier, entropy
        self._memory = unpack(memory, Memory) if memory else None

    def _begin_round(self) -> None:
        if self._memory and self._memory.round < self._round:
            self._remember(None)
        self._round_key: X25519PrivateKey | None = None
        self._seeds: dict[bytes, dict[int, bytes]] = {}  # By announcement, then by holder set.
        self._announcements: Counter[str] = Counter()
        self._answered: set[str] = set()
        self._acknowledged: list[bytes] = []
        self._complaints: dict[str, DropReason] = {}
        self._receipts_due = math.inf
        self._key_announced = False
        self._lacking: set[bytes] | None = None
        self._requested: list[Duty] = []
        self._begun: set[Duty] = set()
        self._nonces_shown: set[int] = set()
        self._vouching = Vouching(self, self._seeds)
        self._summing = MaskSumming(self, self._seeds)

    def _remember(self, memory: Memory | None) -> None:
        self._memory = memory
        self._effects.append(Remember(pack(memory) if memory else b""))

    def _key(self) -> X25519PrivateKey | None:
        if self._round_key is None and self._memory and self._memory.round == self._round:
            self._round_key = X25519PrivateKey.from_private_bytes(self._memory.round_key)
        return self._round_key

    def _ledger_moved(self, chain: Chain) -> None:
        round, key = self.state.round, self._key()
        listed = key and round.member_keys.get(self.name) == key.public_key().public_bytes_raw()
        self._is_in = bool(listed) and (round.stage is Stage.READY or self.name in round.members)

    def _advance(self) -> None:
        stage = self.state.round.stage
        if stage is Stage.OPENING:
            self._announce_key()
        elif self._is_in:
            self._keep_beating()
            if stage is Stage.READY:
                self._send_receipts()
            elif stage is Stage.UPLOAD:
                self._summing.begin()
            elif stage is Stage.FIXED:
                self._show_nonce()
            elif stage in (Stage.PROVING, Stage.TRACING):
                self._vouching.advance()
            elif stage is Stage.SEALED:
                self._answer_seal()

    def _announce_key(self) -> None:
        if self._memory is None:
            secret = self._entropy(SEED_BYTES)
            self._remember(Memory(formats.MEMBER_MEMORY, self._round, secret, None))
        key = self._key()
        if key is None:  # The memory is of a later round, so this view of the ledger lags.
            return
        if not self._key_announced:
            self._key_announced = True
            waves = range(LAST_WAVE + 1) if self.state.rules.may_prove else ()
            scopes = map(self.state.nonce_scope, waves)
            hashes = (s.nonce_hash(self.name, s.nonce(key.private_bytes_raw())) for s in scopes)
            self._publish(MemberKey(key.public_key().public_bytes_raw(), tuple(hashes)))
        self._keep_beating()

    def _show_nonce(self) -> None:
        """Only now that the ledger has fixed the uploads: a client could fit one to a challenge."""
        state, wave = self.state, self.state.round.wave
        assert self._memory is not None
        if wave not in self._nonces_shown and self.name in state.proving.members:
            self._nonces_shown.add(wave)
            self._publish(Nonce(state.nonce_scope(wave).nonce(self._memory.round_key)))

    def _receive(self, given: Event[Any] | Recorded) -> None:
        assert isinstance(given, Event)
        payload = given.payload
        if isinstance(payload, SumRequest):
            if payload.member == self.name:
                self._requested.append((payload.pool, payload.holder_set, payload.publish))
            return
        if isinstance(payload, Proof):
            self._vouching.take(given)
            return
        self._answered.add(given.sender)
        if isinstance(payload, Ready) and (key := self._key()):
            try:
                self._take_escrow(given, key)
            except BadEscrowError as error:
                self._complaints[given.sender] = error.reason
            linger = self.state.standing.deadlines.heartbeat
            self._receipts_due = min(self._receipts_due, self.now.seconds + linger)

    def _take_escrow(self, ready: Event[Ready], key: X25519PrivateKey) -> None:
        announcement = self._verifier.announcement_in(self.state, ready)
        if announcement.digest in self._seeds:
            return
        self._announcements[ready.sender] += 1
        entrant = self.state.round.entrants.get(ready.sender)
        grouped = entrant is not None and entrant.announcement == announcement.digest
        if self._announcements[ready.sender] > MOST_ANNOUNCEMENTS and not grouped:
            raise BadEscrowError(DropReason.TOO_MANY_ANNOUNCEMENTS)
        if not statements.commitment_holds(ready, announcement.payload):
            raise BadEscrowError(DropReason.BAD_COMMITMENT)
        scope = MaskScope(ready.federation, self._round, ready.sender)
        envelope, hashes = ready.payload.envelopes.get(self.name, b""), ready.payload.seed_hashes
        seeds = scope.open_envelope(self.state.committee, self.name, key, envelope, hashes)
        self._seeds[announcement.digest] = seeds
        self._acknowledged.append(announcement.digest)
        if self._lacking:
            self._lacking.discard(announcement.digest)

    def _send_receipts(self) -> None:
        if not self._acknowledged and not self._complaints:
            return
        everyone_answered = len(self._answered) >= len(self.state.clients)
        if everyone_answered or self.now.seconds >= self._receipts_due:
            self._publish(Receipts(tuple(self._acknowledged), self._complaints))
            self._acknowledged, self._complaints, self._receipts_due = [], {}, math.inf
        self.wake_at(self._receipts_due)

    def _may_answer(self) -> bool:
        """One seal a round, whatever the ledger says after a restart, and never a small one."""
        assert self._memory is not None
        round = self.state.round
        return self._memory.seal in (None, round.seal) and len(round.uploads) >= self.state.quorum

    def _answer_seal(self) -> None:
        state, memory = self.state, self._memory
        assert memory is not None
        if self._lacking is None:
            sealed = {state.round.entrants[name].announcement for name in state.round.uploads}
            self._lacking = sealed - self._seeds.keys()
            for pool, holder_set in pieces_of(state):
                turns = state.committee.turns(holder_set, state.round.members)
                if self.name in turns[:2]:
                    self._requested.append((pool, holder_set, turns[0] == self.name))
        if self._lacking or not self._may_answer():  # After a restart the seeds are read again.
            return
        if memory.seal is None:
            self._remember(Memory(memory.format, memory.round, memory.round_key, state.round.seal))
        held = state.committee.held_by(self.name)
        requested, self._requested = self._requested, []
        for duty in sorted(requested, key=lambda duty: not duty[2]):
            if self._summing.is_busy_with(duty[1]):
                self._requested.append(duty)
            elif duty not in self._begun and duty[0] < len(state.pools) and duty[1] in held:
                self._begun.add(duty)
                self._summing.answer(*duty)

    def _finish(self, job: Job, result: Any) -> None:
        round = job.state.round
        if isinstance(job, SumEarly):
            self._summing.finished(job, result)
            return
        if isinstance(job, SumMasks):
            assert round.seal is not None
            result = MaskSum(round.seal, job.pool, job.holder_set, result, job.publish)
        self._publish(result, round.wave)
