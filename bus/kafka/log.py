"""A federation's log on Kafka."""

import asyncio
import random
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice

from aiokafka import errors
from aiokafka.protocol.fetch import FetchRequest
from aiokafka.protocol.offset import OffsetRequest
from aiokafka.protocol.produce import ProduceRequest
from aiokafka.record.default_records import DefaultRecordBatchBuilder
from aiokafka.record.memory_records import MemoryRecords

from dppfl.bus.address import Address, Endpoint
from dppfl.bus.kafka.cluster import Cluster, check_code
from dppfl.bus.kafka.topics import Topics
from dppfl.bus.remote import POLL_S, WINDOW_BYTES, OutageError
from dppfl.schemas.errors import RunError
from dppfl.schemas.limits import MAX_RECORD_BYTES
from dppfl.schemas.settings.bus import BusSettings
from dppfl.schemas.wire.topics import Partition, Positions, Record, Topic

_FETCH_BYTES = 2 * MAX_RECORD_BYTES + 65_536  # An answer must also fit one MQTT packet.
_FETCH_RECORDS = 10_000
_REPLICATION_TIMEOUT_MS = 20_000
_ALL_REPLICAS = _LATEST = _NOT_A_BROKER = -1
_READ_UNCOMMITTED = 0

# What is asked of one broker: for each of its partitions, a position.
_Query = tuple[Endpoint, frozenset[tuple[Partition, int]]]


