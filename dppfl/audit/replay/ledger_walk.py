"""Follows the committer's signed entries on the ledger topic through the contract."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from dppfl.audit.replay.event_index import UNREADABLE_SENDER, LogRecord
from dppfl.audit.verdict import FailedAuditError, Finding, Tally
from dppfl.protocol.contract.chain import NO_HEAD, Chain, link
from dppfl.protocol.contract.state import State
from dppfl.protocol.contract.statements import Verifier
from dppfl.schemas.wire.envelope import Event, parse
from dppfl.schemas.wire.events import Entry
from dppfl.schemas.wire.reasons import Refusal, RefusedError, require

UNENROLLED_SENDER = "(not enrolled)"
_HEAD_BYTES = 16


def kind_of(event: Event[Any]) -> str:
    return type(event.payload).__name__


def claimed_sender(event: Event[Any] | None, state: State | None) -> str:
    """Strangers share one name, since they can make up any number."""
    if event is None:
        return UNREADABLE_SENDER
    return event.sender if state and event.sender in state.roster.parties else UNENROLLED_SENDER


def refusal_words(refusal: RefusedError) -> str:
    return f"{refusal.reason.words} ({refusal.detail})" if refusal.detail else refusal.reason.words


@dataclass(frozen=True)
class Step:
    entry: Event[Entry]
    decision: Event[Any]
    before: State | None
    chain: Chain  # With the decision.

    def finding(self, reason: str, detail: str) -> Finding:
        return _about(self.decision, self.entry.payload.height, reason, detail)


def _about(decision: Event[Any], height: int, reason: str, detail: str) -> Finding:
    place = f"ledger entry {height}"
    return Finding(reason, detail, decision.round, kind_of(decision), decision.sender, place)


def in_place_of_entry(junk: Finding, due: int) -> Finding:
    return replace(junk, detail=f"it stands where ledger entry {due} is due, and is {junk.detail}")


class LedgerWalk:
    """Anyone may write junk on the topic. Only what the committer signed can fail the walk."""

    def __init__(self, tally: Tally, verifier: Verifier, federation: bytes | None = None) -> None:
        self.chain: Chain | None = None
        self.junk: Finding | None = None  # The first bad record since the last entry.
        self._tally, self._verifier, self._federation = tally, verifier, federation
        self._heads = bytearray()  # A short digest for each entry, to tell a repeat from a fork.

    def steps(self, records: Iterable[LogRecord]) -> Iterator[Step]:
        for stored in records:
            event = None
            try:
                event = parse(stored.raw)
                require(isinstance(event.payload, Entry), Refusal.WRONG_TOPIC)
                step = self._extend(event, self.chain) if self.chain else self._begin(event)
            except RefusedError as refusal:
                self._refuse(stored, event, refusal)
                continue
            if step is None:
                self._tally.duplicates += 1
                continue
            self._tally.named += 1
            self.chain, self.junk = step.chain, None
            self._heads += step.chain.head[:_HEAD_BYTES]
            yield step
            if step.before and step.before.round.number != step.chain.state.round.number:
                self._verifier.forget_before(step.chain.state.round.number)
        if self.chain is None and self.junk:
            detail = f"the log has no sound genesis, and this record is {self.junk.detail}"
            raise FailedAuditError(replace(self.junk, detail=detail))

    def _refuse(self, stored: LogRecord, event: Event[Any] | None, refusal: RefusedError) -> None:
        state = self.chain.state if self.chain else None
        self._tally.refuse(claimed_sender(event, state), refusal.reason)
        self.junk = self.junk or Finding(
            refusal.reason,
            f"refused: {refusal_words(refusal)}",
            event=kind_of(event) if event else None,
            sender=event.sender if event else None,
            place=stored.place,
        )

    def _begin(self, event: Event[Entry]) -> Step:
        entry = event.payload
        trusted = self._federation in (None, event.federation)
        require(trusted, Refusal.FOREIGN, f"it is of federation {event.federation.hex()}")
        first = (entry.height, entry.previous) == (0, NO_HEAD)
        require(first, Refusal.BROKEN_CHAIN, f"it is entry {entry.height}")
        chain = Chain.begin(entry.decision)
        Verifier().authenticate(chain.state, event)
        return Step(event, parse(entry.decision), None, chain)

    def _extend(self, event: Event[Entry], chain: Chain) -> Step | None:
        Verifier().authenticate(chain.state, event)
        entry = event.payload
        if entry.height > chain.height:
            raise FailedAuditError(self._gap(event, chain.height))
        if entry.height < chain.height:
            head = link(entry.previous, entry.height, entry.decision)
            if self._heads.startswith(head[:_HEAD_BYTES], entry.height * _HEAD_BYTES):
                return None
            detail = "the committer has signed two different entries at this height"
            raise FailedAuditError(_about(event, entry.height, "fork", detail))
        if entry.previous != chain.head:
            detail = "it does not follow the entry before it"
            raise FailedAuditError(_about(event, entry.height, Refusal.BROKEN_CHAIN, detail))
        decision: Event[Any] = event
        try:
            decision = parse(entry.decision)
            extended = chain.extended(entry.decision, self._verifier)
        except RefusedError as refusal:
            detail = f"the contract refuses it: {refusal_words(refusal)}"
            raise FailedAuditError(_about(decision, entry.height, refusal.reason, detail)) from None
        return Step(event, decision, chain.state, extended)

    def _gap(self, event: Event[Entry], due: int) -> Finding:
        if self.junk:
            return in_place_of_entry(self.junk, due)
        detail = f"it stands where entry {due} is due: an entry was dropped or moved"
        return _about(event, event.payload.height, Refusal.BROKEN_CHAIN, detail)
