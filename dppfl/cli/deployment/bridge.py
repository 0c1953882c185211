"""`dppfl bridge`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from dppfl.cli.deployment import _shared as shared


@click.command("bridge", short_help="Join MQTT clients to a federation's Kafka log.")
@click.argument("folder", metavar="DIR/bridge", type=shared.FOLDER)
@click.option("--bus", metavar="URL", help="Kafka, if not the one in agent.toml.")
@click.option("--mqtt", metavar="URL", help="The MQTT broker, if not the one in agent.toml.")
@shared.metrics_option
@shared.allow_plain_option
@shared.set_option
def command(folder: Path, allow_plain: bool, assignments: tuple[str, ...], **options: Any) -> None:
    """Answer MQTT clients from Kafka, until SIGTERM.

    It outlasts the run, so that those clients can still catch up and audit.
    """

    async def run() -> None:
        from msgspec.structs import replace
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

        from dppfl.bus.address import Address, parse_address
        from dppfl.bus.mqtt.bridge import Bridge
        from dppfl.identity.agent_folder import AgentFolder
        from dppfl.runtime.deployed.metrics import serving_metrics
        from dppfl.schemas.errors import InputError
        from dppfl.schemas.settings.bus import BusSettings
        from dppfl.schemas.settings.reading import from_options
        from dppfl.schemas.settings.unused import in_a_bridge, in_a_bridges_options, refuse_unused
        from dppfl.storage.files import require_private

        own = AgentFolder(folder)
        given = from_options(assignments, options, allow_plain=allow_plain)
        settings = own.settings(given)
        if settings.mqtt is None:
            raise InputError(f"{own.settings_file} names no MQTT broker: add --mqtt URL")
        if "mqtt" in own.written_settings():  # Or it is another party's folder, with its settings.
            own.refuse_unused(in_a_bridge(settings))
        refuse_unused(given, in_a_bridges_options(settings))

        def side(url: str, table: BusSettings | None) -> tuple[Address, BusSettings]:
            broker = table or settings.broker
            broker = replace(broker, allow_plain=broker.allow_plain or allow_plain)
            address = parse_address(url, broker)
            require_private(broker.key_file, broker.password_file)
            if table is None and not address.uses_tls:  # The certificates are for the other side.
                broker = replace(broker, ca_file=None, certificate_file=None, key_file=None)
            return address, broker

        kafka, mqtt = side(settings.bus, None), side(settings.mqtt, settings.mqtt_broker)
        bridge = Bridge(own.federation.hex(), *kafka, *mqtt)

        def measure() -> Iterator[Metric]:
            yield GaugeMetricFamily(
                "dppfl_connected", "Whether both brokers answer", bridge.connected
            )
            yield CounterMetricFamily("dppfl_bridge_answers", "Requests answered", bridge.answered)
            yield CounterMetricFamily("dppfl_bridge_junk", "Messages skipped", bridge.junk)

        def trouble() -> str | None:
            return None if bridge.connected else "not connected to both brokers"

        with serving_metrics(settings.metrics, measure, trouble):
            await bridge.run()

    shared.serve(folder, run)
