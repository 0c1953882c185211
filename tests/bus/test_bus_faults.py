"""Real brokers that restart, lose connections, hold junk, or are set up wrongly."""

import asyncio
import contextlib
import random

import aiomqtt
import msgspec
import pytest
from aiokafka import AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from brokers import (
    Broker,
    Cable,
    bridged,
    new_federation,
    opened,
    read_to_end,
    until,
    values_in,
)

from dppfl.bus.kafka.topics import topic_prefix
from dppfl.bus.mqtt.wire import Routes
from dppfl.schemas.errors import InputError, RunError
from dppfl.schemas.limits import CHUNK_BYTES
from dppfl.schemas.settings.bus import BusSettings
from dppfl.schemas.wire.topics import Topic

pytest_plugins = ["broker_fixtures"]
pytestmark = pytest.mark.broker

CHUNKS = [random.Random(seed).randbytes(CHUNK_BYTES) for seed in range(6)]


@pytest.fixture
def federation():
    return new_federation()


def without_repeats(values):
    return list(dict.fromkeys(values))


async def test_publishers_and_readers_outlive_a_killed_kafka(kafka, mosquitto, federation):
    async with (
        opened(kafka.url, federation) as direct,
        bridged(federation, kafka.url, mosquitto.url),
        opened(mosquitto.url, federation) as edge,
        contextlib.aclosing(direct.read([Topic.READY], {})) as reader,
    ):
        await direct.publish(Topic.READY, "a", [b"before"])
        seen = await anext(reader)
        kafka.kill()
        late = [
            asyncio.create_task(bus.publish(Topic.READY, "a", [b"after"])) for bus in (direct, edge)
        ]
        await until(lambda: not direct.connected and not edge.connected)
        await direct.publish(Topic.HEARTBEAT, "a", [b"lost, without waiting"])
        assert not any(task.done() for task in late)
        await asyncio.to_thread(kafka.start)
        await asyncio.gather(*late)
        seen += await anext(reader)
        assert without_repeats(record.value for record in seen) == [b"before", b"after"]
        assert direct.connected and edge.connected


async def test_an_edge_client_catches_up_on_more_than_mosquitto_queues(kafka, tmp_path, federation):
    values = [b"%d" % number for number in range(3000)]
    with Broker("mosquitto", tmp_path) as broker:
        async with (
            opened(kafka.url, federation) as direct,
            bridged(federation, kafka.url, broker.url),
            opened(broker.url, federation) as edge,
        ):
            broker.kill()
            reading = asyncio.create_task(read_to_end(edge, [Topic.LEDGER]))
            await direct.publish(Topic.LEDGER, "committer", values)
            await until(lambda: not edge.connected)
            broker.start()
            assert await reading == await read_to_end(direct, [Topic.LEDGER])
            assert [record.value for record in reading.result()] == values


async def test_a_publish_over_mqtt_waits_for_a_bridge(kafka, mosquitto, federation):
    async with contextlib.AsyncExitStack() as stack:
        async with bridged(federation, kafka.url, mosquitto.url):
            edge = await stack.enter_async_context(opened(mosquitto.url, federation))
        sending = asyncio.create_task(edge.publish(Topic.READY, "a", [b"kept"]))
        await until(lambda: not edge.connected)
        assert not sending.done()
        async with (
            bridged(federation, kafka.url, mosquitto.url),
            bridged(federation, kafka.url, mosquitto.url),
        ):
            await sending
            assert await values_in(edge, Topic.READY) == [b"kept"]


async def test_an_upload_cut_in_the_middle_arrives_whole(kafka, mosquitto, federation):
    async with (
        Cable(mosquitto.port) as cable,
        bridged(federation, kafka.url, mosquitto.url),
        opened(f"mqtt://127.0.0.1:{cable.port}", federation) as edge,
    ):
        cable.cut_after = 5 * CHUNK_BYTES // 2
        await edge.publish(Topic.UPLOAD, "a", CHUNKS)
        assert cable.cuts == 1
        assert without_repeats(await values_in(edge, Topic.UPLOAD)) == CHUNKS


