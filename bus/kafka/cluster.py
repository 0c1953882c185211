"""Connections to a Kafka cluster's brokers, and the meaning of their error codes.

This uses aiokafka's connections and request types, not its producer and consumer. Those swallow
TLS and login errors, never say whether the broker is in reach, follow advertised addresses that
we must check first, create missing topics with the default retention, and unpack compressed
batches of any size.
"""

import asyncio
import logging
import random
from collections import defaultdict
from contextlib import suppress
from typing import Any

from aiokafka import errors
from aiokafka.conn import AIOKafkaConnection

from dppfl.bus.address import Address, Endpoint
from dppfl.bus.credentials import Credentials, root_cause
from dppfl.bus.remote import CONNECT_TIMEOUT_S, OutageError
from dppfl.schemas.errors import InputError
from dppfl.schemas.settings.bus import BusSettings

_MAX_IDLE_CONNECTIONS = 16
_MAX_IDLE_MS = 240_000  # Brokers and firewalls drop idle connections a little later.
_NO_TIMEOUT_MS = 3_600_000  # Callers set their own.
_LOGIN_ERRORS = (
    errors.SaslAuthenticationFailed,
    errors.UnsupportedSaslMechanismError,
    errors.IllegalSaslStateError,
)
_SETTING_ERRORS = (
    errors.InvalidConfigurationError,
    errors.InvalidReplicationFactorError,
    errors.MessageSizeTooLargeError,
    errors.PolicyViolationError,
    errors.RecordListTooLargeError,
)

# At DEBUG, aiokafka prints whole requests, with their values and passwords.
logging.getLogger("aiokafka.conn").setLevel(logging.ERROR)


class Cluster:
    def __init__(self, address: Address, settings: BusSettings) -> None:
        self._address = address
        self._settings = settings
        self._credentials = Credentials(address, settings)
        self._idle: dict[Endpoint, list[AIOKafkaConnection]] = defaultdict(list)

    async def ask_any(self, request: Any) -> Any:
        """Ask the brokers that the address names until one answers."""
        *others, last = random.sample(self._address.endpoints, len(self._address.endpoints))
        for endpoint in others:
            with suppress(OutageError):
                return await self.ask(endpoint, request)
        return await self.ask(last, request)

    async def ask(self, endpoint: Endpoint, request: Any) -> Any:
        """A broker answers a connection's requests in turn, so each gets one to itself."""
        idle = self._idle[endpoint]
        idle[:] = [connection for connection in idle if connection.connected()]
        connection = idle.pop() if idle else self._new_connection(endpoint)
        reusable = False
        try:
            if not connection.connected():
                async with asyncio.timeout(CONNECT_TIMEOUT_S):
                    await connection.connect()
            response = await connection.send(request)
            reusable = len(idle) < _MAX_IDLE_CONNECTIONS
            return response
        except _LOGIN_ERRORS as error:
            raise InputError(
                f"the broker at {endpoint} refused the {self._settings.sasl_mechanism} login of "
                f"{self._credentials.username!r}: {error}"
            ) from None
        except (OSError, errors.KafkaError) as error:
            self._credentials.raise_if_refused(error, endpoint)
            raise OutageError(f"{endpoint}: {_describe(error)}") from None
        finally:
            if reusable:
                idle.append(connection)
            else:
                connection.close()

    def disconnect(self) -> None:
        for idle in self._idle.values():
            while idle:
                idle.pop().close()

    def _new_connection(self, endpoint: Endpoint) -> AIOKafkaConnection:
        self._address.refuse_plain(endpoint, self._settings)
        credentials = self._credentials
        protocol = "SSL" if credentials.tls else "PLAINTEXT"
        return AIOKafkaConnection(
            endpoint.host,
            endpoint.port,
            client_id="dppfl",
            request_timeout_ms=_NO_TIMEOUT_MS,
            max_idle_ms=_MAX_IDLE_MS,
            ssl_context=credentials.tls,
            security_protocol=f"SASL_{protocol}" if credentials.username else protocol,
            sasl_mechanism=self._settings.sasl_mechanism,
            sasl_plain_username=credentials.username,
            sasl_plain_password=credentials.password,
        )


def check_code(code: int, action: str, topic_name: str, detail: str | None = None) -> None:
    """Raise what one of Kafka's error codes means for us, unless it is zero."""
    if code == 0:
        return
    error = errors.for_code(code)
    if error is errors.TopicAuthorizationFailedError:
        raise InputError(
            f"the broker does not let this agent {action} the topic {topic_name}: "
            "`dppfl acls` prints the rules that it needs"
        )
    message = f"cannot {action} the topic {topic_name}: {detail or error.__name__}"
    raise InputError(message) if error in _SETTING_ERRORS else OutageError(message)


def _describe(error: BaseException) -> str:
    if isinstance(error, TimeoutError):
        return f"no Kafka broker answered within {CONNECT_TIMEOUT_S:g} s"
    cause = root_cause(error, OSError)
    if isinstance(cause, ConnectionRefusedError):
        return "connection refused"
    if isinstance(cause, EOFError | ConnectionError | errors.KafkaConnectionError):
        return "connection closed (if it always is: does this port speak Kafka, TLS, SASL?)"
    return str(cause)
