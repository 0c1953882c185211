"""One agent in a process of its own, from its own folder."""

import asyncio
import contextlib
import shutil
import time
from collections.abc import Iterator, Sequence

import structlog
from prometheus_client.core import GaugeMetricFamily, Metric

from dppfl.agents.base import Agent
from dppfl.agents.coordinator import Coordinator
from dppfl.bus.interface import Bus
from dppfl.chaincode_adapter.embedded import EmbeddedLedger
from dppfl.chaincode_adapter.interface import Ledger
from dppfl.chaincode_adapter.replicated import ReplicatedLedger
from dppfl.identity.agent_folder import AgentFolder
from dppfl.learning.load import description_of, load_task
from dppfl.protocol.contract.chain import Chain
from dppfl.protocol.contract.state import State
from dppfl.report.crowds import how_to_go_on, silent_clients, why_it_stopped
from dppfl.report.summary import RoundSummary
from dppfl.report.words import Measure, some_of
from dppfl.runtime.agent_factory import make_agent
from dppfl.runtime.connect import fabric_ledger, remote_bus
from dppfl.runtime.deployed.measures import measures_of
from dppfl.runtime.deployed.metrics import serving_metrics
from dppfl.runtime.driver import Driver
from dppfl.runtime.founding import StartingModel
from dppfl.runtime.reading import LedgerReader
from dppfl.runtime.result import require_moved, save_result, why_it_failed, why_it_halted
from dppfl.runtime.task.record import TaskRecord, settings_of
from dppfl.schemas.errors import InputError, RunError
from dppfl.schemas.settings.agent import AgentSettings
from dppfl.schemas.task import Task
from dppfl.schemas.wire.primitives import Role
from dppfl.storage.files import exclusive, make_private_folder
from dppfl.storage.vector_folder import VectorFolder

_ENROLMENT_POLL_S = 0.2
_PROGRESS_S = 30.0
_LOOK_S = 1.0
_NAMES_LOGGED = 10


