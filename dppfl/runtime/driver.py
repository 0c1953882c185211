"""The asyncio driver: one process's agents, on one bus, with one view of the ledger."""

import asyncio
import contextlib
import heapq
import math
from collections.abc import Awaitable, Callable, Collection, Coroutine, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import structlog

from dppfl.agents.base import Agent, Input, Job, Note, Publish, Recorded, Remember, Submit
from dppfl.agents.client import Client
from dppfl.agents.committer import Committer, first_to_relay
from dppfl.agents.coordinator import Coordinator
from dppfl.agents.dropout import Dropout
from dppfl.agents.node.intake import Admitted, Intake
from dppfl.bus.interface import Bus, Partition, Record
from dppfl.chaincode_adapter.interface import Ledger
from dppfl.protocol.contract.chain import Chain
from dppfl.protocol.contract.state import State
from dppfl.protocol.contract.statements import Verifier
from dppfl.protocol.secure_sum.vectors import VectorError
from dppfl.runtime.bookmark import Bookmark
from dppfl.runtime.clock import PatientClock
from dppfl.runtime.courier import Courier, is_chunk
from dppfl.runtime.outbox import Outbox
from dppfl.runtime.scheduler import Scheduler
from dppfl.runtime.seek import COMMITS, position_of_model
from dppfl.schemas.errors import RunError
from dppfl.schemas.wire.events import Heartbeat, MaskSum, Payload, Upload, vector_sent_with
from dppfl.schemas.wire.primitives import VectorRef
from dppfl.schemas.wire.topics import Topic
from dppfl.storage.private import MemoryFile
from dppfl.storage.vector_folder import VectorFolder

log = structlog.get_logger()


def has_ended(state: State) -> bool:
    return state.standing.ending is not None


def log_note(agent: str, note: Note) -> None:
    log.warning(note.message, agent=agent, **note.fields)


