"""The asyncio driver: carries out a node's commands on a real bus, ledger, disk and threads."""

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, assert_never

import structlog

from dppfl.agents.base import Agent, Intercept, Note
from dppfl.agents.node import commands
from dppfl.agents.node.node import Node
from dppfl.agents.node.outbox import RACES
from dppfl.bus.interface import Bus
from dppfl.chaincode_adapter.interface import Ledger, LedgerUnavailableError
from dppfl.protocol.contract.chain import Chain
from dppfl.protocol.contract.state import State
from dppfl.protocol.contract.statements import Verifier
from dppfl.protocol.secure_sum.vectors import VectorError
from dppfl.runtime.clock import PatientClock
from dppfl.runtime.reading import COMMITS, load_bookmark, position_of_model
from dppfl.runtime.workers import Workers
from dppfl.schemas.errors import RunError
from dppfl.schemas.wire.reasons import RefusedError
from dppfl.schemas.wire.topics import LEDGER_PARTITION, Topic
from dppfl.storage.private_folder import MemoryFile, PrivateFolder
from dppfl.storage.vector_folder import VectorFolder

log = structlog.get_logger()


def log_note(agent: str, note: Note) -> None:
    log.warning(note.message, agent=agent, **note.fields)


@dataclass(kw_only=True, eq=False)
class Driver:
    """The caller starts and closes the bus and the ledger, and cancels `run` to stop early."""

    genesis: bytes
    make_agents: Callable[[Chain], Awaitable[Sequence[Agent]]]  # Called once caught up.
    until: Callable[[State], bool]
    on_chain: Callable[[Chain], None]
    bus: Bus
    vectors: VectorFolder
    private: PrivateFolder
    ledger: Ledger | None = None  # The committer writes to it. Other agents read it, if given.
    relays: bool = False  # Whether the committer is here.
    vectors_travel: bool = True  # False when all agents share `vectors`.
    keeps_vectors: bool = False  # Whether `vectors` is the log, and no mere cache of the bus.
    verifier: Verifier = field(default_factory=Verifier)
    intercept: Intercept | None = None
    on_note: Callable[[str, Note], None] = log_note

    def __post_init__(self) -> None:
        self.node = Node(
            load_bookmark(self.private.bookmark, self.genesis),
            self.vectors,
            self.verifier,
            vectors_travel=self.vectors_travel,
            intercept=self.intercept,
        )
        self._clock = PatientClock()
        self._heartbeats: list[bytes] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._jobs: dict[Future[Any], commands.RunJob] = {}
        self._caught_up, self._wake = asyncio.Event(), asyncio.Event()
        self._wake_due = -math.inf

    async def run(self) -> State:
        """Drive the agents until the ledger's state satisfies `until`."""
        self._loop = asyncio.get_running_loop()
        self._outcome: asyncio.Future[None] = self._loop.create_future()
        self._workers = Workers(self.vectors)
        self.vectors.delete_unfinished()
        try:
            self._spawn(self._drive())
            await self._outcome
        except VectorError as error:
            raise RunError(f"the log is damaged: {error}") from None
        finally:
            self._cancel_jobs()
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            self._cancel_jobs()
            self._workers.close()
            self.node.close()
        return self.node.chain.state

    async def _drive(self) -> None:
        node = self.node
        if self.ledger is not None and not self.relays:
            node.catch_up(await self.ledger.height(), reads_ledger=True)
        else:
            ends = await self.bus.ends([Topic.LEDGER])
            node.catch_up(ends[LEDGER_PARTITION], reads_ledger=False)
        self._obey()
        await self._caught_up.wait()
        agents = await self.make_agents(chain := node.chain)
        orders = await self.bus.ends([Topic.OPERATOR]) if self.relays else {}
        node.start(agents, chain, orders, self._clock.now())
        self._obey()
        while not await self._is_over():
            await self._keep_time()
        self._outcome.set_result(None)

    async def _is_over(self) -> bool:
        """An order that reopens the run may still be on its way to the ledger, or from it."""
        chain = self.node.chain
        if not self.until(chain.state) or self.node.has_work_for_the_ledger:
            return False
        return not (self.relays and self.ledger) or await self.ledger.height() <= chain.height

    async def _keep_time(self) -> None:
        """Wake the agents whose deadlines have come, then sleep until the next."""
        state = self.node.chain.state
        step = state.standing.deadlines.heartbeat / 2
        self._clock.tick(step if self.bus.connected else 0.0)
        self.node.wake(now := self._clock.now())
        self._obey()
        pause = min(step / 2, self.node.deadline - now.seconds)
        pause = 0.002 if self.until(state) else max(pause, 0.001)
        self._wake_due = min(now.seconds + pause, self.node.deadline)
        self._wake.clear()
        timer = self._loop.call_later(pause, self._wake.set)
        await self._wake.wait()
        timer.cancel()

    def _obey(self) -> None:
        for command in self.node.take_commands():
            self._carry_out(command)
        if self.node.deadline < self._wake_due:
            self._wake.set()
        if not self._caught_up.is_set() and self.node.is_caught_up:
            self._caught_up.set()

    def _carry_out(self, command: commands.Command) -> None:
        match command:
            case commands.Send():
                self._spawn(self._send(command))
            case commands.RunJob():
                future = self._workers.submit(command.job)
                self._jobs[future] = command
                future.add_done_callback(self._hand_over)
            case commands.SendHeartbeat(event):
                self._heartbeats.append(event.raw)
                if len(self._heartbeats) == 1:
                    self._spawn(self._send_heartbeats(event.sender))
            case commands.Store(agent, memory):
                MemoryFile(self.private.of_agent(agent)).write(memory)
            case commands.SubmitDecision():
                self._spawn(self._submit(command))
            case commands.ShowChain(chain):
                self.on_chain(chain)
                if self.until(chain.state):
                    self._wake.set()
            case commands.SaveBookmark(data):
                self.private.bookmark.write_bytes(data)
            case commands.DropRounds(before, kept):
                self._cancel_jobs()
                self.vectors.forget_before(before)
                if not self.keeps_vectors:
                    self.vectors.delete_before(before, keep=kept)
            case commands.LogNote(agent, note):
                self.on_note(agent, note)
            case commands.ReadTopics():
                self._spawn(self._read_topics(command))
            case commands.ReadLedger(height):
                self._spawn(self._read_ledger(height))
            case _:
                assert_never(command)

    async def _read_topics(self, command: commands.ReadTopics) -> None:
        node, start = self.node, dict(command.start)
        if Topic.COMMIT in command.topics and not self.keeps_vectors:
            start[COMMITS] = await position_of_model(self.bus, node.intake, start.get(COMMITS, 0))
        async with contextlib.aclosing(self.bus.read(command.topics, start)) as batches:
            async for batch in batches:
                for record in batch:
                    node.take_record(record, self._clock.now())
                    self._obey()

    async def _read_ledger(self, height: int) -> None:
        assert self.ledger is not None
        if self.relays and height and await self.ledger.height() < height:
            raise RunError("the ledger holds fewer decisions than the bus: it is not this run's")
        async for decision in self.ledger.decisions(height):
            self.node.take_decision(decision, self._clock.now())
            self._obey()

    async def _send(self, command: commands.Send) -> None:
        await self.bus.publish(command.event.payload.topic, command.agent, command.records)
        self.node.outboxes[command.agent].delivered()
        self._obey()

    async def _send_heartbeats(self, key: str) -> None:
        heartbeats, self._heartbeats = self._heartbeats, []
        await self.bus.publish(Topic.HEARTBEAT, key, heartbeats)

    async def _submit(self, command: commands.SubmitDecision) -> None:
        assert self.ledger is not None, "only the committer submits, and it needs a ledger"
        outbox, decision = self.node.outboxes[command.agent], command.decision
        about = {"decision": type(decision.payload).__name__, "round": decision.round}
        if command.pause_s:
            await asyncio.sleep(command.pause_s)
        try:
            await self.ledger.submit(decision.raw, self.vectors)
        except LedgerUnavailableError as error:
            log.warning("the ledger did not answer; trying again", reason=str(error), **about)
            outbox.unanswered()
        except RefusedError as refusal:
            outbox.refused(refusal)
            report = log.debug if refusal.reason in RACES else log.error
            report("the ledger refused a decision", reason=str(refusal), **about)
        else:
            outbox.delivered()
        self._obey()

    def _hand_over(self, future: Future[Any]) -> None:
        if future in self._jobs:
            self._loop.call_soon_threadsafe(self._finish_job, future)

    def _finish_job(self, future: Future[Any]) -> None:
        try:
            if command := self._jobs.pop(future, None):
                self.node.finished(command, future.result(), self._clock.now())
                self._obey()
        except BaseException as error:
            self._fail(error)

    def _cancel_jobs(self) -> None:
        """A job that is under way may end, or fail, unheard."""
        jobs, self._jobs = self._jobs, {}
        for future in jobs:
            future.cancel()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._task_ended)

    def _task_ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        if not self._outcome.done():
            self._outcome.set_exception(error)
