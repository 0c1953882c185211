"""A federation's log as a client at the edge reaches it: over MQTT, through the bridge."""

import asyncio
import math
import secrets
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any
from urllib.parse import quote

import aiomqtt
import msgspec

from dppfl.bus.address import Address, Endpoint
from dppfl.bus.credentials import Credentials
from dppfl.bus.mqtt import wire
from dppfl.bus.remote import CONNECT_TIMEOUT_S, OutageError
from dppfl.schemas.errors import InputError, RunError
from dppfl.schemas.settings.bus import BusSettings
from dppfl.schemas.wire.topics import Partition, Positions, Record, Topic

_FAILURES = {"outage": OutageError, "input": InputError, "run": RunError}
_GOODBYE_S = 0.5


class _Link:
    """A connection with one request at a time, so that no heartbeat waits behind an upload."""

    def __init__(self, endpoint: Endpoint, credentials: Credentials, routes: wire.Routes) -> None:
        self._endpoint = endpoint
        self._credentials = credentials
        self._routes = routes
        # An answer to an abandoned request goes to a name that no later link has.
        self._name = (quote(credentials.name or "anonymous", safe="@ "), secrets.token_hex(8))
        self._requests: asyncio.Queue[wire.Request] = asyncio.Queue()
        self._answer: asyncio.Future[wire.Answer] = asyncio.Future()
        self.task = asyncio.create_task(self._serve())
        self.task.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def ask(self, request: wire.Request) -> wire.Answer:
        self._answer = asyncio.Future()
        self._requests.put_nowait(request)
        either: list[asyncio.Future[Any]] = [self._answer, self.task]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not self._answer.done():
            self.task.result()
        return self._answer.result()

    async def _serve(self) -> None:
        subscriptions = [self._routes.answer(*self._name), self._routes.bridge_left]
        async with wire.session(self._endpoint, self._credentials, subscriptions) as client:
            try:
                async with asyncio.timeout(CONNECT_TIMEOUT_S / 2):
                    await self._exchange(client, wire.Hello())
            except TimeoutError:
                raise OutageError(
                    f"{self._endpoint}: no bridge answers for this federation "
                    "(is it running, and do the broker's ACLs let this client reach it?)"
                ) from None
            while True:
                answer = await self._exchange(client, await self._requests.get())
                self._answer.set_result(answer)

    async def _exchange(self, client: aiomqtt.Client, request: wire.Request) -> wire.Answer:
        payload = msgspec.msgpack.encode(request)
        # A publish does not notice a lost connection, but the wait for a message does.
        sending = asyncio.create_task(
            client.publish(self._routes.request(*self._name), payload, timeout=math.inf)
        )
        try:
            message = await anext(client.messages)
        finally:
            if not sending.cancel():
                sending.exception()
        if message.topic.value == self._routes.bridge_left:
            raise OutageError(f"{self._endpoint}: the bridge left")
        try:
            return msgspec.msgpack.decode(message.payload, type=wire.Answer)
        except (ValueError, RecursionError) as error:
            raise OutageError(f"{self._endpoint}: an unreadable answer: {error}") from None


class MqttLog:
    def __init__(self, address: Address, federation: str, settings: BusSettings) -> None:
        credentials, routes = Credentials(address, settings), wire.Routes(federation)
        self._new_link = partial(_Link, address.endpoints[0], credentials, routes)
        self._idle: list[_Link] = []
        self._closing: set[asyncio.Task[None]] = set()

    async def prepare(self) -> None:
        await self._ask(wire.Hello())  # The bridge has checked the topics.

    async def append(self, topic: Topic, key: str, values: Sequence[bytes]) -> None:
        await self._ask(wire.Append(topic, key, list(values)))

    async def ends(self, topics: Collection[Topic]) -> dict[Partition, int]:
        return dict((await self._ask(wire.Ends(frozenset(topics)))).ends)

    async def fetch(self, positions: Positions) -> list[Record]:
        return (await self._ask(wire.Fetch(list(positions.items())))).records

    async def disconnect(self) -> None:
        while self._idle:
            self._drop(self._idle.pop())
        if self._closing:
            await asyncio.wait(self._closing, timeout=_GOODBYE_S)

    async def _ask(self, request: wire.Request) -> wire.Answer:
        link = self._idle.pop() if self._idle else self._new_link()
        try:
            answer = await link.ask(request)
        except BaseException:
            self._drop(link)
            raise
        self._idle.append(link)
        if answer.failure:
            raise _FAILURES[answer.failure](f"the bridge reports: {answer.reason}")
        return answer

    def _drop(self, link: _Link) -> None:
        link.task.cancel()
        self._closing.add(link.task)
        link.task.add_done_callback(self._closing.discard)
