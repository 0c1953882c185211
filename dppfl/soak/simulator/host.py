"""The simulator's driver: one agent in a process of its own, run as `runtime.node` runs it."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dppfl.agents.base import Agent, Done, Input, Job, Note, Publish, Recorded, Remember, Submit
from dppfl.agents.client import Client
from dppfl.agents.committer import Committer, first_to_relay
from dppfl.agents.coordinator import Coordinator
from dppfl.agents.jobs.task_jobs import Train
from dppfl.agents.member import Member
from dppfl.agents.node.intake import Admitted, Intake
from dppfl.protocol.contract.chain import Chain
from dppfl.protocol.contract.state import State
from dppfl.protocol.contract.statements import Verifier
from dppfl.protocol.model import Layout, Model
from dppfl.protocol.secure_sum.vectors import ForEach, MemoryVectors, in_order, read_whole
from dppfl.schemas.settings.scenario import Scenario
from dppfl.schemas.wire.envelope import Event
from dppfl.schemas.wire.events import Entry, Heartbeat, vector_sent_with
from dppfl.schemas.wire.primitives import Role, VectorRef
from dppfl.schemas.wire.reasons import RefusedError
from dppfl.schemas.wire.topics import Topic
from dppfl.soak.invariants.witness import Witness
from dppfl.soak.simulator.clock import Clock
from dppfl.soak.simulator.machine import Machine
from dppfl.soak.simulator.network import RETRY_S, Broker, Ledger, Log, Parcel, Record, Weather
from dppfl.soak.simulator.parties import Cast
from dppfl.soak.simulator.shared import SharedVerifier
from dppfl.soak.simulator.task import DiceTask

Message = tuple[Event[Any], Parcel | None]
LONGEST_LEDGER_RETRY_S = 5.0
_TICK_S = 1e-6  # So that rounding never wakes an agent just short of its deadline.


@dataclass(frozen=True)
class World:
    scenario: Scenario
    clock: Clock
    weather: Weather
    cast: Cast
    task: DiceTask
    ledger: Ledger
    broker: Broker
    witness: Witness


@dataclass
class _Reader:
    log: Log
    position: int
    take: Callable[[Log, int], None]
    fetching: bool = False


class Host(Machine):
    each: ForEach = staticmethod(in_order)

    def __init__(self, world: World, name: str) -> None:
        super().__init__(world.clock, name)
        self.role = world.cast.roles[name]
        self.lie: Callable[[Message], list[Message]] | None = None
        self.on_refusal: Callable[[Event[Any]], None] = lambda _: None
        self.agent: Agent | None = None
        self.overtaken = 0  # Records that arrived after a later one.
        # What is on disk.
        self.memory = b""
        self.vectors = MemoryVectors()
        self._bookmark: Chain = world.ledger.first
        self._world = world
        self._readers: list[_Reader] = []
        self._outbox: deque[Submit | tuple[Event[Any], Record]] = deque()
        self.intake = Intake(self._bookmark, SharedVerifier())

    def blank(self, layout: Layout) -> Model:
        return Model(layout)

    def model(self, state: State) -> Model:
        return Model(state.layout, read_whole(self.vectors, state.standing.model))

    def make_agent(self, chain: Chain, verifier: Verifier) -> Agent:
        world = self._world
        signer, entropy = world.cast.signers[self.name], world.witness.entropy_for(self.name)
        if self.role is Role.COORDINATOR:
            return Coordinator(signer, chain, verifier)
        if self.role is Role.COMMITTER:
            return Committer(signer, chain, world.task)
        if self.role is Role.MEMBER:
            return Member(signer, chain, verifier, entropy, self.memory)
        return Client(signer, chain, world.task, entropy, world.scenario.willingness.get(self.name))

    def _boot(self) -> None:
        world = self._world
        if self._clock.chance(0.5):  # Both are mere caches.
            self.vectors = MemoryVectors()
        if self._clock.chance(0.1):
            self._bookmark = world.ledger.first
        if self.role is Role.COMMITTER:
            self.vectors.held |= world.cast.initial.held
        self._verifier, refused = SharedVerifier(), self.intake.refused
        self.intake = Intake(self._bookmark, self._verifier)
        self.intake.refused = refused
        self._expected: set[VectorRef] = set()
        self._waiting: dict[VectorRef, list[Job]] = {}
        self._armed, self._newest = math.inf, 0.0
        self._round = self._bookmark.state.round.number
        self._replay_from = self._bookmark.state.standing.result.round
        if world.scenario.ledger == "fabric" and self.role is not Role.COMMITTER:
            log, position, take = world.ledger.log, self._bookmark.height, self._take_decision
        else:
            [log] = world.broker.logs[Topic.LEDGER]
            position, take = log.position_of(self._round), self._take_record
        self._unread = len(log.records) - position
        self._follow(log, position, take)
        if not self._unread:
            self._start_agent()

    def _die(self) -> None:
        broker = self._world.broker
        for reader in self._readers:
            del reader.log.readers[self.name]
        broker.listeners.pop(self.name, None)
        sending = self._outbox[0] if self._outbox else None
        if isinstance(sending, tuple) and self._clock.chance(0.3):  # It was on the wire already.
            topic, late = sending[0].payload.topic, self._world.weather.hop()
            self._clock.after(late, broker.publish, topic, self.name, sending[1])
        self.agent, self._readers, self._outbox = None, [], deque()

    def _start_agent(self) -> None:
        world, chain = self._world, self.intake.chain
        self.agent = agent = self.make_agent(chain, self._verifier)
        agent.refused = self.intake.refused
        world.witness.started(self.name)
        topics = {kind.topic for kind in agent.listens_to}
        if self.role in (Role.CLIENT, Role.COMMITTER):
            topics.add(Topic.COMMIT)
        if Topic.HEARTBEAT in topics:
            world.broker.listeners[self.name] = self._beat_arrives
        for log in world.broker.partitions(sorted(topics - {Topic.HEARTBEAT})):
            start = 0 if log.topic is Topic.OPERATOR else log.position_of(self._replay_from)
            self._follow(log, start, self._take_record)
        if self.role is Role.COMMITTER:
            self._follow(world.ledger.log, first_to_relay(chain), self._relay)
        self._step(chain)

    # Reading

    def _follow(self, log: Log, position: int, take: Callable[[Log, int], None]) -> None:
        reader = _Reader(log, position, take)
        self._readers.append(reader)
        log.readers[self.name] = lambda: self._fetch(reader)
        self._fetch(reader)

    def _fetch(self, reader: _Reader) -> None:
        end = len(reader.log.records)
        if not reader.fetching and reader.position < end:
            reader.fetching = True
            self.later(self._world.weather.fetch(), self._read, reader, end, line="in")

    def _read(self, reader: _Reader, end: int) -> None:
        ledger = self._world.ledger
        if reader.log is ledger.log and ledger.outages:
            self.later(1.0, self._read, reader, end, line="in")
            return
        for position in range(reader.position, end):
            reader.take(reader.log, position)
            if self.agent is None:
                self._unread -= 1
                if not self._unread:
                    self._start_agent()
        reader.position, reader.fetching = end, False
        self._fetch(reader)

    def _take_decision(self, log: Log, position: int) -> None:
        self._dispatch(self.intake.follow(log.records[position]))

    def _relay(self, log: Log, position: int) -> None:
        self._step(Recorded(position, log.records[position]))

    def _take_record(self, log: Log, position: int) -> None:
        record = log.records[position]
        self.overtaken += log.times[position] < self._newest
        self._newest = max(self._newest, log.times[position])
        if not isinstance(record, Parcel):
            self._take_event(log.topic, record)
        elif record.vector in self._expected:
            self._expected.remove(record.vector)
            self.vectors.held[record.vector] = record.data
            for job in self._waiting.pop(record.vector, []):
                self._start_job(job)

    def _beat_arrives(self, raw: bytes) -> None:
        if self.agent and "in" not in self._obstacles:
            self._run(self._life, (None, self._take_event, (Topic.HEARTBEAT, raw)))

    def _take_event(self, topic: Topic, raw: bytes) -> None:
        if event := self.intake.screen(topic, raw):
            if (vector := vector_sent_with(event.payload)) and not self.vectors.has(vector):
                self._expected.add(vector)
            self._dispatch(self.intake.admit(event))

    def _dispatch(self, admitted: Admitted) -> None:
        for given in admitted:
            if isinstance(given, Chain):
                self._ledger_moved(given)
            elif self.agent and type(given.payload) in self.agent.listens_to:
                self._world.witness.heard(self.agent, given)
                self._step(given)

    def _ledger_moved(self, chain: Chain) -> None:
        state = chain.state
        closed, self._round = self._round != state.round.number, state.round.number
        if closed:
            self._waiting = {}
        if self.agent is None:
            return
        self._step(chain)
        if closed:
            self._bookmark, held = chain, self.vectors.held
            kept = state.standing.kept
            for vector in [v for v in held if v.round < self._round and v not in kept]:
                del held[vector]

    # Acting

    def _step(self, given: Input) -> None:
        agent, witness = self.agent, self._world.witness
        assert agent is not None
        now = self.now()
        for effect in agent.step(given, now):
            witness.acted(agent, given, effect, self.memory)
            if isinstance(effect, Job):
                self._start_job(effect)
                self._passed("job")
            elif isinstance(effect, Remember):
                self.memory = effect.memory
                self._passed("memory")
            elif isinstance(effect, Note):
                self._clock.tell(self.name, effect.message)
            elif isinstance(effect, Submit):
                self._enqueue(effect)
            else:
                self._publish(effect)
        if isinstance(given, Chain):
            witness.caught_up(agent, self.memory)
        if agent.deadline < self._armed:
            self._armed = agent.deadline
            self._sleep(agent.deadline)

    def _sleep(self, deadline: float) -> None:
        seconds = max(0.0, deadline - self.now().seconds) / self.pace
        self.later(seconds + _TICK_S, self._wake, deadline)

    def _wake(self, deadline: float) -> None:
        if deadline != self._armed:
            return
        if self.now().seconds < deadline:  # A pause stopped the clock.
            self._sleep(deadline)
        else:
            self._armed = math.inf
            self._step(None)

    def _start_job(self, job: Job) -> None:
        for vector in job.needs():
            if not self.vectors.has(vector):
                self._waiting.setdefault(vector, []).append(job)
                return
        weather = self._world.weather
        lasts = weather.training if isinstance(job, Train) else weather.vector
        self.later(0 if job.instant else lasts(), self._finish_job, job)

    def _finish_job(self, job: Job) -> None:
        if job.state.round.number == self._round:
            result = job.run(self)
            self._world.witness.computed(job, result, self.vectors)
            self._step(Done(job, result))

    # Writing

    def _publish(self, effect: Publish) -> None:
        event = effect.event
        if isinstance(event.payload, Heartbeat):
            if "out" not in self._obstacles:
                self._world.broker.beat(event.raw)
            return
        vector = vector_sent_with(event.payload)
        honest = event, Parcel(vector, self.vectors.held[vector]) if vector else None
        for sent, parcel in self.lie(honest) if self.lie else [honest]:
            self._enqueue((sent, sent.raw))
            if parcel:
                self._enqueue((sent, parcel))

    def _enqueue(self, item: Submit | tuple[Event[Any], Record]) -> None:
        self._outbox.append(item)
        if len(self._outbox) == 1:
            self._send(0.0)

    def _send(self, pause: float) -> None:
        item, weather = self._outbox[0], self._world.weather
        if isinstance(item, Submit):
            self.later(pause + weather.hop(), self._submit, item.decision, pause, line="out")
        else:
            takes = weather.vector() if isinstance(item[1], Parcel) else weather.hop()
            self.later(pause + takes, self._deliver, *item, line="out")

    def _sent(self, effect: str) -> None:
        self._outbox.popleft()
        self._passed(effect)
        if self._outbox:
            self._send(0.0)

    def _deliver(self, event: Event[Any], record: Record) -> None:
        weather, kind = self._world.weather, type(event.payload).__name__
        lost = weather.strikes("lost_message", weather.faults.loss)
        if not lost or self._clock.chance(0.5):  # Or else only the acknowledgement was lost.
            self._world.broker.publish(event.payload.topic, self.name, record)
        if lost:
            self._send(RETRY_S)
        elif isinstance(record, Parcel):
            self._clock.tell(self.name, f"has sent the vector of {kind}")
            self._sent("vector")
        else:
            about = event.payload.height if isinstance(event.payload, Entry) else "of round"
            self._clock.tell(self.name, f"sends {kind} {about}" + _when(event))
            self._sent(kind)

    def _submit(self, decision: Event[Any], pause: float) -> None:
        world = self._world
        weather = world.weather
        unknown = world.ledger.outages or weather.strikes(
            "unknown_outcome", weather.faults.unknown_outcome
        )
        if not world.ledger.outages and (not unknown or self._clock.chance(0.5)):
            try:
                world.ledger.submit(decision, self.vectors)
            except RefusedError as refusal:
                world.witness.refused(decision, refusal)
                self.on_refusal(decision)
        if unknown:
            self._send(min(max(2 * pause, 0.1), LONGEST_LEDGER_RETRY_S))
        else:
            self._sent("submission")


def _when(event: Event[Any]) -> str:
    if isinstance(event.payload, Entry):
        return ""
    return f" {event.round}, wave {event.wave}" if event.wave else f" {event.round}"
