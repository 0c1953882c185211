"""A whole federation in one process."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from dppfl.agents.base import Agent, Note
from dppfl.agents.coordinator import Coordinator
from dppfl.agents.dropout import injected_dropouts
from dppfl.bus.interface import Bus
from dppfl.chaincode_adapter.embedded import EmbeddedLedger
from dppfl.chaincode_adapter.interface import Ledger
from dppfl.protocol.contract.chain import Chain
from dppfl.protocol.contract.state import State
from dppfl.protocol.contract.statements import Verifier
from dppfl.protocol.contract.values import RoundRecord
from dppfl.protocol.model import Model
from dppfl.runtime.agent_factory import make_agent
from dppfl.runtime.clock import unix_ms
from dppfl.runtime.connect import fabric_ledger
from dppfl.runtime.driver import Driver
from dppfl.runtime.founding import StartingModel
from dppfl.runtime.local.folder import LocalFederation, disk_warning, save_settings
from dppfl.runtime.local.history import History, PastRound
from dppfl.runtime.log_copy import copy_log
from dppfl.runtime.orders import safeguard_for
from dppfl.runtime.reading import LedgerReader
from dppfl.runtime.result import save_result
from dppfl.runtime.task.record import TaskRecord, settings_of
from dppfl.schemas.errors import InputError, RunError
from dppfl.schemas.settings.run import Settings
from dppfl.schemas.task import Task
from dppfl.schemas.wire.decisions import Amend, Order, Retime
from dppfl.schemas.wire.phases import Stage
from dppfl.schemas.wire.primitives import OPERATOR, Role
from dppfl.schemas.wire.topics import LOGGED_TOPICS, Topic
from dppfl.storage.vector_folder import VectorFolder


class Observer(Protocol):
    def began(self, state: State, awaited: Callable[[], list[str]]) -> None: ...

    def moved(self, state: State) -> None: ...

    def closed(self, record: RoundRecord, seconds: float, state: State) -> None: ...

    def noted(self, agent: str, note: Note) -> None: ...

    def warn(self, message: str) -> None: ...


@dataclass(frozen=True, repr=False)
class Outcome:
    state: State
    model: Model
    rounds: list[PastRound]


class LocalRun:
    def __init__(
        self,
        federation: LocalFederation,
        settings: Settings,
        task: Task,
        start: StartingModel,
        observer: Observer,
    ) -> None:
        self._federation, self._settings, self._observer = federation, settings, observer
        self._task, self._start, self._task_settings = task, start, settings_of(task)
        self._vectors = VectorFolder(federation.folder.vectors)
        self._history = History(federation.private)
        self._began = False

    async def run(self) -> Outcome:
        federation, settings, verifier = self._federation, self._settings, Verifier()
        async with contextlib.AsyncExitStack() as stack:
            bus = await stack.enter_async_context(federation.open_bus(settings))
            if settings.fabric is None:
                ledger: Ledger = EmbeddedLedger(federation.folder.ledger, verifier)
            else:
                ledger = fabric_ledger(settings.fabric, federation.fingerprint)
            await ledger.start()
            stack.push_async_callback(ledger.close)
            driver = Driver(
                genesis=federation.genesis,
                make_agents=lambda chain: self._make_agents(chain, verifier, bus),
                bus=bus,
                vectors=self._vectors,
                private=federation.private,
                ledger=ledger,
                relays=True,
                vectors_travel=settings.bus is not None,
                keeps_vectors=True,
                verifier=verifier,
                intercept=injected_dropouts(settings.dropout, settings.member_dropout),
                until=lambda state: (
                    bool(state.standing.ending) or state.round.stage is Stage.HALTED
                ),
                on_chain=self._ledger_moved,
                on_note=self._observer.noted,
            )
            state = await driver.run()
            if settings.bus is not None:  # The run's folder gets the broker's whole log.
                await copy_log(bus, federation.folder, federation.genesis, LOGGED_TOPICS)
        model = save_result(federation.folder.model, state, self._vectors, self._start.frozen)
        if state.standing.ending and state.standing.rounds != settings.rounds:
            raise RunError(
                f"the run ended before the order for {settings.rounds} rounds took effect:"
                " run it again with --extend"
            )
        return Outcome(state, model, self._history.rounds)

    async def _prepare(self, chain: Chain, bus: Bus) -> None:
        """Refuse to run a finished run again, and put any change of terms to the ledger."""
        settings, standing, folder = self._settings, chain.state.standing, self._federation.folder
        lost = [ref for ref in standing.kept if not self._vectors.has(ref)]
        if lost and settings.bus is None:  # A broker would send them again.
            raise InputError(f"the run cannot go on without {self._vectors.path(lost[0])}")
        succeeded = standing.ending is not None and not standing.ending.failed
        if succeeded and settings.rounds == standing.rounds and not folder.model.exists():
            return  # Only the model's file is still to be written.
        if settings.extend and settings.rounds <= standing.committed:
            raise InputError(f"rounds: the run has committed {standing.committed}; ask for more")
        if succeeded and not settings.extend:
            raise InputError(
                f"{folder.root} holds a finished run. Name a new folder, or add --extend"
                " and more --rounds to go on with it"
            )
        self._record_task()
        save_settings(folder, settings)
        if folder.model.exists():  # Kept, but not to be taken for the model of the rounds to come.
            folder.model.replace(folder.earlier_model(standing.result.round))
        # An order such as `dppfl abandon` may be waiting, and has taken the next number.
        coming = await LedgerReader(bus, chain).with_waiting_orders()
        signer = self._federation.signers[OPERATOR]
        for order in self._orders_for(coming.state):
            signed = signer.sign(order, round=0, sent_ms=unix_ms())
            await bus.publish(Topic.OPERATOR, OPERATOR, [signed.raw])

    def _orders_for(self, state: State) -> Iterator[Order]:
        """Safeguards come first, so that no round of a reopened run goes without them."""
        settings, standing, number = self._settings, state.standing, state.standing.orders + 1
        ratio, proofs = settings.rules.outlier_ratio, settings.rules.proofs == "always"
        if safeguard := safeguard_for(state, number, ratio, proofs=proofs):
            yield safeguard
            number += 1
        if standing.ending or settings.rounds != standing.rounds:
            yield Amend(number, settings.rounds, settings.deadlines)
        elif settings.deadlines != standing.deadlines:
            yield Retime(number, settings.deadlines)

    def _record_task(self) -> None:
        record = TaskRecord(self._federation.private, self._task_settings)
        if (changes := record.changes()) and not self._settings.extend:
            raise InputError(
                f"{self._federation.folder.root} holds a run of another task: {', '.join(changes)}."
                " Add --extend to go on with this one, or name a new folder for a new run"
            )
        record.save()

    async def _make_agents(self, chain: Chain, verifier: Verifier, bus: Bus) -> Sequence[Agent]:
        federation, state = self._federation, chain.state
        await self._prepare(chain, bus)
        agents = [
            make_agent(
                federation.signers[name],
                party.role,
                chain,
                verifier,
                private=federation.private,
                task=self._task,
                willingness=self._settings.willingness.get(name),
            )
            for name, party in state.roster.parties.items()
            if party.role is not Role.OPERATOR and name in federation.signers
        ]
        [coordinator] = [agent for agent in agents if isinstance(agent, Coordinator)]
        self._observer.began(state, lambda: coordinator.awaited)
        if warning := disk_warning(federation.folder.root, state):
            self._observer.warn(warning)
        self._history.begin()
        self._began = True
        return agents

    def _ledger_moved(self, chain: Chain) -> None:
        past = self._history.note(chain.state)
        if self._began:
            if past:
                self._observer.closed(past.record, past.seconds, chain.state)
            self._observer.moved(chain.state)
