"""Real brokers for the tests, started by the launchers that users run."""

import asyncio
import contextlib
import functools
import secrets
import socket
import subprocess
import time
from pathlib import Path

import pytest

from dppfl.bus.address import parse_address
from dppfl.bus.connect import make_bus
from dppfl.bus.mqtt.bridge import Bridge
from dppfl.schemas.settings.bus import BusSettings

LAUNCHERS = Path(__file__).parents[2] / "compose" / "local"
HOW_TO_INSTALL = {
    "kafka": "install Java 17 and Maven, then run compose/local/kafka --install",
    "mosquitto": "install Mosquitto 2",
}
PLAIN = BusSettings()


def free_port():
    """Not one that the system hands out: a connection could take it before a server starts."""
    while True:
        port = 10_000 + secrets.randbelow(10_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def new_federation():
    return secrets.token_hex(32)


@functools.cache
def is_installed(program):
    return subprocess.run([LAUNCHERS / program, "--installed"], capture_output=True).returncode == 0


class Broker:
    def __init__(self, program, folder, *options):
        if not is_installed(program):
            pytest.skip(f"{program} is missing: {HOW_TO_INSTALL[program]}")
        self.port = free_port()
        scheme = {"kafka": "kafka", "mosquitto": "mqtt"}[program] + "s" * ("--tls" in options)
        self.url = f"{scheme}://127.0.0.1:{self.port}"
        self.command = [LAUNCHERS / program, folder / program, str(self.port), *options]
        self.log = folder / f"{program}.log"

    def start(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(self.command, stdout=log, stderr=log)
        while self.process.poll() is None:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                return self
            time.sleep(0.05)
        raise AssertionError(self.log.read_text())

    def kill(self):
        self.process.kill()
        self.process.wait()

    __enter__ = start

    def __exit__(self, *_):
        self.kill()


@contextlib.asynccontextmanager
async def opened(url, federation, settings=PLAIN):
    bus = make_bus(url, federation, settings)
    try:
        await bus.start()
        yield bus
    finally:
        await bus.close()


@contextlib.asynccontextmanager
async def bridged(federation, kafka_url, mqtt_url, kafka_settings=PLAIN, mqtt_settings=PLAIN):
    kafka, mqtt = parse_address(kafka_url, kafka_settings), parse_address(mqtt_url, mqtt_settings)
    bridge = Bridge(federation, kafka, kafka_settings, mqtt, mqtt_settings)
    running = asyncio.create_task(bridge.run())
    try:
        await until(lambda: bridge.connected or running.done())
        yield bridge
    finally:
        running.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await running


async def until(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.01)


async def read_to_end(bus, topics, start=None):
    start = start or {}
    ends = await bus.ends(topics)
    behind = {partition for partition, end in ends.items() if start.get(partition, 0) < end}
    records = []
    async with contextlib.aclosing(bus.read(topics, start)) as batches:
        while behind:
            for record in await anext(batches):
                records.append(record)
                if record.next_position >= ends[record.partition]:
                    behind.discard(record.partition)
    return records


async def values_in(bus, topic):
    return [record.value for record in await read_to_end(bus, [topic])]


class Cable:
    """A TCP relay on loopback that a test can cut after so many bytes, or silence."""

    def __init__(self, target_port):
        self.target_port = target_port
        self.cut_after = None
        self.cuts = 0
        self.flowing = asyncio.Event()
        self.flowing.set()
        self._writers = set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._relay, "127.0.0.1", 0)
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.flowing.set()
        self.cut()

    def cut(self):
        while self._writers:
            self._writers.pop().transport.abort()

    async def _relay(self, near_reader, near_writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.target_port)
        self._writers |= {near_writer, far_writer}
        await asyncio.gather(
            self._copy(near_reader, far_writer, upstream=True),
            self._copy(far_reader, near_writer, upstream=False),
        )

    async def _copy(self, reader, writer, upstream):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(65536):
                await self.flowing.wait()
                if upstream and self.cut_after is not None:
                    self.cut_after -= len(data)
                    if self.cut_after < 0:
                        self.cut_after, self.cuts = None, self.cuts + 1
                        self.cut()
                        return
                writer.write(data)
                await writer.drain()