class DeployedAgent:
    def __init__(self, folder: AgentFolder, settings: AgentSettings) -> None:
        self._folder, self._settings = folder, settings
        self._signer, self._role = folder.signer, folder.subject.role
        if self._role is Role.OPERATOR:
            raise InputError(
                f"{folder.root} is the operator's folder, and the operator runs no agent"
            )
        self._holds_model = self._role in (Role.CLIENT, Role.COMMITTER)
        self._log = structlog.get_logger().bind(agent=self._signer.name)
        self._vectors = VectorFolder(folder.private.vectors, durable=False)
        self._task: Task | None = None
        self._driver: Driver | None = None
        self._coordinator: Coordinator | None = None
        self._orders_due = 0
        self._logged_round = 0
        self._moved_at = time.time()

    async def run(self) -> None:
        """Returns at the run's end. Cancelling it loses nothing."""
        folder, settings = self._folder, self._settings
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(exclusive(make_private_folder(folder.private.root)))
            stack.enter_context(serving_metrics(settings.metrics, self._measure, self._trouble))
            founding = Chain.begin(folder.genesis).state
            self._log.info("starting", role=str(self._role), federation=folder.federation.hex())
            if self._signer.name in founding.roster.parties:
                await asyncio.to_thread(self._get_ready, founding)
            self._reset_vectors()
            bus = await stack.enter_async_context(
                remote_bus(settings.bus, folder.federation, settings.broker)
            )
            if ledger := self._make_ledger(bus):
                await ledger.start()
                stack.push_async_callback(ledger.close)
            self._driver = Driver(
                genesis=folder.genesis,
                make_agents=self._make_agents,
                bus=bus,
                vectors=self._vectors,
                private=folder.private,
                ledger=ledger,
                relays=self._role is Role.COMMITTER,
                until=self._is_done,
                on_chain=self._ledger_moved,
            )
            stack.callback(asyncio.create_task(self._report_waits()).cancel)
            self._finish(await self._driver.run())

    def _get_ready(self, state: State) -> None:
        """Check this agent against the roster, and load its task."""
        party, settings = state.roster.parties[self._signer.name], self._settings
        if (party.role, party.public_key) != (self._role, self._folder.subject.public_key):
            raise InputError(
                f"{self._folder.certificate_file}: the ledger has another key or role for this name"
            )
        if not self._holds_model:
            return
        clients = sum(each.role is Role.CLIENT for each in state.roster.parties.values())
        self._task = load_task(
            settings,
            clients=clients,
            seed=state.rules.seed,
            client=party.index if self._role is Role.CLIENT else None,
            metadata=state.charter.metadata or None,
            task_seed=state.charter.terms.task_seed,
        )
        frozen_files = [self._folder.frozen_weights, self._folder.run.model]
        self._frozen = StartingModel.joining(self._task, state.charter, frozen_files).frozen
        if description := description_of(self._task):
            self._log.info("loaded the task", task=description)
        # A site's training is its own affair, so here a change is told and not refused.
        record = TaskRecord(self._folder.private, settings_of(self._task))
        if changes := record.changes():
            self._log.warning("the task has changed since the last start", changes=changes)
        record.save()

    def _reset_vectors(self) -> None:
        """They are a cache of the bus, written without syncing, so a crash may have torn them."""
        shutil.rmtree(self._vectors.folder, ignore_errors=True)
        if self._role is Role.COMMITTER:
            shutil.copytree(self._folder.initial_model, self._vectors.folder)

    def _make_ledger(self, bus: Bus) -> Ledger | None:
        if self._settings.fabric is not None:
            return fabric_ledger(self._settings.fabric, self._folder.federation)
        if self._role is not Role.COMMITTER:
            return None
        database = EmbeddedLedger(self._folder.private.ledger)
        bookmark = self._folder.private.proposals_bookmark
        return ReplicatedLedger(database, bus, self._signer, bookmark)

    async def _make_agents(self, chain: Chain) -> Sequence[Agent]:
        driver, name = self._driver, self._signer.name
        assert driver is not None
        if name not in chain.state.roster.parties:
            self._log.info("waiting to be enrolled")
            while name not in driver.node.chain.state.roster.parties:
                await asyncio.sleep(_ENROLMENT_POLL_S)
        if self._holds_model and self._task is None:
            await asyncio.to_thread(self._get_ready, driver.node.chain.state)
        if chain.state.standing.ending:  # The operator may have asked for more rounds.
            coming = await LedgerReader(driver.bus, chain).with_waiting_orders()
            self._orders_due = 0 if driver.relays else coming.state.standing.orders
        self._logged_round = chain.state.round.number - 1
        self._log.info("running", round=chain.state.round.number)
        agent = make_agent(
            self._signer,
            self._role,
            chain,
            driver.verifier,
            private=self._folder.private,
            task=self._task,
            willingness=self._settings.willingness,
        )
        self._coordinator = agent if isinstance(agent, Coordinator) else None
        return [agent]

    def _is_revoked(self, state: State) -> bool:
        party = state.roster.parties.get(self._signer.name)
        return party is not None and party.revoked

    def _is_done(self, state: State) -> bool:
        standing = state.standing
        if standing.ending is None or standing.orders < self._orders_due:
            return self._is_revoked(state)
        return not self._holds_model or self._vectors.has(standing.result)

    def _ledger_moved(self, chain: Chain) -> None:
        assert self._driver is not None
        state, record = chain.state, chain.state.record
        self._moved_at = time.time()
        if not self._driver.node.agents:
            return
        if state.standing.ending is None:  # It must not be taken for the model of later rounds.
            self._folder.run.model.unlink(missing_ok=True)
        if state.round.halt:
            self._log.error(
                "the run has halted, and waits for the operator's `dppfl abandon`",
                round=state.round.number,
                reason=why_it_halted(state),
            )
        elif record is not None and record.number > self._logged_round:
            self._logged_round = record.number
            summary = RoundSummary.of(record, state)
            facts = summary.log_fields(Measure.of(state.charter), self._signer.name)
            self._log.info(f"round {summary.outcome}", round=summary.round, **facts)

    async def _report_waits(self) -> None:
        """Every so often while the ledger stands still, and at once if clients are missed."""
        told_at, told_of = time.time(), list[str]()
        while True:
            await asyncio.sleep(_LOOK_S)
            if self._driver is None:
                continue
            state, still_s = self._driver.node.chain.state, time.time() - self._moved_at
            # After a skip, clients that are back take a moment to be heard.
            missed = self._missed(state) if still_s > state.standing.deadlines.heartbeat else []
            is_news = bool(self._coordinator and missed and missed != told_of)
            if is_news or min(still_s, time.time() - told_at) > _PROGRESS_S:
                told_at = time.time()
                self._tell_of_a_wait(state, missed)
            told_of = missed

    def _tell_of_a_wait(self, state: State, missed: list[str]) -> None:
        now = state.round
        if missed and self._coordinator:
            self._log.warning(
                "no lawful seal is possible without more clients, so nobody trains",
                round=now.number,
                silent=some_of(missed, _NAMES_LOGGED),
                remedy="start their agents, or remove them with `dppfl revoke`",
            )
            return
        names = self._coordinator.awaited if self._coordinator else missed
        awaited = {"awaiting": names[:_NAMES_LOGGED]} if names else {}
        self._log.info("waiting", round=now.number, stage=str(now.stage), **awaited)

    def _missed(self, state: State) -> list[str]:
        """The coordinator hears who is silent now. The others know who was in the last round."""
        return self._coordinator.missed if self._coordinator else silent_clients(state)

    def _finish(self, state: State) -> None:
        standing = state.standing
        if self._is_revoked(state):
            raise RunError(f"the operator has revoked {self._signer.name}")
        assert standing.ending is not None
        path = self._folder.run.model
        if self._holds_model and standing.committed:
            save_result(path, state, self._vectors, self._frozen)
            self._log.info("saved the model", round=standing.result.round, path=str(path))
        if standing.ending.failed or not standing.committed:
            way_on = how_to_go_on(state, is_trial=False)
            if not why_it_stopped(state):
                way_on = "The operator's `dppfl amend` lets it go on"
            raise RunError(" ".join(filter(None, (why_it_failed(state), way_on))))
        require_moved(state, self._folder.genesis)
        self._log.info("the run has ended", ending=str(standing.ending), rounds=standing.committed)

    def _trouble(self) -> str | None:
        if self._driver is None or not self._driver.bus.connected:
            return "not connected to the broker"
        if not self._driver.node.agents:
            return "not yet enrolled, or catching up with the ledger"
        halt = self._driver.node.chain.state.round.halt
        return f"the run has halted: {halt.words}" if halt else None

    def _measure(self) -> Iterator[Metric]:
        driver = self._driver
        connected = driver is not None and driver.bus.connected
        yield GaugeMetricFamily("dppfl_connected", "Whether the broker answers", connected)
        if driver is None:
            return
        chain = driver.node.chain
        missed = self._coordinator.missed if self._coordinator else None
        yield from measures_of(chain, self._moved_at, driver.node.intake.refused, missed)
