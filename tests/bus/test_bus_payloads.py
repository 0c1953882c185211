"""Vectors of awkward sizes through brokers with default settings."""

import contextlib
from collections import Counter

import numpy as np
import pytest
from blake3 import blake3
from brokers import bridged, opened
from deployments import init

from dppfl.agents.node.chunks import Assembler, is_chunk, records_for
from dppfl.identity.agent_folder import AgentFolder
from dppfl.protocol.contract.chain import Chain
from dppfl.protocol.secure_sum.vectors import write_whole
from dppfl.runtime.reading import read_between
from dppfl.schemas.limits import CHUNK_BYTES
from dppfl.schemas.settings.bus import BusSettings
from dppfl.schemas.wire.events import NewModel
from dppfl.schemas.wire.topics import Topic
from dppfl.storage.vector_folder import VectorFolder

pytest_plugins = ["broker_fixtures"]
pytestmark = pytest.mark.broker


@pytest.mark.parametrize("size", [CHUNK_BYTES - 1, CHUNK_BYTES, CHUNK_BYTES + 1, 400_000_000])
async def test_a_vector_sent_over_mqtt_is_the_same_on_both_buses(kafka, mosquitto, tmp_path, size):
    committer = AgentFolder(init(tmp_path, kafka.url) / "committer")
    federation, state = committer.federation.hex(), Chain.begin(committer.genesis).state
    data = np.frombuffer(blake3(b"seed").digest(size), np.uint8)
    source = VectorFolder(tmp_path / "sent", durable=False)
    vector = write_whole(source.create(1, "committer", size), data)
    header = committer.signer.sign(NewModel(vector), round=1, sent_ms=0)
    async with (
        opened(kafka.url, federation, BusSettings(flush=False)) as direct,
        bridged(federation, kafka.url, mosquitto.url),
        opened(mosquitto.url, federation) as edge,
    ):
        for record in records_for(committer.signer, header, source):
            await edge.publish(Topic.COMMIT, "committer", [record])
        source.path(vector).unlink()
        for bus in (direct, edge):
            target = VectorFolder(tmp_path / "received", durable=False)
            assembler = Assembler(target, Counter())
            assembler.expect(vector, (Topic.COMMIT, 0))
            reader = read_between(bus, {}, await bus.ends([Topic.COMMIT]))
            async with contextlib.aclosing(reader) as records:
                async for record in records:
                    if is_chunk(record.value):
                        assembler.take(record, state)
            assert blake3().update_mmap(target.path(vector)).digest() == blake3(data).digest()
            target.path(vector).unlink()
