"""A client: trains, escrows its mask's seeds, and uploads one masked share of its group's sum."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from msgspec import UNSET

from dppfl.agents.base import Agent, Entropy, Job, Note
from dppfl.agents.jobs.proof_jobs import Prove
from dppfl.agents.jobs.task_jobs import SatOut, Train, Trained, context_for
from dppfl.agents.jobs.vector_jobs import MaskUpdate
from dppfl.protocol.contract.chain import Chain
from dppfl.protocol.model import Model
from dppfl.protocol.secure_sum.masks import MaskScope
from dppfl.protocol.secure_sum.shares import SEED_BYTES, shared_secret
from dppfl.schemas.task import Task
from dppfl.schemas.wire.envelope import Signer
from dppfl.schemas.wire.events import Announcement, Decline, Proof, Ready, RoundKey, Upload
from dppfl.schemas.wire.phases import PROOF_STAGES, Stage


@dataclass(frozen=True, repr=False)
class _Attempt:
    """One update and the secrets that cover it. They live in memory alone, and die together."""

    announcement: bytes
    local: Model
    round_key: X25519PrivateKey
    seeds: tuple[bytes, ...]  # One for each holder set.


class Client(Agent):
    def __init__(
        self,
        signer: Signer,
        chain: Chain,
        task: Task,
        entropy: Entropy,
        willingness: Mapping[str, int] | None = None,
        private_folder: object = None,  # Only handed on to the task.
    ) -> None:
        super().__init__(signer, chain)
        self._task, self._entropy, self._private_folder = task, entropy, private_folder
        self._willingness = dict(willingness or {})

    def _begin_round(self) -> None:
        self._training_begun = False
        self._sitting_out = False
        self._attempt: _Attempt | None = None
        self._step: tuple[Stage, int] | None = None  # The last that it has acted on.

    def _advance(self) -> None:
        party = self.state.roster.parties.get(self.name)
        if party is None or party.revoked or party.first_round > self._round or self._sitting_out:
            return
        stage = self.state.round.stage
        if stage is Stage.OPENING:  # The round may wait to hear who is there.
            self._keep_beating()
        elif stage is Stage.READY:
            self._keep_beating()
            if not self._training_begun:
                self._training_begun = True
                context = context_for(self.state, self.name, self._private_folder)
                self.start(Train(self.state, self._task, self.name, context))
        elif stage in (Stage.UPLOAD, *PROOF_STAGES) and (attempt := self._grouped_attempt()):
            self._keep_beating()
            if self._step != (step := (stage, self.state.round.wave)):
                self._step = step
                self._take_step(stage, attempt)
        else:
            self._attempt = None

    def _take_step(self, stage: Stage, attempt: _Attempt) -> None:
        state = self.state
        if stage is Stage.UPLOAD:
            self._mask(attempt)
        elif stage is Stage.PROVING and self.name in state.proving.uploads:
            self.start(Prove(state, self.name, attempt.local, attempt.seeds))
        elif stage is Stage.TRACING and self.name in state.proving.barred_clients:
            self._publish(RoundKey(attempt.round_key.private_bytes_raw()))

    def _grouped_attempt(self) -> _Attempt | None:
        """The secrets held, if this wave's group names the announcement that they belong to."""
        if self._attempt is None or self.name not in self.state.group_of:
            return None
        named = self.state.round.entrants[self.name].announcement
        return self._attempt if named == self._attempt.announcement else None

    def _finish(self, job: Job, result: Any) -> None:
        if isinstance(result, SatOut):
            self._sitting_out = True
            fields = {"round": self._round, "reason": str(result.reason), "detail": result.detail}
            self._effects.append(Note("sitting the round out", dict(fields), result.error))
            self._publish(Decline(result.reason), wave=0)
        elif isinstance(result, Trained):
            if self.state.round.stage is Stage.READY:
                self._announce(result)
        elif self._attempt and job.state.round.wave == self.state.round.wave:
            if isinstance(job, MaskUpdate):
                self._publish(Upload(self._attempt.announcement, result))
            elif result:
                self._publish(Proof(result))
            else:  # A false proof would name it a cheat. Falling silent ends the wait soonest.
                self._sitting_out = True
                detail = "by a rare chance, this challenge makes its update seem too long"
                self._effects.append(Note("sending no proof", {"detail": detail}))

    def _announce(self, trained: Trained) -> None:
        state = self.state
        scope = MaskScope(state.charter.federation, self._round, self.name)
        seeds = [self._entropy(SEED_BYTES) for _ in state.committee.holder_sets]
        round_key = X25519PrivateKey.from_private_bytes(self._entropy(SEED_BYTES))
        seed_hashes = tuple(scope.seed_hash(index, seed) for index, seed in enumerate(seeds))
        announcement = self._sign(
            Announcement(
                model=state.model_digest,
                commitment=scope.commitment(seed_hashes),
                round_key=round_key.public_key().public_bytes_raw(),
                accuracy=trained.accuracy,
                willingness=self._willingness,
                samples=trained.samples,
                privacy_spent=trained.privacy_spent,
                privacy_order=trained.privacy_order or UNSET,
                sizes=trained.sizes,
            )
        )
        self._attempt = _Attempt(announcement.digest, trained.local, round_key, tuple(seeds))
        envelopes = scope.envelopes(state.committee, seeds, state.round.member_keys)
        self._publish(Ready(announcement.raw, seed_hashes, envelopes))

    def _mask(self, attempt: _Attempt) -> None:
        # The contract, which this client's own view runs, has checked the mates' signatures.
        state = self.state
        secrets = {
            name: shared_secret(attempt.round_key, state.round.entrants[name].round_key)
            for name in state.group_of[self.name]
            if name != self.name
        }
        received, given = state.wave.share_seeds(self.name, secrets)
        scope = MaskScope(state.charter.federation, self._round, self.name)
        masks = (scope.stream_seed(index, seed) for index, seed in enumerate(attempt.seeds))
        self.start(MaskUpdate(state, self.name, attempt.local, (*masks, *received), tuple(given)))