async def test_a_silent_link_counts_as_disconnected(kafka, mosquitto, federation):
    async with (
        Cable(mosquitto.port) as cable,
        bridged(federation, kafka.url, mosquitto.url),
        opened(f"mqtt://127.0.0.1:{cable.port}", federation) as edge,
    ):
        cable.flowing.clear()
        sending = asyncio.create_task(edge.publish(Topic.READY, "a", [b"late"]))
        await until(lambda: not edge.connected)
        cable.flowing.set()
        await sending
        assert edge.connected


async def test_junk_on_kafka_comes_out_empty_and_is_never_unpacked(kafka, federation):
    name = topic_prefix(federation) + Topic.READY
    address = f"127.0.0.1:{kafka.port}"
    async with opened(kafka.url, federation) as bus:
        async with AIOKafkaProducer(bootstrap_servers=address) as producer:
            await producer.send_and_wait(name, key=b"no value")
            await producer.send_and_wait(name, bytes(1_000_000))
        async with AIOKafkaProducer(
            bootstrap_servers=address, compression_type="gzip", max_request_size=2**26
        ) as producer:
            await producer.send_and_wait(name, bytes(2**25))
        await bus.publish(Topic.READY, "a", [b"good"])
        assert await values_in(bus, Topic.READY) == [b"", b"", b"", b"good"]


async def test_the_bridge_counts_junk_and_goes_on(kafka, mosquitto, federation):
    junk = [b"", b"\xc1", b"\x91" * 100_000, b"\xdd\xff\xff\xff\xff", b"\x81\xa4type\xa6Append"]
    over_a_window = {"type": "Append", "topic": Topic.READY, "key": "a", "values": CHUNKS[:2]}
    junk.append(msgspec.msgpack.encode(over_a_window))
    async with (
        bridged(federation, kafka.url, mosquitto.url) as bridge,
        aiomqtt.Client("127.0.0.1", mosquitto.port) as sender,
        opened(mosquitto.url, federation) as edge,
    ):
        for payload in junk:
            await sender.publish(Routes(federation).request("someone", "link"), payload)
        await until(lambda: bridge.junk == len(junk))
        await edge.publish(Topic.READY, "a", [b"good"])
        assert await values_in(edge, Topic.READY) == [b"good"]


@pytest.mark.parametrize(
    ("topic", "partitions", "config", "complaint"),
    [
        (Topic.UPLOAD, 1, {}, "has retention.ms=604800000"),
        (Topic.SEAL, 1, {"retention.ms": "-1", "retention.bytes": "9000"}, "has retention.bytes"),
        (Topic.OPEN, 1, {"retention.ms": "-1", "cleanup.policy": "compact"}, "has cleanup.policy"),
        (Topic.LEDGER, 2, {"retention.ms": "-1"}, "must have a single partition"),
    ],
)
async def test_a_topic_that_would_lose_the_log_is_named(
    kafka, federation, topic, partitions, config, complaint
):
    name = topic_prefix(federation) + topic
    admin = AIOKafkaAdminClient(bootstrap_servers=f"127.0.0.1:{kafka.port}")
    await admin.start()
    await admin.create_topics([NewTopic(name, partitions, 1, topic_configs=config)])
    await admin.close()
    with pytest.raises(InputError, match=f"{name} {complaint}"):
        async with opened(kafka.url, federation):
            pass


async def test_a_position_that_the_broker_lacks_is_an_error(kafka, federation):
    async with opened(kafka.url, federation) as bus:
        with pytest.raises(RunError, match="ledger no longer holds position 7"):
            await anext(bus.read([Topic.LEDGER], {(Topic.LEDGER, 0): 7}))


async def test_keys_spread_over_partitions_and_keep_their_order(kafka, federation):
    async with opened(kafka.url, federation, BusSettings(upload_partitions=4)) as bus:
        for step in (b"1", b"2"):
            for client in range(8):
                await bus.publish(Topic.UPLOAD, f"client-{client}", [b"%d" % client + step])
        records = await read_to_end(bus, [Topic.UPLOAD])
    assert len({record.partition for record in records}) > 1
    for client in range(8):
        assert [r.value[1:] for r in records if r.value[:1] == b"%d" % client] == [b"1", b"2"]
