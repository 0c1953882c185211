"""The simulator's driver: carries out a node's commands on a simulated bus, ledger and disk."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, assert_never

from dppfl.agents.base import Agent, Effect, Input, Job
from dppfl.agents.client import Client
from dppfl.agents.committer import Committer
from dppfl.agents.coordinator import Coordinator
from dppfl.agents.jobs.task_jobs import Train
from dppfl.agents.member import Member
from dppfl.agents.node import commands
from dppfl.agents.node.bookmark import Bookmark
from dppfl.agents.node.chunks import is_chunk
from dppfl.agents.node.node import Node
from dppfl.protocol.contract.chain import Chain
from dppfl.protocol.contract.state import State
from dppfl.protocol.contract.statements import Verifier
from dppfl.protocol.model import Layout, Model
from dppfl.protocol.secure_sum.vectors import ForEach, in_order, read_whole
from dppfl.schemas.settings.scenario import Scenario
from dppfl.schemas.wire.envelope import Event
from dppfl.schemas.wire.events import Entry
from dppfl.schemas.wire.primitives import Role
from dppfl.schemas.wire.reasons import RefusedError
from dppfl.schemas.wire.topics import Record, Topic
from dppfl.soak.invariants.witness import Witness
from dppfl.soak.simulator.clock import Clock
from dppfl.soak.simulator.disk import Disk
from dppfl.soak.simulator.machine import Machine
from dppfl.soak.simulator.network import RETRY_S, Broker, Conditions, Ledger, Log
from dppfl.soak.simulator.parties import Parties
from dppfl.soak.simulator.shared import SharedVerifier
from dppfl.soak.simulator.task import RandomTask

_TICK_S = 1e-6  # So that rounding never wakes an agent just short of its deadline.
WITHHELD = object()  # In place of the result of a job that a cheat never finishes.


@dataclass(frozen=True)
class World:
    scenario: Scenario
    clock: Clock
    conditions: Conditions
    parties: Parties
    task: RandomTask
    ledger: Ledger
    broker: Broker
    witness: Witness


@dataclass
class _Reader:
    log: Log
    position: int
    fetching: bool = False


class Host(Machine):
    """One agent in a process of its own. It is also the workspace of that agent's jobs."""

    each: ForEach = staticmethod(in_order)

    def __init__(self, world: World, name: str) -> None:
        super().__init__(world.clock, name)
        self.role = world.parties.roles[name]
        self.lie: Callable[[commands.Send], list[bytes]] | None = None
        self.cheat: Callable[[Job, Any], Any] | None = None  # Changes a job's result.
        self.on_refusal: Callable[[Event[Any]], None] = lambda _: None
        self.overtaken = 0  # Records that arrived after a later one.
        self.started_in = 0  # The round that its agent last started in.
        self.disk = Disk(world.clock)
        self.vectors = self.disk.vectors
        self._world = world
        self._readers: list[_Reader] = []
        self._on_the_wire: tuple[Topic, bytes] | None = None
        self.node = self.make_node(b"")

    @property
    def agent(self) -> Agent | None:
        return None if "down" in self._obstacles else self.node.agents.get(self.name)

    def blank(self, layout: Layout) -> Model:
        return Model(layout)

    def model(self, state: State) -> Model:
        return Model(state.layout, read_whole(self.vectors, state.standing.model))

    def make_node(self, stored: bytes) -> Node:
        ledger = self._world.ledger
        bookmark = Bookmark(self._world.parties.genesis.raw, stored, lambda _: ledger.chains[0])
        bookmark.chain = ledger.shared(bookmark.chain)
        return Node(bookmark, self.vectors, SharedVerifier(), intercept=self._watch_step)

    def make_agent(self, chain: Chain, verifier: Verifier) -> Agent:
        world = self._world
        signer, entropy = world.parties.signers[self.name], world.witness.entropy_for(self.name)
        if self.role is Role.COORDINATOR:
            return Coordinator(signer, chain, verifier)
        if self.role is Role.COMMITTER:
            return Committer(signer, chain, world.task)
        if self.role is Role.MEMBER:
            return Member(signer, chain, verifier, entropy, self.disk.memory)
        return Client(signer, chain, world.task, entropy, world.scenario.willingness.get(self.name))

    def _boot(self) -> None:
        world, refused = self._world, self.node.intake.refused
        if self.role is Role.COMMITTER:
            self.vectors.held |= world.parties.initial.held
        self.node = self.make_node(self.disk.bookmark)
        self.node.intake.refused.update(refused)
        self._armed, self._newest, self._jobs_wanted_from = math.inf, 0.0, 0
        reads_ledger = world.scenario.ledger == "fabric" and self.role is not Role.COMMITTER
        [log] = [world.ledger.log] if reads_ledger else world.broker.logs[Topic.LEDGER]
        self.node.catch_up(len(log.records), reads_ledger=reads_ledger)
        self._obey()

    def _die(self) -> None:
        broker = self._world.broker
        for reader in self._readers:
            del reader.log.readers[self.name]
        broker.listeners.pop(self.name, None)
        if self._on_the_wire and self._clock.chance(0.3):
            topic, record = self._on_the_wire
            self._clock.after(
                self._world.conditions.hop(), broker.publish, topic, self.name, record
            )
        self._readers, self._on_the_wire = [], None
        self.disk.crash()

    def _watch_step(self, agent: Agent, given: Input, effects: list[Effect]) -> list[Effect]:
        self._world.witness.stepped(agent, given, effects)
        return effects

    def _obey(self) -> None:
        node, world = self.node, self._world
        if not node.agents and node.is_caught_up:
            world.witness.started(self.name)
            self.started_in = node.chain.state.round.number
            orders = world.broker.ends(Topic.OPERATOR) if self.role is Role.COMMITTER else {}
            node.start([self.make_agent(node.chain, node.verifier)], node.chain, orders, self.now())
        for command in node.take_commands():
            self._carry_out(command)
        if agent := self.agent:
            world.witness.at_rest(agent, self.disk.memory, node.deadline)
        if node.deadline < self._armed:
            self._armed = node.deadline
            seconds = max(0.0, node.deadline - self.now().seconds) / self.pace
            self.later(seconds + _TICK_S, self._wake, node.deadline)

    def _wake(self, deadline: float) -> None:
        if deadline == self._armed:
            self._armed = math.inf
            self.node.wake(self.now())
            self._obey()

    def _carry_out(self, command: commands.Command) -> None:
        world, conditions = self._world, self._world.conditions
        match command:
            case commands.SendHeartbeat(event):
                if "out" not in self._obstacles:
                    world.broker.beat(event.raw)
            case commands.Send():
                world.witness.sending(command.event, self.node.chain.state, self.disk.memory)
                if records := self.lie(command) if self.lie else command.records:
                    self._send(command, records)
                else:
                    self.later(0, self._sent)
            case commands.RunJob(job=job):
                lasts = conditions.training if isinstance(job, Train) else conditions.vector
                self.later(0 if job.instant else lasts(), self._finish_job, command)
                self._passed("job")
            case commands.Store(memory=memory):
                self.disk.memory = memory
                self._passed("memory")
            case commands.SubmitDecision(pause_s=pause_s):
                self.later(pause_s + conditions.hop(), self._submit, command.decision, line="out")
            case commands.SaveBookmark(data):
                self.disk.save_bookmark(data)
            case commands.DropRounds(before, kept):
                self._jobs_wanted_from = before
                self.vectors.delete_before(before, kept)
            case commands.LogNote(note=note):
                self._clock.tell(self.name, note.message)
            case commands.ReadTopics((Topic.HEARTBEAT,)):
                world.broker.listeners[self.name] = self._heartbeat_arrives
            case commands.ReadTopics(topics, start):
                for log in world.broker.partitions(topics):
                    self._follow(_Reader(log, start.get(log.partition, 0)))
            case commands.ReadLedger(height):
                self._follow(_Reader(world.ledger.log, height))
            case commands.ShowChain():
                pass
            case _:
                assert_never(command)

    def _finish_job(self, command: commands.RunJob) -> None:
        if command.job.state.round.number >= self._jobs_wanted_from:
            result = command.job.run(self)
            self._world.witness.computed(command.job, result, self.vectors)
            if self.cheat:
                result = self.cheat(command.job, result)
            if result is not WITHHELD:
                self.node.finished(command, result, self.now())
                self._obey()

    # Reading

    def _follow(self, reader: _Reader) -> None:
        self._readers.append(reader)
        reader.log.readers[self.name] = lambda: self._fetch(reader)
        self._fetch(reader)

    def _fetch(self, reader: _Reader) -> None:
        end = len(reader.log.records)
        if not reader.fetching and reader.position < end:
            reader.fetching = True
            self.later(self._world.conditions.fetch(), self._read, reader, end, line="in")

    def _read(self, reader: _Reader, end: int) -> None:
        ledger, log = self._world.ledger, reader.log
        if log is ledger.log and ledger.outages:
            self.later(1.0, self._read, reader, end, line="in")
            return
        for at in range(reader.position, end):
            if log is ledger.log:
                self.node.take_decision(log.records[at], self.now())
            else:
                self.overtaken += log.times[at] < self._newest
                self._newest = max(self._newest, log.times[at])
                self.node.take_record(
                    Record(log.partition, at, at + 1, log.records[at]), self.now()
                )
            self._obey()
        reader.position, reader.fetching = end, False
        self._fetch(reader)
        if self.agent and not any(each.fetching for each in self._readers):
            self._world.witness.has_read_everything(self.agent)

    def _heartbeat_arrives(self, raw: bytes) -> None:
        if self.agent and "in" not in self._obstacles:
            self._run(self._life, (None, self._take_heartbeat, (raw,)))

    def _take_heartbeat(self, raw: bytes) -> None:
        self.node.take_record(Record((Topic.HEARTBEAT, 0), 0, 0, raw), self.now())
        self._obey()

    # Writing

    def _send(self, command: commands.Send, records: list[bytes], pause: float = 0.0) -> None:
        """A record at a time, so that a crash can fall between an event and its vector."""
        conditions = self._world.conditions
        self._on_the_wire = command.event.payload.topic, records[0]
        takes = conditions.vector() if is_chunk(records[0]) else conditions.hop()
        self.later(pause + takes, self._deliver, command, records, line="out")

    def _deliver(self, command: commands.Send, records: list[bytes]) -> None:
        conditions, event = self._world.conditions, command.event
        lost = conditions.strikes("lost_message", conditions.faults.loss)
        if not lost or self._clock.chance(0.5):  # Or else only the acknowledgement was lost.
            self._world.broker.publish(event.payload.topic, self.name, records[0])
        if lost:
            self._send(command, records, RETRY_S)
            return
        self._on_the_wire, kind = None, type(event.payload).__name__
        if is_chunk(records[0]):
            self._clock.tell(self.name, f"has sent the vector of {kind}")
            self._passed("vector")
        else:
            self._clock.tell(self.name, f"sends {kind} {_when(event)}")
            self._passed(kind)
        if records[1:]:
            self._send(command, records[1:])
        else:
            self._sent()

    def _sent(self) -> None:
        self.node.outboxes[self.name].delivered()
        self._obey()

    def _submit(self, decision: Event[Any]) -> None:
        world, conditions, refusal = self._world, self._world.conditions, None
        unknown = world.ledger.outages or conditions.strikes(
            "unknown_outcome", conditions.faults.unknown_outcome
        )
        if not world.ledger.outages and (not unknown or self._clock.chance(0.5)):
            try:
                world.ledger.submit(decision, self.vectors)
            except RefusedError as error:
                world.witness.refused(decision, refusal := error)
                self.on_refusal(decision)
        outbox = self.node.outboxes[self.name]
        if unknown:
            outbox.unanswered()
        else:
            self._passed("submission")
            if refusal:
                outbox.refused(refusal)
            else:
                outbox.delivered()
        self._obey()


def _when(event: Event[Any]) -> str:
    if isinstance(event.payload, Entry):
        return str(event.payload.height)
    return f"of round {event.round}" + (f", wave {event.wave}" if event.wave else "")
