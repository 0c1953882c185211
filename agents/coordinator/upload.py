"""Upload, once for each wave: check the masked vectors, then regroup the orphans or seal."""

from typing import Any

from dppfl.agents.base import Agent, Job
from dppfl.agents.coordinator.runner import PhaseRunner, RoundNotes
from dppfl.agents.jobs.vector_jobs import AwaitVector, CheckVector
from dppfl.protocol.contract import round_rules, statements
from dppfl.schemas.wire.decisions import Regroup, Seal, Skip
from dppfl.schemas.wire.envelope import Event
from dppfl.schemas.wire.events import Upload
from dppfl.schemas.wire.phases import Stage
from dppfl.schemas.wire.reasons import DropReason, Refusal, RefusedError, SkipReason, require


class UploadRunner(PhaseRunner):
    takes = (Upload,)

    def __init__(self, agent: Agent, notes: RoundNotes) -> None:
        super().__init__(agent, notes)
        self._early: list[Event[Upload]] = []

    def begin(self) -> None:
        self._call_roll(self._state.group_of, self._state.standing.deadlines.upload)
        self._checking: set[str] = set()
        self._uploads: dict[str, bytes] = {}  # The signed headers of those that proved sound.
        self._bad_uploads: set[str] = set()
        early, self._early = self._early, []
        for header in early:
            self.take(header)

    def take(self, event: Event[Upload]) -> None:
        round = self._state.round
        if round.stage in (Stage.OPENING, Stage.READY) or event.wave > round.wave:
            self._early.append(event)
            return
        try:
            require(round.stage is Stage.UPLOAD and event.wave == round.wave, Refusal.STALE)
            statements.check_upload(self._state, event)
        except RefusedError as refusal:
            self._agent.refused[refusal.reason] += 1
            return
        self._agent.start(AwaitVector(self._state, event))

    def finish(self, job: Job, result: Any) -> None:
        assert isinstance(job, AwaitVector | CheckVector)
        client = job.event.sender
        if isinstance(job, CheckVector):
            self._checking.remove(client)
            if result:
                self._uploads[client] = job.event.raw
            else:
                self._bad_uploads.add(client)
        elif client in self.roll.unanswered:
            self.roll.answered(client)
            self._checking.add(client)
            self._agent.start(CheckVector(self._state, job.event))

    def decide(self) -> Regroup | Seal | Skip | None:
        if self._checking:
            return None
        state, round = self._state, self._state.round
        dropped = {name: why for name in state.group_of if (why := self._why_no_upload(name))}
        complete, orphans = round_rules.split_wave(state, dropped)
        dropped |= {
            name: DropReason.LEFT_BEFORE_REGROUPING for name in orphans if not self._alive(name)
        }
        orphans = [name for name in orphans if name not in dropped]
        uploads = tuple(self._uploads[name] for group in complete for name in group)
        safe = len(round.uploads) + len(uploads)

        # A seal that too few members can finish would wait for them. A skip costs only the round.
        if sum(map(self._alive, round.members)) < state.rules.threshold:
            return Skip(SkipReason.TOO_FEW_MEMBERS, dropped)
        if round_rules.may_regroup(state, orphans) and safe + len(orphans) >= state.quorum:
            groups = round_rules.regrouped(state, orphans)
            return Regroup(uploads=uploads, dropped=dropped, groups=groups)
        if safe >= state.quorum:
            return Seal(uploads=uploads, dropped=dropped, groups=round.complete + complete)
        return Skip(SkipReason.TOO_FEW_CLIENTS, dropped)

    def _why_no_upload(self, client: str) -> DropReason | None:
        if self._state.roster.parties[client].revoked:
            return DropReason.REVOKED
        if client in self._uploads:
            return None
        if client in self._bad_uploads:
            return DropReason.BAD_UPLOAD
        return DropReason.TOO_SLOW if self._alive(client) else DropReason.LEFT_BEFORE_UPLOAD
