"""From a URL to a bus."""

from dppfl.bus.address import parse_address
from dppfl.bus.interface import Bus
from dppfl.bus.remote import RemoteBus, RemoteLog
from dppfl.schemas.settings.bus import BusSettings


def make_bus(url: str, federation: str, settings: BusSettings) -> Bus:
    """The bus of the federation with this hex fingerprint. Nothing connects before `start`."""
    address = parse_address(url, settings)
    log: RemoteLog
    if address.is_kafka:
        from dppfl.bus.kafka.log import KafkaLog

        log = KafkaLog(address, federation, settings)
    else:
        from dppfl.bus.mqtt.log import MqttLog

        log = MqttLog(address, federation, settings)
    return RemoteBus(log, str(address), settings.wait_s)
