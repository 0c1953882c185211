"""The bridge: it answers MQTT clients' requests from Kafka.

It keeps no state, so it may be killed at any time, and several bridges share the work.
"""

import asyncio
import contextlib

import aiomqtt
import msgspec
import structlog

from dppfl.bus.address import Address
from dppfl.bus.credentials import Credentials
from dppfl.bus.kafka.log import KafkaLog
from dppfl.bus.mqtt import wire
from dppfl.bus.remote import OutageError, RemoteBus
from dppfl.schemas.errors import InputError, RunError
from dppfl.schemas.settings.bus import BusSettings

_MAX_OPEN_REQUESTS = 1024
_MAX_OPEN_BYTES = 64 * 1024 * 1024
_KAFKA_TIMEOUT_S = 25.0  # Just under the clients' own, so that they learn the reason.
_RECONNECT_PAUSE_S = 0.5
_REQUESTS: msgspec.msgpack.Decoder[wire.Request] = msgspec.msgpack.Decoder(wire.Request)

logger = structlog.get_logger()


class Bridge:
    def __init__(
        self,
        federation: str,
        kafka: Address,
        kafka_settings: BusSettings,
        mqtt: Address,
        mqtt_settings: BusSettings,
    ) -> None:
        if not kafka.is_kafka or mqtt.is_kafka:
            raise InputError(f"a bridge joins Kafka to MQTT, not {kafka} to {mqtt}")
        self._log = KafkaLog(kafka, federation, kafka_settings)
        self._kafka = RemoteBus(self._log, str(kafka), kafka_settings.wait_s)
        self._mqtt = mqtt
        self._credentials = Credentials(mqtt, mqtt_settings)
        self._routes = wire.Routes(federation)
        self._open: dict[asyncio.Task[None], int] = {}  # Each request's reply, and its size.
        self._kafka_answers = True
        self._serving = False
        self.answered = 0
        self.junk = 0

    @property
    def connected(self) -> bool:
        return self._serving and self._kafka_answers

    async def run(self) -> None:
        """Serve until cancelled."""
        try:
            await self._kafka.start()
            warned = False
            while True:
                try:
                    await self._serve()
                except OutageError as error:
                    if self._serving or not warned:
                        logger.warning(
                            "waiting for the broker", bus=str(self._mqtt), reason=str(error)
                        )
                    warned = True
                self._serving = False
                await asyncio.sleep(_RECONNECT_PAUSE_S)
        finally:
            await self._kafka.close()

    async def _serve(self) -> None:
        routes = self._routes
        shared = [f"$share/bridges/{routes.all_requests}"]
        endpoint = self._mqtt.endpoints[0]
        async with wire.session(endpoint, self._credentials, shared, routes.bridge_left) as client:
            client.pending_calls_threshold = _MAX_OPEN_REQUESTS
            self._serving = True
            logger.info("the bridge serves", bus=str(self._mqtt))
            try:
                async for message in client.messages:
                    while self._is_full():
                        await asyncio.wait(self._open, return_when=asyncio.FIRST_COMPLETED)
                    self._begin(client, message)
            except asyncio.CancelledError:
                await client.publish(routes.bridge_left)  # A clean goodbye sends no will.
                raise
            finally:
                for task in self._open:
                    task.cancel()

    def _is_full(self) -> bool:
        return len(self._open) >= _MAX_OPEN_REQUESTS or sum(self._open.values()) > _MAX_OPEN_BYTES

    def _begin(self, client: aiomqtt.Client, message: aiomqtt.Message) -> None:
        try:
            request = _REQUESTS.decode(message.payload)
        except (ValueError, RecursionError):
            self.junk += 1
            return
        route = self._routes.answer(*message.topic.value.split("/")[-2:])
        task = asyncio.create_task(self._reply(client, route, request))
        self._open[task] = len(message.payload)
        task.add_done_callback(self._open.pop)

    async def _reply(self, client: aiomqtt.Client, route: str, request: wire.Request) -> None:
        try:
            async with asyncio.timeout(_KAFKA_TIMEOUT_S):
                answer = await self._relay(request)
            self._kafka_answers = True
        except (OutageError, TimeoutError) as error:
            self._kafka_answers = False
            await self._log.disconnect()
            answer = wire.Answer(failure="outage", reason=str(error) or "Kafka does not answer")
        except InputError as error:
            answer = wire.Answer(failure="input", reason=str(error))
        except RunError as error:
            answer = wire.Answer(failure="run", reason=str(error))
        with contextlib.suppress(aiomqtt.MqttError):  # The client will ask again.
            await client.publish(route, msgspec.msgpack.encode(answer))
            self.answered += 1

    async def _relay(self, request: wire.Request) -> wire.Answer:
        match request:
            case wire.Append(topic, key, values):
                await self._log.append(topic, key, values)
            case wire.Ends(topics):
                return wire.Answer(ends=list((await self._log.ends(topics)).items()))
            case wire.Fetch(positions):
                return wire.Answer(records=await self._log.fetch(dict(positions)))
        return wire.Answer()
