"""Matches the events that decisions name against the log's own, and sorts out the rest."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from dppfl.audit.audited_round import AuditedRound, TimedEvent
from dppfl.audit.replay.event_index import EventIndex, LogRecord
from dppfl.audit.replay.ledger_walk import Step, claimed_sender, kind_of
from dppfl.audit.replay.misbehaviour import MisbehaviourFinder
from dppfl.audit.verdict import FailedAuditError, Finding, Tally
from dppfl.protocol.contract.state import State
from dppfl.protocol.contract.statements import Verifier
from dppfl.protocol.judging import EVIDENCE
from dppfl.schemas.wire import decisions, events
from dppfl.schemas.wire.envelope import Event
from dppfl.schemas.wire.primitives import VectorRef
from dppfl.schemas.wire.reasons import Refusal, RefusedError, require
from dppfl.schemas.wire.topics import Topic

Key = bytes | tuple[type, VectorRef]


@dataclass(frozen=True)
class NamedEvent:
    kind: type[events.Payload]
    sender: str | None  # None for evidence, of which a decision gives neither sender nor kind.
    height: int  # Of the decision that names it.
    by: str

    def finding(self, round: int | None, reason: str, problem: str) -> Finding:
        detail = f"ledger entry {self.height} ({self.by}) names it, but {problem}"
        place = f"the {self.kind.topic} topic"
        kind = self.kind.__name__ if self.sender else "evidence"
        return Finding(reason, detail, round, kind, self.sender, place)


def named_by(step: Step, verifier: Verifier) -> Iterator[tuple[Key, NamedEvent]]:
    """The events that must have crossed the bus for this decision to be recorded."""
    decision, signed = step.decision.payload, [step.decision.raw]
    height, by = step.entry.payload.height, kind_of(step.decision)
    models: dict[type[events.Payload], VectorRef | None] = {}
    match decision:
        case decisions.Genesis():
            signed, models = [], {events.NewModel: decision.model}
        case decisions.Open():
            signed += decision.member_keys
        case decisions.Group():
            signed += decision.announcements + decision.bystanders + decision.receipts
        case decisions.Skip():
            signed += decision.bystanders
        case decisions.Fix() | decisions.Regroup() | decisions.Seal():
            signed += decision.uploads
        case decisions.Challenge():
            signed += decision.nonces
        case decisions.Findings():
            for digest in decision.evidence:
                yield digest, NamedEvent(events.Proof, None, height, by)
        case decisions.Halt():  # The committer's own decisions go straight to the ledger.
            signed = list(decision.mask_sums)
        case decisions.Commit():
            signed = list(decision.mask_sums)
            models = {events.NewModel: decision.model, events.NewMoments: decision.moments}
    for raw in signed:
        event = verifier.parse(raw)
        is_announcement = isinstance(event.payload, events.Announcement)
        kind = events.Ready if is_announcement else type(event.payload)
        yield raw, NamedEvent(kind, event.sender, height, by)
    for kind, vector in models.items():
        if vector:
            yield (kind, vector), NamedEvent(kind, vector.owner, height, by)


def _key_of(event: Event[Any]) -> Key:
    match event.payload:
        case events.Ready(announcement=announcement):
            return announcement
        case events.NewModel(vector) | events.NewMoments(vector):
            return type(event.payload), vector
    return event.digest if isinstance(event.payload, EVIDENCE) else event.raw


def describe(payload: events.Payload) -> str:
    match payload:
        case events.Decline(reason) | decisions.Skip(reason) | decisions.Halt(reason):
            return reason.words
        case events.Receipts(acknowledged, complaints):
            said = [f"{name}: {reason.words}" for name, reason in complaints.items()]
            return "; ".join([f"{len(acknowledged)} acknowledged", *said])
        case events.SumRequest():
            return f"asks {payload.member} for holder set {payload.holder_set}"
        case events.MaskSum():
            verb = "publishes" if payload.published else "confirms"
            return f"{verb} holder set {payload.holder_set} of pool {payload.pool}"
        case decisions.Group() | decisions.Regroup() | decisions.Seal():
            clients = sum(map(len, payload.groups))
            return f"{clients} clients in {len(payload.groups)} groups"
        case events.NewModel(vector=model) | decisions.Commit(model=model):
            return f"model {model.digest.hex()[:16]}"
        case decisions.Amend():
            return f"{payload.rounds} rounds"
        case decisions.Revoke():
            return ", ".join(payload.clients) + ", alone" * payload.alone
        case decisions.Enrol():
            return f"{len(payload.certificates)} new" + ", alone" * payload.alone
        case decisions.Safeguard():
            ratio = [f"outlier ratio {payload.outlier_ratio:g}"] if payload.outlier_ratio else []
            return ", ".join(ratio + ["proofs on"] * payload.proofs)
        case events.Links():
            return f"holder set {payload.holder_set}"
        case decisions.Findings():
            said = [f"{name}: {why.words}" for name, why in payload.dropped.items()]
            barred = payload.barred if isinstance(payload, decisions.Judge) else ()
            return "; ".join([*said, *(f"bars {', '.join(group)}" for group in barred)])
    return ""


class EventMatcher:
    """One round's records, or the operator's, against what the ledger names of them."""

    def __init__(
        self,
        index: EventIndex,
        tally: Tally,
        verifier: Verifier,
        finder: MisbehaviourFinder,
    ) -> None:
        self.wanted: dict[Key, NamedEvent] = {}
        self.evidence: dict[bytes, Event[Any]] = {}  # What findings name, by digest.
        self._index, self._tally, self._verifier = index, tally, verifier
        self._misbehaviour = finder
        self._seen: set[bytes] = set()
        self._unnamed: dict[tuple[type, str | None], LogRecord] = {}
        self._last_named: Counter[Topic] = Counter()

    def read(
        self, records: Iterable[LogRecord], state: State, audited: AuditedRound | None
    ) -> None:
        for stored in records:
            if (event := self._authentic(stored, state, audited)) is None:
                continue
            if event.digest in self._seen and _key_of(event) not in self.wanted:
                self._tally.duplicates += 1
                continue
            self._seen.add(event.digest)
            if named := self.wanted.pop(_key_of(event), None):
                self._tally.named += 1
                if isinstance(event.payload, EVIDENCE):
                    self.evidence[event.digest] = event
                self._last_named[stored.topic] = stored.number
            else:
                self._tally.unnamed += 1
                self._unnamed[type(event.payload), event.sender] = stored
                if audited:
                    self._misbehaviour.examine_unnamed(event, audited)
            if audited:
                _note(audited, event, named is not None)

    def _authentic(
        self, stored: LogRecord, state: State, audited: AuditedRound | None
    ) -> Event[Any] | None:
        event = None
        try:
            event = self._verifier.parse(stored.raw)
            require(event.payload.topic is stored.topic, Refusal.WRONG_TOPIC)
            # Others may wrap a client's announcement in a `Ready` of their own.
            if (named := self.wanted.get(_key_of(event))) and named.sender:
                fits = (named.kind, named.sender) == (type(event.payload), event.sender)
                require(fits, Refusal.BAD_STATEMENT)
            self._verifier.authenticate(state, event, remember=False)
        except RefusedError as refusal:
            # A revocation later in the round takes nothing from what was recorded before it.
            if refusal.reason is Refusal.REVOKED and event and _key_of(event) in self.wanted:
                return event
            self._tally.refuse(claimed_sender(event, state), refusal.reason)
            if event and audited:
                self._misbehaviour.examine_refused(event, refusal.reason, audited)
            last = self._index.last_refused
            last[stored.topic] = max(last[stored.topic], stored.number)
            return None
        return event

    def gaps(self, round: int | None) -> Iterator[tuple[int, Finding]]:
        """What a cut tail may explain, with the height that names it. Anything else fails."""
        for named in self.wanted.values():
            if other := self._unnamed.get((named.kind, named.sender)):
                problem = f"the log has a different one instead, as record {other.number}"
                raise FailedAuditError(named.finding(round, "replaced_event", problem))
        for named in self.wanted.values():
            if self._goes_on(named.kind.topic, round):
                problem = "it was dropped from the log or changed"
                raise FailedAuditError(named.finding(round, "dropped_event", problem))
            yield named.height, named.finding(round, "missing_event", "the topic ends without it")
        self._index.last_named |= self._last_named

    def _goes_on(self, topic: Topic, round: int | None) -> bool:
        """Whether the topic holds a later round, or a bad record where this round's belong."""
        index = self._index
        is_later = round is not None and index.last_round[topic] > round
        return is_later or index.last_refused[topic] > index.last_named[topic]


def _note(audited: AuditedRound, event: Event[Any], is_named: bool) -> None:
    payload, vector = event.payload, events.vector_sent_with(event.payload)
    audited.bytes_sent[payload.topic] += len(event.raw) + (vector.size if vector else 0)
    if not (is_named and isinstance(payload, decisions.Decision)):  # Its entry is there already.
        heading = (event.sent_ms, event.sender, kind_of(event), event.wave)
        audited.timeline.append(
            TimedEvent(*heading, "named" if is_named else "unnamed", describe(payload))
        )
