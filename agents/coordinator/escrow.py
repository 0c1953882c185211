"""Escrow: the members acknowledge the announced clients' seeds, and those clients are grouped."""

from dppfl.agents.base import Agent
from dppfl.agents.coordinator.runner import PhaseRunner, RoundNotes
from dppfl.protocol.contract import admission, round_rules
from dppfl.schemas.wire.decisions import Dropped, Group, Skip
from dppfl.schemas.wire.envelope import Event
from dppfl.schemas.wire.events import Announcement, Receipts
from dppfl.schemas.wire.reasons import DropReason, SkipReason


class EscrowRunner(PhaseRunner):
    takes = (Receipts,)

    def __init__(self, agent: Agent, notes: RoundNotes) -> None:
        super().__init__(agent, notes)
        self._announced: dict[str, Event[Announcement]] = {}
        self._complaints: Dropped = {}
        self._receipts: list[Event[Receipts]] = []
        self._held: dict[str, set[bytes]] = {name: set() for name in agent.state.charter.members}

    def begin(self) -> None:
        # A copy: once members are called, the list of clients is closed.
        self._announced = dict(self._notes.announced)
        self._call_roll(self._state.round.member_keys, self._state.standing.deadlines.escrow)
        self._tick_off_members()

    def take(self, event: Event[Receipts]) -> None:
        self._receipts.append(event)
        self._held[event.sender].update(event.payload.acknowledged)
        self._complaints |= event.payload.complaints
        self._tick_off_members()

    def ledger_moved(self) -> None:
        self._tick_off_members()

    def _tick_off_members(self) -> None:
        # A member that has read of a revocation no longer takes that client's seeds.
        hopeful = (self._announced.keys() - self._complaints.keys()) & set(self._state.clients)
        due = {self._announced[name].digest for name in hopeful}
        for member, held in self._held.items():
            if due <= held:
                self.roll.answered(member)

    def decide(self) -> Group | Skip:
        state = self._state
        members = tuple(
            name
            for name in state.round.member_keys
            if name not in self.roll.unanswered and self._alive(name)
        )
        dropped = {name: why for name in state.clients if (why := self._why_not_ready(name))}
        said = {name: self._announced[name] for name in state.clients if name in self._announced}
        ready = {name: event.payload.sizes for name, event in said.items() if name not in dropped}
        chosen, left_out = admission.eligible(state, ready)
        dropped |= left_out
        sized = {name: event.raw for name, event in said.items() if event.payload.sizes}
        if len(chosen) < state.quorum:
            return Skip(self._why_too_few(), dropped, tuple(sized.values()))
        if len(members) < state.rules.threshold:
            return Skip(SkipReason.TOO_FEW_MEMBERS, dropped, tuple(sized.values()))
        rows = {name: self._announced[name].payload.willingness for name in chosen}
        return Group(
            members=members,
            announcements=tuple(self._announced[name].raw for name in chosen),
            receipts=tuple(
                receipts.raw
                for receipts in self._receipts
                if receipts.sender in members and receipts.payload.acknowledged
            ),
            groups=round_rules.groups_for(state, rows),
            dropped=dropped,
            bystanders=tuple(raw for name, raw in sized.items() if name in dropped),
        )

    def _why_not_ready(self, client: str) -> DropReason | None:
        if reason := self._notes.declined.get(client) or self._complaints.get(client):
            return reason
        if client in self._announced:
            return None if self._alive(client) else DropReason.LEFT_BEFORE_GROUPING
        return DropReason.TOO_SLOW if self._alive(client) else DropReason.ABSENT

    def _why_too_few(self) -> SkipReason:
        clients, declined = self._state.clients, self._notes.declined
        spent = {name for name, reason in declined.items() if reason is DropReason.BUDGET_SPENT}
        if spent and not admission.can_seal(self._state, set(clients) - spent):
            return SkipReason.BUDGET_SPENT
        if len(declined) - len(spent) > len(clients) / 2 and not self._announced:
            return SkipReason.EVERY_CLIENT_FAILED
        return SkipReason.TOO_FEW_CLIENTS
