"""The simulated broker and ledger, and the conditions between them and the agents."""

import zlib
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from dppfl.agents.node.chunks import Assembler, is_chunk
from dppfl.protocol.contract import apply as contract
from dppfl.protocol.contract.chain import Chain
from dppfl.protocol.secure_sum.vectors import VectorSource
from dppfl.schemas.settings.scenario import Faults, Scenario
from dppfl.schemas.wire.decisions import Commit
from dppfl.schemas.wire.envelope import Event
from dppfl.schemas.wire.events import vector_sent_with
from dppfl.schemas.wire.reasons import RefusedError
from dppfl.schemas.wire.topics import LOGGED_TOPICS, Positions, Record, Topic
from dppfl.soak.simulator.clock import Clock
from dppfl.soak.simulator.disk import CachedVectors
from dppfl.soak.simulator.shared import SharedChain, SharedVerifier, parse_once

RETRY_S = 0.2


class Conditions:
    """The faults in force, and a count of those that struck."""

    def __init__(self, clock: Clock, scenario: Scenario, struck: Counter[str]) -> None:
        self.faults, self.struck = scenario.faults, struck
        self.healed = False
        self._clock, self._timing = clock, scenario.timing

    def heal(self) -> None:
        self.faults, self.healed = Faults(), True

    def strikes(self, fault: str, probability: float) -> bool:
        struck = self._clock.chance(probability)
        if struck:
            self.struck[fault] += 1
        return struck

    def hop(self) -> float:
        return self._spell(self._timing.delay, self._timing.slow_delay)

    def fetch(self) -> float:
        """A reader asks again for whatever is lost."""
        seconds = self.hop()
        while self.strikes("lost_message", self.faults.loss):
            seconds += RETRY_S + self.hop()
        return seconds

    def training(self) -> float:
        return self._spell(self._timing.train, self._timing.slow_train)

    def vector(self) -> float:
        return self._spell(self._timing.vector, 2 * self._timing.vector)

    def downtime(self) -> float:
        return self._spell(self.faults.downtime, 8 * self.faults.downtime)

    def _spell(self, median: float, p99: float) -> float:
        return median if self.healed else self._clock.spell(median, p99)


class Log:
    """One partition: it keeps its order, and can be read again from any position."""

    def __init__(self, topic: Topic, number: int = 0) -> None:
        self.topic, self.partition = topic, (topic, number)
        self.records: list[bytes] = []
        self.readers: dict[str, Callable[[], None]] = {}
        self.times: list[float] = []

    def append(self, record: bytes, seconds: float = 0.0) -> None:
        self.records.append(record)
        self.times.append(seconds)
        for wake in self.readers.values():
            wake()


class Ledger:
    """The contract over a list. As Fabric, it also checks S = Z − R, and agents read it."""

    def __init__(self, genesis: Event[Any], checks_sums: bool) -> None:
        self.log = Log(Topic.LEDGER)
        self.log.append(genesis.raw)
        self.chains = [SharedChain.of(SharedChain.begin(genesis.raw))]  # After each decision.
        self.outages = 0
        self.on_entry: Callable[[Event[Any]], None] = lambda _: None
        self._checks_sums = checks_sums
        self._recorded = {genesis.raw}
        self._verifier = SharedVerifier()

    @property
    def chain(self) -> SharedChain:
        return self.chains[-1]

    def shared(self, restored: Chain) -> Chain:
        """The same chain as a bookmark gave, on which the contract's work is done already."""
        chain = self.chains[restored.height - 1]
        assert (restored.head, restored.state) == (chain.head, chain.state)
        return chain

    def submit(self, decision: Event[Any], vectors: VectorSource) -> None:
        if decision.raw in self._recorded:
            return
        if self._checks_sums and isinstance(decision.payload, Commit):
            contract.apply(self.chain.state, decision.raw, self._verifier, vectors)
        self.chains.append(self.chain.extended(decision.raw, self._verifier))
        self._recorded.add(decision.raw)
        self.log.append(decision.raw)
        self.on_entry(decision)


class Broker:
    def __init__(
        self, clock: Clock, conditions: Conditions, ledger: Ledger, partitions: int
    ) -> None:
        self.logs: dict[Topic, list[Log]] = {
            topic: [Log(topic, n) for n in range(1 if topic is Topic.LEDGER else partitions)]
            for topic in LOGGED_TOPICS
        }
        self.vectors = CachedVectors()  # The sound ones, as an auditor would fetch them.
        self._assembler = Assembler(self.vectors, Counter())
        self.listeners: dict[str, Callable[[bytes], None]] = {}
        self.on_event: Callable[[Topic, bytes], None] = lambda topic, raw: None
        self._clock, self._conditions, self._ledger = clock, conditions, ledger

    def partitions(self, topics: Iterable[Topic]) -> list[Log]:
        return [log for topic in topics for log in self.logs[topic]]

    def ends(self, topic: Topic) -> Positions:
        return {log.partition: len(log.records) for log in self.logs[topic]}

    def append(self, topic: Topic, key: str, record: bytes) -> None:
        logs = self.logs[topic]
        log = logs[zlib.crc32(key.encode()) % len(logs)]
        log.append(record, self._clock.now)
        content = self._assembler.take(
            Record(log.partition, 0, 0, record), self._ledger.chain.state
        )
        with suppress(RefusedError):
            if isinstance(content, bytes) and (
                ref := vector_sent_with(parse_once(content).payload)
            ):
                self._assembler.expect(ref, log.partition)

    def publish(self, topic: Topic, key: str, record: bytes) -> None:
        self.append(topic, key, record)
        conditions = self._conditions
        if conditions.strikes("duplicate", conditions.faults.duplicates):
            late = conditions.downtime() if self._clock.chance(0.2) else conditions.hop()
            self._clock.after(late, self.append, topic, key, record)
        if not is_chunk(record):
            self.on_event(topic, record)

    def beat(self, raw: bytes) -> None:
        """Heartbeats are not kept, sent again or kept in order."""
        conditions = self._conditions
        for hear in self.listeners.values():
            if not conditions.strikes("lost_heartbeat", conditions.faults.loss):
                self._clock.after(conditions.hop() + conditions.hop(), hear, raw)
