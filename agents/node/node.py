"""The node: one process's agents, on one bus, with one view of the ledger.

Records, results and the time go in, and commands come out. It waits for nothing, and touches only
the vector store that it is given, so asyncio and the simulator drive the same code:

1. `catch_up`, and feed it until `is_caught_up`. An agent that acted on a stale ledger could answer
   for a round that has closed.
2. `start` the agents.
3. After each call, carry out `take_commands()`. At `deadline`, call `wake`.
"""

import heapq
import math
from collections.abc import Sequence
from typing import Any

from dppfl.agents.base import (
    Agent,
    Done,
    Effect,
    Input,
    Intercept,
    Job,
    Note,
    Now,
    Publish,
    Recorded,
    Remember,
    Submit,
)
from dppfl.agents.client import Client
from dppfl.agents.committer import Committer, first_to_relay
from dppfl.agents.coordinator import Coordinator
from dppfl.agents.node import commands
from dppfl.agents.node.bookmark import Bookmark
from dppfl.agents.node.chunks import ArrivingVectors, Assembler
from dppfl.agents.node.commands import Command
from dppfl.agents.node.intake import Admitted, Intake
from dppfl.agents.node.outbox import Outbox
from dppfl.protocol.contract.chain import Chain
from dppfl.protocol.contract.statements import Verifier
from dppfl.schemas.errors import RunError
from dppfl.schemas.wire.events import Heartbeat, MaskSum, Payload, Upload, vector_sent_with
from dppfl.schemas.wire.primitives import VectorRef
from dppfl.schemas.wire.topics import LEDGER_PARTITION, Partition, Positions, Record, Topic


