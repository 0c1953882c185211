"""What every bus must do. Each test runs on the embedded bus, on Kafka, and on Mosquitto."""

import asyncio
import contextlib
import random

import brokers
import pytest
from brokers import read_to_end, values_in

from dppfl.schemas.limits import CHUNK_BYTES, MAX_RECORD_BYTES
from dppfl.schemas.wire.topics import LOGGED_TOPICS, Topic

pytest_plugins = ["broker_fixtures"]


@pytest.fixture(
    params=[
        "disk",
        pytest.param("kafka", marks=pytest.mark.broker),
        pytest.param("mqtt", marks=pytest.mark.broker),
    ]
)
def transport(request):
    servers = {"disk": [], "kafka": ["kafka"], "mqtt": ["kafka", "mosquitto"]}[request.param]
    return [request.getfixturevalue(server).url for server in servers]


@pytest.fixture
async def connect(transport, tmp_path):
    """Opens a bus of the federation with the given name."""
    fingerprints = {}

    async def connect(name="ours"):
        if not transport:
            from dppfl.bus.disk import DiskBus

            bus = DiskBus(tmp_path / name)
            await bus.start()
            stack.push_async_callback(bus.close)
            return bus
        if name not in fingerprints:
            fingerprints[name] = brokers.new_federation()
            if len(transport) == 2:
                await stack.enter_async_context(brokers.bridged(fingerprints[name], *transport))
        return await stack.enter_async_context(brokers.opened(transport[-1], fingerprints[name]))

    async with contextlib.AsyncExitStack() as stack:
        yield connect


@pytest.fixture
async def bus(connect):
    return await connect()


def numbered(count):
    return [b"%d" % number for number in range(count)]


async def test_a_new_bus_is_connected_and_empty(bus):
    assert bus.connected
    ends = await bus.ends(LOGGED_TOPICS)
    assert ends == {(topic, 0): 0 for topic in LOGGED_TOPICS}


async def test_values_keep_their_order_within_and_across_calls(bus):
    values = numbered(2500)
    for part in (values[:1], [], values[1:2400], values[2400:]):
        await bus.publish(Topic.READY, "client-0", part)
    assert await values_in(bus, Topic.READY) == values


async def test_positions_chain_from_zero_to_the_end(bus):
    await bus.publish(Topic.LEDGER, "committer", numbered(5))
    records = await read_to_end(bus, [Topic.LEDGER])
    end = (await bus.ends([Topic.LEDGER]))[Topic.LEDGER, 0]
    assert [r.position for r in records] + [end] == [0] + [r.next_position for r in records]


async def test_a_reader_resumes_from_any_position(bus):
    await bus.publish(Topic.SEAL, "coordinator", numbered(4))
    records = await read_to_end(bus, [Topic.SEAL])
    for index, record in enumerate(records):
        resumed = await read_to_end(bus, [Topic.SEAL], {record.partition: record.position})
        assert resumed == records[index:]


async def test_waiting_readers_all_get_what_comes_later(bus):
    readers = [bus.read([Topic.OPEN, Topic.GROUP], {}) for _ in range(3)]
    waiting = [asyncio.ensure_future(anext(reader)) for reader in readers]
    await asyncio.sleep(0.1)
    await bus.publish(Topic.COMMIT, "committer", [b"for other readers"])
    await bus.publish(Topic.GROUP, "coordinator", [b"news"])
    for reader, batch in zip(readers, await asyncio.gather(*waiting), strict=True):
        assert [(record.partition, record.value) for record in batch] == [
            ((Topic.GROUP, 0), b"news")
        ]
        await reader.aclose()


async def test_a_cancelled_reader_leaves_the_bus_usable(bus):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(anext(bus.read([Topic.OPEN], {})), 0.2)
    await bus.publish(Topic.OPEN, "member-0", [b"key"])
    assert await values_in(bus, Topic.OPEN) == [b"key"]


async def test_values_around_a_chunk_in_size_arrive_whole(bus):
    sizes = [1, CHUNK_BYTES - 1, CHUNK_BYTES, CHUNK_BYTES + 1, MAX_RECORD_BYTES, 1]
    values = [random.Random(size).randbytes(size) for size in sizes]
    await bus.publish(Topic.UPLOAD, "client-0", values)
    assert await values_in(bus, Topic.UPLOAD) == values


async def test_a_backlog_comes_in_bounded_batches(bus):
    await bus.publish(Topic.UPLOAD, "client-0", [bytes(CHUNK_BYTES)] * 40)
    count = 0
    async with contextlib.aclosing(bus.read([Topic.UPLOAD], {})) as batches:
        while count < 40:
            batch = await anext(batches)
            assert 0 < sum(len(record.value) for record in batch) <= 8 * 2**20
            count += len(batch)


async def test_concurrent_publishers_each_keep_their_order(bus):
    async def send(key):
        for value in numbered(10):
            await bus.publish(Topic.ESCROW, key, [key.encode() + value])

    await asyncio.gather(*map(send, "abcd"))
    values = await values_in(bus, Topic.ESCROW)
    for key in (b"a", b"b", b"c", b"d"):
        assert [value[1:] for value in values if value.startswith(key)] == numbered(10)


async def test_heartbeats_are_read_from_the_present(bus):
    await bus.publish(Topic.HEARTBEAT, "client-0", [b"stale"])
    async with contextlib.aclosing(
        bus.read([Topic.HEARTBEAT], {(Topic.HEARTBEAT, 0): 0})
    ) as reader:
        first = asyncio.ensure_future(anext(reader))
        while not first.done():
            await bus.publish(Topic.HEARTBEAT, "client-0", [b"fresh"])
            await asyncio.sleep(0.02)
    assert {record.value for record in first.result()} == {b"fresh"}


async def test_the_log_outlives_its_writer(connect):
    writer = await connect()
    await writer.publish(Topic.LEDGER, "committer", [b"before"])
    await writer.close()
    successor = await connect()
    await successor.publish(Topic.LEDGER, "committer", [b"after"])
    assert await values_in(successor, Topic.LEDGER) == [b"before", b"after"]


async def test_federations_do_not_meet(connect):
    ours, theirs = await connect("ours"), await connect("theirs")
    await ours.publish(Topic.READY, "client-0", [b"ours"])
    await theirs.publish(Topic.READY, "client-0", [b"theirs"])
    assert await values_in(ours, Topic.READY) == [b"ours"]
    assert await values_in(theirs, Topic.READY) == [b"theirs"]
