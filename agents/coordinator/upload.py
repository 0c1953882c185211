"""Upload, once for each wave: check the masked vectors, then regroup the orphans or seal."""

from collections.abc import Callable, Mapping
from typing import Any

from dppfl.agents.base import Agent, Job
from dppfl.agents.coordinator.runner import PhaseRunner, RoundNotes
from dppfl.agents.jobs.vector_jobs import AwaitVector, CheckVector
from dppfl.protocol.cohorts import flattened
from dppfl.protocol.contract import round_rules, statements
from dppfl.protocol.contract.state import State
from dppfl.schemas.wire.decisions import Dropped, Fix, Regroup, Seal, Skip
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

    def decide(self) -> Fix | Regroup | Seal | Skip | None:
        if self._checking:
            return None
        state = self._state
        dropped = {name: why for name in state.group_of if (why := self._why_no_upload(name))}
        ending = end_of_wave(state, dropped, self._uploads, self._alive)
        if isinstance(ending, Skip) or not state.round.proves:
            return ending
        whole = flattened(round_rules.whole_groups(state, dropped))
        return Fix(
            uploads=tuple(self._uploads[name] for name in whole),
            dropped=dropped,
            members=tuple(filter(self._alive, state.round.members)),
        )

    def _why_no_upload(self, client: str) -> DropReason | None:
        if self._state.roster.parties[client].revoked:
            return DropReason.REVOKED
        if client in self._uploads:
            return None
        if client in self._bad_uploads:
            return DropReason.BAD_UPLOAD
        return DropReason.TOO_SLOW if self._alive(client) else DropReason.LEFT_BEFORE_UPLOAD


def end_of_wave(
    state: State, dropped: Dropped, headers: Mapping[str, bytes], alive: Callable[[str], bool]
) -> Regroup | Seal | Skip:
    """`headers` are the signed uploads that the ledger does not hold yet."""
    round = state.round
    complete, left_out = round_rules.split_wave(state, dropped)
    orphans = [name for name in left_out if alive(name)]
    # Only those of broken groups: dropping a whole group's client would break that too.
    whole = set(flattened(round_rules.whole_groups(state, dropped)))
    gone = (name for name in left_out if not alive(name) and name not in whole)
    dropped = dropped | dict.fromkeys(gone, DropReason.LEFT_BEFORE_REGROUPING)
    uploads = tuple(headers[name] for name in flattened(complete) if name in headers)
    safe = len(round.uploads) + len(flattened(complete))

    # A seal that too few members can finish would wait for them. A skip costs only the round.
    if sum(map(alive, round.members)) < state.rules.threshold:
        return Skip(SkipReason.TOO_FEW_MEMBERS, dropped)
    if round_rules.may_regroup(state, orphans) and safe + len(orphans) >= state.quorum:
        groups = round_rules.regrouped(state, orphans)
        return Regroup(uploads=uploads, dropped=dropped, groups=groups)
    if safe >= state.quorum:
        return Seal(uploads=uploads, dropped=dropped, groups=round.complete + complete)
    return Skip(SkipReason.TOO_FEW_CLIENTS, dropped)
