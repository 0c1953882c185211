"""The bus above a log on another machine: retries, windows and the sense of being connected.

A `RemoteLog` makes one attempt at one request, and keeps no reader's state. Kafka is such a log,
and the MQTT bridge relays the very same requests, so both kinds of client see the same positions.
One window of values is in flight for each publisher and one batch for each reader. That keeps
order across retries, and it is the back-pressure: nothing queues in memory.
"""

import asyncio
import contextlib
import random
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Protocol, TypeVar

import structlog

from dppfl.schemas.errors import InputError
from dppfl.schemas.limits import MAX_RECORD_BYTES
from dppfl.schemas.wire.topics import Partition, Positions, Record, Topic

T = TypeVar("T")

POLL_S = 1.0  # How long a log holds a fetch that has nothing to return.
CONNECT_TIMEOUT_S = 10.0
WINDOW_BYTES = 900_000  # Under the 1 MiB that Kafka takes by default.
WINDOW_VALUES = 1_000

_SILENCE_S = POLL_S + 2.0
_HEARTBEAT_TIMEOUT_S = 10.0
_MIN_TIMEOUT_S = 30.0
_MAX_TIMEOUT_S = 480.0
_MAX_PAUSE_S = 1.0
_BLIP_S = 1.0  # A new topic or a new leader takes a moment, which deserves no warning.
_REMINDER_S = 30.0

logger = structlog.get_logger()


class OutageError(Exception):
    """The request failed for a reason that may pass. It may or may not have taken effect."""


class RemoteLog(Protocol):
    async def prepare(self) -> None:
        """Make sure that the topics exist and keep what is written to them."""

    async def append(self, topic: Topic, key: str, values: Sequence[bytes]) -> None:
        """Store one window of values."""

    async def ends(self, topics: Collection[Topic]) -> dict[Partition, int]: ...

    async def fetch(self, positions: Positions) -> list[Record]:
        """The next records, or none after `POLL_S`."""

    async def disconnect(self) -> None:
        """Drop the connections that are not in use. A later request makes new ones."""


class RemoteBus:
    def __init__(self, log: RemoteLog, name: str, wait_s: float | None) -> None:
        self._log = log
        self._name = name
        self._wait_s = wait_s
        self._outage: str | None = "no answer yet"
        self._warn_at: float | None = None
        self._warned = False
        self._in_flight = 0
        self._quiet_since = 0.0
        self._timeout_s = _MIN_TIMEOUT_S

    @property
    def connected(self) -> bool:
        # A cut cable raises nothing for a long time. Readers are answered every POLL_S, though.
        silent = self._in_flight > 0 and time.monotonic() - self._quiet_since > _SILENCE_S
        return self._outage is None and not silent

    async def start(self) -> None:
        try:
            async with asyncio.timeout(self._wait_s):
                await self._retry(self._log.prepare)
        except TimeoutError:
            raise InputError(
                f"gave up on {self._name} after {self._wait_s:g} s: {self._outage}"
            ) from None

    async def close(self) -> None:
        await self._log.disconnect()

    async def publish(self, topic: Topic, key: str, values: Sequence[bytes]) -> None:
        for window in list(_windows(values)):
            append = partial(self._log.append, topic, key, window)
            if topic is Topic.HEARTBEAT:
                with contextlib.suppress(OutageError, TimeoutError):
                    await self._attempt(append, _HEARTBEAT_TIMEOUT_S)
            else:
                await self._retry(append)

    async def ends(self, topics: Collection[Topic]) -> dict[Partition, int]:
        return await self._retry(partial(self._log.ends, topics))

    async def read(
        self, topics: Collection[Topic], start: Positions
    ) -> AsyncGenerator[list[Record], None]:
        positions = {
            partition: end if partition[0] is Topic.HEARTBEAT else start.get(partition, 0)
            for partition, end in (await self.ends(topics)).items()
        }
        while True:
            if records := await self._retry(partial(self._log.fetch, positions)):
                positions.update((record.partition, record.next_position) for record in records)
                yield records

    async def _retry(self, request: Callable[[], Awaitable[T]]) -> T:
        pause_s, timeout_s = 0.02, self._timeout_s
        while True:
            try:
                return await self._attempt(request, timeout_s)
            except TimeoutError:
                timeout_s = min(2 * timeout_s, _MAX_TIMEOUT_S)  # The link may just be slow.
            except OutageError:
                await asyncio.sleep(pause_s * random.uniform(0.5, 1.0))
                pause_s = min(2 * pause_s, _MAX_PAUSE_S)

    async def _attempt(self, request: Callable[[], Awaitable[T]], timeout_s: float) -> T:
        started = time.monotonic()
        if self._in_flight == 0:
            self._quiet_since = started
        self._in_flight += 1
        try:
            async with asyncio.timeout(timeout_s):
                result = await request()
        except (OutageError, TimeoutError) as error:
            self._note_outage(str(error) or f"no answer within {timeout_s:g} s")
            await self._log.disconnect()  # Whatever broke this connection broke the idle ones.
            raise
        finally:
            self._in_flight -= 1
        self._quiet_since = time.monotonic()
        took_s = self._quiet_since - started
        self._timeout_s = min(max(self._timeout_s, 2 * took_s), _MAX_TIMEOUT_S)
        if self._warned:
            logger.info("the broker answers", bus=self._name)
        self._outage, self._warn_at, self._warned = None, None, False
        return result

    def _note_outage(self, reason: str) -> None:
        self._outage = reason
        now = time.monotonic()
        if self._warn_at is None:
            self._warn_at = now + _BLIP_S
        elif now >= self._warn_at:
            self._warn_at, self._warned = now + _REMINDER_S, True
            logger.warning("waiting for the broker", bus=self._name, reason=reason)


def _windows(values: Sequence[bytes]) -> Iterator[list[bytes]]:
    window: list[bytes] = []
    size = 0
    for value in values:
        if len(value) > MAX_RECORD_BYTES:
            raise ValueError(f"a record of {len(value)} bytes is over {MAX_RECORD_BYTES}")
        if size + len(value) > WINDOW_BYTES or len(window) == WINDOW_VALUES:
            yield window
            window, size = [], 0
        window.append(value)
        size += len(value)
    if window:
        yield window
