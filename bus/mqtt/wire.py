"""What MQTT clients and the bridge say to each other, and how either connects.

MQTT's own acknowledgements prove nothing: a broker acknowledges what it then drops. So everything
goes at QoS 0 as a request, and the only acknowledgement is the bridge's answer, sent once Kafka
has answered. A request without an answer is repeated.
"""

import asyncio
import contextlib
import logging
import secrets
import socket
from collections.abc import AsyncIterator
from typing import Annotated, Literal

import aiomqtt
from msgspec import Meta, Struct
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from dppfl.bus.address import Endpoint
from dppfl.bus.credentials import Credentials, root_cause
from dppfl.bus.remote import CONNECT_TIMEOUT_S, WINDOW_BYTES, WINDOW_VALUES, OutageError
from dppfl.schemas import formats
from dppfl.schemas.errors import InputError
from dppfl.schemas.limits import MAX_RECORD_BYTES
from dppfl.schemas.wire.topics import Partition, Record, Topic

MAX_PACKET_BYTES = 2_000_000  # Mosquitto's own default, from 2.1 on.
_MAX_QUEUED_BYTES = 64 * 1024 * 1024
_MAX_QUEUED_MESSAGES = 10_000
_KEEPALIVE_S = 120  # A ping waits behind a whole packet on a slow link.
_ALERT_WAIT_S = 3.0
_LOGIN_REFUSALS = ("Bad user name or password", "Not authorized", "Banned")

_Offset = Annotated[int, Meta(ge=0, le=2**63 - 1)]
_Value = Annotated[bytes, Meta(max_length=MAX_RECORD_BYTES)]

# Failures reach the caller as exceptions; the libraries' own lines would only repeat them.
_library_logger = logging.getLogger("dppfl.mqtt")
_library_logger.setLevel(logging.CRITICAL)


class Hello(Struct, tag="Hello"):
    pass


class Append(Struct, tag="Append"):
    topic: Topic
    key: str
    values: Annotated[list[_Value], Meta(min_length=1, max_length=WINDOW_VALUES)]

    def __post_init__(self) -> None:
        if sum(map(len, self.values)) > WINDOW_BYTES:
            raise ValueError("the values are more than one window")


class Ends(Struct, tag="Ends"):
    topics: frozenset[Topic]


class Fetch(Struct, tag="Fetch"):
    positions: Annotated[list[tuple[Partition, _Offset]], Meta(min_length=1, max_length=1024)]


Request = Hello | Append | Ends | Fetch


class Answer(Struct, omit_defaults=True):
    ends: list[tuple[Partition, int]] = []
    records: list[Record] = []
    failure: Literal["outage", "input", "run"] | None = None
    reason: str = ""


class Routes:
    """MQTT topic names. Each user has a branch of its own, so that an ACL can fence it in."""

    def __init__(self, federation: str) -> None:
        self.root = f"dppfl/v{formats.MQTT_TOPICS}/{federation[:32]}"
        self.bridge_left = f"{self.root}/bridge-left"
        self.all_requests = self.request("+", "+")

    def request(self, user: str, link: str) -> str:
        return f"{self.root}/request/{user}/{link}"

    def answer(self, user: str, link: str) -> str:
        return f"{self.root}/answer/{user}/{link}"


class _BoundedInbox(asyncio.Queue[aiomqtt.Message]):
    """aiomqtt drops what does not fit, and the sender repeats it."""

    _bytes = 0

    def full(self) -> bool:
        return self._bytes > _MAX_QUEUED_BYTES or self.qsize() >= _MAX_QUEUED_MESSAGES

    def _put(self, item: aiomqtt.Message) -> None:
        self._bytes += len(item.payload)
        super()._put(item)

    def _get(self) -> aiomqtt.Message:
        item: aiomqtt.Message = super()._get()
        self._bytes -= len(item.payload)
        return item


@contextlib.asynccontextmanager
async def session(
    endpoint: Endpoint, credentials: Credentials, subscriptions: list[str], will: str | None = None
) -> AsyncIterator[aiomqtt.Client]:
    """A subscribed connection. Its failures come out as `OutageError` or `InputError`."""
    limits = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
    limits.MaximumPacketSize = MAX_PACKET_BYTES
    client = aiomqtt.Client(
        endpoint.host,
        endpoint.port,
        identifier=f"dppfl-{secrets.token_hex(8)}",
        protocol=aiomqtt.ProtocolVersion.V5,
        username=credentials.username,
        password=credentials.password,
        tls_context=credentials.tls,
        will=aiomqtt.Will(will) if will else None,
        properties=limits,
        timeout=CONNECT_TIMEOUT_S,
        keepalive=_KEEPALIVE_S,
        queue_type=_BoundedInbox,
        socket_options=[(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)],
        logger=_library_logger,
    )
    accepted = False
    try:
        async with client:
            accepted = True
            codes = await client.subscribe([(name, 0) for name in subscriptions])
            if any(code != 0 for code in codes):
                raise InputError(f"the broker at {endpoint} refuses to serve {subscriptions}")
            yield client
    except aiomqtt.MqttError as error:
        credentials.raise_if_refused(error, endpoint)
        if isinstance(error, aiomqtt.MqttCodeError) and str(error.rc) in _LOGIN_REFUSALS:
            who = credentials.name or "an anonymous client"
            raise InputError(f"the broker at {endpoint} refused {who}: {error.rc}") from None
        cause = root_cause(error, OSError)
        if credentials.tls and not accepted and not isinstance(cause, ConnectionRefusedError):
            await _listen_for_alert(endpoint, credentials)
        raise OutageError(f"{endpoint}: {str(cause) or error}") from None


async def _listen_for_alert(endpoint: Endpoint, credentials: Credentials) -> None:
    """In TLS 1.3 a server refuses a certificate after the handshake, and paho discards that."""
    try:
        async with asyncio.timeout(_ALERT_WAIT_S):
            reader, writer = await asyncio.open_connection(*endpoint, ssl=credentials.tls)
            try:
                await reader.read(1)
            finally:
                writer.transport.abort()
    except OSError as error:
        credentials.raise_if_refused(error, endpoint)