class KafkaLog:
    def __init__(self, address: Address, federation: str, settings: BusSettings) -> None:
        self._cluster = Cluster(address, settings)
        self._topics = Topics(self._cluster, federation, settings)
        self._leaders: dict[Partition, Endpoint | None] = {}
        self._polls: dict[_Query, asyncio.Task[list[Record]]] = {}

    async def prepare(self) -> None:
        await self._topics.prepare()

    async def disconnect(self) -> None:
        self._leaders = {}
        self._cluster.disconnect()

    async def append(self, topic: Topic, key: str, values: Sequence[bytes]) -> None:
        partitions = await self._partitions([topic])
        index = zlib.crc32(key.encode()) % len(partitions)
        name = self._topics.names[topic]
        request = ProduceRequest(
            None, _ALL_REPLICAS, _REPLICATION_TIMEOUT_MS, [(name, [(index, _pack(values))])]
        )
        response = await self._cluster.ask(await self._leader((topic, index)), request)
        [(_name, [(_index, code, *_)])] = response.topics
        check_code(code, "write to", name)

    async def ends(self, topics: Collection[Topic]) -> dict[Partition, int]:
        ends = {}
        latest = dict.fromkeys(await self._partitions(topics), _LATEST)
        for leader, asked in await self._split(latest):
            request = OffsetRequest(_NOT_A_BROKER, _READ_UNCOMMITTED, self._by_topic(asked))
            for name, partitions in (await self._cluster.ask(leader, request)).topics:
                for index, code, _timestamp, end, *_ in partitions:
                    check_code(code, "read", name)
                    ends[self._topics.by_name[name], index] = end
        return ends

    async def fetch(self, positions: Positions) -> list[Record]:
        """Poll every leader, and return the first answer. The next fetch takes up the others."""
        polls = {self._poll(query): query for query in await self._split(positions)}
        try:
            done, _ = await asyncio.wait(polls, return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            for poll in polls:
                poll.cancel()
            raise
        first = random.choice(list(done))
        self._forget(polls[first])
        return [] if first.cancelled() else first.result()

    def _poll(self, query: _Query) -> asyncio.Task[list[Record]]:
        """Readers at the same positions, as a bridge's clients mostly are, share one request."""

        def forget_if_unclaimed(poll: asyncio.Task[list[Record]]) -> None:
            failed = poll.cancelled() or poll.exception()
            poll.get_loop().call_later(0 if failed else POLL_S, self._forget, query)

        if query not in self._polls:
            self._polls[query] = asyncio.create_task(self._fetch_from(query[0], dict(query[1])))
            self._polls[query].add_done_callback(forget_if_unclaimed)
        return self._polls[query]

    def _forget(self, query: _Query) -> None:
        if query in self._polls and self._polls[query].done():
            del self._polls[query]

    async def _fetch_from(self, leader: Endpoint, positions: dict[Partition, int]) -> list[Record]:
        # The broker fills its answer in this order, so a fixed one would starve the last topic.
        shuffled = random.sample(list(positions.items()), len(positions))
        wanted = self._by_topic(shuffled, _FETCH_BYTES)
        request = FetchRequest(int(POLL_S * 1000), 1, _FETCH_BYTES, _READ_UNCOMMITTED, wanted)
        records: list[Record] = []
        for name, partitions in (await self._cluster.ask(leader, request)).topics:
            for index, code, *_, data in partitions:
                partition = (self._topics.by_name[name], index)
                if code == errors.OffsetOutOfRangeError.errno:
                    return [await self._skip_gap(partition, positions[partition])]
                check_code(code, "read", name)
                unpacked = _unpack(data or b"", partition, positions[partition])
                records += islice(unpacked, _FETCH_RECORDS - len(records))
        return records

    def _by_topic(self, positions: Iterable[tuple[Partition, int]], *more: int) -> list[object]:
        """As requests list them: each topic's name with its (index, position, *more)."""
        by_topic = defaultdict(list)
        for (topic, index), position in positions:
            by_topic[self._topics.names[topic]].append((index, position, *more))
        return list(by_topic.items())

    async def _skip_gap(self, partition: Partition, position: int) -> Record:
        topic = partition[0]
        if topic is not Topic.HEARTBEAT:
            raise RunError(
                f"the topic {self._topics.names[topic]} no longer holds position {position}: "
                "the broker lost or deleted part of the log"
            )
        return Record(partition, position, (await self.ends([topic]))[partition], b"")

    async def _known_leaders(self) -> dict[Partition, Endpoint | None]:
        if not self._leaders:
            self._leaders = await self._topics.leaders()
        return self._leaders

    async def _partitions(self, topics: Collection[Topic]) -> list[Partition]:
        return [partition for partition in await self._known_leaders() if partition[0] in topics]

    async def _leader(self, partition: Partition) -> Endpoint:
        if leader := (await self._known_leaders()).get(partition):
            return leader
        topic, index = partition
        raise OutageError(f"no broker serves partition {index} of {self._topics.names[topic]}")

    async def _split(self, positions: Positions) -> list[_Query]:
        by_leader = defaultdict(set)
        for partition, position in positions.items():
            by_leader[await self._leader(partition)].add((partition, position))
        return [(leader, frozenset(asked)) for leader, asked in by_leader.items()]


def _pack(values: Sequence[bytes]) -> bytes:
    batch = DefaultRecordBatchBuilder(
        magic=2,
        compression_type=0,
        is_transactional=0,
        producer_id=-1,
        producer_epoch=-1,
        base_sequence=-1,
        batch_size=2 * WINDOW_BYTES,
    )
    for offset, value in enumerate(values):
        stored = batch.append(offset, timestamp=None, key=None, value=value, headers=[])
        assert stored is not None, "a window always fits a batch"
    return bytes(batch.build())


def _unpack(data: bytes, partition: Partition, start: int) -> Iterator[Record]:
    """What no agent would have written comes out empty, for the reader to count as junk."""
    batches = MemoryRecords(data)
    while batches.has_next():
        batch = batches.next_batch()
        if not batch.validate_crc():
            raise OutageError(f"the records after {start} in {partition[0]} arrived damaged")
        if batch.compression_type or batch.is_control_batch:
            yield Record(partition, max(batch.base_offset, start), batch.next_offset, b"")
            continue
        for record in batch:
            if record.offset >= start:
                value = record.value or b""
                fits = len(value) <= MAX_RECORD_BYTES
                yield Record(partition, record.offset, record.offset + 1, value if fits else b"")
