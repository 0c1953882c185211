"""The grouping coordinator: times the phases, and proposes each decision up to the seal."""

import math
from collections.abc import Iterable
from typing import Any

from dppfl.agents.base import Agent, Job, Recorded
from dppfl.agents.jobs.vector_jobs import AwaitVector, CheckVector
from dppfl.agents.liveness import Pulse, RollCall
from dppfl.protocol.contract import round_rules, statements
from dppfl.protocol.contract.chain import Chain
from dppfl.protocol.contract.statements import Verifier
from dppfl.schemas.wire.decisions import Decision, Dropped, Group, Open, Regroup, Seal, Skip
from dppfl.schemas.wire.envelope import LAST_WAVE, Event, Signer
from dppfl.schemas.wire.events import (
    Announcement,
    Decline,
    Heartbeat,
    MemberKey,
    Ready,
    Receipts,
    Upload,
)
from dppfl.schemas.wire.phases import Stage
from dppfl.schemas.wire.reasons import DropReason, Refusal, RefusedError, SkipReason, require


class Coordinator(Agent):
    listens_to = (Heartbeat, MemberKey, Ready, Decline, Receipts, Upload)

    def __init__(self, signer: Signer, chain: Chain, verifier: Verifier) -> None:
        super().__init__(signer, chain)
        self._verifier = verifier
        self._rolls: list[RollCall] = []

    @property
    def awaited(self) -> list[str]:
        """Who has not answered in the current phase."""
        return sorted(set().union(*(roll.unanswered for roll in self._rolls)))

    def _begin_round(self) -> None:
        self._pulse = Pulse(self._now.seconds, self.state.standing.deadlines.silence)
        self._step: tuple[Stage, int] | None = None
        self._keys: dict[str, Event[MemberKey]] = {}
        self._started: set[str] = set()
        self._join_by = math.inf
        self._announced: dict[str, Event[Announcement]] = {}
        self._declined: Dropped = {}
        self._complaints: Dropped = {}
        self._receipts: list[Event[Receipts]] = []
        self._held: dict[str, set[bytes]] = {name: set() for name in self.state.charter.members}
        self._headers: list[Event[Upload]] = []
        self._uploads: dict[str, Event[Upload]] = {}

    def _ledger_moved(self, chain: Chain) -> None:
        # Any entry may have outdated a proposal: a revocation, for one.
        self._proposed = False
        state, deadlines = self.state, self.state.standing.deadlines
        self._pulse.silence = deadlines.silence
        if state.standing.ending:  # An order may reopen the run at any later time.
            self._step, self._rolls = None, []
        elif self._step != (state.round.stage, state.round.wave):
            self._step = (state.round.stage, state.round.wave)
            self._rolls = []
            if state.round.stage is Stage.OPENING:
                self._pulse.since = self._now.seconds
                self._call_roll(set(state.charter.members) - self._keys.keys(), deadlines.escrow)
            elif state.round.stage is Stage.READY:
                self._pulse.since = self._now.seconds
                self._call_roll(state.clients, deadlines.train)
            elif state.round.stage is Stage.UPLOAD:
                self._begin_wave()
        for name in [*self._announced, *self._declined] if state.round.stage is Stage.READY else ():
            self._rolls[0].answered(name)
        for name in self.awaited:
            if state.roster.parties[name].revoked:
                self._rolls[0].answered(name)
        self._tick_off_members()

    def _call_roll(self, names: Iterable[str], cap: float | None) -> None:
        self._rolls.append(RollCall(names, self._pulse, self._now.seconds, cap))

    def _begin_wave(self) -> None:
        self._call_roll(self.state.group_of, self.state.standing.deadlines.upload)
        self._checking: set[str] = set()
        self._uploads = {}
        self._bad_uploads: set[str] = set()
        # Uploads can overtake the ledger entry that calls for them.
        headers, self._headers = self._headers, []
        for header in headers:
            self._take_header(header)

    def _receive(self, given: Event[Any] | Recorded) -> None:
        assert isinstance(given, Event)
        sender, stage = given.sender, self.state.round.stage
        self._pulse.hear(given, self._now.seconds)
        for roll in self._rolls:
            roll.heard(sender)
        match given.payload:
            case Heartbeat() if stage is Stage.OPENING and sender not in self._held:
                self._started.add(sender)
            case MemberKey() if stage is Stage.OPENING:
                self._keys.setdefault(sender, given)
                for roll in self._rolls:
                    roll.answered(sender)
            case Ready() | Decline():
                self._take_answer(given)
            case Receipts(acknowledged, complaints):
                self._receipts.append(given)
                self._held[sender].update(acknowledged)
                self._complaints |= complaints
                self._tick_off_members()
            case Upload():
                self._take_header(given)

    def _take_answer(self, answer: Event[Any]) -> None:
        client = answer.sender
        if isinstance(answer.payload, Decline):
            self._declined[client] = answer.payload.reason
        elif len(self._rolls) < 2:  # Once members are called, the list of clients is closed.
            new = self._verifier.announcement_in(self.state, answer)
            # After a restart, a client holds the secrets of its latest announcement only.
            if client not in self._announced or self._announced[client].sent_ms <= new.sent_ms:
                self._announced[client] = new
        if self.state.round.stage is Stage.READY:
            self._rolls[0].answered(client)

    def _take_header(self, header: Event[Upload]) -> None:
        now = self.state.round
        if now.stage in (Stage.OPENING, Stage.READY) or header.wave > now.wave:
            self._headers.append(header)
            return
        try:
            require(now.stage is Stage.UPLOAD and header.wave == now.wave, Refusal.STALE)
            statements.check_upload(self.state, header)
        except RefusedError as refusal:
            self.refused[refusal.reason] += 1
            return
        self._effects.append(AwaitVector(self.state, header))

    def _finish(self, job: Job, result: Any) -> None:
        assert isinstance(job, AwaitVector | CheckVector)
        client = job.event.sender
        if self._step != (Stage.UPLOAD, job.event.wave):
            return
        if isinstance(job, AwaitVector):
            if client in self._rolls[0].unanswered:
                self._rolls[0].answered(client)
                self._checking.add(client)
                self._effects.append(CheckVector(self.state, job.event))
            return
        self._checking.remove(client)
        if result:
            self._uploads[client] = job.event  # type: ignore[assignment]
        else:
            self._bad_uploads.add(client)

    def _advance(self) -> None:
        if self._proposed or not self._rolls:
            return
        stage = self.state.round.stage
        if not self._is_over(self._rolls[-1]):
            return
        if stage is Stage.OPENING:
            self._open()
        elif stage is Stage.READY:
            self._group()
        elif not self._checking:
            self._close_wave()

    def _is_over(self, roll: RollCall) -> bool:
        over = roll.is_over(self._now.seconds)
        self._wake_at(roll.deadline)
        return over

    def _alive(self, name: str) -> bool:
        return self._pulse.alive(name, self._now.seconds)

    def _propose(self, decision: Decision, wave: int | None = None) -> None:
        self._proposed = True
        self._publish(decision, wave)

    def _open(self) -> None:
        state = self.state
        if len(self._keys) < state.rules.threshold:
            return
        if self._round == 1 and len(self._started) < len(state.clients):
            if len(self._started) >= state.quorum:
                join_by = self._now.seconds + state.standing.deadlines.join
                self._join_by = min(self._join_by, join_by)
            if self._now.seconds < self._join_by:
                self._wake_at(self._join_by)
                return
        keys = tuple(key.raw for _, key in sorted(self._keys.items()))
        self._propose(Open(state.model_digest, keys))

    def _tick_off_members(self) -> None:
        if len(self._rolls) == 2:
            # A member that has read of a revocation no longer takes that client's seeds.
            hopeful = (self._announced.keys() - self._complaints.keys()) & set(self.state.clients)
            due = {self._announced[name].digest for name in hopeful}
            for member, held in self._held.items():
                if due <= held:
                    self._rolls[1].answered(member)

    def _group(self) -> None:
        state = self.state
        if len(self._rolls) == 1:
            self._call_roll(state.round.member_keys, state.standing.deadlines.escrow)
            self._tick_off_members()
            if not self._is_over(self._rolls[1]):
                return
        members = tuple(
            name
            for name in state.round.member_keys
            if name not in self._rolls[1].unanswered and self._alive(name)
        )
        dropped = {name: why for name in state.clients if (why := self._why_not_ready(name))}
        ready = [name for name in state.clients if name not in dropped]
        chosen, left_out = round_rules.eligible(state, ready)
        dropped |= left_out
        if len(chosen) < state.quorum:
            self._propose(Skip(self._why_too_few(), dropped))
        elif len(members) < state.rules.threshold:
            self._propose(Skip(SkipReason.TOO_FEW_MEMBERS, dropped))
        else:
            rows = {name: self._announced[name].payload.willingness for name in chosen}
            self._propose(
                Group(
                    members=members,
                    announcements=tuple(self._announced[name].raw for name in chosen),
                    receipts=tuple(
                        receipts.raw
                        for receipts in self._receipts
                        if receipts.sender in members and receipts.payload.acknowledged
                    ),
                    groups=round_rules.groups_for(state, rows),
                    dropped=dropped,
                )
            )

    def _why_not_ready(self, client: str) -> DropReason | None:
        if reason := self._declined.get(client) or self._complaints.get(client):
            return reason
        if client in self._announced:
            return None if self._alive(client) else DropReason.LEFT_BEFORE_GROUPING
        return DropReason.TOO_SLOW if self._alive(client) else DropReason.ABSENT

    def _why_too_few(self) -> SkipReason:
        spent = sum(reason is DropReason.BUDGET_SPENT for reason in self._declined.values())
        if spent and len(self.state.clients) - spent < self.state.quorum:
            return SkipReason.BUDGET_SPENT
        if len(self._declined) - spent > len(self.state.clients) / 2 and not self._announced:
            return SkipReason.EVERY_CLIENT_FAILED
        return SkipReason.TOO_FEW_CLIENTS

    def _close_wave(self) -> None:
        state, now = self.state, self.state.round
        dropped = {name: why for name in state.group_of if (why := self._why_no_upload(name))}
        complete, orphans = round_rules.split_wave(state, dropped)
        dropped |= {
            name: DropReason.LEFT_BEFORE_REGROUPING for name in orphans if not self._alive(name)
        }
        orphans = [name for name in orphans if name not in dropped]
        uploads = tuple(self._uploads[name].raw for group in complete for name in group)
        safe = len(now.uploads) + len(uploads)
        may_regroup = len(orphans) >= 2 and now.wave < LAST_WAVE and not state.roster.cohorts

        # A seal that too few members can finish would wait for them. A skip costs only the round.
        if sum(map(self._alive, now.members)) < state.rules.threshold:
            self._propose(Skip(SkipReason.TOO_FEW_MEMBERS, dropped))
        elif may_regroup and safe + len(orphans) >= state.quorum:
            groups = round_rules.regrouped(state, orphans)
            self._propose(Regroup(uploads=uploads, dropped=dropped, groups=groups), now.wave + 1)
        elif safe >= state.quorum:
            self._propose(Seal(uploads=uploads, dropped=dropped, groups=now.complete + complete))
        else:
            self._propose(Skip(SkipReason.TOO_FEW_CLIENTS, dropped))

    def _why_no_upload(self, client: str) -> DropReason | None:
        if self.state.roster.parties[client].revoked:
            return DropReason.REVOKED
        if client in self._uploads:
            return None
        if client in self._bad_uploads:
            return DropReason.BAD_UPLOAD
        return DropReason.TOO_SLOW if self._alive(client) else DropReason.LEFT_BEFORE_UPLOAD