@dataclass(kw_only=True, eq=False)
class Node:
    """The caller starts and closes the bus and the ledger, and cancels `run` to stop early."""

    genesis: bytes
    make_agents: Callable[[Chain], Awaitable[Sequence[Agent]]]  # Called once caught up.
    bus: Bus
    vectors: VectorFolder
    private: Path  # Holds the bookmark, and a folder for each member, by name.
    ledger: Ledger | None = None  # The committer writes to it. Other agents read it, if given.
    relays: bool = False  # Whether the committer is here.
    vectors_travel: bool = True  # False when all agents share `vectors`.
    keeps_vectors: bool = False  # Whether `vectors` is the log, and no mere cache of the bus.
    verifier: Verifier = field(default_factory=Verifier)
    dropouts: Mapping[str, Dropout] = field(default_factory=dict)
    until: Callable[[State], bool] = has_ended
    on_chain: Callable[[Chain], None] = lambda _: None
    on_note: Callable[[str, Note], None] = log_note

    def __post_init__(self) -> None:
        self._bookmark = Bookmark(self.private / "bookmark", self.genesis)
        self.intake = Intake(self._bookmark.chain, self.verifier)
        self.agents: Sequence[Agent] = ()
        self._courier = Courier(self.vectors, self.intake.refused)
        self._clock = PatientClock()
        self._round = self.intake.chain.state.round.number
        self._listeners: dict[type, list[Agent]] = {}
        self._outboxes: dict[str, Outbox] = {}
        self._timers: list[tuple[float, str]] = []
        self._armed: dict[str, float] = {}
        self._heartbeats: list[bytes] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._orders_unread: dict[Partition, int] = {}
        self._wake = asyncio.Event()
        self._wake_due = math.inf

    async def run(self) -> State:
        """Drive the agents until the ledger's state satisfies `until`."""
        self._outcome: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._scheduler = Scheduler(
            self.vectors, self._step, self._fail, vectors_travel=self.vectors_travel
        )
        self.vectors.delete_unfinished()
        try:
            self._spawn(self._drive())
            await self._outcome
        except VectorError as error:
            raise RunError(f"the log is damaged: {error}") from None
        finally:
            self._scheduler.cancel_all()
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            self._scheduler.close()
            self._courier.give_up(lambda _: True)
        return self.intake.chain.state

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        def ended(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self._fail(error)

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(ended)

    def _fail(self, error: BaseException) -> None:
        if not self._outcome.done():
            self._outcome.set_exception(error)

    async def _drive(self) -> None:
        # An agent that acted on a stale ledger could answer for a round that has closed.
        caught_up = asyncio.Event()
        self._spawn(self._follow_ledger(caught_up))
        await caught_up.wait()
        agents = await self.make_agents(chain := self.intake.chain)
        if self.relays:
            self._orders_unread = await self.bus.ends([Topic.OPERATOR])
        self._start_agents(agents, chain)
        while not await self._is_over():
            await self._keep_time()
        self._outcome.set_result(None)

    async def _follow_ledger(self, caught_up: asyncio.Event) -> None:
        if self.ledger is not None and not self.relays:
            height = await self.ledger.height()
            if self.intake.chain.height >= height:
                caught_up.set()
            async for decision in self.ledger.decisions(self.intake.chain.height):
                self._dispatch(self.intake.follow(decision))
                if self.intake.chain.height >= height:
                    caught_up.set()
        [(partition, end)] = (await self.bus.ends([Topic.LEDGER])).items()
        if self._bookmark.positions.get(partition, 0) > end:
            raise RunError("the bus has lost ledger entries that this agent read before")

        def note_progress() -> None:
            if self._bookmark.positions.get(partition, 0) >= end:
                caught_up.set()

        note_progress()
        await self._read([Topic.LEDGER], note_progress)

    def _start_agents(self, agents: Sequence[Agent], chain: Chain) -> None:
        self.agents = agents
        self._by_name = {agent.name: agent for agent in self.agents}
        for agent in self.agents:
            agent.refused = self.intake.refused
            self._outboxes[agent.name] = Outbox(
                agent.signer,
                self.bus,
                self.ledger,
                self.vectors,
                self._spawn,
                chunked=self.vectors_travel,
                is_stale=self.intake.is_stale,
            )
            for kind in agent.listens_to:
                self._listeners.setdefault(kind, []).append(agent)
            if isinstance(agent, Committer):
                if not first_to_relay(chain):
                    self._outboxes[agent.name].put(Submit(self.verifier.parse(self.genesis)))
                self._spawn(self._relay(agent, first_to_relay(chain)))
        topics = {kind.topic for agent in self.agents for kind in agent.listens_to}
        if self.vectors_travel and any(isinstance(a, Client | Committer) for a in self.agents):
            topics.add(Topic.COMMIT)
        # Heartbeats have a reader of their own, so that they do not queue behind vectors.
        for group in (topics & {Topic.HEARTBEAT}, topics - {Topic.HEARTBEAT}):
            if group:
                self._spawn(self._read(group))
        self._dispatch([self.intake.chain])

    async def _relay(self, committer: Committer, height: int) -> None:
        assert self.ledger is not None
        if height and await self.ledger.height() < height:
            raise RunError("the ledger holds fewer decisions than the bus: it is not this run's")
        async for decision in self.ledger.decisions(height):
            self._step(committer, Recorded(height, decision))
            height += 1

    async def _read(
        self, topics: Collection[Topic], then: Callable[[], None] | None = None
    ) -> None:
        start = {at: p for at, p in self._bookmark.positions.items() if at[0] in topics}
        if Topic.COMMIT in topics and not self.keeps_vectors:
            start[COMMITS] = await position_of_model(self.bus, self.intake, start.get(COMMITS, 0))
        async with contextlib.aclosing(self.bus.read(topics, start)) as batches:
            async for batch in batches:
                for record in batch:
                    self._take(record)
                if then:
                    then()

    def _take(self, record: Record) -> None:
        content: VectorRef | bytes | None = record.value
        if is_chunk(record.value):
            content = self._courier.take(record, self.intake.chain.state)
        if isinstance(content, VectorRef):
            self._scheduler.arrived(content)
        topic = record.partition[0]
        event = self.intake.screen(topic, content) if isinstance(content, bytes) else None
        self._bookmark.passed(record, event)
        if event is not None:
            if self.vectors_travel and (vector := vector_sent_with(event.payload)):
                self._courier.expect(vector, record.partition, judged=self._judges(event.payload))
            self._dispatch(self.intake.admit(event))
        if record.next_position >= self._orders_unread.get(record.partition, math.inf):
            del self._orders_unread[record.partition]

    def _judges(self, payload: Payload) -> bool:
        if isinstance(payload, Upload):
            return any(isinstance(agent, Coordinator) for agent in self._listeners.get(Upload, ()))
        return isinstance(payload, MaskSum)

    def _dispatch(self, admitted: Admitted) -> None:
        for given in admitted:
            if isinstance(given, Chain):
                self._ledger_moved(given)
            else:
                for agent in self._listeners.get(type(given.payload), ()):
                    self._step(agent, given)

    def _ledger_moved(self, chain: Chain) -> None:
        state = chain.state
        closed, self._round = self._round != state.round.number, state.round.number
        if closed:
            self._scheduler.cancel_all()
        self.on_chain(chain)
        for agent in self.agents:
            self._step(agent, chain)
        if closed and self.agents:
            self._tidy_up(chain)
        if self.until(state):
            self._wake.set()

    def _tidy_up(self, chain: Chain) -> None:
        kept = chain.state.standing.kept
        self._bookmark.save(chain)
        self._courier.give_up(lambda ref: ref.round < self._round and ref not in kept)
        self.vectors.forget_before(self._round)
        if not self.keeps_vectors:
            self.vectors.delete_before(self._round, keep=kept)

    def _step(self, agent: Agent, given: Input) -> None:
        effects = agent.step(given, self._clock.now())
        if dropout := self.dropouts.get(agent.name):
            effects = dropout.filter(agent.state, effects)
        for effect in effects:
            if isinstance(effect, Job):
                self._scheduler.start(agent, effect)
            elif isinstance(effect, Remember):
                MemoryFile(self.private / agent.name).write(effect.memory)
            elif isinstance(effect, Note):
                self.on_note(agent.name, effect)
            elif isinstance(effect, Publish) and isinstance(effect.event.payload, Heartbeat):
                self._heartbeats.append(effect.event.raw)
                if len(self._heartbeats) == 1:
                    self._spawn(self._send_heartbeats(agent.name))
            else:
                self._outboxes[agent.name].put(effect)
        if agent.deadline < self._armed.get(agent.name, math.inf):
            self._armed[agent.name] = agent.deadline
            heapq.heappush(self._timers, (agent.deadline, agent.name))
            if agent.deadline < self._wake_due:
                self._wake.set()

    async def _send_heartbeats(self, key: str) -> None:
        heartbeats, self._heartbeats = self._heartbeats, []
        await self.bus.publish(Topic.HEARTBEAT, key, heartbeats)

    async def _keep_time(self) -> None:
        """Wake the agents whose deadlines have come, then sleep until the next."""
        state = self.intake.chain.state
        step = state.standing.deadlines.heartbeat / 2
        self._clock.tick(step if self.bus.connected else 0.0)
        now = self._clock.now().seconds
        while self._timers and self._timers[0][0] <= now:
            deadline, name = heapq.heappop(self._timers)
            if self._armed.get(name) == deadline:
                del self._armed[name]
                self._step(self._by_name[name], None)
        pause = min(step / 2, self._timers[0][0] - now if self._timers else math.inf)
        pause = 0.002 if self.until(state) else max(pause, 0.001)
        self._wake_due = now + pause
        self._wake.clear()
        timer = asyncio.get_running_loop().call_later(pause, self._wake.set)
        await self._wake.wait()
        timer.cancel()

    async def _is_over(self) -> bool:
        """An order that reopens the run may still be on its way to the ledger, or from it."""
        chain = self.intake.chain
        if not self.until(chain.state) or any(self._orders_unread.values()):
            return False
        if not self.relays:
            return True
        assert self.ledger is not None
        sent = all(outbox.is_empty for outbox in self._outboxes.values())
        return sent and await self.ledger.height() <= chain.height
