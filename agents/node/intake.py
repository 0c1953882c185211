"""The door to a process's agents: follows the ledger, and lets in only sound, current events."""

from collections import Counter
from typing import Any

from dppfl.agents.node.allowance import Allowance
from dppfl.protocol.contract import statements
from dppfl.protocol.contract.chain import NO_HEAD, Chain, link
from dppfl.protocol.contract.statements import Verifier
from dppfl.schemas.errors import RunError
from dppfl.schemas.wire import decisions, events
from dppfl.schemas.wire.envelope import Event
from dppfl.schemas.wire.reasons import (
    FOUND_BY_A_MEMBER,
    GIVEN_BY_A_CLIENT,
    Refusal,
    RefusedError,
    require,
)
from dppfl.schemas.wire.topics import Topic

Admitted = list[Chain | Event[Any]]


class ForkError(RunError):
    """The committer signed two histories."""


class Intake:
    def __init__(self, chain: Chain, verifier: Verifier) -> None:
        self.chain = chain
        self.refused: Counter[Refusal] = Counter()
        self._verifier = verifier
        self._seen: dict[int, set[bytes]] = {}
        self.allowance = Allowance()
        self._next_round: list[Event[Any]] = []

    def screen(self, topic: Topic, raw: bytes, partition: int = 0) -> Event[Any] | None:
        """The event in a record, if it is authentic and could still matter. Repeats pass."""
        try:
            event = self._verifier.parse(raw)
            require(event.payload.topic is topic, Refusal.WRONG_TOPIC)
            require(event.federation == self.chain.state.charter.federation, Refusal.FOREIGN)
            require(not self.is_stale(event), Refusal.STALE)
            timeless = isinstance(event.payload, _TIMELESS)
            if not timeless and event.round > self.chain.state.round.number + 1:
                self.allowance.note_early(self.chain.state, event)
                raise RefusedError(Refusal.EARLY)
            # Only what a decision may carry is worth remembering.
            carried = not isinstance(event.payload, (events.Heartbeat, events.Ready, *_TIMELESS))
            self.allowance.require_room(self.chain.state, event, partition)
            self._require_fitting_vector(event)  # First, or such events would be remembered.
            self._verifier.authenticate(self.chain.state, event, remember=carried)
            if not timeless:
                self.allowance.count(event, partition)
                self.allowance.require_due(self.chain.state, event)
        except RefusedError as refusal:
            self.refused[refusal.reason] += 1
            return None
        return event

    def is_stale(self, event: Event[Any]) -> bool:
        state, payload = self.chain.state, event.payload
        if isinstance(payload, events.Entry):
            return payload.height < self.chain.height - 1
        if isinstance(payload, decisions.Order):
            return payload.sequence <= state.standing.orders
        if isinstance(payload, events.NewModel | events.NewMoments):
            return event.round < state.round.number and payload.vector not in state.standing.kept
        return event.round < state.round.number

    def admit(self, event: Event[Any]) -> Admitted:
        """The inputs that a screened event gives the agents, in order."""
        try:
            return self._admit(event)
        except RefusedError as refusal:
            self.refused[refusal.reason] += 1
            return []

    def follow(self, decision: bytes) -> Admitted:
        """Extend the chain by its next decision, and release the events that waited for it."""
        before = self.chain.state.round.number
        try:
            self.chain = self.chain.extended(decision, self._verifier)
        except RefusedError as refusal:
            height = self.chain.height
            raise RunError(f"the ledger's entry {height} breaks the contract: {refusal}") from None
        admitted: Admitted = [self.chain]
        if self.chain.state.round.number != before:
            self._verifier.forget_before(before + 1)
            self._seen.pop(before, None)
            self.allowance.forget(before)
            waiting, self._next_round = self._next_round, []
            for event in waiting:
                try:
                    admitted.append(self._current(event))
                except RefusedError as refusal:
                    self.refused[refusal.reason] += 1
        return admitted

    def _admit(self, event: Event[Any]) -> Admitted:
        payload = event.payload
        if isinstance(payload, events.Entry):
            return self._take_entry(payload)
        if isinstance(payload, _TIMELESS):
            return [event]
        is_current = event.round == self.chain.state.round.number
        if isinstance(payload, events.Heartbeat):
            return [event] if is_current else []
        seen = self._seen.setdefault(event.round, set())
        require(event.digest not in seen, Refusal.DUPLICATE)
        seen.add(event.digest)
        if is_current:
            return [self._current(event)]
        self._next_round.append(event)
        return []

    def _current(self, event: Event[Any]) -> Event[Any]:
        """The checks that need the state of the event's own round."""
        state = self.chain.state
        match event.payload:
            case events.MemberKey():
                statements.check_member_key(state, event)
            case events.Ready():
                statements.check_announcement(state, self._verifier.announcement_in(state, event))
            # The coordinator passes these reasons on, and the contract checks the other kinds.
            case events.Decline(reason):
                require(reason in GIVEN_BY_A_CLIENT, Refusal.BAD_STATEMENT)
            case events.Receipts(complaints=complaints):
                require(FOUND_BY_A_MEMBER.issuperset(complaints.values()), Refusal.BAD_STATEMENT)
        return event

    def _take_entry(self, entry: events.Entry) -> Admitted:
        chain = self.chain
        require(entry.height <= chain.height, Refusal.BROKEN_CHAIN)
        if entry.height == chain.height and entry.previous == chain.head:
            return self.follow(entry.decision)
        previous = entry.previous if entry.height else NO_HEAD
        if link(previous, entry.height, entry.decision) != chain.head:
            raise ForkError(
                f"the committer has signed two different ledgers at entry {entry.height}"
            )
        raise RefusedError(Refusal.DUPLICATE)

    def _require_fitting_vector(self, event: Event[Any]) -> None:
        state = self.chain.state
        match event.payload:
            case events.Upload(vector=vector) | events.MaskSum(vector=vector):
                statements.check_vector(event, vector, *state.vector_sizes)
            case events.NewModel(vector):
                statements.check_vector(event, vector, state.layout.model_bytes)
            case events.NewMoments(vector):
                statements.check_vector(event, vector, state.moments_bytes)


# These hold whichever round a reader's view has reached.
_TIMELESS = (events.Entry, events.NewModel, events.NewMoments, decisions.Order)