class Node:
    def __init__(
        self,
        bookmark: Bookmark,
        vectors: ArrivingVectors,
        verifier: Verifier,
        *,
        vectors_travel: bool = True,
        intercept: Intercept | None = None,
    ) -> None:
        """Vectors do not travel when all agents share `vectors`."""
        self.bookmark, self.verifier = bookmark, verifier
        self.intake = Intake(bookmark.chain, verifier)
        self.agents: dict[str, Agent] = {}
        self.outboxes: dict[str, Outbox] = {}
        self._vectors, self._vectors_travel, self._intercept = vectors, vectors_travel, intercept
        self._assembler = Assembler(vectors, self.intake.refused)
        self._commands: list[Command] = []
        self._round = self.chain.state.round.number
        self._listeners: dict[type, list[Agent]] = {}
        self._waiting_jobs: dict[VectorRef, list[commands.RunJob]] = {}
        self._timers: list[tuple[float, str]] = []
        self._armed: dict[str, float] = {}
        self._relay: tuple[Committer, int] | None = None  # With the next height to relay.
        self._height_due = self._position_due = 0
        self._orders_unread: dict[Partition, int] = {}

    @property
    def chain(self) -> Chain:
        return self.intake.chain

    @property
    def deadline(self) -> float:
        return self._timers[0][0] if self._timers else math.inf

    @property
    def is_caught_up(self) -> bool:
        position = self.bookmark.positions.get(LEDGER_PARTITION, 0)
        return self.chain.height >= self._height_due and position >= self._position_due

    @property
    def has_work_for_the_ledger(self) -> bool:
        """An order that reopens the run may be among it."""
        sending = any(not outbox.is_empty for outbox in self.outboxes.values())
        return self._relay is not None and (sending or any(self._orders_unread.values()))

    def take_commands(self) -> list[Command]:
        """All at once, so that if one fails, those that rest on it are never carried out."""
        taken = self._commands.copy()
        self._commands.clear()
        return taken

    def catch_up(self, end: int, *, reads_ledger: bool) -> None:
        """`end` is the ledger's height if the node reads it itself, or else its topic's end."""
        if reads_ledger:
            self._height_due = end
            self._commands.append(commands.ReadLedger(self.chain.height))
            return
        if self.bookmark.positions.get(LEDGER_PARTITION, 0) > end:
            raise RunError("the bus has lost ledger entries that this agent read before")
        self._position_due = end
        self._read({Topic.LEDGER})

    def start(self, agents: Sequence[Agent], made_at: Chain, orders: Positions, now: Now) -> None:
        """`orders` has the ends of the operator's topic, if the committer is here."""
        self._orders_unread, topics = dict(orders), set()
        vectors = self._vectors if self._vectors_travel else None
        for agent in agents:
            agent.refused = self.intake.refused
            outbox = Outbox(agent.signer, vectors, self.intake.is_stale, self._commands.append)
            self.agents[agent.name], self.outboxes[agent.name] = agent, outbox
            for kind in agent.listens_to:
                self._listeners.setdefault(kind, []).append(agent)
                topics.add(kind.topic)
            if self._vectors_travel and isinstance(agent, Client | Committer):
                topics.add(Topic.COMMIT)
            if isinstance(agent, Coordinator):
                self.intake.allowance.is_strict = True
            if isinstance(agent, Committer):
                self._relay = agent, (height := first_to_relay(made_at))
                if not height:
                    outbox.put(Submit(self.verifier.parse(self.bookmark.genesis)))
                self._commands.append(commands.ReadLedger(height))
        # Heartbeats have a reader of their own, so that they do not queue behind vectors.
        self._read(topics & {Topic.HEARTBEAT})
        self._read(topics - {Topic.HEARTBEAT})
        self._ledger_moved(self.chain, now)

    def take_record(self, record: Record, now: Now) -> None:
        content = self._assembler.take(record, self.chain.state)
        if isinstance(content, VectorRef):
            for waiting in self._waiting_jobs.pop(content, []):
                self._start_job(waiting)
        topic, index = record.partition
        event = self.intake.screen(topic, content, index) if isinstance(content, bytes) else None
        self.bookmark.passed(record, event)
        if event is not None:
            if self._vectors_travel and (vector := vector_sent_with(event.payload)):
                self._assembler.expect(vector, record.partition, judged=self._judges(event.payload))
            self._dispatch(self.intake.admit(event), now)
        if record.next_position >= self._orders_unread.get(record.partition, math.inf):
            del self._orders_unread[record.partition]

    def take_decision(self, decision: bytes, now: Now) -> None:
        """The committer's own view of the ledger moves only once it has relayed the decision."""
        if self._relay is None:
            self._dispatch(self.intake.follow(decision), now)
            return
        committer, height = self._relay
        self._relay = committer, height + 1
        self._step(committer, Recorded(height, decision), now)

    def finished(self, run: commands.RunJob, result: Any, now: Now) -> None:
        self._step(run.agent, Done(run.job, result), now)

    def wake(self, now: Now) -> None:
        while self.deadline <= now.seconds:
            deadline, name = heapq.heappop(self._timers)
            if self._armed.get(name) == deadline:
                del self._armed[name]
                self._step(self.agents[name], None, now)

    def close(self) -> None:
        self._assembler.give_up(lambda _: True)

    def _read(self, topics: set[Topic]) -> None:
        if topics:
            start = {at: p for at, p in self.bookmark.positions.items() if at[0] in topics}
            self._commands.append(commands.ReadTopics(tuple(sorted(topics)), start))

    def _judges(self, payload: Payload) -> bool:
        if isinstance(payload, Upload):
            return any(isinstance(agent, Coordinator) for agent in self._listeners.get(Upload, ()))
        return isinstance(payload, MaskSum)

    def _dispatch(self, admitted: Admitted, now: Now) -> None:
        for given in admitted:
            if isinstance(given, Chain):
                self._ledger_moved(given, now)
            else:
                for agent in self._listeners.get(type(given.payload), ()):
                    self._step(agent, given, now)

    def _ledger_moved(self, chain: Chain, now: Now) -> None:
        number, kept = chain.state.round.number, chain.state.standing.kept
        closed, self._round = self._round != number, number
        self._commands.append(commands.ShowChain(chain))
        if closed and self.agents:
            self._waiting_jobs = {}
            self._assembler.give_up(lambda ref: ref.round < number and ref not in kept)
            self._commands.append(commands.SaveBookmark(self.bookmark.at(chain)))
            self._commands.append(commands.DropRounds(number, kept))
        for agent in self.agents.values():
            self._step(agent, chain, now)

    def _step(self, agent: Agent, given: Input, now: Now) -> None:
        effects = agent.step(given, now)
        for effect in self._intercept(agent, given, effects) if self._intercept else effects:
            self._carry_out(agent, effect)
        if agent.deadline < self._armed.get(agent.name, math.inf):
            self._armed[agent.name] = agent.deadline
            heapq.heappush(self._timers, (agent.deadline, agent.name))

    def _carry_out(self, agent: Agent, effect: Effect) -> None:
        if isinstance(effect, Job):
            self._start_job(commands.RunJob(agent, effect))
        elif isinstance(effect, Remember):
            self._commands.append(commands.Store(agent.name, effect.memory))
        elif isinstance(effect, Note):
            self._commands.append(commands.LogNote(agent.name, effect))
        elif isinstance(effect, Publish) and isinstance(effect.event.payload, Heartbeat):
            self._commands.append(commands.SendHeartbeat(effect.event))
        else:
            self.outboxes[agent.name].put(effect)

    def _start_job(self, run: commands.RunJob) -> None:
        for vector in run.job.needs() if self._vectors_travel else ():
            if not self._vectors.has(vector):
                self._waiting_jobs.setdefault(vector, []).append(run)
                return
        self._commands.append(run)
